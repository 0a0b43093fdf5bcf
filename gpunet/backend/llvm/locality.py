"""What a kernel keeps in the caches: the blocks and the order of its outer loops."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import permutations

from gpunet.backend.llvm.kernels import (
    ITEM_BYTES,
    Access,
    Axis,
)
from gpunet.backend.llvm.target import Target
from gpunet.backend.llvm.tiling import Schedule, Tile, places_by_stride

_CACHES = ((24_000, 32, 0), (350_000, 20, 64), (8_000_000, 10, 256))
"""The bytes to count on in each level, how many a cycle come from the next, and how
many values' time a prefetcher takes to start on a run of addresses."""

_LINE = 16

_STREAMS = 32
"""Rows of a matrix that is out of cache which a prefetcher can follow at once."""

_LONG_ROW = 256


def ordered(plan: Schedule, target: Target) -> Schedule:
    """With the order of outer loops that moves the fewest bytes between the caches."""
    kernel, accesses = plan.kernel, list(dict.fromkeys(plan.kernel.accesses))
    extents, inner = kernel.axes | kernel.reduced, _reach(plan, target)
    turns = {axis: math.ceil(extents[axis] / n) for axis, n in inner.items() if n < extents[axis]}

    @cache
    def footprint(loops: frozenset[Axis], start_up: int) -> float:
        return _footprint(accesses, inner | {axis: extents[axis] for axis in loops}, start_up)

    def traffic(order: tuple[Axis, ...]) -> float:
        nests = [frozenset(order[n:]) for n in range(len(order) + 1)]
        cycles = 0.0
        for capacity, speed, start_up in _CACHES:
            if capacity == _CACHES[-1][0] and footprint(nests[0], 0) <= capacity:
                break  # it is still there from the last step
            # The loop around the largest nest that fits still finds what its last turn left.
            fitting = (n for n, nest in enumerate(nests) if footprint(nest, 0) <= capacity)
            n = max(next(fitting, len(nests)) - 1, 0)
            moved = footprint(nests[n], 0) * math.prod(turns[axis] for axis in order[:n])
            innermost = frozenset(order[max(n, len(order) - 1) :])
            cycles += moved / speed * footprint(innermost, start_up) / footprint(innermost, 0)
        return cycles

    order = min(permutations(turns), key=traffic) if kernel.reduction else tuple(turns)
    apart = [
        axis for axis in order if axis in kernel.axes and axis not in (kernel.overlapping or ())
    ]
    shared = max(apart, key=lambda axis: min(turns[axis], 16), default=None)
    cycles = math.hypot(plan.cycles, traffic(order))  # they overlap, but not perfectly
    return replace(plan, cycles=cycles, order=order, shared=shared)


def block_size(plan: Schedule, target: Target) -> int | None:
    """What one tile reads should stay in the first cache for the next tile. A tile that walks
    down the columns of a large matrix gets blocks too, so that the next ones continue its rows."""
    kernel, (first, extent) = plan.kernel, next(iter(plan.kernel.reduced.items()))
    if first is plan.vector or first in plan.tile or first.limit or kernel.overlapping is not None:
        return None
    blocks = 1
    if len(kernel.reduced) > 1:
        blocks = math.ceil(_footprint(kernel.accesses, _reach(plan, target)) / _CACHES[0][0])
    elif any(
        a.index.stride(first) >= _LONG_ROW and a.buffer.bytes > 2 * _CACHES[1][0]
        for a in kernel.accesses
    ):
        blocks = math.ceil(extent / _STREAMS)
    return math.ceil(extent / blocks) if blocks > 1 else None


def _reach(plan: Schedule, target: Target) -> dict[Axis, int]:
    """How far one tile goes along each axis."""
    reach = plan.kernel.reduced | {
        axis: min(extent, plan.tile.get(axis, 1) * (target.lanes if axis is plan.vector else 1))
        for axis, extent in plan.kernel.axes.items()
    }
    return reach | ({next(iter(plan.kernel.reduced)): plan.block} if plan.block else {})


def _footprint(accesses: Iterable[Access], extents: Tile, start_up: int = 0) -> float:
    """About how many bytes of cache these loops touch, with `start_up` values for each run."""
    total = 0.0
    for access in accesses:
        strides, run, runs = places_by_stride(access.index, extents, {}), 1, 1
        for stride in sorted(key for key in strides if isinstance(key, int)):
            if runs == 1 and stride <= max(run, _LINE):
                run += stride * (strides.pop(stride) - 1)
            else:
                runs *= strides.pop(stride)
        runs *= math.prod(strides.values())
        values = min(max(run, _LINE) * runs, access.buffer.size) + start_up * runs
        total += values * ITEM_BYTES[access.buffer.dtype]
    return total
