"""The JAX peers: a jitted step, and many steps in one `scan`. Pictures are (N, H, W, C)."""

from collections.abc import Callable, Mapping
from itertools import cycle, islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cases import Case
from contestant import TRIAL_STEPS, Contestant, Trial
from lowering import adam, kind, lower

from gpunet.backend.base import Array
from gpunet.core.network import Stage
from gpunet.layers.activations import ScaledTanh
from gpunet.layers.normalisation import EPSILON
from gpunet.losses import Map

Arrays = Mapping[str, Array]

SCAN_STEPS = {"cpu": 16, "gpu": 60}
ACTIVATIONS = {
    None: lambda a: a,
    "relu": jax.nn.relu,
    "scaled_tanh": lambda a: ScaledTanh.AMPLITUDE * jnp.tanh(ScaledTanh.STEEPNESS * a),
}


def start(device: str, one_thread: bool, tf32: bool) -> str:
    jax.config.update("jax_platforms", "cpu" if device == "cpu" else "cuda")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Handing each call to another thread costs more than it hides.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if device == "gpu":
        jax.config.update("jax_default_matmul_precision", "tensorfloat32" if tf32 else "highest")
    return f"{jax.__version__} on {jax.devices()[0].device_kind}"


def product(matrix: Array, device: str) -> Callable[[], object]:
    a, multiply = jax.device_put(matrix), jax.jit(jnp.matmul)
    return lambda: multiply(a, a).block_until_ready()


def build(case: Case, method: str) -> Contestant:
    if case.task == "infer":
        return Inference(case)
    return Scan(case) if method == "scan" else Training(case)


class Peer(Contestant):
    def __init__(self, case: Case) -> None:
        self.network, parameters = case.for_peers()
        self.weights = self.arranged(parameters)
        self.constants = lower(self.network, parameters, channels_last=True).constants
        inputs, labels = case.prepared()
        self.inputs, self.labels = np.moveaxis(inputs, 2, -1), labels.astype(np.int32)

    def arranged(self, parameters: Arrays) -> Arrays:
        weights = lower(self.network, parameters, channels_last=True).weights
        return {name: _inputs_first(value) for name, value in weights.items()}

    def forward(self, weights: Arrays, x: Array) -> Array:
        for stage in self.network.stages:
            own = {
                name.removeprefix(f"{stage.name}."): value
                for name, value in {**weights, **self.constants}.items()
            }
            x = ACTIVATIONS[stage.layer.activation](_apply(stage, own, x))
        return x


class Inference(Peer):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.batches = jax.device_put(list(self.inputs))
        self.call = jax.jit(lambda x: self.forward(self.weights, x))  # the weights are constants

    def trial(self) -> Trial:
        return Trial(np.asarray(self.call(self.batches[0])))

    def run(self, steps: int) -> None:
        for x in islice(cycle(self.batches), steps):
            self.call(x).block_until_ready()


