"""A picture's ink, and the places in it where characters may be."""

from collections.abc import Iterator

import numpy as np
from PIL import Image
from scipy import ndimage

from gpunet.backend.base import Array
from gpunet.errors import LimitError
from gpunet.preprocessing import background
from gpunet.preprocessing.components import MAX_COMPONENTS
from gpunet.preprocessing.preparation import pen_width

_PIXELS = 1_000_000  # ink is sought at this size, and read from the whole picture
_LOWEST = 6  # rows of a character


class Page:
    """`grey` is the picture with dark strokes. Boxes are in its pixels."""

    def __init__(self, picture: Image.Image, pixels: int = _PIXELS) -> None:
        self.grey, window = background.dark_on_light(picture, every_ink=True)
        small = background.reduced(self.grey, pixels)
        self.scale = round(self.grey.width / small.width)
        self.darkness, self.noise = background.darkness(small, window)
        self._marked = self.darkness > np.maximum(
            0.4 * ndimage.maximum_filter(self.darkness, max(small.size) // 50 + 3), self.noise
        )
        grey = np.asarray(small)
        white = int(grey.max())
        ground = ndimage.uniform_filter(grey, max(small.size) // 12 + 1)
        self._shining = (grey > 0.6 * white) & (ground < 0.35 * white)  # as on a dark panel
        self._plain = (self.darkness > 1.6 * self.noise) | self._shining  # more than grain

    def _corners(self, box: Array) -> list[int]:
        return [max(round(edge / self.scale), 0) for edge in box.tolist()]

    def ink(self, box: Array) -> float:
        """How much ink a box holds."""
        left, top, right, bottom = self._corners(box)
        place = np.s_[top:bottom, left:right]
        return float(np.count_nonzero(self._shining[place] | self._marked[place])) + 1

    def is_border(self, box: Array) -> bool:
        """Whether the ink in a box stays near the picture's edges, as a cell's border does."""
        left, top, right, bottom = self._corners(box)
        ink, shape = self.darkness[top:bottom, left:right], self.darkness.shape
        if len(ink) < 0.6 * shape[0]:
            return False
        return is_frame(ink > 0.5 * ink.max(initial=0), top, left, shape, 0.3)

    def proposals(self) -> list[Array]:
        """Sets of boxes that may be characters or words. The network tells which of them are.

        No one way to part ink into connected components suits every page, so there is a set for
        each way, with the boxes that the earlier ones lack.
        """
        known, sets = np.zeros((0, 4)), []
        for mask in self._masks():
            boxes = self._boxes(mask)
            sets.append(boxes[~_among(boxes, known)] * self.scale)
            known = np.r_[known, boxes]
        return sets

    def _masks(self) -> Iterator[Array]:
        marked = self._marked
        yield marked
        if self._shining.any():
            yield self._shining
        if not marked.any():
            return
        pen = round(float(pen_width(marked)))
        gap = (2 * pen + 1, pen | 1)
        yield ndimage.minimum_filter(ndimage.maximum_filter(marked, gap), gap)  # segments joined
        length = max(max(marked.shape) // 12, 8 * pen)
        rules = _runs(marked, length) | _runs(marked.T, length).T
        if rules.any():
            yield marked & ~rules

    def _boxes(self, mask: Array) -> Array:
        labels, _ = ndimage.label(mask, np.ones((3, 3)))
        lowest = _LOWEST / min(self.scale, 1.5)
        found = [
            (columns.start, rows.start, columns.stop, rows.stop)
            for number, (rows, columns) in enumerate(ndimage.find_objects(labels), 1)
            if rows.stop - rows.start >= max(lowest, (columns.stop - columns.start) / 30)
            and self._plain[rows, columns][labels[rows, columns] == number].any()
        ]
        check_count(len(found))
        return np.array(found, float).reshape(-1, 4)


def is_frame(own: Array, top: int, left: int, shape: tuple[int, ...], share: float = 0.2) -> bool:
    """Whether a component is long, and stays near the picture's edges, as a cell's border does."""
    if max(own.shape) < min(shape) / 3:
        return False
    rim = int(share * min(shape))
    rows = slice(max(rim - top, 0), max(shape[0] - rim - top, 0))
    return not own[rows, max(rim - left, 0) : max(shape[1] - rim - left, 0)].any()


def check_count(components: int) -> None:
    if components >= MAX_COMPONENTS:
        raise LimitError(
            f"The picture reaches the limit of {MAX_COMPONENTS:,} connected components. "
            "Crop it to the writing."
        )


def _runs(marked: Array, length: int) -> Array:
    """Where ink runs from left to right for `length` pixels, a few degrees off level or less."""
    thick = ndimage.maximum_filter1d(marked, length // 24 + 1 | 1, 0)
    return ndimage.maximum_filter1d(ndimage.minimum_filter1d(thick, length | 1), length | 1)


def _among(boxes: Array, known: Array) -> Array:
    """Which boxes have their middle in a known one that has nearly the same top and bottom."""
    left, top, right, bottom = known.T
    result = np.zeros(len(boxes), bool)
    for i, (x0, y0, x1, y1) in enumerate(boxes.tolist()):
        level = abs(top - y0) + abs(bottom - y1) < 0.2 * (y1 - y0)
        result[i] = (level & (left < (x0 + x1) / 2) & (right > (x0 + x1) / 2)).any()
    return result
