"""Read the characters in a picture.

A line's components are cut into slices, and the network scores each run of slices that could be one
character. The reading is the Viterbi path through the line: a character costs minus the log of
its confidence, and more if its size and place do not suit it.
"""

import math
from collections.abc import Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image

from gpunet.backend.base import Array
from gpunet.ensemble import Ensemble
from gpunet.errors import LimitError, SettingError
from gpunet.inference.rejection import REJECT_BELOW
from gpunet.layers.settings import number
from gpunet.model import Model
from gpunet.pictures import lines, segmentation, signs
from gpunet.pictures.alphabet import Alphabet
from gpunet.pictures.predicting import first
from gpunet.preprocessing import components, drawing
from gpunet.preprocessing.components import Component, join
from gpunet.preprocessing.image_files import open_pages
from gpunet.preprocessing.preparation import in_units, picture_shape, style_of

UNREADABLE = "?"
_PIXELS = 3_200_000
_MOST_SLICES = 10  # in one character


class Character(NamedTuple):
    label: Any
    confidence: float
    component: Component


class _Run(NamedTuple):
    """The slices from `start` up to `stop`, as one component."""

    start: int
    stop: int
    component: Component
    price: float
    """Of the cut before it, and of the gaps within it."""


def read(
    model: Model | Ensemble, path: str | PathLike[str], *, reject_below: float = REJECT_BELOW
) -> str:
    """The text on all pages of a file, in the model's own classes, with spaces and line breaks.

    A character whose confidence is below `reject_below` is written as "?", and so is a sign that
    the model has no class for, such as a minus or a decimal point among digits.
    """
    reject_below = number("reject_below", reject_below, 0, 1)
    reader = Reader(model)
    texts = (_page(reader, page, path, reject_below) for page in open_pages(path, side=1024))
    return "\n".join(text for text in texts if text)


def _page(reader: "Reader", page: Image, path: object, reject_below: float) -> str:
    found = components.find(page, _PIXELS)
    if len(found) >= components.MAX_COMPONENTS:
        raise LimitError(
            f"{path} reaches the limit of {components.MAX_COMPONENTS:,} connected components. "
            "Crop it to the writing."
        )
    texts = (_spelt(reader.with_signs(line), reject_below) for line in lines.split(found))
    return "\n".join(text for text in texts if text)


class Reader:
    """Turns a line's components into characters."""

    def __init__(self, model: Model | Ensemble) -> None:
        self._judge, self._model = model.judge, first(model)
        style = style_of(self._model.state.preparation)
        if style is None or model.classes is None:
            raise SettingError(
                "Reading needs a classifier of pen strokes, and this model is not one. "
                "Use predict, or train with --prepare strokes."
            )
        self._shape = picture_shape(self._model.state)
        self._style, self._classes = style, model.classes
        self._alphabet = Alphabet([str(name) for name in self._classes])

    def with_signs(self, line: Sequence[Component]) -> list[Character]:
        """The line's characters and, labelled None, the signs that the model has no class for."""
        unknown = [] if self._alphabet.punctuated else signs.points(line)
        rest = [component for component in line if component not in unknown]
        if not (characters := self.line(rest)):
            return []
        unknown += signs.unread(rest, [character.component for character in characters])
        for component in lines.stacked(unknown, lines.usual_height(line)):
            before = sum(
                c.component.left + c.component.right < component.left + component.right
                for c in characters
            )
            characters.insert(before, Character(None, 0.0, component))
        return characters

    def line(self, line: Sequence[Component]) -> list[Character]:
        """From left to right."""
        line = line if self._alphabet.punctuated else _without_dirt(line)
        if not line:
            return []
        line = lines.stacked(line, lines.usual_height(line))
        height = lines.usual_height(line)
        if (whole := join(line[:12])).width < 1.3 * whole.height:  # perhaps one, in pieces
            height = max(height, 0.9 * whole.height)
        slices = self._slices(line, height)
        runs = _runs(slices, height)
        confidence, doubt = self._scores([run.component for run in runs])
        omissions = [self._omission(component, price, height) for component, price in slices]
        # A run pays by its breadth, or one bad character would be cheaper than two fair ones.
        breadths = np.array([[max(run.component.width / height / 0.7, 0.6)] for run in runs])
        readings = []
        for misfit in self._alphabet.misfits([run.component for run in runs], line, height):
            costs = (doubt + misfit) * breadths
            readings.append((*_viterbi(runs, costs.min(1), omissions), costs.argmin(1)))
        _, chosen, winners = min(readings, key=lambda reading: reading[0])
        # Look-alikes such as o and O share their confidence, and the line has told them apart.
        sure = confidence.sum(1) if self._alphabet.placed else confidence[range(len(runs)), winners]
        return [
            Character(self._classes[winners[i]], float(sure[i]), runs[i].component) for i in chosen
        ]

    def _slices(self, line: Sequence[Component], height: float) -> list[tuple[Component, float]]:
        slices = []
        for component, sure in zip(line, self._scores(line)[0].max(1), strict=True):
            broad = (0.5 if sure < 0.95 else 0.8) * height < component.width < 40 * height
            cuttable = broad and component.height > 0.5 * height
            slices += (
                segmentation.cut(component, self._model, self._style)
                if cuttable
                else [(component, 0.0)]
            )
        return slices

    def _scores(self, found: Sequence[Component]) -> tuple[Array, Array]:
        """The confidence in each class and what it costs, as (components, classes)."""
        drawn = np.stack(
            [drawing.draw(component.ink, self._shape, self._style) for component in found]
        )
        samples, network = in_units(drawn, self._model.state.scaling), self._model.network
        probabilities, confidence = np.concatenate(list(self._judge(samples, None)), axis=1)
        doubt = -np.log(probabilities + 1e-4) - np.log(confidence.sum(1, keepdims=True) + 0.01)
        if network.gives_distances:  # half a digit may win clearly, yet lie far from any centre
            nearest = self._model.outputs(samples).min(1, keepdims=True)
            doubt += 20 * nearest / math.prod(network.stages[-1].input)
        return confidence, doubt

    def _omission(self, component: Component, price: float, height: float) -> float:
        """The cost of leaving a slice out, as dirt."""
        share = min(component.size / height, 1)
        least = 8 + 8 * share if self._alphabet.punctuated else 3 * share
        return least + 25 * (component.height / height) ** 2 + (6 if price else 0)