class Training(Peer):
    stride = 1
    """Steps per call."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.criterion = case.recipe.loss
        slots = {n: (w, np.zeros_like(w), np.zeros_like(w)) for n, w in self.weights.items()}
        self.state = jax.tree.map(jnp.array, (np.float32(0), slots))
        self.call = jax.jit(self.advance, donate_argnums=0)
        self.batches = jax.device_put(self.grouped())

    def grouped(self) -> list[tuple[Array, Array]]:
        return list(zip(self.inputs, self.labels, strict=True))

    def loss(self, weights: Arrays, x: Array, labels: Array) -> Array:
        scores = self.forward(weights, x)
        if isinstance(self.criterion, Map):
            scores = -self.criterion.scale * scores
            scores = jnp.pad(scores, [(0, 0), (0, 1)], constant_values=-self.criterion.j)
        wanted = jax.nn.one_hot(labels, scores.shape[1])
        return -(wanted * jax.nn.log_softmax(scores)).sum(1).mean()

    def advance(self, state: Any, batch: tuple[Array, Array]) -> tuple[Any, Array]:
        count, slots = state[0] + 1, state[1]
        weights = {name: w for name, (w, _, _) in slots.items()}
        loss, gradients = jax.value_and_grad(self.loss)(weights, *batch)
        slots = {n: adam(w, gradients[n], m, v, count, jnp.sqrt) for n, (w, m, v) in slots.items()}
        return (count, slots), loss

    def trial_losses(self) -> Array:
        losses = np.empty(TRIAL_STEPS)
        for step in range(TRIAL_STEPS):
            self.state, losses[step] = self.call(self.state, self.batches[0])
        return losses

    def trial(self) -> Trial:
        losses = self.trial_losses()
        return Trial(losses, after={name: np.array(w) for name, (w, _, _) in self.state[1].items()})

    def possible(self, steps: int) -> int:
        return max(1, round(steps / self.stride)) * self.stride

    def run(self, steps: int) -> None:
        for batch in islice(cycle(self.batches), steps // self.stride):
            self.state, _ = self.call(self.state, batch)
        jax.block_until_ready(self.state)


class Scan(Training):
    def __init__(self, case: Case) -> None:
        self.stride = min(SCAN_STEPS[case.device], len(case.data()[0]) // case.batch)
        super().__init__(case)

    def grouped(self) -> list[tuple[Array, Array]]:
        starts = range(0, len(self.inputs) - self.stride + 1, self.stride)
        return [(self.inputs[i:][: self.stride], self.labels[i:][: self.stride]) for i in starts]

    def advance(self, state: Any, batch: tuple[Array, Array]) -> tuple[Any, Array]:
        return jax.lax.scan(super().advance, state, batch)

    def trial_losses(self) -> Array:
        first = [0] * TRIAL_STEPS
        self.state, losses = self.call(self.state, (self.inputs[first], self.labels[first]))
        return np.asarray(losses)


def _inputs_first(weight: Array) -> Array:
    """Kernels as (h, w, C, maps) and matrices as (inputs, units), which XLA need not transpose."""
    order = {2: (1, 0), 4: (2, 3, 1, 0)}.get(weight.ndim, range(weight.ndim))
    return np.ascontiguousarray(weight.transpose(*order))


def _apply(stage: Stage, own: Arrays, x: Array) -> Array:
    """A layer without its activation."""
    operation, samples = kind(stage), len(x)
    if operation == "dense":
        return x.reshape(samples, -1) @ own["weight"] + own["bias"]
    if operation == "rbf":
        return own["norms"] - 2 * x @ own["centres"].T + (x * x).sum(1, keepdims=True)
    if operation == "globalavgpool":
        return x.mean((1, 2))
    if operation == "batchnorm":
        scale = own["weight"] * jax.lax.rsqrt(x.var((0, 1, 2)) + EPSILON)
        return (x - x.mean((0, 1, 2))) * scale + own["bias"]
    maps, rows, columns = stage.output
    if operation == "conv":
        geometry = stage.layer.geometry(stage.input)
        weight = own["weight"] * _inputs_first(own["mask"]) if "mask" in own else own["weight"]
        margins = list(zip(geometry.before, geometry.after, strict=True))
        y = jax.lax.conv_general_dilated(
            x, weight, geometry.stride, margins, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return y + own["bias"] if "bias" in own else y
    if operation == "local":
        units = jnp.pad(x.reshape(samples, -1).T, [(0, 1), (0, 0)])
        gathered = units[own["windows"]].reshape(rows * columns, -1, samples)
        y = own["weight"] @ gathered + own["bias"]
        return y.reshape(rows, columns, maps, samples).transpose(3, 0, 1, 2)
    down, across = stage.layer.window(stage.input)
    windows = x.reshape(samples, rows, down, columns, across, maps)
    if operation == "maxpool":
        return windows.max((2, 4))
    return windows.sum((2, 4)) * own["weight"] + own["bias"]
