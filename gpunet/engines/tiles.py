"""How the array engine's workers share out inference and training steps.

A batch is cut into *tiles* that stay in cache, and the tiles are dealt to a few *shards*, each of
which adds up its tiles in order. Both cuts follow from the network and the batch size alone, so
the number of workers changes who computes a sum, never its order.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend.base import Array, Backend, Plan, samples_first
from gpunet.engines.base import Feed, Job
from gpunet.engines.passes import Backward, Forward
from gpunet.engines.task import Buffers, Meet, Shared, Task, Work
from gpunet.layers import BUILT_IN
from gpunet.network import Network

MAX_SHARDS = 4
"""Each costs a pass over the gradient in every step, whether or not there is a core for it."""

_SHARD_CONNECTIONS = 2_000_000
"""Less work than this does not pay for meeting another worker."""

_UPDATE_BLOCK = 32_768
"""Parameters per run of the optimizer's passes on a CPU, so that all but the first hit cache."""

_WORKER_PARAMETERS = 50_000
_STAGED_VALUES = 4_000_000


def tile_size(network: Network, backend: Backend, samples: int) -> int:
    """How many of `samples` go through the layers at once."""
    most = max(1, backend.largest_tile(network.units, network.parameters))
    tiles = math.ceil(samples / (1 << most.bit_length() - 1))
    if backend.name == "cpu" and samples * network.connections >= 2 * _SHARD_CONNECTIONS:
        tiles += tiles % 2
    return math.ceil(samples / tiles)


@dataclass(frozen=True)
class Tiled(Task):
    network: Network
    dtype: DTypeLike
    stored: DTypeLike
    """The type of the stored samples."""
    tile: int

    @property
    def portable(self) -> bool:
        built_in = all(type(layer) in BUILT_IN for layer in self.network.layers)
        return built_in and self.dtype == np.float32


