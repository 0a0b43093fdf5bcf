"""Sort boxes into lines, and cut a line out of its page, level and at the network's size.

Boxes are rows of (left, top, right, bottom).
"""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

from gpunet.backend.base import Array
from gpunet.reader import HEIGHT, TEXT_HEIGHT

_BLOCK = 128  # boxes that are compared with all others at once


def centres(boxes: Array) -> Array:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sizes(boxes: Array) -> Array:
    """(width, height) of each box."""
    return boxes[..., 2:] - boxes[..., :2]


def overlaps(boxes: Array) -> list[list[int]]:
    """For each box, the others that have over half of the smaller one's area in common with it."""
    result: list[list[int]] = [[] for _ in boxes]
    order, areas = np.argsort(boxes[:, 1]), sizes(boxes).prod(1)
    for start in range(0, len(boxes), _BLOCK):
        some = order[start : start + _BLOCK]
        near = np.flatnonzero(
            (boxes[:, 3] > boxes[some[0], 1]) & (boxes[:, 1] < boxes[some, 3].max())
        )
        a, b = boxes[some].T[..., None], boxes[near].T[:, None]
        common = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod(0)
        rows, columns = np.nonzero(2 * common > np.minimum(areas[some, None], areas[near]))
        for i, j in zip(some[rows].tolist(), near[columns].tolist(), strict=True):
            result[i] += [j] * (i != j)
    return result


def group(boxes: Array, reach: float = math.inf) -> list[list[int]]:
    """Which boxes make a line: lines from top to bottom, each from left to right.

    Two boxes follow each other if they are level, alike in height, and each other's nearest.
    No gap in a line is more than `reach` times as wide as its characters are high.
    """
    if not len(boxes):
        return []
    close = _links(boxes, 0, 2)
    across, down = centres(boxes[list(close.values())] - boxes[list(close)]).T
    slope = float(np.median(down / across)) if len(close) > 3 else 0.0
    following = _links(boxes, slope, reach)
    lines = [[first] for first in sorted(set(range(len(boxes))) - set(following.values()))]
    for line in lines:
        while line[-1] in following:
            line.append(following[line[-1]])
    levels = centres(boxes) @ (-slope, 1)
    lines.sort(key=lambda line: levels[line].mean())
    if reach < math.inf:
        return lines
    whole, heights = lines[:1], sizes(boxes)[:, 1]
    for line in lines[1:]:  # a speck may have broken a line in two
        low, high = sorted(np.median(heights[each]) for each in (whole[-1], line))
        if levels[line].mean() - levels[whole[-1]].mean() < 0.5 * low and high < 2 * low:
            line = sorted(whole.pop() + line, key=lambda i: boxes[i, 0] + boxes[i, 2])
        whole.append(line)
    return whole


def _links(boxes: Array, slope: float, reach: float) -> dict[int, int]:
    """For each box, the one that follows it on a page whose lines have this slope."""
    boxes = boxes.astype(np.float32)
    x, y, height = (
        centres(boxes)[:, 0],
        centres(boxes) @ (-slope, 1),
        sizes(boxes)[:, 1],
    )
    order, pairs = np.argsort(y), []
    for start in range(0, len(boxes), _BLOCK):
        left = order[start : start + _BLOCK, None]
        span = height[left].max()
        right = np.flatnonzero((y > y[left[0]] - span) & (y < y[left[-1]] + span))
        low, high = np.minimum(height[left], height[right]), np.maximum(height[left], height[right])
        gap, rise = boxes[right, 0] - boxes[left, 2], abs(y[right] - y[left])
        fit = (x[right] > x[left]) & (rise < 0.3 * (low + high)) & (high < 2.2 * low)
        i, j = np.nonzero(fit & (gap < reach * high) & (gap > -0.7 * high))
        pairs.append(np.c_[left[i, 0], right[j], (x[right] - x[left] + rise)[i, j]])
    every = np.concatenate(pairs)
    following: dict[int, int] = {}
    taken = set()
    for i, j in every[every[:, 2].argsort()][: 8 * len(boxes), :2].astype(int).tolist():
        if i not in following and j not in taken:
            following[i] = j
            taken.add(j)
    return following


class Strip:
    """A band of the page that follows a line's slope and wandering.

    The boxes' usual height becomes `text_height` of its `HEIGHT` rows. It goes on for `margin`
    such heights beyond the first and the last box.
    """

    def __init__(
        self, boxes: Array, margin: float, text_height: float = TEXT_HEIGHT, stretch: float = 1
    ) -> None:
        self.height = float(np.quantile(sizes(boxes)[:, 1], 0.6))
        self._scale = self.height / text_height
        self._step = self._scale / stretch
        self._origin = centres(boxes).mean(0)
        x, y = (centres(boxes) - self._origin).T
        slope = x @ y / (x @ x + self.height**2)  # a short line shows little of its slope
        self._axes = np.array([[1, slope], [-slope, 1]]) / math.hypot(1, slope)
        along, off = self._axes @ [x, y]
        near = np.exp(-np.square((along[:, None] - along) / self.height) / 2)
        self._wander = along, near @ off / near.sum(1)
        half = sizes(boxes)[:, 0] / 2 + margin * self.height
        self._start = (along - half).min()
        self._width = math.ceil(((along + half).max() - self._start) / self._step)

    def _on_page(self, columns: Array, rows: Array) -> tuple[Array, Array]:
        along = self._start + columns * self._step
        off = (rows - HEIGHT / 2) * self._scale + np.interp(along, *self._wander)
        x, y = self._origin[:, None] + np.outer(self._axes[0], along)
        return x + off * self._axes[1, 0], y + off * self._axes[1, 1]

    def boxes_on_page(self, boxes: Array) -> Array:
        middles, half = np.stack(self._on_page(*centres(boxes).T), 1), sizes(boxes) / 2
        half = half * (self._step, self._scale)
        return np.c_[middles - half, middles + half]

    def cut(self, page: Image.Image) -> Array:
        """(HEIGHT, width) in grey. Beyond the page's edges there is more paper."""
        x, y = self._on_page(np.arange(self._width) + 0.5, np.arange(HEIGHT)[:, None] + 0.5)
        low = np.clip([x.min() - 1, y.min() - 1], 0, np.subtract(page.size, 1))
        high = np.clip([x.max() + 1, y.max() + 1], low + 1, page.size)
        size = np.ceil((high - low) / (self._step, self._scale)).astype(int)
        part = page.resize(size.tolist(), Image.Resampling.LANCZOS, (*low, *high), reducing_gap=2)
        across, down = size / (high - low)
        places = [(y - low[1]) * down - 0.5, (x - low[0]) * across - 0.5]
        grey = ndimage.map_coordinates(np.asarray(part), places, np.float32, 1, "nearest")
        inside = (x >= 0) & (x <= page.width) & (y >= 0) & (y <= page.height)
        paper = float(np.quantile(grey[inside], 0.6)) if inside.any() else 255
        return np.where(inside, grey, np.float32(paper))
