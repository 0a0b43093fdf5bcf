"""The array engine: any network, on NumPy or CuPy, one array operation at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Backend, to_host
from gpunet.backend.tensor import Assignment, Tensor, argument, in_order
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.base import Job, RecordedEngine, Steps, Trainer, built_in
from gpunet.engines.passes import Backward, Forward, coefficient_count, step, summed_parts
from gpunet.layers import BUILT_IN
from gpunet.layers.base import flatten
from gpunet.losses import Loss

_KEPT_PLANS = 6
"""On a GPU, recording a plan takes longer than running it."""

_KEPT_INFERENCE_PLANS = 16
"""Their sizes are powers of two, so all of them take twice the memory of the largest."""


class ArrayEngine(RecordedEngine):
    name = "array"

    def __init__(self, network: Network, backend: Backend) -> None:
        super().__init__(network, backend)
        self._loaded: Array = None
        # Nothing here refers back to the engine, so its buffers are freed as soon as it is.
        self._parameters = parameters = cache(partial(backend.zeros, (network.size,)))

        def passes(record: Callable[..., _Graph], *settings: Any) -> _Passes:
            return _Passes(backend, parameters(), *record(network, *settings))

        self._kept = lru_cache(_KEPT_PLANS)(passes)
        self._kept_inference = lru_cache(_KEPT_INFERENCE_PLANS)(partial(passes, _inference))

    def load(self, parameters: Array) -> None:
        if parameters is not self._loaded:
            self._loaded = None
            self._parameters()[...] = self.backend.put(parameters)
            self._loaded = None if parameters.flags.writeable else parameters

    def outputs(self, transform: InputTransform, inputs: Array) -> Array:
        return self._infer(transform, inputs, len(self.network.stages) - 1)[0]

    def activations(self, transform: InputTransform, inputs: Array) -> list[Array]:
        """Every layer's outputs, each (samples, *its shape)."""
        layers = zip(self.network.stages, self._infer(transform, inputs, 0), strict=True)
        return [y.reshape(-1, *stage.output) for stage, y in layers]

    def backpropagate(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array
    ) -> tuple[float, Array, list[tuple[Array, ...]]]:
        """What `gradients` gives, and each layer's pre-activations, outputs and deltas."""
        size, stages = self.training_micro_batch(len(inputs)), self.network.stages
        passes = self._passes_for(loss)(
            _with_layers, transform, inputs.dtype, size, loss, targets.ndim == 1
        )
        mean, gradient, rows = self._over_all(passes, inputs, targets)
        threes = zip(*[map(to_host, rows)] * 3, strict=True)
        layers = zip(stages, threes, strict=True)
        return mean, gradient, [tuple(x.reshape(-1, *s.output) for x in own) for s, own in layers]

    def trainer(self, job: Job, models: int = 1) -> Trainer:
        return ArrayTrainer(self, job, models)

    def micro_batch(self, samples: int) -> int:
        """How many of `samples` go through the layers at once: equal parts that fit the device."""
        network = self.network
        # Where the weights outweigh a sample, reading them again would cost more than the memory.
        most = max(self.backend.micro_batch_units, network.parameters) // network.units
        return math.ceil(samples / math.ceil(samples / (1 << max(1, most).bit_length() - 1)))

    def training_micro_batch(self, batch: int) -> int:
        return self.network.whole_groups(self.micro_batch(batch), batch)

    def _infer(self, transform: InputTransform, inputs: Array, first: int) -> list[Array]:
        """The outputs of the layers from `first` on, a row per sample."""
        size = self.micro_batch(1 << (len(inputs) - 1).bit_length())  # a few plans serve any count
        passes = self._kept_inference(transform, inputs.dtype, size, first)
        return passes.run({"inputs": self.backend.put(inputs).reshape(len(inputs), -1)})

    def _mean(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array, curvature: bool
    ) -> tuple[float, Array]:
        size = self.training_micro_batch(len(inputs))
        settings = transform, inputs.dtype, size, loss, targets.ndim == 1
        passes = self._passes_for(loss)(_differentiation, *settings, curvature)
        return self._over_all(passes, inputs, targets)[:2]

    def _passes_for(self, loss: Loss) -> Callable[..., "_Passes"]:
        return self._kept if built_in(loss) else self._kept.__wrapped__

    def _over_all(
        self, passes: "_Passes", inputs: Array, targets: Array
    ) -> tuple[float, Array, list[Array]]:
        data = {"inputs": inputs, "targets": targets}
        if self.network.has_dropout:
            data["keys"] = np.arange(len(inputs), dtype=np.int32)
        losses, *rows = passes.run({name: self.backend.put(x) for name, x in data.items()})
        gradient = to_host(passes.gradient)[: self.network.parameters].copy()
        return float(to_host(losses).mean(dtype=np.float64)), gradient, rows


