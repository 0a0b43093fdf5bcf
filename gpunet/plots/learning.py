"""Learning curves, of one run or of several."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from gpunet.errors import SettingError
from gpunet.model import Model
from gpunet.plots import drawing
from gpunet.plots.drawing import BLUE, RED, name, open_axes


def curves(
    model: Model | Iterable[Model] | Mapping[Any, Model], *, ax: Axes | Sequence[Axes] | None = None
) -> Figure:
    """The training loss by epoch, and the error on held-out data where that was measured.

    Several models, as a list or as {name: model}, get a line each. `ax` is one Axes, for the loss
    alone, or a pair.
    """
    runs = _named(model)
    scored = [run for run in runs.values() if _points(run, "held_out_error")]
    if len(kinds := {run.classes is not None for run in scored}) > 1:
        raise SettingError("The errors of classifiers and of regressions cannot share a plot.")
    row = _panels(ax, 2 if scored else 1)
    lines = _draw(row[0], list(runs.values()), "loss", "Training loss", BLUE)
    if len(row) == 2:
        shares = False not in kinds
        title = "Held-out error" if shares else "Held-out RMS error"
        _draw(row[1], list(runs.values()), "held_out_error", title, RED, shares)
    if not isinstance(model, Model):
        legend = row[0].legend(lines, [""] * len(lines), frameon=False)
        for text, label in zip(legend.get_texts(), runs, strict=True):
            text.set(text=name(label, 30), **drawing.LITERAL)
    return drawing.figure_of(row[0])


def _named(models: Any) -> Mapping[Any, Model]:
    runs: Mapping[Any, Model] = models
    if not isinstance(models, Mapping):
        listed = models if isinstance(models, Iterable) else [models]
        runs = {f"run {number}": model for number, model in enumerate(listed, 1)}
    if not runs or not all(isinstance(model, Model) for model in runs.values()):
        raise SettingError("curves takes a model, or a list or a dict of models.")
    for label, model in runs.items():
        if not model.history:
            which = f" ({label})" if len(runs) > 1 else ""
            raise SettingError(
                f"The model{which} has no learning curves, since it has not been trained."
            )
    return runs


def _panels(ax: Any, count: int) -> list[Axes]:
    if ax is None:
        figure = drawing.figure(4.8 * count, 3.6)
        return list(figure.subplots(1, count, sharex=True, squeeze=False)[0])
    row = list(np.ravel(ax))
    if len(row) not in (1, 2) or not all(isinstance(axes, Axes) for axes in row):
        raise SettingError("ax must be one Matplotlib Axes, or two: for the loss and the error.")
    return row


def _points(model: Model, key: str) -> dict[int, float]:
    history: Sequence[Mapping[str, Any]] = model.history
    return {epoch["epoch"]: epoch[key] for epoch in history if key in epoch}


def _draw(
    axes: Axes, models: list[Model], key: str, title: str, colour: str, shares: bool = False
) -> list[Line2D]:
    """A line for each model that has such values. One alone gets `colour`, and its last value."""
    lines, taken = [], len(axes.lines)
    for number, model in enumerate(models):
        if points := _points(model, key):
            alone = len(models) == 1 and not taken
            own, marks = colour if alone else f"C{taken + number}", len(points) <= 40
            lines += axes.plot(
                *zip(*points.items(), strict=True), "o-" if marks else "-", c=own, ms=4
            )
            if alone:
                title += f": {points[max(points)]:{'.2%' if shares else '.4g'}}"
    axes.set(xlabel="epoch", title=title)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    values = [float(y) for line in axes.lines for y in np.ravel(line.get_ydata())] or [0.0]
    if not shares and 0 < 30 * min(values) < max(values):
        axes.set_yscale("log")
        axes.autoscale(axis="y")
    elif min(values) >= 0:
        axes.set_ylim(0, 1.08 * max(values) or 1)
    if shares:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    open_axes(axes).grid(axis="y", alpha=0.3)
    return lines
