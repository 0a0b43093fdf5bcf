"""A grey line as the network takes it: paper is 0, dark ink about 1 and light ink about -1."""

import math
from typing import Any

import numpy as np
from PIL import Image

from gpunet.backend.base import Array
from gpunet.errors import DataError, LimitError
from gpunet.preprocessing.image_files import as_shown
from gpunet.reader.network import HEIGHT

MAX_COLUMNS = 100_000
"""Of a line that has been scaled to `HEIGHT`."""

_STROKE_WIDTHS = 4, 7
_BLOCK = 32
"""Columns that share one estimate of the paper's level."""


def as_grey(line: Any) -> Array:
    return np.asarray(as_shown(line).convert("L") if isinstance(line, Image.Image) else line)


def at_line_height(line: Any, name: str = "A line") -> Array:
    """A picture or a grey array, scaled to `HEIGHT` rows."""
    grey = as_grey(line)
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
    return np.asarray(picture.resize((width, HEIGHT), Image.Resampling.BICUBIC)).clip(0, 255)


def normalise(grey: Array) -> Array:
    """The paper's level is followed along the line, and the ink's contrast is one for all of it.

    What is far stronger than the strokes, such as a display's bezel, is compressed.
    """
    grey = grey.astype(np.float32)
    width = grey.shape[1]
    span = min(width, _BLOCK)
    starts = np.linspace(0, width - span, math.ceil(width / (0.75 * _BLOCK))).astype(int)
    blocks = np.array([grey[4:-4, start : start + span].ravel() for start in starts])
    blocks.sort()
    levels = blocks[:, blocks.shape[1] // 2]
    paper = np.interp(np.arange(width), starts + span / 2, levels).astype(np.float32)
    grain = 4 + 0.06 * float(levels.mean())  # is not stretched to look like ink
    return np.arcsinh((paper - grey) * (1.2 / max(_stroke_contrast(grey), grain)))


def _stroke_contrast(grey: Array) -> float:
    """Strokes differ from both their sides, as the edge of a shadow or a reflection does not."""
    own, ridges = grey[6:-6], []
    for step in _STROKE_WIDTHS:
        columns = np.arange(own.shape[1])
        left, right = (own.take(columns + side, 1, mode="clip") for side in (-step, step))
        ridges.append(abs(own - own.clip(np.minimum(left, right), np.maximum(left, right))))
    strong = int(0.985 * len(ridges) * own.size)
    return float(np.partition(np.ravel(ridges), strong)[strong])
