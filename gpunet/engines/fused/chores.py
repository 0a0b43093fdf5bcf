"""What the threads that a convolution leaves idle do meanwhile, as in cuda/chores.cuh.

Going forward they fetch the later layers' weights. Going backward, at batch 1, they update the last
rows of the largest matrix. Each phase is given as much as L2 can move while it lasts.
"""

from dataclasses import dataclass
from itertools import takewhile

from gpunet.engines.fused import tiling
from gpunet.engines.fused.layout import Family, Layout, Place
from gpunet.layers import Conv

FLOATS_PER_CYCLE = 8
THREADS_PER_FLOAT = 24
"""What L2 is expected to move in a cycle, and the threads it takes to have so much under way."""


@dataclass(eq=False)
class Pass:
    """One of a convolution's three phases. Its chore is the weights [start, stop)."""

    tiling: tiling.Tiling
    start: int = 0
    stop: int = 0


class Chores:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.passes = {
            place: [
                Pass(choose(layer.geometry(place.stage.input), layout.threads))
                for choose in (tiling.forward, tiling.by_input, tiling.by_weight)
            ]
            for place in layout.places
            if isinstance(layer := place.stage.layer, Conv) and place.family is Family.SUMMED
        }
        self.preloaded = self._share_fetches()
        """The leading weights that no chore fetches."""
        matrices = [p for p in layout.places if p.family is Family.MATRIX and p.stage.layer.learns]
        self.matrix = max(matrices, key=lambda place: place.floats, default=None)
        self.late_rows = self._share_updates(self.matrix) if self.matrix else 0
        """Of that matrix."""

    def _share_fetches(self) -> int:
        layout, start = self._layout, self._layout.resident
        for place in takewhile(lambda place: place.family is Family.SUMMED, layout.places):
            for own in self.passes.get(place, [])[:1]:
                room = min(self._room(own) // 32 * 32, max(0, start - layout.summed))
                own.start, own.stop = start - room, start
                start = own.start
        return start

    def _share_updates(self, matrix: Place) -> int:
        layout, first = self._layout, self._layout.starts[matrix]
        start = end = first + matrix.floats
        for place in layout.places[: layout.places.index(matrix)]:
            # The first layer has no pass by input.
            for own in self.passes.get(place, [])[1 if place.input.at else 2 :]:
                room, own.stop = self._room(own), start
                while start > first:
                    # A row's slot is read. A row that is not resident is also read and written.
                    room -= matrix.pitch * (1 if start <= layout.resident else 3)
                    if room < 0:
                        break
                    start -= matrix.pitch
                own.start = start
        return (end - start) // matrix.pitch

    def _room(self, own: Pass) -> int:
        idle = self._layout.threads - own.tiling.threads
        return int(own.tiling.cycles * min(FLOATS_PER_CYCLE, max(0, idle) / THREADS_PER_FLOAT))
