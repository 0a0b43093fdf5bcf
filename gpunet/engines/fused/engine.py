"""The fused engine: whole steps in one or two launches, for networks that fit shared memory."""

import copy
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np

from gpunet.backend.base import Array, Backend, to_host
from gpunet.backend.cupy.kernels import Kernel
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.base import Engine, Job, Steps, Trainer
from gpunet.engines.fused import source
from gpunet.engines.fused.layout import Layout, ceil_div
from gpunet.engines.fused.rule import Limits, fit
from gpunet.losses import Loss

CONNECTIONS_PER_LAUNCH = 400_000_000
"""Of one block: about 1,000 LeNet-5 samples. A display's watchdog and Ctrl-C both wait for it."""

_SAMPLE_OVERHEAD = 50_000
"""What a sample's barriers and latencies are worth in connections."""

_GRADIENT_BATCH = 1024
"""Samples per launch in `gradients`, which bounds the memory of their records."""


class FusedEngine(Engine):
    name = "fused"

    def __init__(self, network: Network, backend: Backend) -> None:
        super().__init__(network, backend)
        fit(network, backend).require()
        limits = Limits.of(backend)
        self.multiprocessors = limits.multiprocessors
        self.layout = Layout(network, limits.shared_bytes)
        self.samples_per_block = ceil_div(
            CONNECTIONS_PER_LAUNCH, network.connections + _SAMPLE_OVERHEAD
        )
        self.kernel = cache(self._compile)
        self._inference = lru_cache(256)(self._inference_launches)
        self._weights = self.zeros(self.layout.size)
        self._loaded: Array = None

    def limited(self, blocks: int, samples_per_block: int) -> Self:
        """The same kernels in so few blocks, and such short launches, that a handful of samples
        takes the paths that otherwise only a full GPU takes. It is for checks."""
        engine = copy.copy(self)
        engine.multiprocessors, engine.samples_per_block = blocks, samples_per_block
        return engine

    def load(self, parameters: Array) -> None:
        if parameters is not self._loaded:
            self._weights = self.backend.put(self.layout.pack(parameters))
            self._loaded = None if parameters.flags.writeable else parameters

    def outputs(self, transform: InputTransform, inputs: Array) -> Array:
        inputs, count = self.backend.put(inputs), len(inputs)
        outputs = self.backend.xp.empty((count, self.network.outputs), np.float32)
        limits = self.multiprocessors, self.samples_per_block
        for infer, blocks in self._inference(transform, inputs.dtype, count, *limits):
            infer(blocks, self.layout.threads, self._weights, inputs, outputs)
        return outputs

    def gradients(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array
    ) -> tuple[float, Array]:
        count, state = len(inputs), self.zeros(1, 2, self.layout.size)
        state[0, 0] = self._weights
        data = self.backend.put(inputs), self.backend.put(targets)
        samples = keys = np.arange(count)[None]
        chunk = Chunk(self, transform, loss, state, *data, samples, keys)
        chunk.in_batches(source.optimizer(None), None, _GRADIENT_BATCH, mean_over=count)
        gradient = self.layout.unpack(to_host(state[0, 1]))[: self.network.parameters]
        return chunk.summed_losses()[0] / count, gradient

    def trainer(self, job: Job, models: int = 1) -> Trainer:
        return FusedTrainer(self, job, models)

    def zeros(self, *shape: int) -> Array:
        return self.backend.xp.zeros(shape, np.float32)

    def _inference_launches(
        self, transform: InputTransform, stored: Any, count: int, blocks: int, per_block: int
    ) -> list[tuple[Kernel, int]]:
        """Each with its blocks. Only the arrays are left to give."""
        infer = self.kernel("infer", source.input_transform(self.layout, transform, stored))
        infer, most = infer.bind(transform.scale, transform.offset), blocks * per_block
        sizes = {first: min(most, count - first) for first in range(0, count, most)}
        return [(infer.bind(first, size), min(size, blocks)) for first, size in sizes.items()]

    def _compile(self, name: str, *definitions: str) -> Kernel:
        shared = 0 if name == "update" else self.layout.shared_bytes
        return Kernel(source.kernel_source(self.layout, name, *definitions), name, shared)


