"""Redraw ink the way that a model's training pictures are drawn."""

import numpy as np
from PIL import Image
from scipy import ndimage

from gpunet.backend.base import Array
from gpunet.pictures.preparation import Shape, Style, pen_width

STRETCH = 1.5
_FINE = 72  # the character's size while its strokes are given their width


def draw(ink: Array, shape: Shape, style: Style) -> Array:
    """(C, H, W) uint8: the character at the style's size and pen width, centred by its mass."""
    _, height, width = shape
    canvas = np.zeros((height, width), np.float32)
    if ink.any():
        strokes = with_pen(_widened(ink), style.pen, max(ink.shape))
        scale = style.size * min(height / strokes.shape[0], width / strokes.shape[1])
        small = resized(strokes, scale, Image.Resampling.HAMMING)
        corner = np.array(canvas.shape) / 2 - ndimage.center_of_mass(small)
        top, left = np.rint(corner).astype(int).clip(0, np.subtract(canvas.shape, small.shape))
        canvas[top : top + small.shape[0], left : left + small.shape[1]] = small / small.max()
    return as_sample(canvas, shape[0], style)


def as_sample(ink: Array, channels: int, style: Style) -> Array:
    """Ink in 0..1 as (C, H, W) uint8."""
    grey = np.rint(255 * (1 - ink if style.dark else ink).clip(0, 1)).astype(np.uint8)
    return np.repeat(grey[None], channels, 0)


def _widened(ink: Array) -> Array:
    """Stretch a narrow character, whose loops the wider pen would fill. A lone stroke stays."""
    rows, columns = np.nonzero(ink > 0.4)
    if len(rows) < 8 or not np.ptp(rows):
        return ink
    # The spread around the character's own slant, over its spread from top to bottom.
    (down, slant), (_, across) = np.cov(rows, columns)
    blur = float(pen_width(ink > 0.4)) ** 2 / 12
    breadth = np.sqrt(max(across - slant**2 / down - blur, 0) / down)
    stretch = float(np.interp(breadth, (0.14, 0.25, 0.5), (1, STRETCH, 1)))
    size = (max(min(round(ink.shape[1] * stretch), len(ink)), ink.shape[1]), len(ink))
    return np.asarray(Image.fromarray(ink).resize(size, Image.Resampling.BILINEAR))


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
    width = float(pen_width(strokes))
    # Widening by 2r adds 2r to the character's size too: (width + 2r) / (size + 2r) = pen.
    radius = (pen * _FINE - width) / (2 - 2 * pen)
    if radius > 0.5:
        strokes = ndimage.distance_transform_edt(~strokes) <= radius + 0.3
    elif radius < -1.5:
        depth = ndimage.distance_transform_edt(strokes)
        middle = ndimage.maximum_filter(depth, round(width) | 1)
        strokes = depth > np.minimum(-radius - 1, 0.4 * middle)  # thin parts stay whole
    return strokes[ndimage.find_objects(strokes.astype(np.uint8))[0]]


def resized(ink: Array, scale: float, method: Image.Resampling) -> Array:
    height, width = (max(round(side * scale), 1) for side in ink.shape)
    return np.asarray(Image.fromarray(ink.astype(np.float32)).resize((width, height), method))
