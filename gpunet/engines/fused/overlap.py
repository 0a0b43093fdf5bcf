"""Memory traffic for the threads that a convolution leaves idle, as in cuda/overlap.cuh.

Going forward they prefetch the later layers' weights. Going backward, at batch 1, they do the
deferred update of the last rows of the largest matrix. Those rows are then read twice, for the
deltas and for the update, so a step moves more bytes but waits for fewer. Each phase is given as
much as L2 can move while it lasts.
"""

from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from gpunet.engines.fused import tiling
from gpunet.engines.fused.layout import Family, Layout, Place
from gpunet.layers import Conv

# What L2 should move in a cycle, and the threads that it takes to keep one float a cycle under
# way. Both are estimates, not measurements. No result depends on them, other than in its rounding.
_FLOATS_PER_CYCLE = 8
_THREADS_PER_FLOAT = 24


@dataclass
class Pass:
    """One phase of a convolution. The weights [start, stop) are moved meanwhile."""

    tiling: tiling.Tiling
    start: int = 0
    stop: int = 0


class Passes(NamedTuple):
    forward: Pass
    by_input: Pass
    by_weight: Pass


class Overlap:
    """Every convolution's passes, with the prefetches and deferred updates scheduled on them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.passes: dict[Place, Passes] = {}
        for place in layout.places:
            if isinstance(place.stage.layer, Conv) and place.family is Family.SUMMED:
                geometry = place.stage.layer.geometry(place.stage.input)
                ways = tiling.forward, tiling.by_input, tiling.by_weight
                self.passes[place] = Passes(*(Pass(way(geometry, layout.threads)) for way in ways))
        self.preloaded = self._schedule_prefetches()
        matrices = [p for p in layout.places if p.family is Family.MATRIX and p.stage.layer.learns]
        self.matrix = max(matrices, key=lambda place: place.floats, default=None)
        self.deferred_rows = self._schedule_updates(self.matrix) if self.matrix else 0

    def _schedule_prefetches(self) -> int:
        """To the convolutions that come before any use. Returns how many weights are left."""
        layout, left = self._layout, self._layout.resident
        front = takewhile(lambda place: place.family is Family.SUMMED, layout.places)
        for own in (self.passes[place].forward for place in front if place in self.passes):
            share = min(self._room(own) // 8 * 8, max(0, left - layout.summed))
            own.start, own.stop = left - share, left
            left = own.start
        return left

    def _schedule_updates(self, matrix: Place) -> int:
        """To the convolutions below the matrix, last row first. Returns how many rows they took."""
        layout, rows = self._layout, matrix.rows
        first, below = layout.starts[matrix], layout.places[: layout.places.index(matrix)]
        for place in (place for place in below if place in self.passes):
            _, by_input, by_weight = self.passes[place]
            for own in [by_input, by_weight] if place.input.at else [by_weight]:
                own.start = own.stop = first + rows * matrix.pitch
                room = self._room(own)
                while rows and room >= (cost := matrix.pitch * self._trips(own.start)):
                    rows, room, own.start = rows - 1, room - cost, own.start - matrix.pitch
        return matrix.rows - rows

    def _trips(self, row_end: int) -> int:
        """A row's slot is read. Unless it is resident, the row is read and written too."""
        return 1 if row_end <= self._layout.resident else 3

    def _room(self, own: Pass) -> int:
        """The floats that can pass to and from L2 during a phase."""
        idle = max(0, self._layout.threads - own.tiling.threads)
        return int(own.tiling.cycles * min(_FLOATS_PER_CYCLE, idle / _THREADS_PER_FLOAT))
