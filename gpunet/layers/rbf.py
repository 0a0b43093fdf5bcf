"""LeNet-5's output layer."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunet import codes
from gpunet.backend.geometry import Shape
from gpunet.backend.tensor import Tensor
from gpunet.errors import NetworkError
from gpunet.keywords import explained
from gpunet.layers.base import Gradients, Layer, LayerContext, flatten, unflatten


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

    def record_forward(self, context: LayerContext, x: Tensor) -> tuple[Tensor, Tensor]:
        # Expanding the square instead would cancel the leading digits.
        gaps = self._gaps(context, x)
        return unflatten((gaps * gaps).sum(1), (self.units,)), x

    def record_backward(
        self, context: LayerContext, saved: Tensor, dy: Tensor
    ) -> tuple[Tensor, Gradients]:
        pulls = self._gaps(context, saved) * (2 * flatten(dy))[:, None]
        return unflatten(pulls.sum(0), context.input), {"centres": -pulls.sum(2)}

    def record_curvature(
        self, context: LayerContext, saved: Tensor, hy: Tensor
    ) -> tuple[Tensor, Gradients]:
        # A distance is a squared error already, so its second derivative is 2 for every input,
        # and `hy` is the loss's derivative by each distance.
        twice, centres = 2 * flatten(hy), context.parameters["centres"]
        by_centres = twice.sum(1)[:, None].broadcast_to(*centres.shape)
        return twice.sum(0).broadcast_to(*saved.shape), {"centres": by_centres}

    def _gaps(self, context: LayerContext, x: Tensor) -> Tensor:
        """(units, inputs, samples)"""
        return flatten(x) - context.parameters["centres"][:, :, None]
