"""Sort a page's marks into lines, and measure where a character sits in its line."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpunet.backend.base import Array
from gpunet.pictures.marks import Mark, join

X_HEIGHT = 0.73
EXTENTS = {
    character: extent
    for characters, extent in {
        "acemnorsuvwxz": (X_HEIGHT, 0),
        "bdfhikl": (1.04, 0),
        "gpqy": (X_HEIGHT, -0.28),
        "t": (0.93, 0),
        "j()[]{}|": (1.04, -0.25),
        "JQ/\\": (1, -0.1),
        "$@": (1.02, -0.15),
        ".": (0.16, 0),
        ",": (0.16, -0.18),
        ":": (0.7, 0),
        ";": (0.7, -0.18),
        "'\"": (1, 0.63),
        "`": (1.06, 0.83),
        "^*": (1, 0.52),
        "-~": (0.46, 0.32),
        "_": (-0.18, -0.26),
        "=": (0.62, 0.22),
        "+<>": (0.8, 0.06),
    }.items()
    for character in characters
}
"""(top, bottom) above the baseline, in heights of a capital. Other characters span (1, 0)."""


class Guide(NamedTuple):
    """A line's baseline, y = base + slope * x, and the height of its capitals."""

    base: float
    slope: float
    unit: float

    def extents(self, marks: Sequence[Mark]) -> Array:
        """(marks, 2), as in `EXTENTS`."""
        top, bottom, left, right = _boxes(marks)
        baseline = self.base + self.slope * (left + right) / 2
        return np.c_[baseline - top, baseline - bottom] / self.unit


def guides(line: Sequence[Mark]) -> list[Guide]:
    """The ways to take a line: with or without capitals, and with few or many descenders."""
    height = usual_height(line)
    top, bottom, left, right = _boxes([mark for mark in line if mark.height >= 0.5 * height])
    x, half = (left + right) / 2, len(top) // 2
    runs, rises = x[half : 2 * half] - x[:half], bottom[half : 2 * half] - bottom[:half]
    slope = float(np.median(rises / np.maximum(runs, 1))) if half >= 3 else 0.0
    return [
        Guide(base, slope, max(float(np.quantile(base + slope * x - top, 0.9)), 1) / tallest)
        for base in np.quantile(bottom - slope * x, (0.5, 0.15)).tolist()
        for tallest in (1.02, X_HEIGHT)
    ]


def usual_height(marks: Sequence[Mark]) -> float:
    """The height of a whole character. Specks count for little, and so does one long line."""
    heights = np.sort([mark.height for mark in marks])
    weights = np.cumsum(heights)
    return float(heights[np.searchsorted(weights, 0.65 * weights[-1])])


def split(marks: Sequence[Mark]) -> list[list[Mark]]:
    """Lines from top to bottom, each from left to right. They may slope and wander."""
    if not (strokes := [mark for mark in marks if not mark.stray]):
        return []
    inner = [mark for mark in strokes if not mark.at_edge]
    height = usual_height(inner if 2 * len(inner) > len(strokes) else strokes)
    tall = [mark for mark in strokes if 0.4 * height <= mark.height <= 3 * height]
    numbers = _chains(tall, height)
    lines: dict[int, list[Mark]] = {}
    for mark, number in zip(tall, numbers, strict=True):
        lines.setdefault(number, []).append(mark)
    boxes = _boxes(tall)
    for mark in marks:
        if mark.height < 0.4 * height or mark.stray:
            down, across = _gaps(mark, boxes)
            distance = 3 * np.maximum(down, 0) + np.maximum(across, 0)
            if distance.min() < 2.5 * height:
                lines[numbers[distance.argmin()]].append(mark)
    ordered = sorted(lines.values(), key=lambda line: np.median(_boxes(line)[:2]))
    return [sorted(line, key=lambda mark: mark.left + mark.right) for line in _mended(ordered)]


def _chains(marks: Sequence[Mark], height: float) -> Array:
    """A line number for each mark: it shares a line with its nearest level neighbours."""
    boxes, numbers = _boxes(marks), np.arange(len(marks))
    middles, heights = boxes[2] + boxes[3], boxes[1] - boxes[0]
    nearest: dict[tuple[int, int], tuple[int, float]] = {}
    for i, mark in enumerate(marks):
        down, across = _gaps(mark, boxes)
        level = -down > 0.4 * np.minimum(heights, mark.height)
        level[i] = False
        for side in (-1, 1):
            room = np.where(level & (side * (middles - middles[i]) >= 0), across, np.inf)
            nearest[i, side] = int(room.argmin()), room.min()
    for (i, side), (j, gap) in nearest.items():
        if gap < 1.5 * height or (gap < np.inf and nearest[j, -side][0] == i):
            numbers[numbers == numbers[j]] = numbers[i]
    return numbers


def _mended(lines: list[list[Mark]]) -> list[list[Mark]]:
    """The halves of one broken character are not two lines."""
    mended = lines[:1]
    for line in lines[1:]:
        if max(len(line), len(mended[-1])) <= 3:
            above, below = join(mended[-1]), join(line)
            down, across = above.gaps(below)
            span = below.bottom - above.top
            if across < 0 and down < 0.1 * span and max(above.width, below.width) < span:
                line = mended.pop() + line
        mended.append(line)
    return mended


def _boxes(marks: Sequence[Mark]) -> Array:
    return np.array([(mark.top, mark.bottom, mark.left, mark.right) for mark in marks]).T


def _gaps(mark: Mark, boxes: Array) -> tuple[Array, Array]:
    """`Mark.gaps`, to many boxes at once."""
    top, bottom, left, right = boxes
    down = np.maximum(top, mark.top) - np.minimum(bottom, mark.bottom)
    return down, np.maximum(left, mark.left) - np.minimum(right, mark.right)
