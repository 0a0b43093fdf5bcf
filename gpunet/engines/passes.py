"""A micro-batch's way through a network and back, as a graph for any back end.

The arguments that it reads:

    inputs   (samples, stored values)        targets       (samples,) or (samples, outputs)
    warps    (samples, 2, terms)             shares        (samples,): each one's part in the mean
    state0   the flat parameters             coefficients  the optimizer's, for this step
    state1, state2, ...  the optimizer's slots   keys      (samples,): dropout's random numbers
"""

import math
from typing import Any

import numpy as np

from gpunet.backend.geometry import Shape, volume
from gpunet.backend.tensor import (
    ELEMENTWISE,
    Assignment,
    Tensor,
    argument,
    constant,
    equal,
    in_order,
    number,
)
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.warp import toned, warp
from gpunet.errors import SettingError
from gpunet.layers import AvgPool, BatchNorm, Conv, Dense, GlobalAvgPool, MaxPool, Subsample
from gpunet.layers.activations import ACTIVATIONS
from gpunet.layers.base import LayerContext, Training, flatten, unflatten
from gpunet.layers.normalisation import MOMENTUM
from gpunet.losses import Loss
from gpunet.optimizers import Optimizer


class Forward:
    """Lists have an entry for each layer. Without `training` it is inference."""

    def __init__(
        self,
        network: Network,
        transform: InputTransform,
        stored: np.dtype[Any],
        samples: int,
        warp_terms: int = 0,
        *,
        training: bool = False,
        frozen_statistics: bool = False,
    ) -> None:
        self.network, self.samples = network, samples
        self.contexts: list[LayerContext] = []
        self.pre_activations: list[Tensor] = []
        self.activations: list[Tensor] = []
        self.saved: list[Any] = []
        shape = samples, math.prod(transform.shape)
        inputs = argument("inputs", shape, "uint8" if stored == np.uint8 else "float")
        warps = argument("warps", (samples, 2, warp_terms))
        if warp_terms:
            x = warp(inputs, warps, transform.shape)
        else:
            x = unflatten(inputs.astype("float").T, transform.shape)
        if (transform.scale, transform.offset) != (1, 0):
            x = transform.scale * x + transform.offset
        x = _padded(toned(x, warps), transform, network.input_shape)
        shares, keys = argument("shares", (samples,)), argument("keys", (samples,), "int32")
        mode = Training(shares, keys, frozen_statistics) if training else None
        for n, stage in enumerate(network.stages):
            slots = {name: network.slots[f"{stage.name}.{name}"] for name in stage.parameter_shapes}
            parameters = {k: argument("state0", s.shape, start=s.start) for k, s in slots.items()}
            self.contexts.append(context := LayerContext(stage.input, parameters, mode, n))
            a, saved = stage.layer.record_forward(context, x)
            x = ACTIVATIONS[stage.layer.activation](a) if stage.layer.activation else a
            self.pre_activations.append(a)
            self.activations.append(x)
            self.saved.append(saved)
        self.outputs = flatten(x)


def _padded(x: Tensor, transform: InputTransform, shape: Shape) -> Tensor:
    if len(shape) == 1:
        x = unflatten(x, shape)
    elif x.shape[:3] != volume(shape):
        spare = [*(a - b for a, b in zip(volume(shape), transform.shape, strict=True)), 0]
        x = x.pad([n // 2 for n in spare], [n - n // 2 for n in spare], transform.offset)
    return x.copy() if x.unshaped.op == "transpose" else x


class Backward:
    """`gradients` has the trainable parameters by their full names, the last layer's first, and
    `deltas` the derivative by each layer's pre-activations. Both are weighted by the shares, and so
    are the batch's own statistics, which `gradients` has under the running ones' names.

    With `curvature` they hold the Gauss-Newton diagonal instead.
    """

    def __init__(
        self, forward: Forward, loss: Loss, classes: bool, curvature: bool = False
    ) -> None:
        network, samples, y = forward.network, forward.samples, forward.outputs
        if classes:
            rows = constant(np.arange(network.outputs)[:, None], "int32")
            t = equal(rows, argument("targets", (samples,), "int32"))
        else:
            t = argument("targets", (samples, network.outputs)).T
        self.losses, dy = loss.value_and_gradient(y, t)
        dy = loss.curvature(y, t) if curvature else dy
        dy = unflatten(dy * argument("shares", (samples,)), network.output_shape)

        self.gradients: dict[str, Tensor] = {}
        self.deltas: list[Tensor] = []
        trail = zip(
            network.stages, forward.contexts, forward.activations, forward.saved, strict=True
        )
        centred = False
        for stage, context, y, saved in reversed(list(trail)):
            layer = stage.layer
            if layer.activation:
                derivative = ACTIVATIONS[layer.activation].derivative(y)
                dy = dy * (derivative * derivative if curvature else derivative)
            self.deltas.insert(0, dy)
            backward = layer.record_curvature if curvature else layer.record_backward
            dy, gradients = backward(context, saved, dy)
            # The mean's removal undoes a bias. Adam would blow its gradient's rounding error up.
            centred &= not layer.activation
            if centred and type(layer) in (Conv, Dense, Subsample, BatchNorm):
                gradients["bias"] = number(0).broadcast_to(*gradients["bias"].shape)
            centred &= type(layer) in (MaxPool, AvgPool, GlobalAvgPool)  # which pass a bias on
            centred |= isinstance(layer, BatchNorm) and "running_mean" in gradients
            if layer.learns:
                self.gradients |= {f"{stage.name}.{name}": g for name, g in gradients.items()}


def coefficient_count(optimizer: Optimizer) -> int:
    return int(optimizer.coefficients(np.ones(1), np.zeros(1)).shape[1])


def step(network: Network, optimizer: Optimizer, gradient: Tensor, start: int) -> list[Assignment]:
    """`update` or, where a batch's statistics stand for the gradient, the running ones' move."""
    if start < network.parameters:
        return update(optimizer, gradient, start)
    running = argument("state0", gradient.shape, start=start)
    return [(running, running + MOMENTUM * (gradient - running))]


def summed_parts(network: Network, frozen_statistics: bool) -> list[Tensor]:
    """The argument "gradient" as the parts that `step` takes."""
    statistics = 0 if frozen_statistics else network.statistics
    parts = (0, network.parameters), (network.parameters, statistics)
    return [argument("gradient", (size,), start=start) for start, size in parts if size]


def update(optimizer: Optimizer, gradient: Tensor, start: int) -> list[Assignment]:
    """One step for the parameters from `start` on that this gradient belongs to."""
    old = [argument(f"state{n}", gradient.shape, start=start) for n in range(1 + optimizer.slots)]
    new = optimizer.update(
        old[0], gradient, old[1:], argument("coefficients", (coefficient_count(optimizer),))
    )
    varying = {*old, gradient}
    for node in in_order(new):
        if varying.intersection(node.operands) and node is not gradient:
            if node.op not in ELEMENTWISE:
                raise SettingError(
                    f"{type(optimizer).__name__}.update must treat each parameter on its own, as "
                    f"engines cut them up in different ways, but it uses {node.op}."
                )
            varying.add(node)
    pairs = zip(old, new, strict=True)
    return [(x, y.copy() if y in old else y) for x, y in pairs if y is not x]
