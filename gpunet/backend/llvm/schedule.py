"""How a kernel's loops are run: which lies along a vector, which are unrolled, and their order.

Each choice is the cheapest by a count of cycles on an idealised core, which does two multiply-adds
and two loads in each. Nothing is timed, so a kernel always sums in the same order on one kind of
processor. With samples innermost the count puts them along the vector; for a single sample it
finds a row, or the terms of a sum.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from heapq import nsmallest
from itertools import combinations, permutations, product

from gpunet.backend.llvm.kernels import (
    ITEM_BYTES,
    Access,
    Axis,
    Buffer,
    Expression,
    Index,
    Kernel,
    flat,
    loads,
    walk,
)
from gpunet.backend.llvm.target import Target

Tile = Mapping[Axis, int]

_CYCLES = {"same": 0, "number": 0, "load": 0, "tanh": 7, "exp": 9, "log": 10}
_CYCLES |= {"sqrt": 5, "divide": 4, "gather": 8}
"""Of one vector. Any other operation takes half a cycle."""

_UNROLLED = 4
"""Turns of an element-wise kernel's short loops, so that a window's units share their work."""

_LONGEST_SLIDE = 7
"""The taps of a kernel's row, which are held in registers while the inputs pass by."""

_CACHES = ((24_000, 32, 0), (350_000, 20, 64), (8_000_000, 10, 256))
"""The bytes to count on in each level, how many a cycle come from the next, and how
many values' time a prefetcher takes to start on a run of addresses."""

_LINE = 16

_FINALISTS = 4
"""So many of the best tiles are also judged by their traffic between the caches."""

_STREAMS = 32
"""Rows of a matrix that is out of cache which a prefetcher can follow at once."""

_WAY, _WAYS = 1024, 7
"""Of rows that lie a multiple of so many values apart, the first cache holds only so many."""


@dataclass(frozen=True)
class Schedule:
    kernel: Kernel
    vector: Axis | None
    cycles: float
    tile: Tile = field(default_factory=dict)
    """How many turns of each loop are unrolled, in vectors for the vector's axis."""
    transposed: Axis | None = None
    """Loads that run along this axis, not along the vector's, are transposed in registers."""
    block: int | None = None
    """The outermost reduction runs in blocks of so many turns, as one of the outer loops."""
    order: tuple[Axis, ...] = ()
    """The outer loops, the outermost first."""
    shared: Axis | None = None
    """The loop that tasks divide among them."""


def schedule(kernel: Kernel, target: Target) -> list[Schedule]:
    """One schedule, or two for a kernel that is better run in two parts."""
    kernel.merge_axes()
    kernel.check_bounds()
    if not kernel.reduction:
        return [_ordered(_elementwise(kernel, target), target)]
    close = nsmallest(_FINALISTS, _Reduction(kernel, target).candidates(), lambda each: each.cycles)
    finalists = (_ordered(replace(each, block=_block(each, target)), target) for each in close)
    best = min(finalists, key=lambda each: each.cycles)
    apart = best.block or best.vector in kernel.reduced
    if apart and [value.resolved for _, value in kernel.stores] != [kernel.reduction]:
        return [each for part in _without_epilogue(kernel) for each in schedule(part, target)]
    return [best]


def _reach(plan: Schedule, target: Target) -> dict[Axis, int]:
    """How far one tile goes along each axis."""
    reach = plan.kernel.reduced | {
        axis: min(extent, plan.tile.get(axis, 1) * (target.lanes if axis is plan.vector else 1))
        for axis, extent in plan.kernel.axes.items()
    }
    return reach | ({next(iter(plan.kernel.reduced)): plan.block} if plan.block else {})


def _block(plan: Schedule, target: Target) -> int | None:
    """What one tile reads should stay in the first cache for the next tile."""
    kernel, (first, extent) = plan.kernel, next(iter(plan.kernel.reduced.items()))
    if first is plan.vector or first in plan.tile or first.limit or kernel.overlapping is not None:
        return None
    blocks = 1
    if len(kernel.reduced) > 1:
        blocks = math.ceil(_footprint(kernel.accesses, _reach(plan, target)) / _CACHES[0][0])
    elif any(
        a.index.stride(first) >= _WAY // 4 and a.buffer.bytes > 2 * _CACHES[1][0]
        for a in kernel.accesses
    ):
        blocks = math.ceil(extent / _STREAMS)
    return math.ceil(extent / blocks) if blocks > 1 else None


