"""The fully connected layer."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Plan
from gpunet.backend.geometry import Shape
from gpunet.keywords import explained
from gpunet.layers.base import Layer, LayerContext
from gpunet.layers.settings import LARGE, bound


@explained()
@dataclass(frozen=True)
class Dense(Layer):
    """y = weight @ x + bias, with the input flattened.

    any shape -> (units,); weight (units, inputs)
    """

    units: int
    gain: float = field(default=1.0, kw_only=True)
    """A factor on the initial weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._whole("units")
        bound(self, gain=(0, LARGE))

    def output_shape(self, shape: Shape) -> Shape:
        return (self.units,)

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"weight": (self.units, math.prod(shape)), "bias": (self.units,)}

    def connections(self, shape: Shape) -> int:
        return self.units * (math.prod(shape) + 1)

    def initial(self, shape: Shape, random: np.random.Generator) -> dict[str, Any]:
        inputs = math.prod(shape)
        return {"weight": self.gain * self._uniform(random, (self.units, inputs), inputs)}

    def plan_forward(self, plan: Plan, context: LayerContext, x: Array) -> tuple[Array, Array]:
        x = plan.flatten(x)
        y = plan.matmul(context.parameters["weight"].reshape(self.units, -1), x)
        return context.add_bias(plan, plan.unflatten(y, (self.units,))), x

    def plan_backward(self, plan: Plan, context: LayerContext, saved: Array, dy: Array) -> Array:
        context.sum_bias(plan, dy)
        dy = plan.flatten(dy)
        if context.factors:
            plan.copy(dy.T, context.factors["dy"])
            plan.copy(saved.T, context.factors["x"])
        else:
            plan.matmul(dy, saved.T, out=context.gradients["weight"].reshape(self.units, -1))
        if context.first:
            return None
        weight = context.parameters["weight"].reshape(self.units, -1)
        return plan.unflatten(plan.matmul(weight.T, dy), context.input)
