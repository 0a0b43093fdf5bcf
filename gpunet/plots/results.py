"""How well a model does: its confusion and its worst mistakes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from gpunet.backend.base import Array, to_host
from gpunet.core.scaling import Range
from gpunet.core.targets import Classes, labels_for
from gpunet.errors import LimitError, SettingError
from gpunet.inference import metrics, prediction
from gpunet.model import Model
from gpunet.plots import drawing
from gpunet.plots.drawing import GREY, LITERAL, RED, name, open_axes

MAX_CLASSES = 1000
_COUNTED_CLASSES, _NAMED_CLASSES, _LABELLED = 30, 100, 10
_WORST, _ACROSS = 32, 8


def confusion(
    model: Model,
    samples: Any,
    labels: Any,
    *,
    input_range: Range | None = None,
    ax: Axes | None = None,
) -> Figure:
    """How often each class got each answer; for regression, the answers against the truth."""
    if model.classes is None:
        return _scatter(ax, *_quantities(model, samples, labels, input_range))
    if (count := len(model.classes)) > MAX_CLASSES:
        raise LimitError(
            f"A confusion plot holds {MAX_CLASSES:,} classes, not {count:,}. Plot the mistakes."
        )
    result = model.evaluate(samples, labels, input_range=input_range)
    counts, right = np.array(result["confusion"]), np.eye(count, dtype=bool)
    side = min(max(5, 2 + 0.4 * count), 13)
    axes = drawing.panel(ax, side, side)
    # Mistakes get a scale of their own: beside the diagonal they would all be white.
    for hidden, colours in ((~right, "Blues"), (right, "Reds")):
        part = np.ma.masked_array(counts, hidden | (counts == 0))
        norm = PowerNorm(
            0.6, 0, (5 if count <= _COUNTED_CLASSES else 1.5) * max(1, part.filled(0).max())
        )
        axes.imshow(part, cmap=colours, norm=norm, interpolation="nearest")
    if count <= _COUNTED_CLASSES:
        for true, answer in np.argwhere(counts):
            axes.text(answer, true, str(counts[true, answer]), ha="center", va="center", size=9)
    else:
        commonest = np.argsort(-np.where(right, 0, counts), axis=None, kind="stable")[:_LABELLED]
        for true, answer in zip(*np.divmod(commonest, count), strict=True):
            if true != answer and counts[true, answer]:
                text = f" {name(model.classes[true])} → {name(model.classes[answer])}"
                axes.text(answer + 0.5, true, text, va="center", size=8, color=RED, **LITERAL)
    places = range(0, count, math.ceil(count / _NAMED_CLASSES))
    names, size = [name(model.classes[i]) for i in places], 10 if count <= 40 else 7.5
    crowded = max(map(len, names)) * len(names) > 9 * side
    axes.set_xticks(places, names, size=size, rotation=90 * crowded, **LITERAL)
    axes.set_yticks(places, names, size=size, **LITERAL)
    title = f"{result['test_error']:.2%} error on {result['samples']:,} samples"
    axes.set(xlabel="answer", ylabel="true class", title=title)
    return drawing.figure_of(axes)


def mistakes(
    model: Model,
    samples: Any,
    labels: Any,
    *,
    input_range: Range | None = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Figure:
    """The wrong answers that the model was surest of; for regression, the largest misses.

    Pictures get a panel each. Other samples get bars in one panel, which can be `ax`.
    `names` say where each sample is from; by default they are the positions, such as #12.
    """
    samples, scaling = drawing.arranged(model, samples)
    if ax is not None and len(scaling.shape) == 3:
        raise SettingError("Mistaken pictures take a panel each. Leave out ax=.")
    if model.classes is None:
        truth, answers = _quantities(model, samples, labels, input_range)
        misses = abs(answers - truth)
        badness, wrong, column = misses.max(1), np.arange(len(truth)), misses.argmax(1)
        truth, answers = truth[wrong, column], answers[wrong, column]
        title, measure = f"The largest misses in {len(samples):,} samples", "size of the miss"
    else:
        probabilities = model.probabilities(samples, input_range=input_range)
        truth = Classes(model.classes).encode(labels_for(labels, len(samples)))
        answers, badness = probabilities.argmax(1), probabilities.max(1)
        wrong, measure = np.flatnonzero(truth != answers), "probability of the answer"
        title = f"{len(wrong):,} wrong of {len(samples):,} samples, the surest first"
    worst = wrong[np.argsort(-badness[wrong], kind="stable")[:_WORST]]

    def caption(i: int, longest: int) -> str:
        said = (truth[i], answers[i])
        if model.classes is None:
            return " → ".join(f"{value:.4g}" for value in said)
        return " → ".join(name(model.classes[position], longest) for position in said)

    def origin(i: int, longest: int) -> str:
        """The end of a path tells the most."""
        text = f"#{i}" if names is None else str(names[i])
        return name(text if len(text) <= longest else f"…{text[1 - longest :]}", longest)

    if not len(worst):
        (axes := drawing.panel(ax, 6, 1)).set_axis_off()
        figure = drawing.figure_of(axes)
        (ax.set_title if ax else figure.suptitle)(f"No mistakes in {len(samples):,} samples", y=0.6)
        return figure
    if len(scaling.shape) == 3:
        pictures = [drawing.picture(samples[i], scaling, input_range) for i in worst]
        notes = [origin(i, 16) + (f"  {badness[i]:.0%}" if model.classes else "") for i in worst]
        figure = _gallery(pictures, [caption(i, 14) for i in worst], notes)
    else:
        figure = _bars(
            ax, [f"{origin(i, 24)}:  {caption(i, 18)}" for i in worst], badness[worst], measure
        )
    (ax.set_title if ax else figure.suptitle)(f"{title} (true → answer)")
    return figure


def _gallery(pictures: list[Array], captions: list[str], notes: list[str]) -> Figure:
    rows, wordy = math.ceil(len(pictures) / _ACROSS), max(map(len, captions)) > 15
    figure = drawing.figure(1.15 * _ACROSS, 0.4 + (1.6 if wordy else 1.45) * rows)
    for number, (picture, caption, note) in enumerate(zip(pictures, captions, notes, strict=True)):
        axes = figure.add_subplot(rows, _ACROSS, number + 1, xticks=[], yticks=[])
        axes.imshow(picture, interpolation="nearest")
        axes.set_title(caption.replace(" →", "\n→") if wordy else caption, size=9, **LITERAL)
        axes.set_xlabel(note, size=7, color="0.4", labelpad=2, **LITERAL)
        axes.spines[:].set_color(GREY)
    return figure


def _bars(ax: Axes | None, captions: list[str], lengths: Array, measure: str) -> Figure:
    axes = open_axes(drawing.panel(ax, 8, 1.1 + 0.24 * len(captions)))
    axes.barh(range(len(captions)), lengths, color=RED)
    axes.set_yticks(range(len(captions)), captions, size=9, **LITERAL)
    axes.set(xlabel=measure, ylim=(len(captions) - 0.4, -0.6))
    return drawing.figure_of(axes)


def _quantities(model: Model, samples: Any, labels: Any, stated: Range | None) -> list[Array]:
    """The true values and the answers, both (samples, outputs)."""
    answers = to_host(model.predict(samples, input_range=stated))
    truth = labels_for(labels, len(answers))
    prediction.targets_of(model.state).encode(truth)  # refuses labels of another kind
    return [values.reshape(len(answers), -1) for values in (truth, answers)]


def _scatter(ax: Axes | None, truth: Array, answers: Array) -> Figure:
    axes = open_axes(drawing.panel(ax, 5, 5))
    axes.axline((truth.mean(),) * 2, slope=1, color=GREY, zorder=0)
    axes.plot(truth, answers, ".", alpha=0.6, rasterized=True)
    error = metrics.regression(truth, answers)["test_error"]
    title = f"RMS error {error:.4g} on {len(truth):,} samples"
    axes.set(xlabel="true value", ylabel="answer", title=title)
    axes.set_aspect("equal", "datalim")
    return drawing.figure_of(axes)
