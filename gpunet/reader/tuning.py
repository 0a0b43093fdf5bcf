"""Teaching a reader from a user's own pictures: whole lines, or single characters."""

import math
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from gpunet.backend.base import Array
from gpunet.errors import DataError, LimitError
from gpunet.reader import loss, training
from gpunet.reader.ctc import BLANK
from gpunet.reader.decoding import probabilities
from gpunet.reader.drawing import camera, faces
from gpunet.reader.drawing.faces import SIZE, Glyph
from gpunet.reader.drawing.lines import draw_line, random_kinds
from gpunet.reader.drawing.sources import sample_digits, sample_font
from gpunet.reader.examples import BOX_WEIGHT, Example, packed
from gpunet.reader.network import EDGES, HEIGHT, STRIDE
from gpunet.reader.normalisation import at_line_height, normalise

if TYPE_CHECKING:
    from gpunet.reader.model import LineReader

STEPS, RATE = 300, 6e-4
MAX_WIDTH = 64 * HEIGHT

_MOST_UNSEEN = 500
_STRETCH = 1.25
"""The most that a line is widened by."""


def fit(
    reader: "LineReader",
    pictures: Sequence[Any],
    texts: Sequence[str],
    steps: int | None,
    lr: float | None,
    seed: int,
    progress: training.Report | None,
) -> training.Validation:
    lines, random = _checked(pictures, texts), Random(seed)
    if set(reader.alphabet).isdisjoint("".join(line.text for line in lines)):
        raise DataError(f"No text has a character of the alphabet {reader.alphabet}. Use theirs.")
    kept, unseen = _split(lines, random)
    if all(len(line.text) == 1 for line in lines):
        own, width = _composed(kept, random), training.WIDTH
        face = faces.collected(_glyphs(unseen), random)
        unseen = [draw_line(face, {"lone"}, random) for _ in unseen]
    else:
        widest = _STRETCH * max(line.grey.shape[1] for line in kept)
        width = training.WIDTH * math.ceil(widest / training.WIDTH)

        def own() -> Example:
            return _distorted(random.choice(kept), random)

    stream = map(Example.normalised, _with_rehearsal(own, reader.alphabet, random))

    def rows(count: int) -> tuple[Array, Array]:
        inputs, targets = packed(stream, count, width, reader.alphabet, random)
        _keep_boxes(reader, inputs, targets)
        return inputs, targets

    settings = STEPS if steps is None else steps, RATE if lr is None else lr
    return training.train(reader, rows, unseen, *settings, progress, width)


def _checked(pictures: Sequence[Any], texts: Sequence[str]) -> list[Example]:
    if len(pictures) != len(texts) or not len(texts):
        raise DataError(
            f"There are {len(pictures):,} pictures and {len(texts):,} texts. Give one for each."
        )
    lines = []
    for number, (picture, text) in enumerate(zip(pictures, texts, strict=True), 1):
        name = getattr(picture, "filename", "") or f"Line {number}"
        grey, text = at_line_height(picture, name), "".join(str(text).split())
        if grey.shape[1] > MAX_WIDTH:
            raise LimitError(
                f"{name} is over {MAX_WIDTH // HEIGHT} times as wide as high. Cut it into parts."
            )
        if len(text) > 1 and len(text) * STRIDE > grey.shape[1]:
            raise DataError(
                f"{name} is too narrow for its {len(text):,} characters. Crop it to one line."
            )
        lines.append(Example(grey, text))
    return lines