def _without_epilogue(kernel: Kernel) -> tuple[Kernel, Kernel]:
    """For sums that are not whole at the end of a tile, or not side by side in a vector."""
    assert kernel.reduction
    place = (Index(((axis, 1),)) for axis in kernel.axes)
    sums = Access(Buffer(kernel.size), flat(place, kernel.axes.values()))
    alone = replace(kernel.reduction)
    first = Kernel(dict(kernel.axes), [(sums, alone)], alone, kernel.reduced)
    kernel.reduction.op, kernel.reduction.operands = "same", (Expression("load", detail=sums),)
    return first, replace(kernel, reduction=None, reduced={})


def _or_none(axes: list[Axis]) -> list[Axis | None]:
    """A kernel without a loop that suits a vector uses one lane."""
    return [*axes] if axes else [None]


def _access_cycles(index: Index, vector: Axis | None, width: int) -> float:
    stride = index.stride(vector)
    return 0.5 if stride in (0, 1) else 1.5 if stride == 2 else 1.2 * width


def _operation_cycles(expressions: Iterable[Expression]) -> float:
    return sum(_CYCLES.get(each.op, 0.5) for each in expressions)


def _elementwise(kernel: Kernel, target: Target) -> Schedule:
    lanes, read, tabled = target.lanes, loads(kernel.expressions), kernel.tabled
    arithmetic = _operation_cycles(kernel.expressions)
    candidates = []
    for vector in _or_none([axis for axis in reversed(kernel.axes) if axis not in tabled]):
        extent = kernel.axes[vector] if vector else 1
        width, vectors = min(extent, lanes), kernel.size / extent * math.ceil(extent / lanes)
        strided = [a.index for a in read if _access_cycles(a.index, vector, width) > 2]
        along = (axis for axis in kernel.axes for index in strided if index.stride(axis) == 1)
        across = next((a for a in along if kernel.axes[a] > _UNROLLED and a not in tabled), None)
        cycles = arithmetic + sum(_access_cycles(a.index, vector, width) for a, _ in kernel.stores)
        for access in read:
            turned = access.index in strided and access.index.stride(across) == 1
            cycles += 3 if turned else _access_cycles(access.index, vector, width)
        tile = {across: min(lanes, kernel.axes[across])} if across else {}
        for axis in reversed(kernel.axes):
            turns = math.ceil(extent / lanes) if axis is vector else kernel.axes[axis]
            if axis is not vector and turns * math.prod(tile.values()) <= _UNROLLED:
                tile[axis] = turns
        candidates.append(Schedule(kernel, vector, vectors * cycles, tile, across))
    return min(candidates, key=lambda each: each.cycles)


