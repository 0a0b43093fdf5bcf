"""Rewrites convolutions of many maps in Winograd's form, which needs fewer multiplications.

Along one axis, `m` outputs of a kernel with `r` taps come from m + r - 1 products, not m * r:

    y = A' [(G kernel) * (B' x)]

(Lavin and Gray, "Fast algorithms for convolutional neural networks", 2016). The products, summed
over the input maps, are matrix products, and the transforms are element-wise work on vectors of
samples. Both gradients are this formula transposed, so they share its transformed factors.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import chain, product
from operator import add

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from gpunet.backend.base import Array
from gpunet.backend.geometry import Geometry, Pair
from gpunet.backend.llvm.fusion import Group, nodes
from gpunet.backend.tensor import Tensor

_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
"""Where the polynomials are evaluated, besides at infinity, for tiles of so many inputs. These
round least. Larger tiles would lose too many digits."""

_CONVOLUTIONS = "convolve", "kernel_gradient", "input_gradient"

_PRODUCT_COST, _VALUE_COST, _WEIGHT_COST = 1.15, 10, 24
"""In a plain convolution's multiply-adds: one of the products' own, which waits longer for its
factors; making a transformed value and moving it through the caches; and the same for a weight."""

Grid = list[list[Tensor]]
"""One tensor for each place in a tile."""


def rewritten(groups: Sequence[Group]) -> list[Group]:
    new: dict[Tensor, Tensor] = {}
    tilings = cache(_tiling)
    for node in nodes(groups):
        operands = tuple(new[x] for x in node.operands)
        new[node] = node if operands == node.operands else replace(node, operands=operands)
        if node.op in _CONVOLUTIONS:
            kernels = {"convolve": operands[1], "input_gradient": operands[0]}.get(node.op, node)
            samples = (operands[0] if node.op == "kernel_gradient" else node).shape[3]
            if len(kernels.shape) == 3 and (tiling := tilings(node.detail, samples)):
                new[node] = getattr(tiling, node.op)(*operands)[*map(slice, node.shape)]
    return [[(target, new[value]) for target, value in group] for group in groups]


def _tiling(geometry: Geometry, samples: int) -> "_Tiling | None":
    """The cheapest, unless that is the plain convolution."""
    (maps, *sides), inputs = geometry.output, geometry.input[0]
    if geometry.table or geometry.stride != (1, 1) or samples == 1:
        return None

    def cost(outputs: Pair) -> float:
        tiles = math.prod(-(-n // m) for n, m in zip(sides, outputs, strict=True)) * samples
        places = math.prod(m + r - 1 for m, r in zip(outputs, geometry.size, strict=True))
        transforms = tiles * (maps + inputs) * _VALUE_COST + maps * inputs * _WEIGHT_COST
        products = tiles * maps * inputs
        return places * (products if outputs == (1, 1) else _PRODUCT_COST * products + transforms)

    down, across = ([n - r + 1 for n in _POINTS if n > r] if r > 1 else [1] for r in geometry.size)
    best = min([(1, 1), *product(down, across)], key=cost)
    return None if best == (1, 1) else _Tiling(geometry, best)


@dataclass(frozen=True)
class _Transforms:
    """A', B' and G for one axis."""

    outputs: Array
    inputs: Array
    kernel: Array

    @classmethod
    def of(cls, outputs: int, taps: int) -> "_Transforms":
        if (size := outputs + taps - 1) == 1:
            return cls(*np.ones((3, 1, 1)))
        points = np.array(_POINTS[size], float)
        others = [np.delete(points, n) for n in range(len(points))]
        scales = [*(np.prod(p - rest) for p, rest in zip(points, others, strict=True)), 1]

        def powers(count: int) -> Array:
            return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

        inputs = [*([*polyfromroots(rest), 0] for rest in others), polyfromroots(points)]
        return cls(powers(outputs).T, np.array(inputs), powers(taps) / np.array(scales)[:, None])


class _Tiling:
    """Axes are named as in `primitives`, but (r, q) is a tile, and b a place in its transform."""

    def __init__(self, geometry: Geometry, outputs: Pair) -> None:
        self._geometry, self._step = geometry, outputs
        self._axes = list(map(_Transforms.of, outputs, geometry.size))
        self._counts = [-(-n // m) for n, m in zip(geometry.output[1:], outputs, strict=True)]
        self._kernels = cache(self._to_kernels)
        self._x = cache(partial(self._to_tiles, [axis.inputs for axis in self._axes]))
        self._dy = cache(partial(self._to_tiles, [axis.outputs.T for axis in self._axes]))

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        y = _einsum("bmc,bcrqs->bmrqs", self._kernels(weight), self._x(x))
        return self._from_tiles([axis.outputs for axis in self._axes], y)

    def input_gradient(self, weight: Tensor, dy: Tensor) -> Tensor:
        dx = _einsum("bmc,bmrqs->bcrqs", self._kernels(weight), self._dy(dy))
        return self._from_tiles([axis.inputs.T for axis in self._axes], dx)

    def kernel_gradient(self, x: Tensor, dy: Tensor) -> Tensor:
        places = self._grid(_einsum("bmrqs,bcrqs->bmc", self._dy(dy), self._x(x)))
        taps = _transformed([axis.kernel.T for axis in self._axes], places)
        return _stack(taps, 2).reshape(-1, *self._geometry.size)

    def _to_kernels(self, weight: Tensor) -> Tensor:
        down, across = self._geometry.size
        taps = weight.reshape(self._geometry.maps, -1, down * across).transpose(2, 0, 1).copy()
        grid = [[taps[i * across + j] for j in range(across)] for i in range(down)]
        return _stack(_transformed([axis.kernel for axis in self._axes], grid), 0)

    def _to_tiles(self, matrices: list[Array], x: Tensor) -> Tensor:
        rows, columns = self._places([matrix.shape[1] for matrix in matrices])
        x = x.pad((0,) * 4, (0, rows[-1][-1] + 1 - x.shape[1], columns[-1][-1] + 1 - x.shape[2], 0))
        grid = [[x[:, _slice(i), _slice(j)] for j in columns] for i in rows]
        return _stack(_transformed(matrices, grid), 0)

    def _from_tiles(self, matrices: list[Array], tiles: Tensor) -> Tensor:
        """The whole of the last tiles too, which may reach past the edge."""
        parts = tuple(chain(*_transformed(matrices, self._grid(tiles))))
        (maps, *_, samples), (rows, columns) = parts[0].shape, self._places([*map(len, matrices)])
        shape = maps, rows[-1][-1] + 1, columns[-1][-1] + 1, samples
        picks = tuple((range(maps), i, j, range(samples)) for i in rows for j in columns)
        overlapping = (1, 2) if len(picks) > math.prod(self._step) else None
        return Tensor("assemble", parts, shape, detail=(picks, overlapping))

    def _places(self, sizes: list[int]) -> list[list[range]]:
        """For each axis and each place in a tile of this size, where all tiles have it."""
        axes = zip(sizes, self._step, self._counts, strict=True)
        return [[range(n, n + m * count, m) for n in range(size)] for size, m, count in axes]

    def _grid(self, stacked: Tensor) -> Grid:
        down, across = (len(axis.inputs) for axis in self._axes)
        return [[stacked[i * across + j] for j in range(across)] for i in range(down)]


def _slice(places: range) -> slice:
    return slice(places.start, places.stop, places.step)


def _einsum(formula: str, a: Tensor, b: Tensor) -> Tensor:
    *factors, result = names = tuple(re.split(",|->", formula))
    sizes = dict(zip("".join(factors), a.shape + b.shape, strict=True))
    return Tensor("einsum", (a, b), tuple(sizes[name] for name in result), detail=names)


def _stack(grid: Grid, axis: int) -> Tensor:
    parts = tuple(chain(*grid))
    before, after = parts[0].shape[:axis], parts[0].shape[axis:]
    picks = tuple((*map(range, before), n, *map(range, after)) for n in range(len(parts)))
    return Tensor("assemble", parts, (*before, len(parts), *after), detail=(picks, None))


def _transformed(matrices: list[Array], grid: Grid) -> Grid:
    """down @ grid @ across'"""
    for matrix in matrices:
        grid = [_times(matrix, column) for column in zip(*grid, strict=True)]
    return grid


