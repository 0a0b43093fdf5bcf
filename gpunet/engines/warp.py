"""Applies warps to pictures, on the device.

A *warp* is (2, terms) numbers. Row 0 says how far down, and row 1 how far to the right, each
pixel looks for its value: the offset is the row's product with the pixel's terms, which are
1, its height and its width from the picture's centre, and then, for an elastic warp, the bilinear
weight of each point of a square grid that spans the picture (row by row). All zeros is no warp.
Values are interpolated bilinearly, and a position outside the picture is moved to its edge.
"""

import math

import numpy as np

from gpunet.backend.base import Array, Plan
from gpunet.backend.geometry import Volume

AFFINE_TERMS = 3


class Warper:
    """Warps up to `count` pictures of one shape at a time."""

    def __init__(self, plan: Plan, shape: Volume, terms: int, count: int) -> None:
        (maps, height, width), self._plan = shape, plan
        area = height * width
        # Two more terms add the pixel's own place. One product per picture rounds them all alike.
        self._warps = plan.constant(np.tile(np.eye(2, terms + 2, terms), (count, 1, 1)))
        at = plan.zeros(2, count, area)
        places = np.indices((height, width)).reshape(2, -1)
        basis = np.vstack([_terms(height, width, terms).T, places])
        plan.matmul(self._warps, plan.constant(basis.copy()), out=at.transpose(1, 0, 2))
        for axis, length in enumerate((height, width)):
            plan.record(at[axis].clip, 0.0, length - 1.0, out=at[axis])
        corner = plan.apply("floor", at)
        down, across = plan.subtract(at, corner, out=at)
        offset = plan.add(plan.multiply(corner[0], width, out=corner[0]), corner[1], out=corner[0])
        place = plan.copy(offset, out=plan.zeros(count, area, dtype=np.int32))
        starts = np.repeat(np.arange(count)[:, None] * maps * area, area, 1)
        plan.add(place, plan.constant(starts, np.int32), out=place)
        index = plan.copy(place, out=plan.zeros(count, area, dtype=np.intp))

        # A neighbour past the edge has no weight, but must exist.
        pixels = plan.zeros(count * maps * area + width + 1)
        self._pictures = pixels[: count * maps * area].reshape(count, -1)
        warped = plan.zeros(maps, count, area)
        right, below = corner
        for m, above in enumerate(warped):
            for row, start in ((above, m * area), (below, m * area + width)):
                plan.take(pixels[start:], index, out=row)
                _blend(plan, row, plan.take(pixels[start + 1 :], index, out=right), across)
            _blend(plan, above, below, down)
        self._warped = warped.transpose(1, 0, 2)

    def run(self, pictures: Array, warps: Array, out: Array) -> None:
        """`pictures` and `out` have a row per picture."""
        used = len(pictures)
        self._pictures[:used], self._warps[:used, :, :-2] = pictures, warps
        self._plan.run()
        out.reshape(self._warped[:used].shape)[...] = self._warped[:used]


def _blend(plan: Plan, a: Array, b: Array, share: Array) -> None:
    """a += share * (b - a), with b as scratch."""
    plan.add(a, plan.multiply(plan.subtract(b, a, out=b), share, out=b), out=a)


def _terms(height: int, width: int, count: int) -> Array:
    """(pixels, count): every pixel's terms."""
    rows, columns = np.indices((height, width)).reshape(2, -1)
    affine = np.stack([np.ones(len(rows)), rows - (height - 1) / 2, columns - (width - 1) / 2], 1)
    grid = math.isqrt(count - AFFINE_TERMS)
    down, across = (
        np.maximum(0, 1 - abs(np.linspace(0, grid - 1, length)[:, None] - np.arange(grid)))
        for length in (height, width)
    )
    return np.hstack([affine, np.kron(down, across)])
