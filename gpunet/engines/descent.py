"""The array engine's task for training: in each step, meet, differentiate, meet, and update."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpunet.backend.base import Array, Backend, Plan
from gpunet.backend.numpy import loops
from gpunet.core.network import Slot, Stage
from gpunet.engines.base import Job
from gpunet.engines.head import Head, can_lead, own_rows
from gpunet.engines.shards import Shards
from gpunet.engines.task import Buffers, Meet, Shared, Work
from gpunet.engines.tiles import MAX_SHARDS, STAGED_VALUES, Tiled
from gpunet.engines.warp import Warper
from gpunet.layers import Dense

_BLOCK = 32_768
"""Parameters per run of the optimizer's passes on a CPU, so that all but the first hit cache."""

_WORKER_PARAMETERS = 50_000
"""Fewer to update do not pay for a worker."""

_STAGED_UPDATES = 40_000_000
"""Helpers take over from threads only between two runs, so a run updates at most so many."""

_CACHED_INPUTS = 150_000
"""So many of a batch's inputs to a layer stay in cache while the blocks read them in turn."""

_THIN_TILE = 32
"""Below this, a tile's own product takes longer to store and add up than to compute."""

_KEPT_INPUTS = 8_000_000
"""So many of a batch's inputs to a layer are kept, out of cache, to spare thin tiles that."""

_WARPED_PIXELS = 25_000
"""In one run of the warp's passes on a CPU."""


@dataclass(frozen=True)
class Descent(Tiled):
    """Steps through "inputs", "targets", "warps" and "coefficients", which change "state0",
    "state1", ... and fill "losses"."""

    job: Job
    classes: bool
    on_cpu: bool
    joined: bool
    """Whether the update's passes become one loop: see `backend.loops`."""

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
        names = [stage.name for stage in self.network.stages if self._factors_pay(stage)]
        return {name: self.network.slots[f"{name}.weight"] for name in names}

    def _factors_pay(self, stage: Stage) -> bool:
        if not self.on_cpu or type(stage.layer) is not Dense or stage.weights <= 2 * _BLOCK:
            return False
        # Copying a tile's inputs costs as much as storing a product of four times as many rows.
        # A head copies none.
        leads = stage is self.network.stages[0] and can_lead(self.network)
        cheap = leads or stage.layer.units >= 4 * self.tile
        most = _KEPT_INPUTS if cheap and self.tile < _THIN_TILE else _CACHED_INPUTS
        return math.prod(stage.input) * self.job.batch_size <= most

    @cached_property
    def head(self) -> str | None:
        """The first layer's name, if the workers share it out by units: see `engines.head`."""
        first = self.network.stages[0]
        return first.name if first.name in self.factored and can_lead(self.network) else None

    @property
    def samples(self) -> str:
        """The buffer that the first layer reads."""
        return "warped" if self.job.warp_terms else "inputs"

    @cached_property
    def summed(self) -> list[slice]:
        """The other parameters, whose gradients the shards add up."""
        edges = [edge for slot in self.factored.values() for edge in (slot.start, slot.stop)]
        edges = [0, *edges, self.network.parameters]
        return [slice(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]

    def buffers(self) -> Buffers:
        network, job, batch, real = self.network, self.job, self.job.batch_size, self.dtype
        values = math.prod(job.transform.shape)
        steps = max(1, STAGED_VALUES // (batch * (2 * values + network.outputs + 64)))
        if self.on_cpu:
            steps = min(steps, math.ceil(_STAGED_UPDATES / network.parameters))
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
            **{
                f"x {name}": ((batch, w.shape[1]), real)
                for name, w in self.factored.items()
                if name != self.head
            },
            **({"head": ((batch, *network.stages[0].output), real)} if self.head else {}),
            **({"warped": ((count, values), real)} if job.warp_terms else {}),
        }

    def prepare(self, backend: Backend, shared: Shared, worker: int, workers: int) -> Work:
        batch = self.job.batch_size
        shards = Shards(self, backend, shared, worker, workers) if worker < self.shards else None
        warp = self._warping(backend, shared, worker, workers) if self.job.warp_terms else None
        head = None
        if self.head:
            slot = self.factored[self.head]
            weight = shared["state0"][slot.start : slot.stop].reshape(slot.shape)
            blocks = self._row_blocks(slot, worker, workers)
            head = Head(backend, self.job.transform, weight, blocks, shared["head"])
            shared = {**shared, f"x {self.head}": head.x}
        update, samples = backend.plan(), shared[self.samples]
        coefficients = update.zeros(shared["coefficients"].shape[1])
        done = 0
        for part, gradient in self._gradients(update, shared, worker, workers):
            weights, *state = (
                shared[f"state{n}"][part] for n in range(1 + self.job.optimizer.slots)
            )
            self.job.optimizer.plan(update, weights, gradient, state, coefficients)
            if self.joined:  # block by block, so that all blocks share a few short loops
                update.calls[done:] = loops.joined(update.calls[done:])
                done = len(update.calls)

        def work(count: int, meet: Meet) -> None:
            if warp:
                warp(count, meet)
            for step, first in enumerate(range(0, count, batch)):
                size = min(batch, count - first)
                if head:  # it reads no weight that another worker may still be updating
                    head.run(samples[first : first + size])
                meet()  # which also ends the last step's update
                if shards:
                    shards.add_up(first, size)
                coefficients[...] = shared["coefficients"][step]
                meet()
                update.run()

        return work

    def _warping(self, backend: Backend, shared: Shared, worker: int, workers: int) -> Work:
        """From "inputs" to "warped", ahead of the steps and in groups that suit the cache."""
        shape = self.job.transform.shape
        group = math.ceil(_WARPED_PIXELS / math.prod(shape)) if self.on_cpu else self.tile
        warper = Warper(backend.plan(), shape, self.job.warp_terms, group)

        def work(count: int, meet: Meet) -> None:
            for start in range(worker * group, count, workers * group):
                part = slice(start, min(start + group, count))
                warper.run(*(shared[name][part] for name in ("inputs", "warps", "warped")))
            meet()

        return work

    def _row_blocks(self, slot: Slot, worker: int, workers: int) -> list[slice]:
        """A worker's rows of a factored weight."""
        units, inputs = slot.shape
        cached = inputs * self.job.batch_size <= _CACHED_INPUTS
        wanted = min(units * inputs / _BLOCK, units / 8) if cached else 1
        return own_rows(units, MAX_SHARDS * math.ceil(wanted / MAX_SHARDS), worker, workers)

    def _gradients(
        self, plan: Plan, shared: Shared, worker: int, workers: int
    ) -> Iterator[tuple[slice, Array]]:
        """Record how a worker gets the gradient of each of its blocks, and yield them in turn."""
        scratch = plan.zeros(_BLOCK)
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
            inputs, dy, x = slot.shape[1], shared[f"dy {name}"], shared[f"x {name}"]
            for rows in self._row_blocks(slot, worker, workers):
                start, size = slot.start + rows.start * inputs, (rows.stop - rows.start) * inputs
                scratch = scratch if size <= len(scratch) else plan.zeros(size)
                plan.matmul(dy.T[rows], x, out=scratch[:size].reshape(-1, inputs))
                length = math.ceil(size / max(1, round(size / _BLOCK)))
                for done in range(0, size, length):
                    gradient = scratch[done : min(done + length, size)]
                    yield slice(start + done, start + done + len(gradient)), gradient
