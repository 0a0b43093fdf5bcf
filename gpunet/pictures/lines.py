"""Sort a page's components into lines."""

from collections.abc import Sequence

import numpy as np

from gpunet.backend.base import Array
from gpunet.preprocessing.components import Component, join


def usual_height(components: Sequence[Component]) -> float:
    """The height of a whole character. Specks count for little, and so does one long line."""
    heights = np.sort([component.height for component in components])
    weights = np.cumsum(heights)
    return float(heights[np.searchsorted(weights, 0.65 * weights[-1])])


def split(components: Sequence[Component]) -> list[list[Component]]:
    """Lines from top to bottom, each from left to right. They may slope and wander."""
    if not (
        strokes := [
            component for component in components if not component.stray and not _texture(component)
        ]
    ):
        return []
    inner = [component for component in strokes if not component.at_edge]
    height = usual_height(inner if 2 * len(inner) > len(strokes) else strokes)
    tall = [component for component in strokes if 0.4 * height <= component.height <= 3 * height]
    numbers = _chains(tall, height)
    lines: dict[int, list[Component]] = {}
    for component, number in zip(tall, numbers, strict=True):
        lines.setdefault(number, []).append(component)
    boxes = boxes_of(tall)
    for component in components:
        if component.height < 0.4 * height or component.stray:
            down, across = gaps_to(component, boxes)
            distance = 3 * np.maximum(down, 0) + np.maximum(across, 0)
            if distance.min() < 2.5 * height:
                lines[numbers[distance.argmin()]].append(component)
    # What lies only at the picture's edge is the table, or a line that the crop cuts off.
    clear = [line for line in lines.values() if not all(component.at_edge for component in line)]
    ordered = sorted(clear or lines.values(), key=lambda line: np.median(boxes_of(line)[:2]))
    return [
        sorted(line, key=lambda component: component.left + component.right)
        for line in _mended(ordered)
    ]


def _texture(component: Component) -> bool:
    """Whether a component has far more strokes than a character or a joined-up word."""
    return component.length > 12 * component.size


def _chains(components: Sequence[Component], height: float) -> Array:
    """A line number for each component: it shares a line with its nearest level neighbours."""
    boxes, numbers = boxes_of(components), np.arange(len(components))
    middles, heights = boxes[2] + boxes[3], boxes[1] - boxes[0]
    nearest: dict[tuple[int, int], tuple[int, float]] = {}
    for i, component in enumerate(components):
        down, across = gaps_to(component, boxes)
        level = -down > 0.4 * np.minimum(heights, component.height)
        level[i] = False
        for side in (-1, 1):
            room = np.where(level & (side * (middles - middles[i]) >= 0), across, np.inf)
            nearest[i, side] = int(room.argmin()), room.min()
    for (i, side), (j, gap) in nearest.items():
        if gap < 1.5 * height or (gap < np.inf and nearest[j, -side][0] == i):
            numbers[numbers == numbers[j]] = numbers[i]
    return numbers


def _mended(lines: list[list[Component]]) -> list[list[Component]]:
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


def stacked(line: Sequence[Component], height: float) -> list[Component]:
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


def boxes_of(components: Sequence[Component]) -> Array:
    return np.array(
        [
            (component.top, component.bottom, component.left, component.right)
            for component in components
        ]
    ).T


def gaps_to(component: Component, boxes: Array) -> tuple[Array, Array]:
    """`Component.gaps`, to many boxes at once."""
    top, bottom, left, right = boxes
    down = np.maximum(top, component.top) - np.minimum(bottom, component.bottom)
    return down, np.maximum(left, component.left) - np.minimum(right, component.right)
