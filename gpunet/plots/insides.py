"""What is inside a model: its weights, and what each layer makes of one sample."""

import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from gpunet.backend.base import Array
from gpunet.backend.geometry import Shape
from gpunet.codes import BITMAP_SHAPE
from gpunet.core.network import Stage
from gpunet.core.scaling import Range
from gpunet.errors import DataError, SettingError
from gpunet.layers import Dense, Local, Rbf
from gpunet.layers.convolution import Windowed
from gpunet.model import Model
from gpunet.plots import drawing
from gpunet.plots.drawing import GREY, LITERAL, RED, mosaic, name, signed

_MOST_KERNELS, _MOST_UNITS, _MOST_MAPS, _MOST_ANSWERS = 24, 48, 32, 10
_HEIGHT, _GAP, _ANSWERS_WIDTH = 4.2, 0.4, 2.5
"""In inches."""


class Panel(NamedTuple):
    title: str
    image: Array
    style: dict[str, Any]
    width: float
    height: float

    @classmethod
    def fitted(
        cls, title: str, image: Array, style: dict[str, Any], width: float, height: float
    ) -> "Panel":
        """As large as fits, with square pixels unless that would leave only a sliver."""
        rows, columns = image.shape[:2]
        pixel = min(width / columns, height / rows)
        return cls(title, image, style, max(pixel * columns, 0.25), max(pixel * rows, 0.25))

    def draw(self, axes: Axes, left: float, top: float) -> None:
        extent = (left, left + self.width, top + self.height, top)
        axes.imshow(self.image, extent=extent, **self.style)


def kernels(model: Model) -> Figure:
    """Each layer's weights: kernels, a first dense layer's as pictures, and the centres."""
    network, weights = model.network, model.parameters
    sample = model.state.scaling.shape if model.state.scaling else network.input_shape
    panels = []
    for stage in network.stages:
        if drawn := _weights(stage, sample, stage is network.stages[0], weights):
            caption, image, style = drawn
            width = min(8, max(0.2 * image.shape[1], 2))
            panels.append(Panel.fitted(f"{name(stage.name)}: {caption}", image, style, width, 4))
    if not panels:
        raise SettingError("The network has no kernels or centres to draw.")
    figure, axes = _canvas(8.4, 0.35 + sum(panel.height + 0.55 for panel in panels))
    top = 0.0
    for panel in panels:
        axes.text(0.2, top + 0.42, panel.title, size=10, **LITERAL)
        panel.draw(axes, 0.2, top + 0.55)
        top += panel.height + 0.55
    return figure