def _without_dirt(line: Sequence[Component]) -> list[Component]:
    """Leave out the dots and crumbs that are no part of a stroke."""
    height = lines.usual_height(line)
    boxes = lines.boxes_of([component for component in line if component.size >= 0.15 * height])
    near = (
        np.maximum(*lines.gaps_to(component, boxes)).min() <= 0.03 * height for component in line
    )
    return [
        component
        for component, close in zip(line, near, strict=True)
        if close and not component.stray
    ]


def _runs(slices: Sequence[tuple[Component, float]], height: float) -> list[_Run]:
    runs = []
    for start, (component, price) in enumerate(slices):
        runs.append(_Run(start, start + 1, component, price))
        for stop, (more, cut) in enumerate(slices[start + 1 : start + _MOST_SLICES], start + 2):
            gap = max(component.gaps(more)[1], 0) / height
            if not cut and min(component.height, more.height) > 0.6 * height:
                price += 1.5  # two tall components that do not touch are seldom one character
            component, price = join([component, more]), price + 12 * gap
            if gap > 0.3 or component.width > 1.8 * height:
                break
            runs.append(_Run(start, stop, component, price))
    return runs


def _viterbi(
    runs: Sequence[_Run], costs: Array, omissions: Sequence[float]
) -> tuple[float, list[int]]:
    """The least total cost of covering all slices, and the runs that do it."""
    ending: list[list[int]] = [[] for _ in omissions]
    for i, run in enumerate(runs):
        ending[run.stop - 1].append(i)
    best: list[tuple[float, list[int]]] = [(0.0, [])]
    for omission, candidates in zip(omissions, ending, strict=True):
        ways = [(best[-1][0] + omission, best[-1][1])]
        for i in candidates:
            total, chosen = best[runs[i].start]
            ways.append((total + runs[i].price + costs[i], [*chosen, i]))
        best.append(min(ways))
    return best[-1]


def _spelt(characters: Sequence[Character], reject_below: float) -> str:
    """The line as text, with a space at each gap that is much wider than its usual one."""
    if not characters:
        return ""
    found = [character.component for character in characters]
    height = lines.usual_height(found)
    digits = np.array([c.label is None or str(c.label).isdigit() for c in characters])
    left, right = np.array([(component.left, component.right) for component in found]).T / height
    slack = np.maximum(np.where(digits, 0.5, 0.2) - (right - left), 0) / 2  # a 1 needs its room
    gaps = (left - slack)[1:] - (right + slack)[:-1]
    usual = max(float(np.quantile(gaps, 0.4, method="lower")), 0) if len(gaps) else 0
    widest = np.minimum(1.5 * usual + (0.45 if digits.all() else 0.2), 1.5)
    names = (
        UNREADABLE if c.label is None or c.confidence < reject_below else str(c.label)
        for c in characters
    )
    spaces = [False, *(gaps > widest)]
    return "".join(" " * int(space) + name for space, name in zip(spaces, names, strict=True))
