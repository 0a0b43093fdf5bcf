"""Sort a page's marks into lines."""

from collections.abc import Sequence

import numpy as np

from gpunet.backend.base import Array
from gpunet.pictures.marks import Mark, join


def usual_height(marks: Sequence[Mark]) -> float:
    """The height of a whole character. Specks count for little, and so does one long line."""
    heights = np.sort([mark.height for mark in marks])
    weights = np.cumsum(heights)
    return float(heights[np.searchsorted(weights, 0.65 * weights[-1])])


def split(marks: Sequence[Mark]) -> list[list[Mark]]:
    """Lines from top to bottom, each from left to right. They may slope and wander."""
    if not (strokes := [mark for mark in marks if not mark.stray and not _texture(mark)]):
        return []
    inner = [mark for mark in strokes if not mark.at_edge]
    height = usual_height(inner if 2 * len(inner) > len(strokes) else strokes)
    tall = [mark for mark in strokes if 0.4 * height <= mark.height <= 3 * height]
    numbers = _chains(tall, height)
    lines: dict[int, list[Mark]] = {}
    for mark, number in zip(tall, numbers, strict=True):
        lines.setdefault(number, []).append(mark)
    boxes = boxes_of(tall)
    for mark in marks:
        if mark.height < 0.4 * height or mark.stray:
            down, across = gaps_to(mark, boxes)
            distance = 3 * np.maximum(down, 0) + np.maximum(across, 0)
            if distance.min() < 2.5 * height:
                lines[numbers[distance.argmin()]].append(mark)
    # What lies only at the picture's edge is the table, or a line that the crop cuts off.
    clear = [line for line in lines.values() if not all(mark.at_edge for mark in line)]
    ordered = sorted(clear or lines.values(), key=lambda line: np.median(boxes_of(line)[:2]))
    return [sorted(line, key=lambda mark: mark.left + mark.right) for line in _mended(ordered)]


def _texture(mark: Mark) -> bool:
    """Whether a mark has far more strokes than a character or a joined-up word."""
    return mark.length > 12 * mark.size


def _chains(marks: Sequence[Mark], height: float) -> Array:
    """A line number for each mark: it shares a line with its nearest level neighbours."""
    boxes, numbers = boxes_of(marks), np.arange(len(marks))
    middles, heights = boxes[2] + boxes[3], boxes[1] - boxes[0]
    nearest: dict[tuple[int, int], tuple[int, float]] = {}
    for i, mark in enumerate(marks):
        down, across = gaps_to(mark, boxes)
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
            if max(across, down) < 0.1 * span and max(above.width, below.width) < 1.3 * span:
                line = mended.pop() + line
        mended.append(line)
    return mended


def stacked(line: Sequence[Mark], height: float) -> list[Mark]:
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


def boxes_of(marks: Sequence[Mark]) -> Array:
    return np.array([(mark.top, mark.bottom, mark.left, mark.right) for mark in marks]).T


def gaps_to(mark: Mark, boxes: Array) -> tuple[Array, Array]:
    """`Mark.gaps`, to many boxes at once."""
    top, bottom, left, right = boxes
    down = np.maximum(top, mark.top) - np.minimum(bottom, mark.bottom)
    return down, np.maximum(left, mark.left) - np.minimum(right, mark.right)