class _Reduction:
    """A tile of sums stays in registers while the reduction's loops run."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        assert kernel.reduction
        self._kernel, self._target = kernel, target
        self._extents = kernel.axes | kernel.reduced
        body = list(walk(kernel.reduction.operands))
        self._factors = [access.index for access in loads(body)]
        self._arithmetic = max(0.5, _operation_cycles(body))
        self._epilogue = _operation_cycles(kernel.epilogue)
        self._outer = [a.index for a in (*loads(kernel.epilogue), *(a for a, _ in kernel.stores))]

    def candidates(self) -> Iterator[Schedule]:
        kernel, tabled, last = self._kernel, self._kernel.tabled, list(self._kernel.reduced)[-1]
        free = [axis for axis in reversed(self._extents) if axis not in tabled]
        promising = sorted(free, key=lambda axis: self._cycles(axis, {}, latency=0))[:3]
        ragged = {a for axis in kernel.reduced if axis.limit for a in axis.limit.index.axes}
        for vector in _or_none(promising):
            if last is vector:
                slides = [n for n in (2, 3, 4, 5) if self._turns(last, vector) % n == 0]
            else:
                slides = [
                    n for n in [self._extents[last]] if n <= _LONGEST_SLIDE and not last.limit
                ]
            for tile in self._tiles([axis for axis in kernel.axes if axis not in ragged], vector):
                for unrolled in (tile, *(tile | {last: n} for n in slides)):
                    if self._registers(vector, unrolled) <= self._target.registers or not unrolled:
                        cycles = self._cycles(vector, unrolled, 0.32 * self._target.registers)
                        yield Schedule(kernel, vector, cycles, unrolled)

    def _tiles(self, axes: list[Axis], vector: Axis | None) -> Iterator[dict[Axis, int]]:
        most = self._target.registers - 2

        def sizes(axis: Axis) -> list[int]:
            """Each the smallest that needs its number of tiles."""
            turns = self._turns(axis, vector)
            return sorted({-(-turns // -(-turns // n)) for n in range(2, most + 1)} - {1})

        yield {}
        for chosen in (*combinations(axes, 1), *combinations(axes, 2)):
            for counts in product(*map(sizes, chosen)):
                if math.prod(counts) <= most:
                    yield dict(zip(chosen, counts, strict=True))

    def _turns(self, axis: Axis, vector: Axis | None) -> int:
        return (
            -(-self._extents[axis] // self._target.lanes) if axis is vector else self._extents[axis]
        )

    def _sums(self, tile: Tile) -> int:
        return math.prod(n for axis, n in tile.items() if axis in self._kernel.axes)

    def _loads(self, index: Index, vector: Axis | None, tile: Tile) -> int:
        """How many different vectors a tile reads at this index."""
        steps = {axis: self._target.lanes if axis is vector else 1 for axis in tile}
        return math.prod(_strides(index, tile, steps).values())

    def _registers(self, vector: Axis | None, tile: Tile) -> int:
        """The sums, one vector of the most varied factor, and all those of the others."""
        held = sorted(self._loads(index, vector, tile) for index in self._factors)[:-1]
        return self._sums(tile) + sum(held) + 1

    def _cycles(self, vector: Axis | None, tile: Tile, latency: float) -> float:
        kernel, terms, sums = self._kernel, math.prod(tile.values()), self._sums(tile)
        width = min(self._target.lanes, self._extents[vector]) if vector else 1
        loading = sum(
            self._loads(index, vector, tile) * _access_cycles(index, vector, width)
            for index in self._factors
        )
        strides = (
            index.stride(axis) for axis in tile if tile[axis] > _WAYS for index in self._factors
        )
        if any(stride and stride % _WAY == 0 for stride in strides):
            loading *= 3
        busy = max(terms * self._arithmetic, loading) + 0.15 * loading + 0.3
        turn = max(busy, latency * terms / sums)

        def tiles(axis: Axis) -> float:
            full, rest = divmod(self._turns(axis, vector), size := tile.get(axis, 1))
            return full + (max(0.7, rest / size) if rest else 0)

        turns = [tiles(axis) for axis in kernel.reduced]
        finishing = self._epilogue + sum(
            (1.5 if any(index.stride(axis) == 1 for axis in tile if axis in kernel.axes) else 2.5)
            if vector in kernel.reduced
            else _access_cycles(index, vector, width)
            for index in self._outer * (1 if kernel.overlapping is None else 2)
        )
        per_tile = math.prod(turns) * turn + math.prod(turns[:-1]) + sums * finishing + 8
        return math.prod(map(tiles, kernel.axes)) * per_tile


def _strides(index: Index, turns: Tile, steps: Tile) -> dict[object, int]:
    """How many places these turns reach at each stride. A window and its position share theirs."""
    places: dict[object, int] = defaultdict(lambda: 1)
    for variable, stride in index.terms:
        if isinstance(variable, Axis):
            places[abs(stride) * steps.get(variable, 1)] += turns.get(variable, 1) - 1
        else:
            places[variable] = math.prod(turns.get(axis, 1) for axis in variable.index.axes)
    return places


def _footprint(accesses: Iterable[Access], extents: Tile, start_up: int = 0) -> float:
    """About how many bytes of cache these loops touch, with `start_up` values for each run."""
    total = 0.0
    for access in accesses:
        strides, run, runs = _strides(access.index, extents, {}), 1, 1
        for stride in sorted(key for key in strides if isinstance(key, int)):
            if runs == 1 and stride <= max(run, _LINE):
                run += stride * (strides.pop(stride) - 1)
            else:
                runs *= strides.pop(stride)
        runs *= math.prod(strides.values())
        total += (min(max(run, _LINE) * runs, access.buffer.size) + start_up * runs) * ITEM_BYTES[
            access.buffer.dtype
        ]
    return total


def _ordered(plan: Schedule, target: Target) -> Schedule:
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
            # The loop around the largest nest that fits still finds what its last turn left.
            if footprint(nests[0], 0) <= capacity > _CACHES[1][0]:
                break  # it is still there from the last step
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
