"""The fused engine of a CPU: the layers' array code, compiled into one loop over whole steps."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Backend, to_host
from gpunet.backend.llvm import program
from gpunet.backend.llvm.fusion import Group
from gpunet.backend.llvm.loop import ORDER, Loop, Role
from gpunet.backend.llvm.program import Program
from gpunet.backend.llvm.target import Target, host
from gpunet.backend.tensor import Tensor, argument, number
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.base import Job, RecordedEngine, Steps, Trainer
from gpunet.engines.passes import Backward, Forward, update
from gpunet.layers import Custom
from gpunet.losses import Loss
from gpunet.optimizers import Optimizer

_FLOAT = np.dtype(np.float32)
_KEPT_PROGRAMS = 6

_LARGEST_MICRO_BATCH = 4_000_000
"""In activations. Samples so large have rows long enough for vectors, and go one at a time."""

ROUND_SAMPLES, _ROUND_VALUES, _ROUND_CONNECTIONS = 512, 16_000_000, 4e9
"""A round's most. What its micro-batches keep should stay in cache, and Ctrl-C waits for it."""


class CompiledEngine(RecordedEngine):
    name = "fused"

    def __init__(self, network: Network, backend: Backend, target: Target | None = None) -> None:
        super().__init__(network, backend)
        self.target = target or host()
        self._loaded: Array = None
        self._parameters: Array = None
        self._inference = lru_cache(_KEPT_PROGRAMS)(self._compile_inference)
        self.descent = lru_cache(2)(self._compile_descent)
        self.micro_batch = lru_cache(self._micro_batch)

    def load(self, parameters: Array) -> None:
        if parameters is not self._loaded:
            self._parameters = _aligned(parameters)
            self._loaded = None if parameters.flags.writeable else parameters

    def outputs(self, transform: InputTransform, inputs: Array) -> Array:
        inputs = to_host(inputs)
        count = len(inputs)
        outputs = np.empty((count, self.network.outputs), _FLOAT)
        program = self._inference(transform, inputs.dtype, self.micro_batch(count))
        program.run(
            {"inputs": inputs, "outputs": outputs, "state0": self._parameters}, count, count
        )
        return outputs

    def trainer(self, job: Job, models: int = 1) -> Trainer:
        return CompiledTrainer(self, job, models)

    def _mean(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array, curvature: bool
    ) -> tuple[float, Array]:
        count, put = len(inputs), self.backend.put
        arrays = {
            "inputs": put(inputs),
            "targets": put(targets),
            ORDER: np.arange(count, dtype=np.int32),
            "state0": self._parameters,
            "gradient": np.zeros(self.network.parameters, np.float32),
            "losses": np.empty(count, np.float32),
        }
        size = min(ROUND_SAMPLES, 1 << (count - 1).bit_length())  # a few programs serve any count
        settings = transform, loss, None, size, 0, inputs.dtype, targets.ndim == 1, curvature
        self.descent(*settings).run(arrays, count, count)
        return float(arrays["losses"].mean(dtype=np.float64)), arrays["gradient"]

    def _micro_batch(self, samples: int, training: bool = False) -> int:
        """A vector's worth of samples where there are enough to fill most of one, and else one.

        Two vectors halve the reading of weights, where those outweigh the activations. If they do
        by far, a small batch stays whole: the workers then share out its units, and each reads
        the weights that it has updated itself. A user's layer is called as seldom as fits the
        cache and still leaves two workers something to do.
        """
        lanes, network = self.target.lanes, self.network
        if 2 * samples <= lanes or network.units * lanes > _LARGEST_MICRO_BATCH:
            return 1
        if any(isinstance(layer, Custom) for layer in network.layers):
            most = min(samples // 2, self.backend.micro_batch_units // network.units, 128)
            return max(lanes, 1 << most.bit_length() >> 1)
        vectors = math.ceil(samples / lanes)
        if training and vectors <= 4 and network.parameters > 100 * network.units:
            return vectors * lanes
        return min(vectors, 2) * lanes if network.parameters > 16 * network.units else lanes

    def _compile_inference(
        self, transform: InputTransform, stored: np.dtype[Any], samples: int
    ) -> Program:
        y = Forward(self.network, transform, stored, samples).outputs.T
        roles = {"inputs": Role.LISTED, "outputs": Role.WRITTEN}
        return Program(
            Loop(samples, 0, roles, [[(argument("outputs", y.shape), y)]]),
            self.target,
            self.backend.threads,
        )

    def _compile_descent(
        self,
        transform: InputTransform,
        loss: Loss,
        optimizer: Optimizer | None,
        batch: int,
        warp_terms: int,
        stored: np.dtype[Any],
        classes: bool,
        curvature: bool,
    ) -> Program:
        """Steps of the optimizer or, without one, the mean gradient added to "gradient"."""
        network, samples = self.network, self.micro_batch(batch, training=True)
        backward = Backward(
            Forward(network, transform, stored, samples, warp_terms), loss, classes, curvature
        )
        kept = {name: _to_keep(g.unshaped) for name, g in backward.gradients.items()}
        values = sum(x.size for each in kept.values() for x in each) + 1
        most = min(
            ROUND_SAMPLES / samples,
            _ROUND_VALUES / values,
            _ROUND_CONNECTIONS / (samples * network.connections + 1),
        )
        rounds = math.ceil(batch / samples / max(1, int(most)))
        count = math.ceil(batch / samples / rounds)

        roles = {
            "inputs": Role.DRAWN,
            "targets": Role.DRAWN,
            "warps": Role.LISTED,
            "shares": Role.SHARE,
        }
        roles |= {"losses": Role.WRITTEN, "coefficients": Role.STEP}
        micro_batch: list[Group] = [[(argument("losses", (samples,)), backward.losses)]]
        each_round: list[Group] = []
        for name, g in backward.gradients.items():
            g, start, rows = g.unshaped, network.slots[name].start, []
            for x in kept[name]:
                roles[buffer := f"kept{len(micro_batch)}"] = Role.KEPT
                spaced = _with_gaps(x)
                micro_batch.append([(argument(buffer, spaced.shape), spaced)])
                rows.append(argument(buffer, (count, *spaced.shape))[:, *map(slice, x.shape)])
            total = (
                rows[0].sum(0)
                if len(rows) == 1
                else Tensor("over_micro_batches", tuple(rows), g.shape, detail=g)
            )
            if optimizer and rounds == 1:
                each_round.append(update(optimizer, total, start))
            else:
                so_far = argument("gradient", g.shape, start=start)
                each_round.append([(so_far, so_far + total)])
        each_batch = []
        if optimizer and rounds > 1:
            whole = argument("gradient", (network.parameters,))
            each_batch.append(
                [*update(optimizer, whole, 0), (whole, number(0).broadcast_to(*whole.shape))]
            )
        return Program(
            Loop(samples, count, roles, micro_batch, each_round, each_batch),
            self.target,
            self.backend.threads,
        )


def _to_keep(gradient: Tensor) -> Sequence[Tensor]:
    """A micro-batch's part of a gradient, or the two factors of that if they are the smaller.

    A dense layer's gradient is then multiplied out once a round, straight into the update.
    """
    factors = gradient.operands if gradient.op in ("matmul", "kernel_gradient") else ()
    shares_weights = gradient.op == "kernel_gradient" and len(gradient.shape) == 3
    limit = gradient.size * (1 if shares_weights else 4)
    return factors if 0 < sum(x.size for x in factors) < limit else [gradient]


def _with_gaps(x: Tensor) -> Tensor:
    """A matrix with longer rows, if its own would all compete for the same places in the cache."""
    return x.pad((0, 0), (0, 16)) if len(x.shape) == 2 and x.shape[1] % 256 == 0 else x


def _aligned(values: Array) -> Array:
    array = program.empty(len(values))
    array[...] = values
    return array


class CompiledTrainer(Trainer):
    def __init__(self, engine: CompiledEngine, job: Job, models: int) -> None:
        self._engine, self._job = engine, job
        self._states: list[list[Array]] = [[] for _ in range(models)]

    def set_data(self, inputs: Array, targets: Array) -> None:
        engine, job, put = self._engine, self._job, self._engine.backend.put
        self._data = {"inputs": put(inputs), "targets": put(targets)}
        settings = job.transform, job.loss, job.optimizer, job.batch_size, job.warp_terms
        self._program = engine.descent(*settings, inputs.dtype, targets.ndim == 1, False)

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
            "warps": np.nan_to_num(np.ascontiguousarray(warps, np.float32)),  # they make addresses
            "coefficients": np.ascontiguousarray(steps.coefficients, np.float32),
            "gradient": np.zeros(self._engine.network.parameters, np.float32),
            "losses": np.empty(count, np.float32),
        }
        self._program.run(arrays, count, self._job.batch_size)
        with np.errstate(invalid="ignore"):  # a model that diverged may have inf and -inf
            return float(arrays["losses"].sum(dtype=np.float64))
