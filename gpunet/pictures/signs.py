"""Tell signs that a model has no class for, such as a minus or a decimal point, from dirt."""

from collections.abc import Sequence

import numpy as np

from gpunet.pictures import lines
from gpunet.preprocessing.components import Component, join


def points(line: Sequence[Component]) -> list[Component]:
    """The decimal points, commas and colons: dots of the pen's width, at a character's foot.

    They are sought before reading, which would join them to a digit. A full stop at the end of the
    line changes no number, and is left to be dirt.
    """
    height = lines.usual_height(line)
    strokes = [
        component
        for component in line
        if component.height >= 0.45 * height or component.width >= 0.3 * height
    ]
    pen, boxes = _pen(strokes), lines.boxes_of(strokes)
    top, bottom, left, right = boxes
    dots = [
        component for component in line if component not in strokes and component.pen >= 0.4 * pen
    ]

    def at_foot(dot: Component) -> bool:
        down, across = lines.gaps_to(dot, boxes)
        offset = (dot.left + dot.right - left - right) / (right - left)  # 1 at a right edge
        beside = (across < height) & (bottom - top >= 0.45 * height)
        level = abs((dot.top + dot.bottom) / 2 - bottom) < 0.25 * height
        crumb = (across < 0) & ((down >= 0) | (abs(offset) < 0.6))  # of the stroke above it
        round_or_tall = dot.width < 1.6 * dot.height
        followed = (beside & (offset < 0)).any()
        return bool((beside & level).any() and followed and round_or_tall and not crumb.any())

    feet = list(filter(at_foot, dots))
    return [dot for dot in dots if any(dot.gaps(foot)[1] < 0 for foot in feet)]


def unread(line: Sequence[Component], read: Sequence[Component]) -> list[Component]:
    """The strokes that stand level with the characters `read`, but are part of none."""
    height, boxes, pen = lines.usual_height(read), lines.boxes_of(read), _pen(read)
    top, bottom, left, right = boxes

    def in_line(component: Component) -> bool:
        x, y = (component.left + component.right) / 2, (component.top + component.bottom) / 2
        across = lines.gaps_to(component, boxes)[1]
        level = (across < height) & (top < y) & (y < bottom)
        within = (left < x) & (x < right)
        held = any(_holds(read[i], component) for i in np.flatnonzero(across < 0).tolist())
        return bool(level.any() and not within.any() and not held)

    strokes = (
        component for component in line if max(0.2 * height, 2 * pen) <= component.size < 2 * height
    )
    return [
        component
        for component in strokes
        if component.pen >= 0.4 * pen and not component.at_edge and in_line(component)
    ]


def _pen(components: Sequence[Component]) -> float:
    return float(np.median([component.pen for component in components]))


def _holds(whole: Component, part: Component) -> bool:
    """Whether some of a component's ink belongs to another."""
    return bool(join([whole, part]).ink.sum() < whole.ink.sum() + 0.8 * part.ink.sum())