_Graph = tuple[Forward, Backward | None, list[Tensor]]
"""The passes, and the tensors that are wanted besides the losses and the gradient."""


def _inference(
    network: Network, transform: InputTransform, stored: np.dtype[Any], size: int, first: int
) -> _Graph:
    forward = Forward(network, transform, stored, size)
    return forward, None, forward.activations[first:]


def _differentiation(
    network: Network,
    transform: InputTransform,
    stored: np.dtype[Any],
    size: int,
    loss: Loss,
    classes: bool,
    curvature: bool = False,
    warp_terms: int = 0,
    frozen: bool = False,
) -> tuple[Forward, Backward, list[Tensor]]:
    inputs = transform, stored, size, warp_terms
    forward = Forward(network, *inputs, training=True, frozen_statistics=frozen)
    return forward, Backward(forward, loss, classes, curvature), []


def _with_layers(*settings: Any) -> _Graph:
    forward, backward, _ = _differentiation(*settings)
    layers = zip(forward.pre_activations, forward.activations, backward.deltas, strict=True)
    return forward, backward, [x for layer in layers for x in layer]


class _Passes:
    """A plan for one micro-batch, and the loop that takes any number of samples through it.

    It gives the losses, if there is a backward pass, and the `wanted` tensors, a row per sample.
    """

    def __init__(
        self,
        backend: Backend,
        parameters: Array,
        forward: Forward,
        backward: Backward | None,
        wanted: Sequence[Tensor],
    ) -> None:
        network, self._size = forward.network, forward.samples
        rows = [flatten(x).T for x in ([backward.losses] if backward else []) + list(wanted)]
        assignments = [(argument(f"result{n}", x.shape), x) for n, x in enumerate(rows)]
        self._backend, self._arrays = backend, {"state0": parameters}
        # Blank rows matter where they are summed, since 0 * NaN is NaN, and to a user's layer.
        self._fills_up = bool(backward) or any(type(x) not in BUILT_IN for x in network.layers)
        if backward:
            summed = network.parameters + network.statistics
            self._arrays["gradient"] = self.gradient = backend.zeros((summed,))
            for name, g in backward.gradients.items():
                assignments.append(
                    (argument("gradient", g.shape, start=network.slots[name].start), g)
                )
        for leaf in _arguments(assignments):
            if leaf.detail[0] not in self._arrays:
                self._arrays[leaf.detail[0]] = backend.zeros(leaf.shape, leaf.dtype)
        self._results = [self._arrays[f"result{n}"] for n in range(len(rows))]
        self._plan, self._shared_out = backend.plan(assignments, self._arrays), (0, 0)

    def run(self, data: dict[str, Array]) -> list[Array]:
        """`data` has a row per sample under each argument's name. It leaves the mean `gradient`."""
        count, empty = len(data["inputs"]), self._backend.xp.empty
        results = [empty((count, x.shape[1]), x.dtype) for x in self._results]
        self.run_into(results, data, 0, count)
        return results

    def run_into(
        self, results: Sequence[Array], data: dict[str, Array], first: int, count: int
    ) -> None:
        """As `run`, for `count` rows from `first` on, of the data and of the results."""
        copy_rows, earlier = self._backend.copy_rows, None
        for start in range(first, first + count, self._size):
            used = min(self._size, first + count - start)
            if start > first and "gradient" in self._arrays:
                earlier = self.gradient.copy()
            for name, rows in data.items():
                copy_rows(self._arrays[name], 0, rows, start, used)
                if used < self._size and self._fills_up:
                    self._arrays[name][used:] = rows[first : first + 1]
            self._share_out(used, count)
            self._plan()
            for result, own in zip(results, self._results, strict=True):
                copy_rows(result, start, own, 0, used)
            if earlier is not None:
                with np.errstate(all="ignore"):
                    self.gradient += earlier

    def _share_out(self, used: int, count: int) -> None:
        if "shares" in self._arrays and self._shared_out != (used, count):
            self._arrays["shares"][:used].fill(1 / count)
            self._arrays["shares"][used:].fill(0)
            self._shared_out = used, count


