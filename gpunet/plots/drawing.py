"""What all plots share. None goes through pyplot, so none needs a display or stays in memory."""

import io
import math
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from gpunet.backend.base import Array, to_host
from gpunet.core.samples import arrange, numeric
from gpunet.core.scaling import Pixels, Range, Scaling
from gpunet.errors import WriteError
from gpunet.io import storage
from gpunet.model import Model

FORMATS = (".png", ".svg", ".pdf")
BLUE, RED, GREY = "#2166ac", "#b2182b", "#b0b0b0"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""For any text that holds a user's name: $x$ is not a formula."""


class Plot(Figure):
    """A figure that a notebook shows without `%matplotlib inline`."""

    def _repr_png_(self) -> bytes:
        return _encoded(self, "png")


def figure(width: float, height: float) -> Figure:
    return Plot(
        figsize=(width, height), dpi=110, layout=ConstrainedLayoutEngine(h_pad=0.06, w_pad=0.06)
    )


def save(figure: Figure, path: str | PathLike[str]) -> None:
    """Write a .png, .svg or .pdf file, whole or not at all."""
    path = Path(path)
    if path.suffix.lower() not in FORMATS:
        raise WriteError(f"Cannot write {path}: a plot's name must end in {', '.join(FORMATS)}.")
    storage.write_output(path, _encoded(figure, path.suffix[1:].lower()))


def _encoded(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind)
    return content.getvalue()


def name(value: object, longest: int = 18) -> str:
    """A class or layer name that is visible, short and on one line."""
    text = "␣" if value == " " else str(value)
    text = text if text.isprintable() else repr(text)[1:-1]
    return text if len(text) <= longest else f"{text[: longest - 9]}…{text[-8:]}"


def open_axes(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def mosaic(tiles: Array, columns: int) -> Array:
    """(tiles, height, width) as one array, row by row, with lines of NaN in between."""
    count, height, width = tiles.shape
    rows, gap = math.ceil(count / columns), math.ceil(height / 14)
    framed = np.full((rows * columns, height + gap, width + gap), np.nan, np.float32)
    framed[:count, :height, :width] = tiles
    whole = framed.reshape(rows, columns, height + gap, -1).swapaxes(1, 2)
    return whole.reshape(rows * (height + gap), -1)[:-gap, :-gap]


def signed(values: Array, colours: str = "RdBu_r") -> dict[str, Any]:
    """How `imshow` draws values with zero in the middle: blue below it, and red above."""
    reach = float(np.nanmax(abs(values))) or 1.0
    reach *= 1 if colours == "Greys" else 1.25  # the darkest red and blue look alike
    return {"cmap": colours, "vmin": -reach, "vmax": reach, "interpolation": "nearest"}


def arranged(model: Model, samples: Any) -> tuple[Array, Scaling]:
    """Host samples as (N, *shape), and their scaling."""
    scaling = model.state.scaling or model.scaling_for(samples)
    return arrange(to_host(numeric(samples)), scaling.shape), scaling


def picture(sample: Array, scaling: Scaling, stated: Range | None) -> Array:
    """One (C, H, W) sample as (H, W, 3) in 0..1. Grey pictures get dark ink on white."""
    own = (scaling.low, scaling.high) if isinstance(scaling, Pixels) else None
    low, high = stated or own or (float(sample.min()), float(sample.max()))
    levels = ((sample.astype(float) - low) / ((high - low) or 1)).clip(0, 1)
    colours = levels if len(levels) == 3 else np.repeat(1 - levels.mean(0)[None], 3, axis=0)
    return colours.transpose(1, 2, 0)
