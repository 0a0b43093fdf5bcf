"""Redraw ink the way that a model's training pictures are drawn."""

import numpy as np
from PIL import Image
from scipy import ndimage

from gpunet.backend.base import Array
from gpunet.preprocessing.preparation import Shape, Style, pen_width

_FINE = 72  # the character's size while its strokes are given their width


def draw(ink: Array, shape: Shape, style: Style) -> Array:
    """(C, H, W) uint8: the character at the style's size and pen width, centred by its mass."""
    _, height, width = shape
    canvas = np.zeros((height, width), np.float32)
    if ink.any():
        if 0.2 < ink.shape[1] / len(ink) < 0.8 and _has_upstroke(with_pen(ink, 0.07, len(ink))):
            narrow = ink.shape[1] // 2, len(ink)
            ink = np.asarray(Image.fromarray(ink).resize(narrow, Image.Resampling.BOX))
        strokes = with_pen(ink, style.pen, max(ink.shape))
        scale = style.size * min(height / strokes.shape[0], width / strokes.shape[1])
        small = resized(strokes, scale, Image.Resampling.BOX)
        corner = np.array(canvas.shape) / 2 - ndimage.center_of_mass(small)
        top, left = np.rint(corner).astype(int).clip(0, np.subtract(canvas.shape, small.shape))
        canvas[top : top + small.shape[0], left : left + small.shape[1]] = small
    return as_sample(canvas, shape[0], style)


def as_sample(ink: Array, channels: int, style: Style) -> Array:
    """Ink in 0..1 as (C, H, W) uint8."""
    grey = np.rint(255 * (1 - ink if style.dark else ink).clip(0, 1)).astype(np.uint8)
    return np.repeat(grey[None], channels, 0)


def _has_upstroke(marked: Array) -> bool:
    """Whether the strokes are only a stem, and a long, steep line up to its top.

    That is how much of the world writes a 1. MNIST has next to none, so unless it is narrowed it
    passes for a 7.
    """
    height = len(marked)
    upper, lower = np.split(marked, [round(0.65 * height)])
    pen, upper = float(pen_width(marked)), upper[:, upper.any(0)]
    outline = upper.argmax(0) / height  # seen from above
    peak = int(outline.argmin())
    straight = np.linspace(outline[0], outline[peak], peak + 1)
    return bool(
        peak >= 4
        and outline[0] > max(0.6 * peak / height, 0.17)
        and abs(outline[: peak + 1] - straight).max() < 0.08
        and np.mean(_crossings(upper) == 2) > 0.08
        and np.mean(_crossings(upper.T[: peak * 3 // 4]) == 1) > 0.9
        and upper[:, : peak * 3 // 4].sum(0).max() < 0.25 * height
        and lower.sum(1).max(initial=0) < 2 * pen + 1
        and marked.sum() / pen < 1.9 * height + pen
        and ndimage.binary_fill_holes(marked).sum() < marked.sum() + pen**2 / 2
    )


def _crossings(marked: Array) -> Array:
    """How many strokes each row crosses."""
    return (np.diff(marked.astype(np.int8), prepend=0) > 0).sum(1)


def with_pen(ink: Array, pen: float, size: int) -> Array:
    """The strokes as a mask cut to its box, as wide as the share `pen` of a character's `size`."""
    scale = _FINE / size
    if scale < 1:  # a hairline fades as it shrinks, so the threshold falls with it
        solid = ink > 0.4 * ink.max()
        level = 0.45 * min(1, float(pen_width(solid)) * scale)
        fine = resized(solid, scale, Image.Resampling.BOX)
    else:
        level, fine = 0.45, resized(np.pad(ink, 1), scale, Image.Resampling.BICUBIC)
    strokes = np.pad(fine > level * min(1, fine.max() / level / 2), round(pen * _FINE) + 1)
    width = float(pen_width(ndimage.uniform_filter(strokes.astype(np.float32), 2)))  # no stairs
    # Widening by 2r adds 2r to the character's size too: (width + 2r) / (size + 2r) = pen.
    radius = (pen * _FINE - width) / (2 - 2 * pen)
    if radius > 0.5:
        strokes = ndimage.distance_transform_edt(~strokes) <= radius + 0.3
    elif radius < -1.5:
        depth = ndimage.distance_transform_edt(strokes)
        middle = ndimage.maximum_filter(depth, round(width) | 1)
        strokes = depth > np.minimum(-radius, 0.5 * middle)  # thin parts stay whole
    return strokes[ndimage.find_objects(strokes.astype(np.uint8))[0]]


def resized(ink: Array, scale: float, method: Image.Resampling) -> Array:
    height, width = (max(round(side * scale), 1) for side in ink.shape)
    return np.asarray(Image.fromarray(ink.astype(np.float32)).resize((width, height), method))