def _arguments(assignments: Sequence[Assignment]) -> Iterator[Tensor]:
    return (x for x in in_order(x for pair in assignments for x in pair) if x.op == "argument")


class ArrayTrainer(Trainer):
    """Models take turns in one pair of plans."""

    def __init__(self, engine: ArrayEngine, job: Job, models: int) -> None:
        self._engine, self._backend, self._job = engine, engine.backend, job
        shape = 1 + job.optimizer.slots, engine.network.size
        self._state, *self._states = (engine.backend.zeros(shape) for _ in range(1 + models))
        self._coefficients = engine.backend.zeros((1, coefficient_count(job.optimizer)))
        self._recorded: tuple[np.dtype[Any], bool] | None = None

    def set_data(self, inputs: Array, targets: Array) -> None:
        self._inputs, self._targets = self._backend.put(inputs), self._backend.put(targets)
        if (kind := (inputs.dtype, targets.ndim == 1)) != self._recorded:
            self._record(*kind)
            self._recorded = kind

    def set_state(self, model: int, state: Array) -> None:
        self._states[model][...] = self._backend.put(state)

    def state(self, model: int) -> Array:
        return to_host(self._states[model]).copy()

    def run(self, steps: Sequence[Steps]) -> list[float]:
        return self.start(steps)()

    def start(self, steps: Sequence[Steps]) -> Callable[[], list[float]]:
        losses = []
        for state, own in zip(self._states, steps, strict=True):
            self._state[...] = state
            losses.append(self._take(own))
            state[...] = self._state
        return lambda: [float(to_host(own).sum(dtype=np.float64)) for own in losses]

    def _take(self, steps: Steps) -> Array:
        """Each sample's loss. The data is gathered for many batches at once."""
        backend, batch, put = self._backend, self._job.batch_size, self._backend.put
        samples, table = put(steps.samples.astype(np.intp)), put(steps.coefficients)
        listed = {} if steps.warps is None else {"warps": put(steps.warps)}
        if self._engine.network.has_dropout:
            listed["keys"] = put(steps.dropout_keys)
        losses = backend.zeros((len(samples), 1))
        values = self._inputs.shape[1] + self._engine.network.outputs
        gathered = batch * max(1, backend.micro_batch_units // (batch * values))
        for first in range(0, len(samples), gathered):
            part = slice(first, first + gathered)
            data = {name: rows[part] for name, rows in listed.items()}
            data["inputs"] = self._inputs.take(samples[part], 0)
            data["targets"] = self._targets.take(samples[part], 0)
            results, count = [losses[part]], len(data["inputs"])
            for start in range(0, count, batch):
                self._passes.run_into(results, data, start, min(batch, count - start))
                backend.copy_rows(self._coefficients, 0, table, (first + start) // batch, 1)
                self._update()
        return losses

    def _record(self, stored: np.dtype[Any], classes: bool) -> None:
        network, job = self._engine.network, self._job
        settings = (
            job.transform,
            stored,
            self._engine.training_micro_batch(job.batch_size),
            job.loss,
            classes,
        )
        frozen = job.frozen_statistics
        graph = _differentiation(network, *settings, warp_terms=job.warp_terms, frozen=frozen)
        self._passes = _Passes(self._backend, self._state[0], *graph)
        arrays = {f"state{n}": row for n, row in enumerate(self._state)}
        arrays |= {"gradient": self._passes.gradient, "coefficients": self._coefficients}
        parts = summed_parts(network, frozen)
        steps = [pair for g in parts for pair in step(network, job.optimizer, g, g.detail[1])]
        self._update = self._backend.plan(steps, arrays)
