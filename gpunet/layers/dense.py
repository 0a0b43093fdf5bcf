"""The fully connected layer."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpunet.backend.geometry import Shape
from gpunet.backend.tensor import Tensor
from gpunet.keywords import explained
from gpunet.layers.base import Gradients, Layer, LayerContext, flatten, unflatten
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

    def record_forward(self, context: LayerContext, x: Tensor) -> tuple[Tensor, Tensor]:
        x, bias = flatten(x), context.parameters["bias"]
        return unflatten(self._weight(context) @ x + bias[:, None], (self.units,)), x

    def record_backward(
        self, context: LayerContext, saved: Tensor, dy: Tensor
    ) -> tuple[Tensor, Gradients]:
        x, dy = saved, flatten(dy)
        dx = self._weight(context).T @ dy
        return unflatten(dx, context.input), {"weight": dy @ x.T, "bias": dy.sum(1)}

    def _weight(self, context: LayerContext) -> Tensor:
        return context.parameters["weight"].reshape(self.units, -1)
