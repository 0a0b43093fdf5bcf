"""What all plots share."""

import io
import math
import threading
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from gpunet.backend.base import Array, to_host
from gpunet.core.samples import arrange, is_frame, numeric
from gpunet.core.scaling import Pixels, Range, Scaling
from gpunet.display import notebook
from gpunet.errors import SettingError, WriteError
from gpunet.inference.prediction import features_of
from gpunet.io import storage
from gpunet.model import Model

_DPI = 110
FORMATS = (".png", ".svg", ".pdf")
BLUE, RED, GREY = "#2166ac", "#b2182b", "#b0b0b0"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""For any text that holds a user's name: $x$ is not a formula."""


class Plot(Figure):
    """A figure that a notebook shows once, with any backend."""

    def _repr_png_(self) -> bytes:
        return _encoded(self, "png")

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """IPython is showing it, so the inline backend must not do so again at the cell's end."""
        if "inline" in pyplot.get_backend():
            pyplot.close(self)
        return {}


def figure(width: float, height: float) -> Figure:
    """One of pyplot's figures, so that a notebook and `plt.show()` find it. Its windows belong to
    the main thread: in any other, such as a web server's, the figure stands alone."""
    layout = ConstrainedLayoutEngine(h_pad=0.06, w_pad=0.06)
    if threading.current_thread() is not threading.main_thread():
        return Plot((width, height), _DPI, layout=layout)
    return pyplot.figure(figsize=(width, height), dpi=_DPI, layout=layout, FigureClass=Plot)


def panel(ax: Axes | None, width: float, height: float) -> Axes:
    """The user's axes, or else those of a new figure of this size."""
    if ax is not None and not isinstance(ax, Axes):
        raise SettingError(f"ax must be one Matplotlib Axes, not {type(ax).__name__}.")
    return ax or figure(width, height).subplots()


def figure_of(axes: Axes) -> Figure:
    return axes.figure.figure  # through a subfigure, if there is one


def save(figure: Figure, path: str | PathLike[str]) -> None:
    """Write a .png, .svg or .pdf file, whole or not at all.

    Outside a notebook, pyplot then lets go of a plot, so that a loop of them keeps no memory.
    """
    path = Path(path)
    if path.suffix.lower() not in FORMATS:
        raise WriteError(f"Cannot write {path}: a plot's name must end in {', '.join(FORMATS)}.")
    storage.write_output(path, _encoded(figure, path.suffix[1:].lower()))
    if isinstance(figure, Plot) and not notebook():
        pyplot.close(figure)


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
    samples = features_of(model.state, samples) if is_frame(samples) else samples
    scaling = model.state.scaling or model.scaling_for(samples)
    return arrange(to_host(numeric(samples)), scaling.shape), scaling


def picture(sample: Array, scaling: Scaling, stated: Range | None) -> Array:
    """One (C, H, W) sample as (H, W, 3) in 0..1. Grey pictures get dark ink on white."""
    own = (scaling.low, scaling.high) if isinstance(scaling, Pixels) else None
    low, high = stated or own or (float(sample.min()), float(sample.max()))
    levels = ((sample.astype(float) - low) / ((high - low) or 1)).clip(0, 1)
    colours = levels if len(levels) == 3 else np.repeat(1 - levels.mean(0)[None], 3, axis=0)
    return colours.transpose(1, 2, 0)
