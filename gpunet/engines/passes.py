"""One tile of samples on its way through the layers' array code, as a recorded plan."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Backend, Plan, samples_last
from gpunet.backend.geometry import volume
from gpunet.core.network import Network, Stage
from gpunet.core.scaling import InputTransform
from gpunet.layers import Conv, Dense, MaxPool
from gpunet.layers.activations import ACTIVATIONS, Activation
from gpunet.layers.base import LayerContext
from gpunet.losses import Loss

_NARROW = 128
"""Up to so many units, a product loses less by a transposed input than transposing it costs."""


class Forward:
    """Fill `inputs`, run `plan`, and read `outputs`.

    `activations` holds the outputs of all layers if `every_layer` is set. With `fixed`
    parameters, the plan needs a `refresh` whenever they have changed.
    """

    def __init__(
        self,
        network: Network,
        backend: Backend,
        parameters: Array,
        transform: InputTransform,
        stored: Any,
        samples: int,
        every_layer: bool = False,
        fixed: bool = False,
    ) -> None:
        self.network, self.samples = network, samples
        self.plan = plan = backend.plan(parameters if fixed else None)
        self._parameters = network.views(parameters)
        self.inputs = plan.zeros(samples, math.prod(transform.shape), dtype=stored)
        self.ops = _layer_ops(network, every_layer)
        self.activations: list[Array] = []
        self.saved: list[Any] = []
        x = self._inputs(transform)
        for op in self.ops:
            x, saved = op.stage.layer.plan_forward(plan, self.context(op, {}), x)
            if op.function:
                op.function.plan_forward(plan, x)
            self.activations.append(x)
            self.saved.append(saved)
        self.outputs = plan.flatten(x)

    def context(self, op: "LayerOp", gradients: dict[str, Array]) -> LayerContext:
        def own(views: dict[str, Array]) -> dict[str, Array]:
            return {name: views[key] for name, key in op.parameters.items() if key in views}

        first = op is self.ops[0]
        return LayerContext(op.stage.input, own(self._parameters), own(gradients), first)

    def _inputs(self, transform: InputTransform) -> Array:
        """Samples are moved to the last axis as they are stored, which is mostly as bytes."""
        plan, shape = self.plan, self.network.input_shape
        first = self.network.layers[0]
        narrow = type(first) is Dense and (first.units <= _NARROW or self.samples == 1)
        if narrow and len(shape) == 1 and plan.backend.name == "cpu":
            return plan_scaling(plan, transform, plan.copy(self.inputs)).T[None, :, None]
        x = plan.maps(shape, self.samples)
        ready = x.dtype == self.inputs.dtype and x.size == self.inputs.size
        framed = x if ready else plan.zeros(*x.shape, dtype=self.inputs.dtype)
        if len(shape) == 1:
            plan.copy(self.inputs.T, framed.reshape(-1, self.samples))
        else:
            _, height, width = transform.shape
            top, left = (volume(shape)[1] - height) // 2, (volume(shape)[2] - width) // 2
            inside = framed[top : top + height, :, left : left + width]
            plan.copy(samples_last(self.inputs.reshape(-1, *transform.shape)), inside)
        return plan_scaling(plan, transform, x if ready else plan.copy(framed, x))


def plan_scaling(plan: Plan, transform: InputTransform, x: Array) -> Array:
    """Stored values become the network's inputs, in place."""
    if (transform.scale, transform.offset) != (1, 0):
        plan.add(plan.multiply(x, transform.scale, out=x), transform.offset, out=x)
    return x


class Backward:
    """Extends a forward pass. Call `run`, and read `gradient`.

    `gradient` is the samples' weighted sum, so a sample of weight zero pads a short tile.
    With `curvature` it is the Gauss-Newton diagonal instead, and the losses are zero.
    The dense layers named in `factored` fill `factors` instead of their weights' part of it.
    """

    def __init__(
        self,
        forward: Forward,
        loss: Loss,
        classes: bool,
        curvature: bool = False,
        gradient: Array = None,
        factored: Collection[str] = (),
    ) -> None:
        self.forward = forward
        plan, network, samples = forward.plan, forward.network, forward.samples
        self._weights = plan.zeros(samples)
        self.gradient = plan.zeros(network.parameters) if gradient is None else gradient
        if classes:
            self._targets = plan.zeros(samples, dtype=np.int32)
            rows = plan.constant(np.arange(network.outputs)[:, None], np.int32)
            wanted = plan.apply("equal", rows, self._targets)
        else:
            self._targets = plan.zeros(samples, network.outputs)
            wanted = plan.copy(self._targets.T)
        if curvature:
            self._losses, dy = (
                plan.zeros(samples),
                loss.plan_curvature(plan, forward.outputs, wanted),
            )
        else:
            self._losses, dy = loss.plan(plan, forward.outputs, wanted)
        dy = plan.unflatten(plan.multiply(dy, self._weights, out=dy), network.output_shape)

        gradients = network.views(self.gradient)
        self.factors: dict[str, dict[str, Array]] = {}
        trail = zip(forward.ops, forward.activations, forward.saved, strict=True)
        for op, y, saved in reversed(list(trail)):
            stage = op.stage
            if op.function:
                slope = op.function.plan_slope(plan, y)
                for _ in range(2 if curvature else 1):
                    plan.multiply(dy, slope, out=dy)
            step = stage.layer.plan_curvature if curvature else stage.layer.plan_backward
            context = forward.context(op, gradients)
            if stage.name in factored:
                dys, xs = (plan.zeros(samples, math.prod(s)) for s in (stage.output, stage.input))
                self.factors[stage.name] = {"dy": dys, "x": xs}
            dy = step(plan, replace(context, factors=self.factors.get(stage.name, {})), saved, dy)
        self._weighting = (0, 0)

    def run(self, inputs: Array, targets: Array, batch: int) -> Array:
        """Up to a tile of samples, as part of the mean over `batch`. Returns their losses."""
        own, used = self.forward.inputs, len(inputs)
        own[:used], self._targets[:used] = inputs, targets
        if used < len(own):  # a custom layer may make NaN of a blank sample, and 0 * NaN is NaN
            own[used:] = inputs[:1]
        if self._weighting != (used, batch):
            self._weighting = used, batch
            self._weights[:used].fill(1 / batch)
            self._weights[used:].fill(0)
        self.forward.plan.run()
        return self._losses[:used]


@dataclass
class LayerOp:
    """A layer with the parameters that it applies, by their full names, and its activation."""

    stage: Stage
    parameters: dict[str, str]
    function: Activation | None


def _layer_ops(network: Network, every_layer: bool) -> list[LayerOp]:
    """Every activation rises, and so does adding a map's bias. Before a max pooling both can
    therefore as well come after it, where there are fewer units."""
    ops = [
        LayerOp(
            stage,
            {name: f"{stage.name}.{name}" for name in stage.parameter_shapes},
            ACTIVATIONS.get(stage.layer.activation or ""),
        )
        for stage in network.stages
    ]
    for before, op in pairwise([] if every_layer else ops):
        if isinstance(op.stage.layer, MaxPool):
            before.function, op.function = None, before.function
            if type(before.stage.layer) is Conv:
                op.parameters["bias"] = before.parameters.pop("bias")
    return ops
