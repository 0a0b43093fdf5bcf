"""From a picture to a sample. Training, `eval` and `predict` all come through here."""

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from gpunet.backend.base import Array
from gpunet.pictures.files import open_picture, resize
from gpunet.pictures.preparation import Shape, Style, in_units, picture_shape, style_of
from gpunet.record import Record

if TYPE_CHECKING:
    from gpunet.pictures.marks import Mark


class Sight(NamedTuple):
    """What became of a picture."""

    sample: Array
    """(C, H, W) uint8"""
    marks: "Sequence[Mark] | None" = None
    """The marks that the sample was drawn from, or None if the picture was only resized."""
    others: "Sequence[Mark]" = ()
    """The marks that were left out."""


def prepare(path: str | PathLike[str], record: Record) -> Array:
    """A picture file as a sample for a model: (C, H, W), in the units of its training data."""
    shape, style = picture_shape(record), style_of(record.preparation)
    return in_units(look(open_picture(path), shape, style).sample, record.scaling)


def look(picture: Image.Image, shape: Shape, style: Style | None) -> Sight:
    """Redraw the picture's main character in `style`, or without one only resize the picture."""
    if style is None or is_sample(picture, shape, style):
        return Sight(resize(picture, shape))
    from gpunet.pictures import drawing, marks  # they import SciPy

    if not (found := marks.find(picture)):
        return Sight(drawing.draw(np.zeros((1, 1)), shape, style), [])
    parts, others = marks.main_character(found)
    return Sight(drawing.draw(marks.join(parts).ink, shape, style), parts, others)


def is_sample(picture: Image.Image, shape: Shape, style: Style) -> bool:
    """Whether the picture could be one of the training pictures as it is."""
    return picture.size == (shape[2], shape[1]) and style.matches(resize(picture, shape))
