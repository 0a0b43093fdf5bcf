"""From a picture to a sample. Training, `eval` and `predict` all come through here."""

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from gpunet.backend.base import Array
from gpunet.core.state import ModelState
from gpunet.preprocessing.image_files import open_picture, resize
from gpunet.preprocessing.preparation import Shape, Style, in_units, picture_shape, style_of

if TYPE_CHECKING:
    from gpunet.preprocessing.components import Component


class Sight(NamedTuple):
    """What became of a picture."""

    sample: Array
    """(C, H, W) uint8"""
    components: "Sequence[Component] | None" = None
    """The components that the sample was drawn from, or None if the picture was only resized."""
    others: "Sequence[Component]" = ()
    """The components that were left out."""


def prepare(path: str | PathLike[str], state: ModelState) -> Array:
    """A picture file as a sample for a model: (C, H, W), in the units of its training data."""
    shape, style = picture_shape(state), style_of(state.preparation)
    return in_units(look(open_picture(path), shape, style).sample, state.scaling)


def look(picture: Image.Image, shape: Shape, style: Style | None) -> Sight:
    """Redraw the picture's main character in `style`, or without one only resize the picture."""
    if style is None or is_sample(picture, shape, style):
        return Sight(resize(picture, shape))
    from gpunet.preprocessing import components, drawing  # they import SciPy

    if not (found := components.find(picture)):
        return Sight(drawing.draw(np.zeros((1, 1)), shape, style), [])
    parts, others = components.main_character(found)
    return Sight(drawing.draw(components.join(parts).ink, shape, style), parts, others)


def is_sample(picture: Image.Image, shape: Shape, style: Style) -> bool:
    """Whether the picture could be one of the training pictures as it is."""
    return picture.size == (shape[2], shape[1]) and style.matches(resize(picture, shape))
