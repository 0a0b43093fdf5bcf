"""Read the characters in a picture.

A line's marks are cut into slices, and the network scores each run of slices that could be one
character. The reading is the cheapest way through the line: a character costs minus the log of
its confidence, and more if its size and place do not suit it.
"""

from collections.abc import Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from gpunet.backend.base import Array
from gpunet.ensemble import Ensemble
from gpunet.errors import SettingError
from gpunet.model import Model
from gpunet.pictures import cutting, drawing, lines, marks
from gpunet.pictures.files import open_picture
from gpunet.pictures.marks import Mark, join
from gpunet.pictures.predicting import first
from gpunet.pictures.preparation import in_units, picture_shape, style_of
from gpunet.rejection import REJECT_BELOW
from gpunet.settings import number

UNREADABLE = "?"
_PIXELS = 3_200_000
_MOST_SLICES = 9  # in one character
WIDE, WIDEK, GAP, FLOOR = 0.9, 0.25, 12, 1e-4


class Character(NamedTuple):
    label: Any
    confidence: float
    mark: Mark


class _Run(NamedTuple):
    """The slices from `start` up to `stop`, as one mark."""

    start: int
    stop: int
    mark: Mark
    price: float
    """Of the cut before it, and of the gaps within it."""


def read(
    model: Model | Ensemble, path: str | PathLike[str], *, reject_below: float = REJECT_BELOW
) -> str:
    """The text in a picture file, in the model's own classes, with spaces and line breaks.

    A character whose confidence is below `reject_below` is written as "?".
    """
    reject_below = number("reject_below", reject_below, 0, 1)
    reader = Reader(model)
    found = marks.find(open_picture(path, side=1024), _PIXELS)
    texts = (_spelt(reader.line(line), reject_below) for line in lines.split(found))
    return "\n".join(text for text in texts if text)


class Reader:
    def __init__(self, model: Model | Ensemble) -> None:
        self._judge = model.judge
        self._model = first(model)
        self._shape = picture_shape(self._model.record)
        style = style_of(self._model.record.preparation)
        if style is None or model.classes is None:
            raise SettingError(
                "Reading needs a classifier of pen strokes, and this model is not one. "
                "Use predict, or train with --prepare strokes."
            )
        self._style, self._classes = style, model.classes
        names = [str(name) for name in self._classes]
        self._extents = np.array([lines.EXTENTS.get(name, (1, 0)) for name in names], float)
        self._blank = np.array([not name.strip() for name in names])
        self._placed = any(name in lines.EXTENTS for name in names)
        self._punctuated = bool((self._extents[:, 0] - self._extents[:, 1]).min() < 0.5)
        self._widest = np.array([1.5 if name in "mwMW%@" else WIDE for name in names])

    def line(self, line: Sequence[Mark]) -> list[Character]:
        """The characters that a line's marks make, from left to right."""
        line = [mark for mark in line if self._punctuated or not mark.stray]
        if not line:
            return []
        line = _stacked(line, lines.usual_height(line))
        height = lines.usual_height(line)
        slices = self._slices(line, height)
        runs = _runs(slices, height)
        confidence = self._confidence([run.mark for run in runs])
        doubt = -np.log(confidence + FLOOR) + 100 * self._blank
        omissions = [self._omission(mark, price, height) for mark, price in slices]
        readings = []
        for misfit in self._misfits([run.mark for run in runs], line, height):
            costs = doubt + misfit
            readings.append((*_cheapest(runs, costs.min(1), omissions), costs.argmin(1)))
        _, chosen, winners = min(readings, key=lambda reading: reading[0])
        # Look-alikes such as o and O share their confidence, and the line has told them apart.
        sure = confidence.sum(1) if self._placed else confidence.max(1)
        return [Character(self._classes[winners[i]], float(sure[i]), runs[i].mark) for i in chosen]

    def _slices(self, line: Sequence[Mark], height: float) -> list[tuple[Mark, float]]:
        slices = []
        for mark, sure in zip(line, self._confidence(line).max(1), strict=True):
            broad = mark.width > (0.5 if sure < 0.95 else 0.9) * height
            cuttable = broad and mark.height > 0.5 * height and mark.width < 40 * height
            slices += cutting.cut(mark, self._model, self._style) if cuttable else [(mark, 0.0)]
        return slices

    def _confidence(self, found: Sequence[Mark]) -> Array:
        """(marks, classes)"""
        samples = np.stack([drawing.draw(mark.ink, self._shape, self._style) for mark in found])
        verdicts = self._judge(in_units(samples, self._model.record.scaling), None)
        return np.concatenate([confidence for _, confidence in verdicts])

    def _misfits(self, found: Sequence[Mark], line: Sequence[Mark], height: float) -> list[Array]:
        """(marks, classes) for each way to take the line: how badly size and place suit a class."""
        heights, widths = np.array([mark.ink.shape for mark in found]).T[..., None]

        def too_wide(unit: float) -> Array:
            return np.square(
                np.maximum(widths / np.maximum(heights, unit) - self._widest, 0) / WIDEK
            )

        if not self._placed:  # digits and capitals only have to be about as tall as the rest
            return [too_wide(height) + np.square(np.maximum(0.75 - heights / height, 0) / 0.12)]
        return [
            too_wide(guide.unit)
            + 4 * np.log1p(np.square((guide.extents(found)[:, None] - self._extents) / 0.15).sum(2))
            for guide in lines.guides(line)
        ]

    def _omission(self, mark: Mark, price: float, height: float) -> float:
        """The cost of leaving a slice out, as dirt."""
        least = 6.0 if self._punctuated else 3 * min(mark.size / height, 1)
        return least + 20 * (mark.height / height) ** 2 + 3 * price


