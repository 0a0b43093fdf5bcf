"""The fully connected layer."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Plan
from gpunet.backend.geometry import Shape
from gpunet.layers.base import Layer, Site
from gpunet.settings import LARGE, bound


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

    def plan_forward(self, plan: Plan, site: Site, x: Array) -> tuple[Array, Array]:
        x = plan.flatten(x)
        y = plan.matmul(site.parameters["weight"].reshape(self.units, -1), x)
        return site.add_bias(plan, plan.unflatten(y, (self.units,))), x

    def plan_backward(self, plan: Plan, site: Site, saved: Array, dy: Array) -> Array:
        site.sum_bias(plan, dy)
        dy = plan.flatten(dy)
        if site.factors:
            plan.copy(dy.T, site.factors["dy"])
            plan.copy(saved.T, site.factors["x"])
        else:
            plan.matmul(dy, saved.T, out=site.gradients["weight"].reshape(self.units, -1))
        if site.first:
            return None
        weight = site.parameters["weight"].reshape(self.units, -1)
        return plan.unflatten(plan.matmul(weight.T, dy), site.input)
