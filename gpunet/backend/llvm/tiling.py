"""What a kernel keeps in registers: which loop lies along a vector, and which are unrolled.

Each choice is rated by a count of cycles on an idealised core, which does two multiply-adds and
two loads in each. With samples innermost the count puts them along the vector; for a single sample
it finds a row, or the terms of a sum.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations, product

from gpunet.backend.llvm.kernels import (
    Axis,
    Expression,
    Index,
    Kernel,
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

_LATENCY = 0.32
"""Of a multiply-add, per register: a core has registers enough for twice the sums in flight."""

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


def _or_none(axes: list[Axis]) -> list[Axis | None]:
    """A kernel without a loop that suits a vector uses one lane."""
    return [*axes] if axes else [None]


def _access_cycles(index: Index, vector: Axis | None, width: int) -> float:
    stride = index.stride(vector)
    return 0.5 if stride in (0, 1) else 1.5 if stride == 2 else 1.2 * width


def _operation_cycles(expressions: Iterable[Expression]) -> float:
    return sum(_CYCLES.get(each.op, 0.5) for each in expressions)


def elementwise(kernel: Kernel, target: Target) -> Schedule:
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
            short = turns * math.prod(tile.values()) <= _UNROLLED
            if axis is not vector and short and len(kernel.stores) <= _UNROLLED:
                tile[axis] = turns
        candidates.append(Schedule(kernel, vector, vectors * cycles, tile, across))
    return min(candidates, key=lambda each: each.cycles)


class Reduction:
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
            slides = self._slides(last, vector)
            for tile in self._tiles([axis for axis in kernel.axes if axis not in ragged], vector):
                for unrolled in (tile, *(tile | {last: n} for n in slides)):
                    if self._registers(vector, unrolled) <= self._target.registers or not unrolled:
                        cycles = self._cycles(vector, unrolled, _LATENCY * self._target.registers)
                        yield Schedule(kernel, vector, cycles, unrolled)

    def _slides(self, last: Axis, vector: Axis | None) -> list[int]:
        """How far the innermost reduction may be unrolled, so that its turns share their loads."""
        turns = self._turns(last, vector)
        if last is vector:
            return [n for n in (2, 3, 4, 5) if turns % n == 0]
        return [turns] if turns <= _LONGEST_SLIDE and not last.limit else []

    def _tiles(self, axes: list[Axis], vector: Axis | None) -> Iterator[dict[Axis, int]]:
        most = self._target.registers - 2

        def sizes(axis: Axis) -> list[int]:
            """Each the smallest that needs its number of tiles."""
            turns = self._turns(axis, vector)
            return sorted(
                {math.ceil(turns / math.ceil(turns / n)) for n in range(2, most + 1)} - {1}
            )

        yield {}
        for chosen in (*combinations(axes, 1), *combinations(axes, 2)):
            for counts in product(*map(sizes, chosen)):
                if math.prod(counts) <= most:
                    yield dict(zip(chosen, counts, strict=True))

    def _turns(self, axis: Axis, vector: Axis | None) -> int:
        return math.ceil(self._extents[axis] / (self._target.lanes if axis is vector else 1))

    def _sums(self, tile: Tile) -> int:
        return math.prod(n for axis, n in tile.items() if axis in self._kernel.axes)

    def _loads(self, index: Index, vector: Axis | None, tile: Tile) -> int:
        """How many different vectors a tile reads at this index."""
        steps = {axis: self._target.lanes if axis is vector else 1 for axis in tile}
        return math.prod(places_by_stride(index, tile, steps).values())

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
        # Loads also compete with the arithmetic, and the loop has its own instructions.
        busy = max(terms * self._arithmetic, loading) + 0.15 * loading + 0.3
        turn = max(busy, latency * terms / sums)

        def tiles(axis: Axis) -> float:
            """A last, smaller tile has too few sums to be much quicker."""
            full, rest = divmod(self._turns(axis, vector), size := tile.get(axis, 1))
            return full + (max(0.7, rest / size) if rest else 0)

        turns = [tiles(axis) for axis in kernel.reduced]

        def access(index: Index) -> float:
            if vector not in kernel.reduced:
                return _access_cycles(index, vector, width)
            neighbours = any(index.stride(axis) == 1 for axis in tile if axis in kernel.axes)
            return 1.5 if neighbours else 2.5  # to add up its lanes, and to store the one number

        finishing = self._epilogue + sum(map(access, self._outer)) * (
            2 if kernel.overlapping else 1
        )
        per_tile = math.prod(turns) * turn + math.prod(turns[:-1]) + sums * finishing + 8
        return math.prod(map(tiles, kernel.axes)) * per_tile


def places_by_stride(index: Index, turns: Tile, steps: Tile) -> dict[object, int]:
    """How many places these turns reach at each stride. A window and its position share theirs."""
    places: dict[object, int] = defaultdict(lambda: 1)
    for variable, stride in index.terms:
        if isinstance(variable, Axis):
            places[abs(stride) * steps.get(variable, 1)] += turns.get(variable, 1) - 1
        else:
            places[variable] = math.prod(turns.get(axis, 1) for axis in variable.index.axes)
    return places