def _split(lines: list[Example], random: Random) -> tuple[list[Example], list[Example]]:
    """A fifth is kept out of training, but never a character's last example."""
    kept: list[Example] = []
    unseen: list[Example] = []
    known: set[str] = set()
    for line in random.sample(lines, len(lines)):
        spare = known >= set(line.text) and len(unseen) < min(len(lines) // 5, _MOST_UNSEEN)
        (unseen if spare else kept).append(line)
        known.update(line.text)
    return kept, unseen


def _with_rehearsal(own: Callable[[], Example], alphabet: str, random: Random) -> Iterator[Example]:
    """Drawn lines in between keep what the user's pictures do not show from being forgotten."""
    drawn = set(faces.DIGITS + faces.SIGNS)
    numbers = set(alphabet) >= drawn
    makers = sample_digits, sample_font, faces.pen, faces.seven_segments
    # A drawn letter is "another character", which it no longer is once the alphabet has letters.
    unwanted = {"words", "wrapped"} if set(alphabet) - drawn else set()
    while True:
        if random.random() > (0.5 if numbers else 0.1):
            yield own()
        else:
            (make,) = random.choices(makers, (3, 2, 2, 1))
            face = make(random)
            kinds = random_kinds(face, random) - unwanted
            yield draw_line(face, kinds if numbers else kinds | {"empty"}, random)


def _keep_boxes(reader: "LineReader", inputs: Array, targets: Array) -> None:
    """Where nobody has marked the characters, the boxes are to stay what the reader gave before."""
    unmarked = targets[:, loss.ALLOWED] == loss.ANY
    rows = np.flatnonzero(unmarked.any(1))
    for row, y in zip(rows, reader.outputs(inputs[rows]), strict=True):
        frames = unmarked[row]
        targets[row][loss.BOX_WEIGHTS, frames] = BOX_WEIGHT * (1 - probabilities(y)[BLANK, frames])
        targets[row][loss.BOXES, frames] = y[-EDGES:, frames]


def _distorted(line: Example, random: Random) -> Example:
    """The line at another size, width and slant, and through another camera."""
    down, slant = random.uniform(0.65, 1.1), random.gauss(0, 0.1)
    across = min(down * random.uniform(0.85, 1.25), _STRETCH)
    own, middle = line.grey.shape[1], HEIGHT / 2 + random.uniform(-2, 2)
    width = max(1, int(across * own))
    back = 1 / across, slant, -slant * middle, 0, 1 / down, HEIGHT / 2 - middle / down
    picture = Image.fromarray(line.grey.astype(np.float32)).transform(
        (width, HEIGHT),
        Image.Transform.AFFINE,
        back,
        Image.Resampling.BILINEAR,
        fillcolor=float(np.median(line.grey)),
    )
    kinds, depth = {random.choice(("blur", "jpeg", "", ""))}, float(np.ptp(line.grey)) / 255
    return Example(camera.degrade(np.asarray(picture), kinds, depth, random), line.text)


def _composed(characters: list[Example], random: Random) -> Callable[[], Example]:
    """Draws lines whose glyphs are these single characters."""
    face = faces.collected(_glyphs(characters), random)
    return lambda: draw_line(face, random_kinds(face, random), random)


def _glyphs(characters: list[Example]) -> dict[str, list[Glyph]]:
    """Each gets its class's usual height and place, so that a comma stays small and low."""
    found: dict[str, list[Glyph]] = {}
    for grey, text, _ in characters:
        ink = normalise(grey)
        ink = (340 * (ink * np.sign((ink**3).sum()) - 0.25)).clip(0, 255).astype(np.uint8)
        found.setdefault(text, []).append(faces.trimmed(Image.fromarray(ink), 0))
    usual = {
        text: np.median([(glyph.top, glyph.ink.height) for glyph in glyphs], 0)
        for text, glyphs in found.items()
    }
    if not usual:
        return {}
    top, height = np.quantile(list(usual.values()), (0.25, 0.75), 0).diagonal()
    scaled: dict[str, list[Glyph]] = {}
    for text, glyphs in found.items():
        own_top, own_height = (usual[text] - (top, 0)) * SIZE / height
        for ink, *_ in glyphs:
            zoom = min(own_height / ink.height, 2 * SIZE / ink.width)
            size = math.ceil(zoom * ink.width), math.ceil(zoom * ink.height)
            scaled.setdefault(text, []).append(Glyph(ink.resize(size), own_top))
    return scaled
