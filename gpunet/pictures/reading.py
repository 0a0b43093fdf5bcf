"""Read the characters in a picture file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from os import PathLike
from typing import TYPE_CHECKING, TypeAlias, overload

import numpy as np
from PIL.Image import Image

from gpunet.backend.base import Array
from gpunet.errors import LimitError, SettingError
from gpunet.inference.rejection import REJECT_BELOW
from gpunet.layers.settings import number
from gpunet.pictures import lines
from gpunet.pictures.detection import Found, boxes_of
from gpunet.pictures.finding import find, shipped_reader
from gpunet.pictures.page import Page
from gpunet.preprocessing.image_files import open_pages
from gpunet.reader import UNKNOWN, LineReader

if TYPE_CHECKING:
    from gpunet.ensemble import Ensemble
    from gpunet.model import Model
    from gpunet.pictures.naming import Classifier

File: TypeAlias = str | PathLike[str]
Reader: TypeAlias = "LineReader | Model | Ensemble"

SIDE = 1024
"""A large JPEG is decoded at a size that leaves its sides at least this long."""


@dataclass(frozen=True)
class Character:
    text: str
    """As it is printed: the guess, or "?" if that is doubtful."""
    guess: str
    """The likeliest character. It is "?" for one that the model has no class for."""
    confidence: float
    box: tuple[int, int, int, int]
    """Left, top, right and bottom, in the pixels of the upright picture."""


@dataclass(frozen=True)
class Line:
    text: str
    """With its spaces."""
    characters: tuple[Character, ...]
    page: int
    """Counted from 1."""


@overload
def read(path: File, /, *, reject_below: float = ...) -> str: ...
@overload
def read(model: Reader, path: File, *, reject_below: float = ...) -> str: ...
def read(
    model: "Reader | File", path: File | None = None, *, reject_below: float = REJECT_BELOW
) -> str:
    """The text on all pages of a file, with spaces and line breaks. See `read_lines`.

    Call it as `read(path)` or as `read(model, path)`.
    """
    if isinstance(model, str | PathLike) and path is None:
        found = read_lines(model, reject_below=reject_below)
    elif isinstance(model, str | PathLike) or path is None:
        raise SettingError("Call read(picture), or read(model, picture) with a loaded model.")
    else:
        found = read_lines(path, model, reject_below=reject_below)
    return "\n".join(line.text for line in found)


def read_lines(
    path: File, model: "Reader | None" = None, *, reject_below: float = REJECT_BELOW
) -> list[Line]:
    """The lines of a picture file, in order, with each character's confidence and box.

    `model` is a line reader or a classifier of pen strokes; by default, gpunet's own reader of
    numbers. A character is written as "?" if the model has no class for it, or if its confidence
    is below `reject_below`.
    """
    lines_of, least = _method(model), number("reject_below", reject_below, 0, 1)
    result = []
    for page, picture in enumerate(open_pages(path, side=SIDE), 1):
        try:
            result += [_line(found, picture, page, least) for found in lines_of(picture)]
        except LimitError as error:
            raise LimitError(f"{path}: {error}") from error
    return result


def _method(model: "Reader | None") -> Callable[[Image], list[list[Found]]]:
    """What turns a page into lines."""
    if isinstance(model, str | PathLike):
        raise SettingError("The model must be a loaded one, from gpunet.load or LineReader.load.")
    if model is None or isinstance(model, LineReader):
        return lambda picture: find(Page(picture), model or shipped_reader())
    from gpunet.pictures.naming import Classifier
    from gpunet.pictures.spelling import spell

    classifier = Classifier(model)
    return partial(_named if classifier.knows_digits else spell, classifier)


def _named(classifier: "Classifier", picture: Image) -> list[list[Found]]:
    """The line network's lines, in which the classifier has named all but the signs."""

    def renamed(line: list[Found]) -> Iterator[Found]:
        digits = [each for each in line if each.guess.isdigit()]
        names = iter(classifier.name(page, digits))
        for each in line:
            if each.guess.isdigit():
                position, confidence, _ = next(names)
                each = each._replace(guess=classifier.names[position], confidence=confidence)
            yield each

    page = Page(picture)
    return [list(renamed(line)) for line in find(page, shipped_reader())]


def _line(found: Sequence[Found], picture: Image, page: int, least: float) -> Line:
    boxes = np.rint(boxes_of(found).clip(0, picture.size * 2) * picture.info["reduced"]).astype(int)
    characters = tuple(
        Character(guess if confidence >= least else UNKNOWN, guess, confidence, tuple(box))
        for (guess, confidence, *_), box in zip(found, boxes.tolist(), strict=True)
    )
    spaced = zip([False, *_spaces(found)], characters, strict=True)
    return Line("".join(" " * int(space) + each.text for space, each in spaced), characters, page)


def _spaces(found: Sequence[Found]) -> Array:
    """Which gaps are much wider than the line's usual one. Evenly spread digits are one number."""
    boxes = boxes_of(found)
    boxes = boxes / max(np.quantile(lines.sizes(boxes)[:, 1], 0.75), 1)
    words = any(each.guess.isalpha() for each in found)
    left, _, right, _ = boxes.T
    # A narrow character, such as a 1, may stand anywhere in the room of a usual one.
    pitch = np.minimum(np.diff(left), np.diff(right))
    gaps = np.minimum(left[1:] - right[:-1], pitch - (0.2 if words else 0.75))
    plain = gaps[[a.guess not in ".,:" and b.guess not in ".,:" for a, b in pairwise(found)]]
    usual = float(np.quantile(plain, 0.4, method="lower")) if len(plain) else 0
    spread = float(np.median(abs(plain - usual))) if len(plain) > 2 else 0  # print has none
    return gaps > min(1.5 * max(usual, 0) + 0.15 + min(spread, 0.15), 4)
