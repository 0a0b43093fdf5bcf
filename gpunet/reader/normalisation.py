"""A grey line as the network takes it: paper is 0 and ink about 1, whatever the light."""

from typing import Any

import numpy as np
from PIL import Image

from gpunet.backend.base import Array
from gpunet.errors import DataError, LimitError
from gpunet.reader.network import HEIGHT

LEAST_CONTRAST = 20
"""In grey levels. Anything fainter is not stretched to look like ink."""
MAX_COLUMNS = 100_000
"""Of a line that has been scaled to `HEIGHT`."""

_STROKE_WIDTHS = 4, 6
_BLOCK = 48
"""Columns that share one estimate of the paper's level."""


def at_line_height(line: Any, name: str = "A line") -> Array:
    """A picture or a grey array, scaled to `HEIGHT` rows."""
    grey = np.asarray(line.convert("L") if isinstance(line, Image.Image) else line)
    if grey.ndim != 2 or not grey.size or grey.dtype.kind not in "iuf":
        raise DataError(
            f"{name} must be a picture or a 2-D array of grey levels from 0 to 255, but it is "
            f"{grey.dtype} of shape {grey.shape}."
        )
    if not 0 <= grey.min() <= grey.max() <= 255:
        raise DataError(f"{name} has grey levels that are not from 0 to 255. Scale it.")
    if (width := max(1, round(grey.shape[1] * HEIGHT / len(grey)))) > MAX_COLUMNS:
        raise LimitError(
            f"{name} is over {MAX_COLUMNS // HEIGHT:,} times as wide as high. Cut it into parts."
        )
    if len(grey) == HEIGHT:
        return grey
    picture = Image.fromarray(grey.astype(np.float32))
    return np.asarray(picture.resize((width, HEIGHT), Image.Resampling.BICUBIC))


def normalise(grey: Array) -> Array:
    """The paper's level is followed along the line, and the ink's is one for all of it."""
    grey = grey.astype(np.float32)
    width, dark = grey.shape[1], _has_dark_ink(grey)
    span = min(width, _BLOCK)
    starts = np.linspace(0, width - span, -(-width // _BLOCK)).astype(int)
    blocks = np.array([grey[:, start : start + span].ravel() for start in starts])
    blocks.sort()
    levels = blocks[:, int((0.62 if dark else 0.38) * blocks.shape[1])]
    paper = np.interp(np.arange(width), starts + span / 2, levels).astype(np.float32)
    ink = paper - grey if dark else grey - paper
    strong = int(0.99 * ink.size)
    return (ink / max(np.partition(ink.ravel(), strong)[strong], LEAST_CONTRAST)).clip(-1.5, 1.5)


def _has_dark_ink(grey: Array) -> bool:
    """Strokes differ from both their sides, as the edge of a shadow or a reflection does not."""
    middle, lighter = grey[HEIGHT // 5 : -HEIGHT // 5], 0.0
    for step in _STROKE_WIDTHS:
        left, right = middle[:, : -2 * step], middle[:, 2 * step :]
        own = middle[:, step:][:, : left.shape[1]]
        ridge = own - own.clip(np.minimum(left, right), np.maximum(left, right))
        lighter += float((ridge * abs(ridge)).sum())
    return lighter < 0 if lighter else bool(grey.mean() <= np.median(grey))
