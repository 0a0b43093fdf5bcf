"""One worker's share of a batch, on its way through the forward and the backward pass."""

from typing import TYPE_CHECKING

from gpunet.backend.base import Backend
from gpunet.engines.head import headless
from gpunet.engines.passes import Backward, Forward
from gpunet.engines.task import Shared

if TYPE_CHECKING:
    from gpunet.engines.descent import Descent


class Shards:
    """Leaves each shard's gradient in its "sum" buffer, and the factors in theirs."""

    def __init__(
        self, task: "Descent", backend: Backend, shared: Shared, worker: int, workers: int
    ) -> None:
        self._task, self._shared, job = task, shared, task.job
        network, transform, self._samples = task.network, job.transform, shared[task.samples]
        if task.head:
            (network, transform), self._samples = headless(network), shared["head"]
        self._own = range(worker, task.shards, workers)
        skipped = task.network.size - network.size
        self._sums = [shared[f"sum{n}"][skipped:] for n in range(task.shards)]
        self._spans = [slice(span.start - skipped, span.stop - skipped) for span in task.summed]
        parameters = shared["state0"][skipped:]
        # With several tiles a step, the weights are arranged once for all. With one, a worker
        # needs no gradient of its own to add from.
        several, stored = workers * task.tile < job.batch_size, self._samples.dtype
        forward = Forward(network, backend, parameters, transform, stored, task.tile, fixed=several)
        direct = None if several else self._sums[worker]
        self._backward = backward = Backward(
            forward, job.loss, task.classes, gradient=direct, factored=task.factored
        )
        self._factors = [
            (own, shared[f"{which} {name}"])
            for name, factors in backward.factors.items()
            for which, own in factors.items()
            if f"{which} {name}" in shared
        ]

    def add_up(self, first: int, size: int) -> None:
        """Differentiate this worker's tiles of the `size` samples from `first` on."""
        self._backward.forward.plan.refresh()
        for shard in self._own:
            self._add_up(shard, first, size)

    def _add_up(self, shard: int, first: int, size: int) -> None:
        tile, total, gradient = self._task.tile, self._sums[shard], self._backward.gradient
        places = range(shard * tile, size, len(self._sums) * tile)
        if not places:
            for span in self._spans:
                total[span] = 0
        if not shard:
            for _, whole in self._factors:
                whole[size:] = 0
        for place in places:
            used = min(tile, size - place)
            self._differentiate(first, place, used, size)
            for own, whole in self._factors:
                whole[place : place + used] = own[:used]
            for span in self._spans if total is not gradient else ():
                if place == places.start:
                    total[span] = gradient[span]
                else:
                    total[span] += gradient[span]

    def _differentiate(self, first: int, place: int, used: int, batch: int) -> None:
        part = slice(first + place, first + place + used)
        inputs = self._samples[slice(place, place + used) if self._task.head else part]
        losses = self._backward.run(inputs, self._shared["targets"][part], batch)
        self._shared["losses"][part] = losses