class FusedTrainer(Trainer):
    def __init__(self, engine: FusedEngine, job: Job, models: int) -> None:
        self._engine, self._job = engine, job
        self._optimizer = source.optimizer(job.optimizer)
        self._states = engine.zeros(models, 1 + job.optimizer.slots, engine.layout.size)

    def set_data(self, inputs: Array, targets: Array) -> None:
        self._data = self._engine.backend.put(inputs), self._engine.backend.put(targets)

    def set_state(self, model: int, state: Array) -> None:
        self._states[model] = self._engine.backend.put(self._engine.layout.pack(state))

    def state(self, model: int) -> Array:
        return self._engine.layout.unpack(to_host(self._states[model]))

    def run(self, steps: Sequence[Steps]) -> list[float]:
        return self.start(steps)()

    def start(self, steps: Sequence[Steps]) -> Callable[[], list[float]]:
        engine, job = self._engine, self._job
        samples, warps = np.stack([own.samples for own in steps]), None
        if job.warp_terms:
            none = np.zeros((samples.shape[1], 2, job.warp_terms), np.float32)
            warps = np.stack([none if own.warps is None else own.warps for own in steps])
        coefficients = np.stack([own.coefficients for own in steps], dtype=np.float32)
        data = *self._data, samples, np.stack([own.dropout_keys for own in steps]), warps
        chunk = Chunk(engine, job.transform, job.loss, self._states, *data)
        if job.batch_size == 1:
            chunk.one_by_one(self._optimizer, engine.backend.put(coefficients))
        else:
            chunk.in_batches(self._optimizer, engine.backend.put(coefficients), job.batch_size)
        return chunk.summed_losses


class Chunk:
    """Many steps of several models. All they need is uploaded first, so that a step only launches.

    states: (models, 1 + slots, layout.size)    samples, keys: (models, n)
    warps: (models, n, 2, terms)
    """

    def __init__(
        self,
        engine: FusedEngine,
        transform: InputTransform,
        loss: Loss,
        states: Array,
        inputs: Array,
        targets: Array,
        samples: Array,
        keys: Array,
        warps: Array | None = None,
    ) -> None:
        self._engine, self._states = engine, states
        self._models, self._length = samples.shape
        self._losses = engine.backend.xp.empty(samples.shape, np.float32)
        classes, put = targets.ndim == 1, engine.backend.put
        self._definitions = (
            source.input_transform(
                engine.layout, transform, inputs.dtype, 0 if warps is None else warps.shape[3]
            ),
            source.loss(engine.layout, loss, classes),
        )
        self._arguments: tuple[Any, ...] = (
            *(states, inputs, transform.scale, transform.offset),
            *((targets, None) if classes else (None, targets)),
            put(samples.astype(np.int32, copy=False)),
            put(keys.astype(np.int32, copy=False)) if engine.network.has_dropout else None,
            None if warps is None else put(warps.astype(np.float32, copy=False)),
            *(self._losses, self._length),
        )

    def one_by_one(self, optimizer: str, coefficients: Array) -> None:
        """Batch 1: one block a model, and many steps a launch."""
        engine = self._engine
        descend = engine.kernel("descend", *self._definitions, optimizer)
        records = engine.backend.xp.empty((self._models, engine.layout.record), np.float32)
        descend = descend.bind(*self._arguments, coefficients, records)
        most = ceil_div(engine.samples_per_block, ceil_div(self._models, engine.multiprocessors))
        for first in range(0, self._length, most):
            descend(self._models, engine.layout.threads, min(most, self._length - first), first)

    def in_batches(
        self, optimizer: str, coefficients: Array | None, size: int, mean_over: int | None = None
    ) -> None:
        """Two launches a step. A model's blocks do not depend on how many models there are."""
        engine, layout, models = self._engine, self._engine.layout, self._models
        largest, steps = min(size, self._length), ceil_div(self._length, size)
        empty = engine.backend.xp.empty
        records = empty((models, largest, layout.record), np.float32)
        sums = empty((models, min(largest, engine.multiprocessors), layout.summed), np.float32)
        differentiate = engine.kernel("differentiate", *self._definitions)
        differentiate = differentiate.bind(*self._arguments, self._states.shape[1], records, sums)
        update = engine.kernel("update", optimizer)
        update = update.bind(self._states, records, sums, coefficients, steps)

        @cache
        def launches(count: int) -> tuple[Kernel, Kernel, int]:
            blocks = min(count, engine.multiprocessors)
            share = 1 / (mean_over or count)
            return differentiate.bind(share, count), update.bind(blocks, count), blocks

        for step in range(steps):
            first_launch, second_launch, blocks = launches(min(size, self._length - step * size))
            first_launch((blocks, models), layout.threads, step * size)
            second_launch((layout.update_tiles, models), layout.threads, step)

    def summed_losses(self) -> list[float]:
        """Waits for the steps."""
        with np.errstate(invalid="ignore"):  # A model that diverged may have inf and -inf.
            return [float(row.sum(dtype=np.float64)) for row in to_host(self._losses)]
