"""Read with a classifier of characters that the line network does not know, such as letters.

A line's connected components are cut into slices, and the classifier scores each run of slices
that could be one character. The reading is the Viterbi path through the line: a character costs
minus the log of its confidence, and more if its size and place do not suit it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL.Image import Image
from scipy import ndimage

from gpunet.backend.base import Array
from gpunet.pictures import lines
from gpunet.pictures.alphabet import Alphabet, usual_height
from gpunet.pictures.detection import Found
from gpunet.pictures.naming import Classifier
from gpunet.pictures.page import Page, check_count, is_frame
from gpunet.preprocessing.components import Component, connected, join

_PIXELS = 3_200_000
_MOST_SLICES = 6  # in one character
_CUT = 2.0  # what it costs to begin a character inside a component


class _Run(NamedTuple):
    """The slices from `start` up to `stop`, as one component."""

    start: int
    stop: int
    component: Component
    price: float
    """Of the cut before it, and of the gaps within it."""


def spell(classifier: Classifier, picture: Image) -> list[list[Found]]:
    """Lines from top to bottom, each from left to right."""
    page = Page(picture, _PIXELS)
    found = connected(page.darkness, page.noise)
    check_count(len(found))
    found = [c for c in found if not is_frame(c.ink > 0.4, c.top, c.left, page.darkness.shape)]
    spelt = (spell_line(line, classifier) for line in _lines(found))
    return [[c._replace(box=c.box * page.scale) for c in line] for line in spelt if line]


def _lines(found: Sequence[Component]) -> list[list[Component]]:
    """Whole characters make the lines. Dots and other small pieces join the nearest."""
    if not (strokes := [each for each in found if not each.stray]):
        return []
    height = usual_height(strokes)
    tall = [each for each in strokes if 0.7 * height <= each.height <= 3 * height]
    boxes = np.array([each.box for each in tall], float)
    groups = lines.group(boxes)
    result, rest = [[tall[i] for i in group] for group in groups], []
    homes = {i: line for group, line in zip(groups, result, strict=True) for i in group}
    for each in found:
        if each.height < 0.7 * height or each.stray:
            gaps = np.maximum(boxes[:, :2], each.box[:2]) - np.minimum(boxes[:, 2:], each.box[2:])
            if (distances := np.maximum(gaps, 0) @ (1, 5)).min() < 2.5 * height:
                homes[int(distances.argmin())].append(each)
            elif each.height >= 0.4 * height:
                rest.append(each)
    if rest:  # in smaller writing
        result = sorted(result + _lines(rest), key=lambda line: np.median([c.top for c in line]))
    return [line for line in result if not all(each.at_edge for each in line)] or result


def spell_line(line: Sequence[Component], classifier: Classifier) -> list[Found]:
    """The characters that the components of one line make."""
    alphabet = Alphabet(classifier.names)
    line = _stacked(line, usual_height(line))
    height = usual_height(line)
    slices = [each for component in line for each in _slices(component, height)]
    runs = _runs(slices, height)
    parts = [run.component for run in runs]
    probabilities, confidence = classifier.judge([classifier.draw(part.ink) for part in parts])
    doubt = -np.log(probabilities + 1e-4) - np.log(confidence.sum(1, keepdims=True) + 0.01)
    # A run pays by its breadth, or one bad character would be cheaper than two fair ones.
    breadths = np.array([[max(part.width / height / 0.7, 0.6)] for part in parts])
    omissions = [  # of a slice, as dirt
        8 * alphabet.punctuated + 25 * (part.size / height) ** 2 + 3 * cut for part, cut in slices
    ]
    readings = []
    for misfit in alphabet.misfits(parts, line, height):
        costs = (doubt + misfit) * breadths
        readings.append((*_viterbi(runs, costs.min(1), omissions), costs.argmin(1)))
    _, chosen, winners = min(readings, key=lambda reading: reading[0])
    # Look-alikes such as o and O share their confidence, and the line has told them apart.
    sure = confidence.sum(1) if alphabet.placed else confidence[range(len(runs)), winners]
    return [
        Found(classifier.names[winners[i]], float(sure[i]), np.array(parts[i].box, float))
        for i in chosen
    ]


def _stacked(line: Sequence[Component], height: float) -> list[Component]:
    """Join the components that lie one above another: an i, a colon, a stroke that skipped."""
    joined: list[Component] = []
    for component in sorted(line, key=lambda component: component.left):
        if joined:
            down, across = component.gaps(last := joined[-1])
            covered = -across > 0.6 * min(component.width, last.width)
            underline = max(component.width, last.width) > 1.5 * height
            if covered and down > -0.4 * height and not underline:
                component = join([joined.pop(), component])
        joined.append(component)
    return sorted(joined, key=lambda component: component.left + component.right)


def _slices(component: Component, height: float) -> list[tuple[Component, float]]:
    """A broad component, cut where it is thin. Each slice has the price of the cut before it."""
    if not (0.8 * height < component.width < 40 * height and component.height > 0.5 * height):
        return [(component, 0.0)]
    reach, columns = round(height / 5) + 1, np.arange(component.width)
    ink = ndimage.gaussian_filter1d(component.ink.sum(0), height / 30) + 1e-4 * columns
    cuts = np.flatnonzero(ink == ndimage.minimum_filter1d(ink, 2 * reach + 1))
    borders = [0, *cuts[(cuts >= reach) & (cuts <= component.width - reach)], component.width]
    parts = (component.only((a <= columns) & (columns < b)) for a, b in pairwise(borders))
    return [(part, _CUT * bool(i)) for i, part in enumerate(filter(None, parts))]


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
