"""LeNet-5's output layer."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunet import codes
from gpunet.backend.base import Array, Plan
from gpunet.backend.geometry import Shape
from gpunet.errors import NetworkError
from gpunet.keywords import explained
from gpunet.layers.base import Layer, LayerContext


@explained()
@dataclass(frozen=True)
class Rbf(Layer):
    """Euclidean radial basis functions: y_i = sum_j (x_j - centres_ij)^2. The smallest wins.

    any shape -> (units,); centres (units, inputs), which start as the +1/-1 words of `code`:
    "bitmap" (7 x 12 pictures of `characters`, by default the digits), "random",
    "error-correcting" or "one-of-n". They stay fixed unless `trainable`.
    """

    units: int
    code: str = "error-correcting"
    characters: str | None = None
    trainable: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._whole("units")
        if self.activation:
            raise NetworkError("Rbf takes no activation: its outputs are distances.")

    @property
    def learns(self) -> bool:
        return self.trainable

    def output_shape(self, shape: Shape) -> Shape:
        codes.check(self.code, self.units, math.prod(shape), self.characters)
        return (self.units,)

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"centres": (self.units, math.prod(shape))}

    def connections(self, shape: Shape) -> int:
        return self.units * math.prod(shape)

    def initial(self, shape: Shape, random: np.random.Generator) -> dict[str, Any]:
        length = math.prod(shape)
        return {"centres": codes.words(self.code, self.units, length, self.characters, random)}

    def plan_forward(self, plan: Plan, context: LayerContext, x: Array) -> tuple[Array, Array]:
        # (inputs, units, samples). Expanding the square instead would cancel the leading digits.
        differences = plan.subtract(
            plan.flatten(x)[:, None], context.parameters["centres"].T[..., None]
        )
        return plan.unflatten(plan.sum(plan.square(differences), 0), (self.units,)), differences

    def plan_backward(self, plan: Plan, context: LayerContext, saved: Array, dy: Array) -> Array:
        pulls = plan.multiply(saved, plan.multiply(plan.flatten(dy), 2.0), out=saved)
        if self.trainable:
            plan.apply("negative", plan.sum(pulls, 2).T, out=context.gradients["centres"])
        if context.first:
            return None
        ones = plan.constant(np.ones((1, self.units)))
        return plan.unflatten(plan.matmul(ones, pulls), context.input)

    def plan_curvature(self, plan: Plan, context: LayerContext, saved: Array, hy: Array) -> Array:
        # A distance is a squared error already, so its second derivative is 2 for every input,
        # and `hy` is the loss's slope by each distance.
        twice = plan.multiply(plan.flatten(hy), 2.0)
        if self.trainable:
            plan.copy(plan.sum(twice, 1)[:, None], out=context.gradients["centres"])
        return plan.copy(plan.sum(twice, 0), out=plan.maps(context.input, hy.shape[3]))
