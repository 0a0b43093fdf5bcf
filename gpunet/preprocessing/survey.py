"""Decide how a folder of pictures is prepared, from a few of them."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from gpunet.core.scaling import Pixels
from gpunet.errors import DataError, LimitError
from gpunet.preprocessing.image_files import LARGEST_KEPT, open_picture, resize
from gpunet.preprocessing.preparation import Shape, decide, pen_width

_SURVEYED = 48
_PIXELS = 250_000


def survey(files: list[tuple[str, Path]], wanted: str) -> tuple[Shape | None, str]:
    """The samples' shape, or None to leave it to the loader, and the preparation."""
    named = [] if wanted == "plain" else _some(files)
    if not named:
        return None, "plain"
    names, pictures = zip(*named, strict=True)
    width, height = pictures[0].size
    if {picture.size for picture in pictures} == {(width, height)} and (
        max(width, height) <= LARGEST_KEPT
    ):  # they may be a data set's finished samples
        samples = np.stack([resize(picture, (3, height, width)) for picture in pictures])
        if (own := decide(samples, Pixels(samples.shape[1:]))) != "plain":
            return (1, height, width), own
    if wanted == "auto":
        inks = [(name, ink) for name, picture in named if (ink := _ink(picture)) is not None]
        if len(inks) < 0.75 * len(names) or _colour_tells_classes(inks):
            return None, "plain"
    return (1, 28, 28), "strokes"


def _some(files: list[tuple[str, Path]]) -> list[tuple[str, Image.Image]]:
    """Pictures from all over the folder, with their classes. Loading reports what is unreadable."""
    pictures = []
    for name, path in files[:: max(-(-len(files) // _SURVEYED), 1)]:
        with suppress(DataError, LimitError):
            pictures.append((name, open_picture(path)))
            pictures[-1][1].thumbnail((1024, 1024))
    return pictures


def _ink(picture: Image.Image) -> tuple[int, ...] | None:
    """The ink's colour, if the picture is a few thin strokes on smooth paper."""
    from gpunet.preprocessing import components  # imports SciPy

    picture = picture.reduce(int(np.ceil(np.sqrt(picture.width * picture.height / _PIXELS))))
    if not (found := components.find(picture)):
        return None
    whole = components.join(components.main_character(found)[0])
    colours = np.asarray(picture.convert("RGB"), np.float32)
    box = colours[whole.top : whole.bottom, whole.left : whole.right]
    if (whole.ink < 0.2).mean() < 0.1:  # an upright line fills its box
        thin = min(whole.ink.shape) < 0.25 * whole.size
        return tuple(np.median(box, (0, 1))) if thin else None
    ink, paper = np.median(box[whole.ink > 0.7], 0), box[whole.ink == 0]
    # Between the strokes of a character there is one colour; between a photo's edges, many.
    spread = np.quantile(abs(paper - np.median(paper, 0)).max(1), 0.75) if len(paper) else 0
    smooth = len(paper) and spread < 0.3 * abs(ink - np.median(paper, 0)).max()
    thin = pen_width(whole.ink > 0.4) < 0.17 * whole.size + 0.5
    alone = whole.ink.sum() > 0.5 * sum(component.ink.sum() for component in found)
    return tuple(ink) if smooth and thin and alone else None


def _colour_tells_classes(inks: list[tuple[str, tuple[int, ...]]]) -> bool:
    """Whether each class has its own hue, which the clean-up would throw away."""
    names = np.array([name for name, _ in inks])
    hues = np.array([colour for _, colour in inks], float)
    hues -= hues.mean(1, keepdims=True)
    classes = np.unique(names)
    if len(inks) < 2 * len(classes):
        return False
    within = sum(hues[names == name].var(0).sum() * np.mean(names == name) for name in classes)
    return bool(hues.var(0).sum() > 400 + 8 * within)