def _stacked(line: Sequence[Mark], height: float) -> list[Mark]:
    """Join the marks that lie one above another: an i, a colon, a stroke that skipped."""
    joined: list[Mark] = []
    for mark in sorted(line, key=lambda mark: mark.left):
        if joined:
            down, across = mark.gaps(last := joined[-1])
            covered = -across > 0.6 * min(mark.width, last.width)
            underline = max(mark.width, last.width) > 1.5 * height
            if covered and down > -0.4 * height and not underline:
                mark = join([joined.pop(), mark])
        joined.append(mark)
    return sorted(joined, key=lambda mark: mark.left + mark.right)


def _runs(slices: Sequence[tuple[Mark, float]], height: float) -> list[_Run]:
    runs = []
    for start, (mark, price) in enumerate(slices):
        runs.append(_Run(start, start + 1, mark, price))
        for stop, (more, cut) in enumerate(slices[start + 1 : start + _MOST_SLICES], start + 2):
            gap = max(mark.gaps(more)[1], 0) / height
            if not cut and min(mark.height, more.height) > 0.6 * height:
                price += 1.5  # two tall marks that do not touch are seldom one character
            mark, price = join([mark, more]), price + GAP * gap
            if gap > 0.3 or mark.width > 1.8 * height:
                break
            runs.append(_Run(start, stop, mark, price))
    return runs


def _cheapest(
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
    found = [character.mark for character in characters]
    height = lines.usual_height(found)
    digits = np.array([str(character.label).isdigit() for character in characters])
    left, right = np.array([(mark.left, mark.right) for mark in found]).T / height
    slack = np.maximum(np.where(digits, 0.5, 0.2) - (right - left), 0) / 2  # a 1 needs its room
    gaps = (left - slack)[1:] - (right + slack)[:-1]
    usual = max(float(np.quantile(gaps, 0.4, method="lower")), 0) if len(gaps) else 0
    widest = np.minimum(1.5 * usual + (0.45 if digits.all() else 0.2), 1.5)
    names = (str(c.label) if c.confidence >= reject_below else UNREADABLE for c in characters)
    spaces = [False, *(gaps > widest)]
    return "".join(" " * int(space) + name for space, name in zip(spaces, names, strict=True))
