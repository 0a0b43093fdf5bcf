"""The array engine: any network, on either backend, through the layers' array code.

A batch is cut into *tiles* that stay in cache, and the tiles are dealt to a few *shards*, each of
which adds up its tiles in order. Both cuts follow from the network and the batch size alone, so
the number of threads changes who computes a sum, never its order.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Backend, Plan, samples_first, to_host
from gpunet.engines.base import Engine, Feed, Job, Steps, Trainer
from gpunet.engines.passes import Backward, Forward
from gpunet.engines.team import Meet, together
from gpunet.losses import Loss
from gpunet.network import Network

MAX_SHARDS = 4
"""More threads than this would mostly queue for the interpreter lock."""

_SHARD_CONNECTIONS = 3_000_000
"""Less work than this does not pay for waking a thread."""

_UPDATE_BLOCK = 32_768
"""Parameters per run of the optimizer's passes on a CPU, so that all but the first hit cache."""


def tile_size(network: Network, backend: Backend, samples: int) -> int:
    """How many of `samples` go through the layers at once."""
    most = 2 ** int(math.log2(max(1, backend.tile_units // network.units)))
    tiles = math.ceil(samples / most)
    if backend.name == "cpu" and samples * network.connections >= 2 * _SHARD_CONNECTIONS:
        tiles += tiles % 2
    return math.ceil(samples / tiles)


class ArrayEngine(Engine):
    name = "array"

    def __init__(self, network: Network, backend: Backend) -> None:
        super().__init__(network, backend)
        self._parameters = backend.plan().zeros(network.size)
        self._forward = lru_cache(maxsize=4 * MAX_SHARDS)(self._record_forward)

    def load(self, parameters: Array) -> None:
        self._parameters[...] = self.backend.put(parameters)

    def outputs(self, feed: Feed, inputs: Array) -> Array:
        return self._infer(feed, inputs, slice(-1, None))[0].reshape(len(inputs), -1)

    def activations(self, feed: Feed, inputs: Array) -> list[Array]:
        """Every layer's outputs, each (samples, *its shape)."""
        return self._infer(feed, inputs, slice(None))

    def gradients(
        self, feed: Feed, loss: Loss, inputs: Array, targets: Array
    ) -> tuple[float, Array]:
        return self._mean(feed, loss, inputs, targets, curvature=False)

    def curvature(self, feed: Feed, loss: Loss, inputs: Array, targets: Array) -> Array:
        """The mean Gauss-Newton diagonal, as a flat host vector."""
        return self._mean(feed, loss, inputs, targets, curvature=True)[1]

    def trainer(self, job: Job, models: int = 1) -> Trainer:
        return ArrayTrainer(self.network, self.backend, job, models)

    def _record_forward(self, feed: Feed, stored: Any, samples: int, worker: int) -> Forward:
        return Forward(self.network, self.backend, self._parameters, feed, stored, samples)

    def _infer(self, feed: Feed, inputs: Array, layers: slice) -> list[Array]:
        backend, count = self.backend, len(inputs)
        inputs = backend.put(inputs)
        # Rounded up to a power of two, so that a few recorded plans serve every count.
        tile = tile_size(self.network, backend, 1 << (count - 1).bit_length())
        starts = range(0, count, tile)
        workers = min(backend.threads, MAX_SHARDS, len(starts))
        shapes = [stage.output for stage in self.network.stages[layers]]
        results = [backend.xp.empty((count, *shape), backend.dtype) for shape in shapes]

        def work(worker: int, meet: Meet) -> None:
            forward = self._forward(feed, inputs.dtype, tile, worker)
            for start in starts[worker::workers]:
                used = min(tile, count - start)
                forward.inputs[:used] = inputs[start : start + used]
                forward.plan.run()
                for result, y in zip(results, forward.activations[layers], strict=True):
                    result[start : start + used] = samples_first(y, result.shape[1:])[:used]

        together(workers, work)
        return results

    def _mean(
        self, feed: Feed, loss: Loss, inputs: Array, targets: Array, curvature: bool
    ) -> tuple[float, Array]:
        count = len(inputs)
        inputs, targets = self.backend.put(inputs), self.backend.put(targets)
        tile = tile_size(self.network, self.backend, count)
        forward = self._record_forward(feed, inputs.dtype, tile, 0)
        backward = Backward(forward, loss, targets.ndim == 1, curvature)
        total, gradient = 0.0, self.backend.plan().zeros(self.network.parameters)
        for start in range(0, count, tile):
            used = min(tile, count - start)
            forward.inputs[:used] = inputs[start : start + used]
            backward.targets[:used] = targets[start : start + used]
            backward.weigh(used, count)
            forward.plan.run()
            total += float(backward.losses[:used].sum())
            gradient += backward.gradient
        return total / count, to_host(gradient)


class ArrayTrainer(Trainer):
    def __init__(self, network: Network, backend: Backend, job: Job, models: int) -> None:
        self._network, self._backend, self._job = network, backend, job
        zeros = backend.plan().zeros
        self._states = [zeros(1 + job.optimizer.slots, network.size) for _ in range(models)]
        self._state = [zeros(network.size) for _ in range(1 + job.optimizer.slots)]
        self._tile = tile_size(network, backend, job.batch_size)
        self._tiles = math.ceil(job.batch_size / self._tile)
        self._shards = min(self._tiles, MAX_SHARDS if backend.name == "cpu" else 1)
        self._workers = min(self._shards, backend.threads)
        self._passes: list[Backward] = []

    def set_data(self, inputs: Array, targets: Array) -> None:
        self._inputs, self._targets = self._backend.put(inputs), self._backend.put(targets)
        if not self._passes:
            self._record()

    def set_state(self, model: int, state: Array) -> None:
        self._states[model][...] = self._backend.put(state)

    def state(self, model: int) -> Array:
        return to_host(self._states[model]).copy()

    def run(self, steps: Sequence[Steps]) -> list[float]:
        losses = []
        for state, stretch in zip(self._states, steps, strict=True):
            for row, working in zip(state, self._state, strict=True):
                working[...] = row
            losses.append(self._run(stretch))
            for row, working in zip(state, self._state, strict=True):
                row[...] = working
        return losses

    def _record(self) -> None:
        network, backend, job = self._network, self._backend, self._job
        for _ in range(self._workers):
            forward = Forward(
                network,
                backend,
                self._state[0],
                job.feed,
                self._inputs.dtype,
                self._tile,
                job.warp_terms,
            )
            self._passes.append(Backward(forward, job.loss, self._targets.ndim == 1))
        if self._tiles == self._workers:
            self._sums = [backward.gradient for backward in self._passes]
        else:
            self._sums = [backend.plan().zeros(network.parameters) for _ in range(self._shards)]
        self._updates = [self._record_update(worker) for worker in range(self._workers)]

    def _record_update(self, worker: int) -> tuple[Plan, Array]:
        """A worker's part of adding up the shards and updating, and its coefficients' buffer."""
        optimizer, count = self._job.optimizer, self._network.parameters
        plan = self._backend.plan()
        coefficients = plan.zeros(optimizer.coefficients(np.ones(1), np.zeros(1)).shape[1])
        block = _UPDATE_BLOCK if self._backend.name == "cpu" else count
        for start in range(worker * block, count, self._workers * block):
            part = slice(start, min(start + block, count))
            total, *others = (shard[part] for shard in self._sums)
            for other in others:
                plan.add(total, other, out=total)
            weights, *state = (row[part] for row in self._state)
            optimizer.plan(plan, weights, total, state, coefficients)
        return plan, coefficients

    def _run(self, steps: Steps) -> float:
        backend, tile, batch = self._backend, self._tile, self._job.batch_size
        samples, table = backend.put(steps.samples.astype(np.intp)), backend.put(steps.coefficients)
        warps = None if steps.warps is None else backend.put(steps.warps)
        targets = self._targets[samples]
        losses = backend.xp.zeros(len(samples), backend.dtype)

        def differentiate(backward: Backward, start: int, stop: int, size: int) -> None:
            forward, used = backward.forward, stop - start
            backend.gather(self._inputs, samples[start:stop], forward.inputs[:used])
            backward.targets[:used] = targets[start:stop]
            if warps is not None:
                forward.warps[:used] = warps[start:stop]
            backward.weigh(used, size)
            forward.plan.run()
            losses[start:stop] = backward.losses[:used]

        def work(worker: int, meet: Meet) -> None:
            backward, (update, coefficients) = self._passes[worker], self._updates[worker]
            for step, first in enumerate(range(0, len(samples), batch)):
                end = min(first + batch, len(samples))
                for shard in range(worker, self._shards, self._workers):
                    total = self._sums[shard]
                    starts = range(first + shard * tile, end, self._shards * tile)
                    if not starts:
                        total.fill(0)
                    for start in starts:
                        differentiate(backward, start, min(start + tile, end), end - first)
                        if start != starts[0]:
                            total += backward.gradient
                        elif total is not backward.gradient:
                            total[...] = backward.gradient
                coefficients[...] = table[step]
                meet()
                update.run()
                meet()

        together(self._workers, work)
        return float(to_host(losses).sum(dtype=np.float64))
