"""The reductions, as sums over products of their operands' elements.

Vectors, tiles and the order of the loops are left to `schedule`, so each is just its formula. In
a convolution, m is an output map, c an input map, k the kernel between them, (r, q) a position,
(i, j) a place in the window there, and s a sample.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.geometry import Geometry
from gpunet.backend.llvm.kernels import Axis, Buffer, Index, Lookup
from gpunet.backend.tensor import Tensor

Place = tuple[Index, ...]


class Terms(NamedTuple):
    axes: list[Axis]
    """To reduce over, the outermost first."""
    places: list[Place]
    """Of each operand's factor."""


def _along_axes(node: Tensor, place: Place) -> Terms:
    (x,), rest = node.operands, iter(place)
    axes = {n: Axis(x.shape[n]) for n in node.detail}
    whole = (Index.of(axes[n]) if n in axes else next(rest) for n in range(len(x.shape)))
    return Terms(list(axes.values()), [tuple(whole)])


def _matmul(node: Tensor, place: Place) -> Terms:
    (row, column), (axes, (k,)) = place, _axes(node.operands[0].shape[1])
    return Terms(axes, [(row, k), (k, column)])


def _einsum(node: Tensor, place: Place) -> Terms:
    """`detail` names the axes of each operand and of the result, a letter each."""
    *factors, result = node.detail
    sizes = dict(zip("".join(factors), sum((x.shape for x in node.operands), ()), strict=True))
    axes = {name: Axis(size) for name, size in sizes.items() if name not in result}
    at = dict(zip(result, place, strict=True)) | {name: Index.of(a) for name, a in axes.items()}
    return Terms(list(axes.values()), [tuple(at[name] for name in each) for each in factors])


def _convolve(node: Tensor, place: Place) -> Terms:
    geometry, (m, r, q, s), (axes, (i, j)) = node.detail, place, _axes(*node.detail.size)
    if geometry.table:
        link, k = _ragged(geometry.first_links, np.arange(geometry.kernels), m)
        c = _look_up(geometry.links[:, 1], k)
    else:
        link = Axis(geometry.input[0])
        c = Index.of(link)
        k = m * link.extent + c
    weight = (r, q, k, i, j)[-len(node.operands[1].shape) :]
    return Terms([link, *axes], [_under(geometry, c, r, q, i, j, s), weight])


def _kernel_gradient(node: Tensor, place: Place) -> Terms:
    """See `domain` for its axes."""
    geometry, (*_, rows, columns, samples) = node.detail, node.operands[1].shape
    own = len(node.shape) - 3
    axes, rest = _axes(*(rows, columns, samples)[own:])
    (r, q, s), (*pair, i, j) = (*place[:own], *rest), place[own:]
    m, c = (_look_up(maps, pair[0]) for maps in geometry.links.T) if geometry.table else pair
    return Terms(axes, [_under(geometry, c, r, q, i, j, s), (m, r, q, s)])


def _input_gradient(node: Tensor, place: Place) -> Terms:
    """What the window at one position adds to the unit under one of its places."""
    geometry, (c, i, j, r, q, s) = node.detail, place
    if geometry.table:
        starts, readers = geometry.readers
        link, k = _ragged(starts, readers, c)
        m = _look_up(geometry.links[:, 0], k)
    else:
        link = Axis(geometry.maps)
        m = Index.of(link)
        k = m * geometry.input[0] + c
    return Terms([link], [(r, q, k, i, j)[-len(node.operands[0].shape) :], (m, r, q, s)])


def _over_micro_batches(node: Tensor, place: Place) -> Terms:
    """The reduction in `detail`, whose operands have been kept for each micro-batch, summed."""
    inner, (axes, (t,)) = terms(node.detail, place), _axes(len(node.operands[0]))
    return Terms(axes + inner.axes, [(t, *each) for each in inner.places])


REDUCTIONS: dict[str, Callable[[Tensor, Place], Terms]] = {
    "sum": _along_axes,
    "max": _along_axes,
    "matmul": _matmul,
    "einsum": _einsum,
    "convolve": _convolve,
    "kernel_gradient": _kernel_gradient,
    "input_gradient": _input_gradient,
    "over_micro_batches": _over_micro_batches,
}


def terms(node: Tensor, place: Place) -> Terms:
    return REDUCTIONS[node.op](node, place)


def domain(node: Tensor) -> tuple[int, ...]:
    """The loops that compute a node. Where they are not its shape, it needs a kernel of its own."""
    if node.op == "over_micro_batches":
        return domain(node.detail)
    if node.op == "kernel_gradient" and not node.detail.table:
        return *node.shape[:-3], node.detail.maps, node.detail.input[0], *node.detail.size
    if node.op == "input_gradient":
        return node.shape[0], *node.detail.size, *node.operands[1].shape[1:]
    return node.shape


def scattered(node: Tensor, place: Place) -> Place:
    """Where `input_gradient` adds the term of this place in its domain."""
    c, i, j, r, q, s = place
    return _under(node.detail, c, r, q, i, j, s)


def _under(geometry: Geometry, c: Index, r: Index, q: Index, i: Index, j: Index, s: Index) -> Place:
    return c, r * geometry.stride[0] + i, q * geometry.stride[1] + j, s


def _axes(*extents: int) -> tuple[list[Axis], Place]:
    axes = list(map(Axis, extents))
    return axes, tuple(map(Index.of, axes))


def _lookup(values: Sequence[int] | Array, index: Index) -> Lookup:
    table = np.ascontiguousarray(values, np.int32).ravel()
    return Lookup(Buffer(table.size, "int32", values=table), index)


def _look_up(values: Array, index: Index) -> Index:
    return Index.of(_lookup(values, index))


def _ragged(starts: Array, values: Array, row: Index) -> tuple[Axis, Index]:
    """A loop over values[starts[row] : starts[row + 1]], and the value at each turn."""
    lengths = np.diff(starts)
    axis = Axis(int(lengths.max()), _lookup(lengths, row))
    padded = values.take(starts[:-1, None] + np.arange(axis.extent), mode="clip")
    return axis, _look_up(padded, row * axis.extent + Index.of(axis))