def _weights(
    stage: Stage, sample: Shape, first: bool, weights: dict[str, Array]
) -> tuple[str, Array, dict[str, Any]] | None:
    """A caption, an image and its style, if the layer has weights worth seeing."""
    layer = stage.layer
    if isinstance(layer, Rbf):
        centres = weights[f"{stage.name}.centres"]
        if layer.code != "bitmap":
            return "centres, a row per class", centres, signed(centres)
        image = mosaic(centres.reshape(-1, *BITMAP_SHAPE), 24)
        return "centres", image, signed(image, "Greys")
    if not isinstance(layer, Windowed | Dense):
        return None
    weight = weights[f"{stage.name}.weight"]
    seen = sample if len(stage.input) == 1 else stage.input
    if isinstance(layer, Windowed):
        sets = layer.full_kernels(stage.input, weight, np.nan)
        _, rows, columns = layer.geometry(stage.input).output
        full = sets[rows // 2 * columns + columns // 2 if isinstance(layer, Local) else 0]
        tiles = full[:_MOST_KERNELS, :_MOST_KERNELS].swapaxes(0, 1)
        image = mosaic(tiles.reshape(-1, *tiles.shape[2:]), tiles.shape[1])
        caption = f"a column per map{_first(tiles.shape[1], len(full))}"
        if len(tiles) > 1:
            caption += f", a row per input map{_first(len(tiles), full.shape[1])}"
        caption += ", at the middle position" * isinstance(layer, Local)
    elif first and len(seen) == 3:
        tiles = weight[:_MOST_UNITS].reshape(-1, *seen).mean(1)
        image = mosaic(tiles, min(len(tiles), 12))
        caption = f"a picture per unit{_first(len(tiles), len(weight))}"
    elif len(sample) == 3:
        return None  # a matrix of noise, beside weights that can be seen as pictures
    else:
        image = weight.T if len(weight) > weight.shape[1] else weight
        across = "column" if len(weight) > weight.shape[1] else "row"
        caption = f"a {across} per unit"
    return caption, image, signed(image)


def _first(shown: int, count: int) -> str:
    return f" (the first {shown} of {count})" if shown < count else ""


def layers(model: Model, sample: Any, *, input_range: Range | None = None) -> Figure:
    """One sample's way through every layer. A layer of 84 units is drawn as 7 x 12."""
    samples, scaling = drawing.arranged(model, sample)
    if len(samples) != 1:
        raise DataError(f"The layers plot follows one sample, not {len(samples):,}.")
    activations = model.activations(samples, input_range=input_range)
    if len(scaling.shape) == 3:
        image = drawing.picture(samples[0], scaling, input_range)
        title, style = _title("input", scaling.shape), {"interpolation": "nearest"}
        panels = [Panel.fitted(title, image, style, 1.5, _HEIGHT)]
    else:
        scaled = scaling.store(samples, input_range).reshape(scaling.shape)
        panels = [_units("input", scaled.astype(float))]
    panels += [_units(layer, values[0]) for layer, values in list(activations.items())[:-1]]

    width = sum(max(panel.width, 0.5) + _GAP for panel in panels) + _ANSWERS_WIDTH + 0.4
    figure, axes = _canvas(width, _HEIGHT + 1.1)
    left = 0.2
    for panel in panels:
        room, top = max(panel.width, 0.5), 0.75 + (_HEIGHT - panel.height) / 2
        _heading(axes, left + room / 2, panel.title)
        panel.draw(axes, left + (room - panel.width) / 2, top)
        if panel.image.ndim == 3:
            axes.add_patch(Rectangle((left, top), room, panel.height, fill=False, color=GREY))
        left += room + _GAP
        axes.text(left - _GAP / 2, 0.75 + _HEIGHT / 2, "→", color="0.5", ha="center", va="center")
    last = model.network.stages[-1]
    _heading(axes, left + _ANSWERS_WIDTH / 2, _title(last.name, last.output))
    _answers(axes, left, model, samples, input_range)
    return figure


def _units(layer: str, values: Array) -> Panel:
    title = _title(layer, values.shape)
    if values.shape == (math.prod(BITMAP_SHAPE),):
        image = values.reshape(BITMAP_SHAPE)
        return Panel.fitted(f"{title} as 7 x 12", image, signed(image, "Greys"), 1.4, _HEIGHT)
    if values.size == len(values):
        columns = math.ceil(math.sqrt(len(values) / 4)) if len(values) > 16 else 1
        image = np.full((math.ceil(len(values) / columns), columns), np.nan)
        image.flat[: values.size] = values.ravel()
        return Panel.fitted(title, image, signed(image), 0.9 if columns > 1 else 0.4, _HEIGHT)
    if values.ndim == 2:
        return Panel(title, values, signed(values), 1.6, min(0.3 * len(values), _HEIGHT))
    maps = values[:_MOST_MAPS]
    columns = math.ceil(len(maps) / 8)
    image, side = mosaic(maps, columns), min(0.13 * math.sqrt(maps.shape[2]), 1.2)
    title += f"\n(the first {len(maps)})" * (len(maps) < len(values))
    return Panel.fitted(title, image, signed(image), side * columns * 1.1, _HEIGHT)


def _answers(axes: Axes, left: float, model: Model, samples: Array, stated: Range | None) -> None:
    """The likeliest classes, each with its centre if that is a bitmap; or the quantities."""
    step, last = _HEIGHT / _MOST_ANSWERS, model.network.stages[-1]
    if model.classes is None:
        values = model.predict(samples, input_range=stated).ravel()
        lines = [f"{value:.4g}" for value in values[:_MOST_ANSWERS]]
        text = "\n".join(lines + ["…"] * (len(values) > len(lines)))
        axes.text(
            left + _ANSWERS_WIDTH / 2, 0.75 + _HEIGHT / 2, text, size=16, ha="center", va="center"
        )
        return
    shares = model.probabilities(samples, input_range=stated)[0]
    shown = np.sort(np.argsort(-shares, kind="stable")[:_MOST_ANSWERS])
    names = [name(model.classes[i], 14) for i in shown]
    bitmaps = isinstance(last.layer, Rbf) and last.layer.code == "bitmap"
    centres = model.parameters[f"{last.name}.centres"] if bitmaps else None
    start = left + 0.3 * bitmaps + 0.15 + 0.085 * max(map(len, names))
    longest = left + _ANSWERS_WIDTH - 0.55 - start
    for row, (i, text) in enumerate(zip(shown, names, strict=True)):
        middle = 0.75 + _HEIGHT / 2 + (row - (len(shown) - 1) / 2) * step
        colour, weight = (RED, "bold") if i == shares.argmax() else ("0.45", "normal")
        if centres is not None:
            centre = centres[i].reshape(BITMAP_SHAPE)
            Panel("", centre, signed(centre, "Greys"), 0.175, 0.3).draw(axes, left, middle - 0.15)
        style = {"va": "center", "color": colour, "weight": weight, **LITERAL}
        axes.text(start - 0.08, middle, text, ha="right", **style)
        axes.barh(middle, longest * shares[i], 0.24, start, color=colour)
        axes.text(start + longest * shares[i] + 0.05, middle, f"{shares[i]:.1%}", size=9, **style)


def _title(layer: str, shape: Shape) -> str:
    sizes = shape[:1] if math.prod(shape) == shape[0] else shape
    return f"{name(layer, 12)}\n{' x '.join(map(str, sizes))}"


def _heading(axes: Axes, middle: float, title: str) -> None:
    layer, _, sizes = title.partition("\n")
    axes.text(middle, 0.3, layer, size=12, weight="bold", ha="center", **LITERAL)
    axes.text(middle, 0.39, sizes, size=8.5, color="0.4", ha="center", va="top")


def _canvas(width: float, height: float) -> tuple[Figure, Axes]:
    """Axes that fill a new figure, with the key to the colours. Their unit is an inch."""
    figure = drawing.figure(width, height)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), autoscale_on=False)
    axes.set_axis_off()
    axes.text(0.2, height - 0.1, "red is positive, blue is negative", size=8, color="0.4")
    return figure, axes
