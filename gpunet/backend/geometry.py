"""Shapes, and where a sliding window goes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
"""One sample: (features,), (maps, length) or (maps, height, width)."""

Volume = tuple[int, int, int]
Pair = tuple[int, int]

Table = tuple[tuple[int, ...], ...]
"""A connection table: for each output map, the input maps that it reads, in rising order."""


def volume(shape: Shape) -> Volume:
    """Any sample's shape as (maps, height, width). A feature is a map of one unit."""
    if len(shape) == 3:
        return shape[0], shape[1], shape[2]
    return shape[0], 1, shape[1] if len(shape) == 2 else 1


@dataclass(frozen=True)
class Geometry:
    """A window that slides over `input` and feeds `maps` output maps. Pairs are (down, across)."""

    input: Volume
    maps: int
    size: Pair
    stride: Pair = (1, 1)
    before: Pair = (0, 0)
    """Zeros above and to the left of the input."""
    after: Pair = (0, 0)
    table: Table | None = None

    @property
    def padded(self) -> Pair:
        _, height, width = self.input
        return self.before[0] + height + self.after[0], self.before[1] + width + self.after[1]

    @property
    def margins(self) -> tuple[Shape, Shape]:
        """The padding before and after each axis of the activations."""
        return (0, *self.before, 0), (0, *self.after, 0)

    @property
    def inside(self) -> tuple[slice, ...]:
        """Where the input lies among padded activations."""
        (top, left), (_, height, width) = self.before, self.input
        return slice(None), slice(top, top + height), slice(left, left + width)

    @property
    def output(self) -> Volume:
        rows, columns = ((self.padded[i] - self.size[i]) // self.stride[i] + 1 for i in (0, 1))
        return self.maps, rows, columns

    @property
    def window(self) -> int:
        """The input units under one window, over all maps, connected or not."""
        return self.input[0] * self.size[0] * self.size[1]

    @property
    def kernels(self) -> int:
        """How many (output map, input map) pairs are connected."""
        return sum(map(len, self.table)) if self.table else self.maps * self.input[0]

    @property
    def links(self) -> NDArray[np.intp]:
        """The (output map, input map) of each kernel, in the order that weights are stored."""
        if not self.table:
            return np.indices((self.maps, self.input[0])).reshape(2, -1).T
        return np.array([(out, source) for out, row in enumerate(self.table) for source in row])

    @property
    def first_links(self) -> NDArray[np.intp]:
        """Where each output map's links start, and where the last one's end."""
        return np.searchsorted(self.links[:, 0], range(self.maps + 1))

    @property
    def readers(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The links by input map: where each map's start, and their numbers in that order."""
        sources = self.links[:, 1]
        order = np.argsort(sources, kind="stable")
        return np.searchsorted(sources[order], range(self.input[0] + 1)), order

    @property
    def covers_input(self) -> bool:
        """Whether the one window sees exactly the whole input, as a dense layer does."""
        return self.table is None and self.size == self.input[1:] == self.padded


def framed(shape: Shape) -> Shape:
    """A picture in LeNet's margin, which lets its edges reach the middle of a window."""
    return shape[0], *(max(side + 4, 16) for side in shape[1:])