def _times(matrix: Array, values: Sequence[Tensor]) -> list[Tensor]:
    """A point and its negative give rows, or columns, that differ in every other sign only. Those
    share their sums, as in a Fourier transform's butterfly."""
    matrix, values = matrix.copy(), list(values)
    for a, b in _mirrored(matrix.T):
        same = matrix[:, a] == matrix[:, b]
        values[a], values[b] = values[a] + values[b], values[a] - values[b]
        matrix[:, a], matrix[:, b] = matrix[:, a] * same, matrix[:, a] * ~same
    results = [_sum(row, values) for row in matrix]
    for a, b in _mirrored(matrix):
        same = matrix[a] == matrix[b]
        even, odd = _sum(matrix[a] * same, values), _sum(matrix[a] * ~same, values)
        results[a], results[b] = even + odd, even - odd
    return results


def _mirrored(rows: Array) -> Iterator[Pair]:
    for a, b in ((n, n + 1) for n in range(1, len(rows) - 1, 2)):
        signs = rows[a] * rows[b]
        if (abs(rows[a]) == abs(rows[b])).all() and signs.min() < 0 < signs.max():
            yield a, b


def _sum(factors: Array, values: Sequence[Tensor]) -> Tensor:
    """Those with the factor 1 come first, so that every product joins an addition."""
    terms = sorted(zip(factors.tolist(), values, strict=True), key=lambda term: term[0] != 1)
    return reduce(add, (x if factor == 1 else x * factor for factor, x in terms if factor))
