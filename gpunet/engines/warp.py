"""Applies warps to pictures, on the device.

A *warp* is (2, terms) numbers. Row 0 says how far down, and row 1 how far to the right, each
pixel looks for its value: the offset is the row's product with the pixel's terms, which are
1, its height and its width from the picture's centre, and then, for an elastic warp, the bilinear
weight of each point of a square grid that spans the picture (row by row). All zeros is no warp.
Values are interpolated bilinearly, and a position outside the picture is moved to its edge.

One more column at the end, if there is one, is a change of tone: a gain and a lift, which turn a
scaled value x into x + gain * x + lift.
"""

import math

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.geometry import Volume
from gpunet.backend.tensor import Tensor, constant, floor, maximum, minimum

AFFINE_TERMS = 3


def parts(terms: int) -> tuple[int, bool]:
    """The points on a side of the elastic grid (none, or two or more), and if a tone follows."""
    grid = math.isqrt(rest := max(terms - AFFINE_TERMS, 0))
    grid *= grid > 1
    return grid, rest > grid**2


def toned(x: Tensor, warps: Tensor) -> Tensor:
    return x * (1 + warps[:, 0, -1]) + warps[:, 1, -1] if parts(warps.shape[2])[1] else x


def warp(pictures: Tensor, warps: Tensor, shape: Volume) -> Tensor:
    """From (samples, values) and (samples, 2, terms) to (maps, height, width, samples)."""
    (maps, height, width), (samples, _, terms) = shape, warps.shape
    basis = constant(_terms(height, width, parts(terms)[0]).T).T
    warps = warps[:, :, : basis.shape[1]].transpose(1, 2, 0).copy()
    rows, columns = np.indices((height, width)).reshape(2, -1, 1)
    top, down = _between(constant(rows) + basis @ warps[0], height)
    left, across = _between(constant(columns) + basis @ warps[1], width)
    starts = np.arange(samples * maps).reshape(samples, 1, maps).T * height * width
    corner = constant(starts, "int32") + (top * width + left)

    def pixel(row: int, column: int) -> Tensor:
        apart = min(row, height - 1) * width + min(column, width - 1)
        return pictures.reshape(-1)[apart:].take(corner).astype("float")

    above, below = (_blend(pixel(row, 0), pixel(row, 1), across) for row in (0, 1))
    return _blend(above, below, down).reshape(*shape, samples)


def _between(position: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The first of the two pixels around a position, and how far it is on the way to the second."""
    position = minimum(maximum(position, 0), length - 1)
    first = minimum(floor(position), max(0, length - 2))
    return first.astype("int32"), position - first


def _blend(a: Tensor, b: Tensor, share: Tensor) -> Tensor:
    return a + share * (b - a)


def _terms(height: int, width: int, grid: int) -> Array:
    """(pixels, terms): every pixel's terms."""
    rows, columns = np.indices((height, width)).reshape(2, -1)
    affine = np.stack([np.ones(len(rows)), rows - (height - 1) / 2, columns - (width - 1) / 2], 1)
    down, across = (
        np.maximum(0, 1 - abs(np.linspace(0, grid - 1, length)[:, None] - np.arange(grid)))
        for length in (height, width)
    )
    return np.hstack([affine, np.kron(down, across)])
