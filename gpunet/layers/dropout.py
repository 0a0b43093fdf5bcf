"""Dropout, whose masks are a hash of each sample's key: no engine holds a random state."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunet.backend.geometry import Shape
from gpunet.backend.tensor import Tensor, constant
from gpunet.errors import NetworkError
from gpunet.keywords import explained
from gpunet.layers.base import Gradients, Layer, LayerContext
from gpunet.layers.settings import bound

UNIT_STEP, LAYER_STEP = 0x9E3779B9, 0x632BE5AB
"""Odd numbers that set the units of a layer, and the layers, apart."""

ROUNDS = (16, 0x7FEB352D), (15, 0x846CA68B)
"""Shifts and factors of Chris Wellons's 32-bit hash "lowbias32"."""


@explained()
@dataclass(frozen=True)
class Dropout(Layer):
    """In training, y = 0 with the probability `rate`, and else x / (1 - rate). Otherwise y = x."""

    rate: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        bound(self, rate=(0, 0.999))
        if self.activation:
            raise NetworkError("Dropout takes no activation. Put it on the layer before.")

    @property
    def threshold(self) -> int:
        """A unit is kept if its hash, as a signed number, lies above this."""
        return round(self.rate * 2**32) - 2**31

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def connections(self, shape: Shape) -> int:
        return 0

    def record_forward(self, context: LayerContext, x: Tensor) -> tuple[Tensor, Any]:
        return self._masked(context, x, 1 / (1 - self.rate)), None

    def record_backward(
        self, context: LayerContext, saved: Any, dy: Tensor
    ) -> tuple[Tensor, Gradients]:
        return self._masked(context, dy, 1 / (1 - self.rate)), {}

    def record_curvature(
        self, context: LayerContext, saved: Any, hy: Tensor
    ) -> tuple[Tensor, Gradients]:
        return self._masked(context, hy, 1 / (1 - self.rate) ** 2), {}

    def _masked(self, context: LayerContext, x: Tensor, factor: float) -> Tensor:
        if not context.training or not self.rate:
            return x
        units = np.arange(x.size // x.shape[3]).reshape(*x.shape[:3], 1)
        places = _signed(units * UNIT_STEP + context.number * LAYER_STEP)
        h = constant(places, "int32") + context.training.keys
        for shift, multiplier in ROUNDS:
            h = (h ^ (h >> shift & 2 ** (32 - shift) - 1)) * _signed(multiplier)
        return x * (factor * (h > self.threshold))


def _signed(number: Any) -> Any:
    """The lowest 32 bits, as an int32 reads them."""
    return (number + 2**31) % 2**32 - 2**31
