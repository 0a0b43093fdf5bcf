"""How each phase is shared out over a block's threads.

A phase is many *items*, each a few sums in one thread's registers. Long runs of columns reuse what
they load but leave threads idle; sharing an item's terms among several lanes (its *parts*) fills
the block but costs shuffles. The choice is made by counting instructions, never by timing, so a
network always adds its terms in the same order.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from gpunet.backend.geometry import Geometry, Volume
from gpunet.engines.fused.layout import ceil_div

WARP = 32
SCHEDULERS = 4
"""A multiprocessor issues four instructions a cycle, but only one load from shared memory."""
TURNS_PER_LOAD = 1.5
"""Lanes that read different maps often meet in a bank."""
MAX_RUN = 32
MAX_TAPS = 27
MAX_POOLED = 64
"""Inputs of one run of pooling windows."""


class Tiling(NamedTuple):
    """As in cuda/layers/convolution.cuh, with the threads that it keeps busy, and for how long."""

    run: int
    parts: int
    sums: int
    threads: int
    cycles: float


@dataclass(frozen=True)
class Phase:
    """One way to do a phase: `items` items of `sums` sums, each over `terms` terms."""

    run: int
    items: int
    sums: int
    terms: int
    loads: int
    """For each term, as is `arithmetic`."""
    arithmetic: int

    def tiling(self, parts: int, threads: int) -> Tiling:
        warps, turns = ceil_div(self.items * parts, WARP), ceil_div(self.terms, parts)
        shuffles = sum(ceil_div(self.sums, lanes) for lanes in _PARTS if 1 < lanes <= parts)
        totals = ceil_div(self.sums, parts)
        loads = turns * self.loads + shuffles + totals
        instructions = loads + turns * (self.arithmetic + 8) + 3 * shuffles + 6 * totals + 20
        throughput = max(warps * loads * TURNS_PER_LOAD, ceil_div(warps, SCHEDULERS) * instructions)
        latency = ceil_div(warps * WARP, threads) * (instructions + 30 * turns)
        return Tiling(self.run, parts, self.sums, warps * WARP, throughput + latency / 4)


def cheapest(phases: Iterable[Phase], threads: int) -> Tiling:
    tilings = (phase.tiling(parts, threads) for phase, parts in product(phases, _PARTS))
    return min(tilings, key=lambda tiling: tiling.cycles)


def parts_for(items: int, terms: int, threads: int, most: int = WARP) -> int:
    """The most lanes per item that have a term each and still fit the block."""
    return max(p for p in _PARTS if p == 1 or p <= min(most, terms, threads // items))


def matrix(rows: int, quads: int, threads: int) -> tuple[int, int]:
    """The lanes that share four rows going forward, and a quad of columns going backward.

    Either way, neighbouring lanes should read whole sectors of a row between them.
    """
    along_rows = max(
        parts_for(ceil_div(rows, 4), quads, threads), parts_for(1, quads // 4, threads)
    )
    return along_rows, parts_for(quads, rows, threads, most=16)


def pooling(output: Volume, window: tuple[int, int], threads: int) -> tuple[int, int]:
    """The windows in a run, which divides a row, and the lanes that share a map going backward."""
    (maps, rows, columns), (down, across) = output, window
    longest = max(1, min(MAX_RUN, MAX_POOLED // (down * across)))
    run = max(n for n in range(1, longest + 1) if columns % n == 0)
    # Up to twice as many lanes as there are rows of inputs, so that none takes a second turn.
    return run, parts_for(maps, 2 * rows * down * columns // run - 1, threads)


def forward(geometry: Geometry, threads: int) -> Tiling:
    (maps, rows, columns), (height, width) = geometry.output, geometry.size
    links = ceil_div(geometry.kernels, maps)
    phases = (
        Phase(
            run,
            items=maps * rows * ceil_div(columns, run),
            sums=run,
            terms=links,
            loads=height * (_span(geometry, run, width) + width),
            arithmetic=height * (width * run + _checks(geometry, run, width)),
        )
        for run in _runs(columns, geometry)
    )
    return cheapest(phases, threads)


def by_input(geometry: Geometry, threads: int) -> Tiling:
    (maps, rows, columns), (height, width) = geometry.input, geometry.size
    stride, links = geometry.stride[1], max(Counter(s for _, s in geometry.links).values())

    def phase(run: int) -> Phase:
        # A whole row's edges are known when compiling; a shorter run must test each load.
        outputs = geometry.output[2] if run >= columns else ceil_div(run + width - 1, stride)
        products = outputs * width if run >= columns else run * width // stride + outputs
        items = maps * rows * ceil_div(columns, run)
        return Phase(run, items, run, links, height * (outputs + width), height * (products + 8))

    runs = [run for run in _runs(columns, geometry) if run % stride == 0 or run == columns]
    return cheapest(map(phase, runs or [min(stride, columns)]), threads)


def by_weight(geometry: Geometry, threads: int) -> Tiling:
    (_, rows, columns), (height, width) = geometry.output, geometry.size
    pieces = [(1, taps) for taps in range(1, width + 1) if width % taps == 0] + [(height, width)]
    phases = (
        Phase(
            run,
            items=geometry.kernels * height * width // (down * across),
            sums=down * across + 1,
            terms=rows * ceil_div(columns, run),
            loads=run + down * _span(geometry, run, across),
            arithmetic=run * (down * across + 1) + down * _checks(geometry, run, across),
        )
        for run in _runs(columns, geometry)
        for down, across in pieces
        if down * across <= MAX_TAPS
    )
    return cheapest(phases, threads)


_PARTS = (1, 2, 4, 8, 16, 32)


def _span(geometry: Geometry, run: int, width: int) -> int:
    return min((run - 1) * geometry.stride[1] + width, run * width)


def _checks(geometry: Geometry, run: int, width: int) -> int:
    """Each load is tested if a row's last run is short, or its windows reach into the padding."""
    tested = geometry.output[2] % run or geometry.before[1]
    return _span(geometry, run, width) if tested else 0


def _runs(columns: int, geometry: Geometry) -> range:
    """The runs whose products, unrolled, keep the code short."""
    return range(1, max(1, min(columns, MAX_RUN, 160 // geometry.size[1])) + 1)
