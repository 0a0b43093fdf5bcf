"""Tell signs that a model has no class for, such as a minus or a decimal point, from dirt."""

from collections.abc import Sequence

import numpy as np

from gpunet.pictures import lines
from gpunet.pictures.marks import Mark, join


def points(line: Sequence[Mark]) -> list[Mark]:
    """The decimal points, commas and colons: dots of the pen's width, at a character's foot.

    They are sought before reading, which would join them to a digit. A full stop at the end of the
    line changes no number, and is left to be dirt.
    """
    height = lines.usual_height(line)
    strokes = [mark for mark in line if mark.height >= 0.45 * height or mark.width >= 0.3 * height]
    pen, boxes = _pen(strokes), lines.boxes_of(strokes)
    top, bottom, left, right = boxes
    dots = [mark for mark in line if mark not in strokes and mark.pen >= 0.4 * pen]

    def at_foot(dot: Mark) -> bool:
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


def unread(line: Sequence[Mark], read: Sequence[Mark]) -> list[Mark]:
    """The strokes that stand level with the characters `read`, but are part of none."""
    height, boxes, pen = lines.usual_height(read), lines.boxes_of(read), _pen(read)
    top, bottom, left, right = boxes

    def in_line(mark: Mark) -> bool:
        x, y = (mark.left + mark.right) / 2, (mark.top + mark.bottom) / 2
        across = lines.gaps_to(mark, boxes)[1]
        level = (across < height) & (top < y) & (y < bottom)
        within = (left < x) & (x < right)
        held = any(_holds(read[i], mark) for i in np.flatnonzero(across < 0).tolist())
        return bool(level.any() and not within.any() and not held)

    strokes = (mark for mark in line if max(0.2 * height, 2 * pen) <= mark.size < 2 * height)
    return [
        mark for mark in strokes if mark.pen >= 0.4 * pen and not mark.at_edge and in_line(mark)
    ]


def _pen(marks: Sequence[Mark]) -> float:
    return float(np.median([mark.pen for mark in marks]))


def _holds(whole: Mark, part: Mark) -> bool:
    """Whether some of a mark's ink belongs to another."""
    return bool(join([whole, part]).ink.sum() < whole.ink.sum() + 0.8 * part.ink.sum())