@dataclass(frozen=True)
class Inference(Tiled):
    """From "parameters" and "inputs" to a buffer for each layer from `first` on, by its number."""

    feed: Feed
    first: int

    @property
    def capacity(self) -> int:
        """How many samples the buffers hold."""
        stages = self.network.stages[self.first :]
        values = math.prod(self.feed.shape) + sum(math.prod(stage.output) for stage in stages)
        group = self.tile * MAX_SHARDS
        return group * (_STAGED_VALUES // (group * values)) or 2 * self.tile

    def buffers(self) -> Buffers:
        stages = list(enumerate(self.network.stages))[self.first :]
        return {
            "parameters": ((self.network.size,), self.dtype),
            "inputs": ((self.capacity, math.prod(self.feed.shape)), self.stored),
            **{str(n): ((self.capacity, *stage.output), self.dtype) for n, stage in stages},
        }

    def prepare(self, backend: Backend, shared: Shared, worker: int, workers: int) -> Work:
        tile, inputs = self.tile, shared["inputs"]
        forward = Forward(
            self.network,
            backend,
            shared["parameters"],
            self.feed,
            self.stored,
            tile,
            every_layer=self.first == 0,
        )
        results = [
            (shared[str(n)], y) for n, y in enumerate(forward.activations) if n >= self.first
        ]

        def work(count: int, meet: Meet) -> None:
            for start in range(worker * tile, count, workers * tile):
                forward.inputs[...] = inputs[start : start + tile]
                forward.plan.run()
                for result, y in results:
                    result[start : start + tile] = samples_first(y, result.shape[1:])

        return work


@dataclass(frozen=True)
class Training(Tiled):
    """Steps through "inputs", "targets", "warps" and "coefficients", which change "state0",
    "state1", ... and fill "losses"."""

    job: Job
    classes: bool
    shards: int

    @property
    def portable(self) -> bool:
        parts = self.job.loss, self.job.optimizer
        return super().portable and all(type(p).__module__.startswith("gpunet.") for p in parts)

    @property
    def most_workers(self) -> int:
        """A worker with no shard still takes a part of a large update."""
        return max(self.shards, min(MAX_SHARDS, self.network.parameters // _WORKER_PARAMETERS))

    @property
    def capacity(self) -> int:
        """How many samples the buffers hold: whole batches."""
        batch, values = self.job.batch_size, math.prod(self.job.feed.shape) + self.network.outputs
        return batch * max(1, _STAGED_VALUES // (batch * (values + 64)))

    def buffers(self) -> Buffers:
        network, job, count, real = self.network, self.job, self.capacity, self.dtype
        coefficients = job.optimizer.coefficients(np.ones(1), np.zeros(1)).shape[1]
        return {
            "inputs": ((count, math.prod(job.feed.shape)), self.stored),
            "targets": ((count,), np.int32) if self.classes else ((count, network.outputs), real),
            "warps": ((count, 2, job.warp_terms), real),
            "coefficients": ((count // job.batch_size, coefficients), real),
            "losses": ((count,), real),
            **{f"state{n}": ((network.size,), real) for n in range(1 + job.optimizer.slots)},
            **{f"sum{n}": ((network.parameters,), real) for n in range(self.shards)},
        }

    def prepare(self, backend: Backend, shared: Shared, worker: int, workers: int) -> Work:
        job, tile, batch, shards = self.job, self.tile, self.job.batch_size, self.shards
        forward = Forward(
            self.network, backend, shared["state0"], job.feed, self.stored, tile, job.warp_terms
        )
        # With one tile each, workers need no gradient of their own to add from.
        direct = shared.get(f"sum{worker}") if workers * tile >= batch else None
        backward = Backward(forward, job.loss, self.classes, gradient=direct)
        update, coefficients = self._record_update(backend, shared, worker, workers)
        staged = [(forward.inputs, shared["inputs"]), (backward.targets, shared["targets"])]
        staged += [(forward.warps, shared["warps"])] if job.warp_terms else []

        def add_up(total: Array, starts: range) -> None:
            if not starts:
                total.fill(0)
            for start in starts:
                used = min(tile, starts.stop - start)
                for own, source in staged:
                    own[:used] = source[start : start + used]
                if used < tile:  # a custom layer may make NaN of a blank sample, and 0 * NaN is NaN
                    forward.inputs[used:] = shared["inputs"][start : start + 1]
                backward.weigh(used, (starts.stop - 1) % batch + 1)
                forward.plan.run()
                shared["losses"][start : start + used] = backward.losses[:used]
                if start != starts.start:
                    total += backward.gradient
                elif direct is None:
                    total[...] = backward.gradient

        def work(count: int, meet: Meet) -> None:
            for step, first in enumerate(range(0, count, batch)):
                end = min(first + batch, count)
                for shard in range(worker, shards, workers):
                    add_up(shared[f"sum{shard}"], range(first + shard * tile, end, shards * tile))
                coefficients[...] = shared["coefficients"][step]
                meet()
                update.run()
                meet()

        return work

    def _record_update(
        self, backend: Backend, shared: Shared, worker: int, workers: int
    ) -> tuple[Plan, Array]:
        """A worker's part of adding up the shards and updating, and its coefficients' buffer."""
        optimizer, count, plan = self.job.optimizer, self.network.parameters, backend.plan()
        coefficients = plan.zeros(shared["coefficients"].shape[1])
        blocks = (
            workers * math.ceil(count / _UPDATE_BLOCK / workers) if backend.name == "cpu" else 1
        )
        size = 16 * math.ceil(count / blocks / 16)  # whole cache lines
        scratch = plan.zeros(size)
        for start in range(worker * size, count, workers * size):
            part = slice(start, min(start + size, count))
            total, *others = (shared[f"sum{n}"][part] for n in range(self.shards))
            for other in others:
                total = plan.add(total, other, out=scratch[: len(total)])
            weights, *state = (shared[f"state{n}"][part] for n in range(1 + optimizer.slots))
            optimizer.plan(plan, weights, total, state, coefficients)
        return plan, coefficients
