"""Compiles a network's loops as they are needed, and gives them their arrays."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from gpunet.backend.base import Array, Backend, to_host
from gpunet.backend.llvm import program
from gpunet.backend.llvm.loop import ORDER
from gpunet.backend.llvm.program import Program
from gpunet.backend.llvm.target import Target, host
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.base import Job, RecordedEngine, Steps, Trainer, built_in
from gpunet.engines.compiled import loops
from gpunet.engines.compiled.loops import Descent
from gpunet.losses import Loss

_FLOAT = np.dtype(np.float32)
_KEPT_PROGRAMS = 6


class CompiledEngine(RecordedEngine):
    name = "fused"

    def __init__(self, network: Network, backend: Backend, target: Target | None = None) -> None:
        super().__init__(network, backend)
        own = target or host()
        self._loaded: Array = None
        self._parameters: Array = None
        self._micro_batch = lru_cache(partial(loops.micro_batch, network, own.lanes))
        self._inference = lru_cache(_KEPT_PROGRAMS)(
            lambda *settings: Program(loops.inference(network, *settings), own, backend.threads)
        )
        self._descent = lru_cache(2)(
            lambda descent: Program(descent.loop(network, own.lanes), own, backend.threads)
        )

    def load(self, parameters: Array) -> None:
        if parameters is not self._loaded:
            self._parameters = _aligned(parameters)
            self._loaded = None if parameters.flags.writeable else parameters

    def outputs(self, transform: InputTransform, inputs: Array) -> Array:
        inputs = to_host(inputs)
        count = len(inputs)
        outputs = np.empty((count, self.network.outputs), _FLOAT)
        arrays = {"inputs": inputs, "outputs": outputs, "state0": self._parameters}
        self._inference(transform, inputs.dtype, self._micro_batch(count)).run(arrays, count, count)
        return outputs

    def trainer(self, job: Job, models: int = 1) -> Trainer:
        return CompiledTrainer(self, job, models)

    def descent(self, descent: Descent) -> Program:
        kept = built_in(descent.loss, descent.optimizer)
        return (self._descent if kept else self._descent.__wrapped__)(descent)

    def _mean(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array, curvature: bool
    ) -> tuple[float, Array]:
        count, put = len(inputs), self.backend.put
        arrays = {
            "inputs": put(inputs),
            "targets": put(targets),
            **dict.fromkeys((ORDER, "keys"), np.arange(count, dtype=np.int32)),
            "state0": self._parameters,
            "gradient": _no_gradient(self.network),
            "losses": np.empty(count, np.float32),
        }
        size = min(loops.ROUND_SAMPLES, 1 << (count - 1).bit_length())  # a few serve any count
        size = max(size, self.network.whole_groups(1, count))
        descent = Descent(
            transform, inputs.dtype, loss, targets.ndim == 1, size, curvature=curvature
        )
        self.descent(descent).run(arrays, count, count)
        gradient = arrays["gradient"][: self.network.parameters]
        return float(arrays["losses"].mean(dtype=np.float64)), gradient


def _no_gradient(network: Network) -> Array:
    return np.zeros(network.parameters + network.statistics, np.float32)


def _aligned(values: Array) -> Array:
    array = program.empty(len(values))
    array[...] = values
    return array


class CompiledTrainer(Trainer):
    def __init__(self, engine: CompiledEngine, job: Job, models: int) -> None:
        self._engine, self._job = engine, job
        self._states: list[list[Array]] = [[] for _ in range(models)]
        self._compiled_for: Descent | None = None

    def set_data(self, inputs: Array, targets: Array) -> None:
        job, put = self._job, self._engine.backend.put
        self._data = {"inputs": put(inputs), "targets": put(targets)}
        data = job.transform, inputs.dtype, job.loss, targets.ndim == 1
        descent = Descent(
            *data, job.batch_size, job.optimizer, job.warp_terms, job.frozen_statistics
        )
        if descent != self._compiled_for:
            self._program, self._compiled_for = self._engine.descent(descent), descent

    def set_state(self, model: int, state: Array) -> None:
        self._states[model] = list(map(_aligned, state))

    def state(self, model: int) -> Array:
        return np.stack(self._states[model])

    def run(self, steps: Sequence[Steps]) -> list[float]:
        return [self._run(state, own) for state, own in zip(self._states, steps, strict=True)]

    def _run(self, state: list[Array], steps: Steps) -> float:
        count, terms = len(steps.samples), self._job.warp_terms
        warps = np.zeros((count, 2, terms)) if steps.warps is None else steps.warps
        arrays = self._data | {f"state{n}": row for n, row in enumerate(state)}
        arrays |= {
            ORDER: np.ascontiguousarray(steps.samples, np.int32),
            "keys": np.ascontiguousarray(steps.dropout_keys, np.int32),
            "warps": np.nan_to_num(np.ascontiguousarray(warps, np.float32)),  # they make addresses
            "coefficients": np.ascontiguousarray(steps.coefficients, np.float32),
            "gradient": _no_gradient(self._engine.network),
            "losses": np.empty(count, np.float32),
        }
        self._program.run(arrays, count, self._job.batch_size)
        with np.errstate(invalid="ignore"):  # a model that diverged may have inf and -inf
            return float(arrays["losses"].sum(dtype=np.float64))
