"""The array engine's task for training: in each step, differentiate, meet, update, and meet."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpunet.backend.base import Array, Backend, Plan
from gpunet.engines.base import Job
from gpunet.engines.passes import Backward, Forward
from gpunet.engines.task import Buffers, Meet, Shared, Work
from gpunet.engines.tiles import MAX_SHARDS, STAGED_VALUES, Tiled
from gpunet.layers import Dense
from gpunet.network import Slot

_BLOCK = 32_768
"""Parameters per run of the optimizer's passes on a CPU, so that all but the first hit cache."""

_WORKER_PARAMETERS = 50_000
"""Fewer to update do not pay for a worker."""

_CACHED_INPUTS = 150_000
"""A batch's inputs to a factored layer are read once per block, so they must stay in cache."""


@dataclass(frozen=True)
class Descent(Tiled):
    """Steps through "inputs", "targets", "warps" and "coefficients", which change "state0",
    "state1", ... and fill "losses"."""

    job: Job
    classes: bool
    on_cpu: bool

    @property
    def portable(self) -> bool:
        parts = self.job.loss, self.job.optimizer
        return super().portable and all(type(p).__module__.startswith("gpunet.") for p in parts)

    @property
    def shards(self) -> int:
        return min(math.ceil(self.job.batch_size / self.tile), MAX_SHARDS if self.on_cpu else 1)

    @property
    def most_workers(self) -> int:
        """A worker with no shard still takes a part of a large update."""
        updaters = min(MAX_SHARDS, self.network.parameters // _WORKER_PARAMETERS)
        return max(self.shards, updaters if self.on_cpu else 1)

    @cached_property
    def factored(self) -> dict[str, Slot]:
        """The weights, by layer, whose gradient is never held whole.

        It would not fit the cache. The tiles leave its two factors instead, and the update
        multiplies out one block of it at a time, just before it is used.
        """
        dense = [stage.name for stage in self.network.stages if type(stage.layer) is Dense]
        weights = {name: self.network.slots[f"{name}.weight"] for name in dense if self.on_cpu}
        return {
            name: slot
            for name, slot in weights.items()
            if math.prod(slot.shape) > 2 * _BLOCK
            and slot.shape[1] * self.job.batch_size <= _CACHED_INPUTS
        }

    @cached_property
    def summed(self) -> list[slice]:
        """The other parameters, whose gradients the shards add up."""
        edges = [edge for slot in self.factored.values() for edge in (slot.start, slot.stop)]
        edges = [0, *edges, self.network.parameters]
        return [slice(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]

    def buffers(self) -> Buffers:
        network, job, batch, real = self.network, self.job, self.job.batch_size, self.dtype
        values = math.prod(job.feed.shape)
        steps = max(1, STAGED_VALUES // (batch * (values + network.outputs + 64)))
        count, coefficients = steps * batch, job.optimizer.coefficients(np.ones(1), np.zeros(1))
        return {
            "inputs": ((count, values), self.stored),
            "targets": ((count,), np.int32) if self.classes else ((count, network.outputs), real),
            "warps": ((count, 2, job.warp_terms), real),
            "coefficients": ((steps, coefficients.shape[1]), real),
            "losses": ((count,), real),
            **{f"state{n}": ((network.size,), real) for n in range(1 + job.optimizer.slots)},
            **{f"sum{n}": ((network.parameters,), real) for n in range(self.shards)},
            **{f"dy {name}": ((batch, w.shape[0]), real) for name, w in self.factored.items()},
            **{f"x {name}": ((batch, w.shape[1]), real) for name, w in self.factored.items()},
        }

    def prepare(self, backend: Backend, shared: Shared, worker: int, workers: int) -> Work:
        batch, shards = self.job.batch_size, range(worker, self.shards, workers)
        tiles = _Tiles(self, backend, shared, worker, workers) if shards else None
        update = backend.plan()
        coefficients = update.zeros(shared["coefficients"].shape[1])
        for part, gradient in self._gradients(update, shared, worker, workers):
            weights, *state = (
                shared[f"state{n}"][part] for n in range(1 + self.job.optimizer.slots)
            )
            self.job.optimizer.plan(update, weights, gradient, state, coefficients)

        def work(count: int, meet: Meet) -> None:
            for step, first in enumerate(range(0, count, batch)):
                if tiles:
                    for shard in shards:
                        tiles.add_up(shard, first, min(batch, count - first))
                coefficients[...] = shared["coefficients"][step]
                meet()
                update.run()
                meet()

        return work

    def _gradients(
        self, plan: Plan, shared: Shared, worker: int, workers: int
    ) -> Iterator[tuple[slice, Array]]:
        """Record how a worker gets the gradient of each of its blocks, and yield them in turn."""
        widest = max((8 * slot.shape[1] for slot in self.factored.values()), default=0)
        scratch = plan.zeros(max(_BLOCK, widest))
        for span in self.summed:
            length = span.stop - span.start
            blocks = workers * math.ceil(length / _BLOCK / workers) if self.on_cpu else 1
            size = 16 * math.ceil(length / blocks / 16)  # whole cache lines
            for start in range(span.start + worker * size, span.stop, workers * size):
                part = slice(start, min(start + size, span.stop))
                total, *others = (shared[f"sum{n}"][part] for n in range(self.shards))
                for other in others:
                    total = plan.add(total, other, out=scratch[: len(total)])
                yield part, total
        for name, slot in self.factored.items():
            (units, inputs), dy, x = slot.shape, shared[f"dy {name}"], shared[f"x {name}"]
            rows = 8 * max(1, _BLOCK // inputs // 8)
            for row in range(worker * rows, units, workers * rows):
                block = dy.T[None, row : row + rows]
                start, size = slot.start + row * inputs, block.shape[1] * inputs
                plan.matmul(block, x, out=scratch[:size].reshape(1, -1, inputs))
                yield slice(start, start + size), scratch[:size]


class _Tiles:
    """One worker's forward and backward passes."""

    def __init__(
        self, task: Descent, backend: Backend, shared: Shared, worker: int, workers: int
    ) -> None:
        self._task, self._shared, job = task, shared, task.job
        forward = Forward(
            task.network,
            backend,
            shared["state0"],
            job.feed,
            task.stored,
            task.tile,
            job.warp_terms,
        )
        # With one tile each, workers need no gradient of their own to add from.
        direct = shared[f"sum{worker}"] if workers * task.tile >= job.batch_size else None
        self._backward = backward = Backward(
            forward, job.loss, task.classes, gradient=direct, factored=task.factored
        )
        self._staged = [(forward.inputs, shared["inputs"]), (backward.targets, shared["targets"])]
        self._staged += [(forward.warps, shared["warps"])] if job.warp_terms else []
        self._factors = [
            (own, shared[f"{which} {name}"])
            for name, pair in backward.factors.items()
            for which, own in zip(("dy", "x"), pair, strict=True)
        ]
        self._sums = [shared[f"sum{n}"] for n in range(task.shards)]

    def add_up(self, shard: int, first: int, size: int) -> None:
        """Differentiate a shard's tiles of the `size` samples from `first` on."""
        tile, total, gradient = self._task.tile, self._sums[shard], self._backward.gradient
        places = range(shard * tile, size, len(self._sums) * tile)
        if not places:
            total.fill(0)
        if not shard:
            for _, whole in self._factors:
                whole[size:] = 0
        for place in places:
            used = min(tile, size - place)
            self._differentiate(first + place, used, size)
            for own, whole in self._factors:
                whole[place : place + used] = own[:used]
            for span in self._task.summed if total is not gradient else ():
                if place == places.start:
                    total[span] = gradient[span]
                else:
                    total[span] += gradient[span]

    def _differentiate(self, start: int, used: int, batch: int) -> None:
        backward, inputs = self._backward, self._backward.forward.inputs
        for own, source in self._staged:
            own[:used] = source[start : start + used]
        if used < len(inputs):  # a custom layer may make NaN of a blank sample, and 0 * NaN is NaN
            inputs[used:] = self._shared["inputs"][start : start + 1]
        backward.weigh(used, batch)
        backward.forward.plan.run()
        self._shared["losses"][start : start + used] = backward.losses[:used]
