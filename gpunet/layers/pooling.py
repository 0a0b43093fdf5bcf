"""Layers that shrink each map by windows that do not overlap. A ragged edge is dropped."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunet.backend.geometry import Pair, Shape, volume
from gpunet.backend.tensor import Tensor, constant, equal, where
from gpunet.errors import NetworkError
from gpunet.keywords import explained
from gpunet.layers.base import Gradients, Layer, LayerContext, like, per_axis, per_map

_WINDOW = 2, 4
"""The axes of `Pooling._windows` that run within one window."""
_NO_STRIDE = "A pooling layer's stride is always its size."


@dataclass(frozen=True)
class Pooling(Layer):
    """(maps, H, W) -> (maps, H // down, W // across), for windows of down x across units."""

    @abstractmethod
    def window(self, shape: Shape) -> Pair: ...

    def output_shape(self, shape: Shape) -> Shape:
        (maps, height, width), (down, across) = volume(shape), self.window(shape)
        return like(shape, maps, height // down, width // across)

    def connections(self, shape: Shape) -> int:
        return math.prod(self.output_shape(shape)) * math.prod(self.window(shape))

    def _windows(self, context: LayerContext, x: Tensor) -> Tensor:
        """x as (maps, rows, down, columns, across, samples)."""
        (maps, height, width, samples), (down, across) = x.shape, self.window(context.input)
        rows, columns = height // down, width // across
        whole = x[:, : rows * down, : columns * across]
        return whole.reshape(maps, rows, down, columns, across, samples)

    def _from_windows(self, context: LayerContext, windows: Tensor) -> Tensor:
        """The inverse of `_windows`, with zeros for the ragged edge."""
        (maps, height, width), (down, across) = volume(context.input), self.window(context.input)
        rows, columns, samples = height // down, width // across, windows.shape[-1]
        windows = windows.broadcast_to(maps, rows, down, columns, across, samples)
        whole = windows.reshape(maps, rows * down, columns * across, samples)
        return whole.pad((0, 0, 0, 0), (0, height % down, width % across, 0))


@dataclass(frozen=True)
class SizedPooling(Pooling):
    """`size` is one number, or one per axis."""

    size: int | tuple[int, ...] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._whole("size", per_axis=True)

    def window(self, shape: Shape) -> Pair:
        return per_axis(self.size, shape, 1)


@dataclass(frozen=True)
class Averaging(Pooling):
    """y = the mean of a window."""

    def record_forward(self, context: LayerContext, x: Tensor) -> tuple[Tensor, Any]:
        return self._windows(context, x).sum(*_WINDOW) * self._share(context), None

    def record_backward(
        self, context: LayerContext, saved: Any, dy: Tensor
    ) -> tuple[Tensor, Gradients]:
        return self._from_windows(context, _per_window(dy * self._share(context))), {}

    def record_curvature(
        self, context: LayerContext, saved: Any, hy: Tensor
    ) -> tuple[Tensor, Gradients]:
        return self.record_backward(context, saved, hy * self._share(context))

    def _share(self, context: LayerContext) -> float:
        return 1 / math.prod(self.window(context.input))


@explained(_NO_STRIDE)
@dataclass(frozen=True)
class AvgPool(Averaging, SizedPooling):
    """y = the mean of a window."""


@explained()
@dataclass(frozen=True)
class GlobalAvgPool(Averaging):
    """y = the mean of a whole map: (maps, H, W) -> (maps,)."""

    def window(self, shape: Shape) -> Pair:
        return per_axis(shape[1:], shape, 1)

    def output_shape(self, shape: Shape) -> Shape:
        return super().output_shape(shape)[:1]


@explained(_NO_STRIDE)
@dataclass(frozen=True)
class Subsample(SizedPooling):
    """LeNet's trainable pooling: y = weight * (sum of a window) + bias, per map."""

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"weight": shape[:1], "bias": shape[:1]}

    def connections(self, shape: Shape) -> int:
        return math.prod(self.output_shape(shape)) * (math.prod(self.window(shape)) + 1)

    def initial(self, shape: Shape, random: np.random.Generator) -> dict[str, Any]:
        return {"weight": 1 / math.prod(self.window(shape))}

    def record_forward(self, context: LayerContext, x: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = (per_map(context.parameters[name]) for name in ("weight", "bias"))
        sums = self._windows(context, x).sum(*_WINDOW)
        return weight * sums + bias, sums

    def record_backward(
        self, context: LayerContext, saved: Tensor, dy: Tensor
    ) -> tuple[Tensor, Gradients]:
        dx = self._from_windows(context, _per_window(per_map(context.parameters["weight"]) * dy))
        return dx, {"weight": (saved * dy).sum(1, 2, 3), "bias": dy.sum(1, 2, 3)}


@explained(_NO_STRIDE)
@dataclass(frozen=True)
class MaxPool(SizedPooling):
    """y = the largest value of a window. Of equal values the leftmost, then the topmost, wins."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation:
            raise NetworkError("MaxPool takes no activation. Put it on the layer before.")

    def record_forward(self, context: LayerContext, x: Tensor) -> tuple[Tensor, Any]:
        windows = self._windows(context, x)
        y = windows.max(*_WINDOW)
        return y, (windows, y)

    def record_backward(
        self, context: LayerContext, saved: Any, dy: Tensor
    ) -> tuple[Tensor, Gradients]:
        (windows, y), (down, across) = saved, self.window(context.input)
        rank = constant(np.arange(down * across, 0, -1).reshape(across, down).T[:, None, :, None])
        winner = where(equal(windows, _per_window(y)), rank, 0).max(*_WINDOW)
        dx = where(equal(rank, _per_window(winner)), _per_window(dy), 0)
        return self._from_windows(context, dx), {}

    def record_curvature(
        self, context: LayerContext, saved: Any, hy: Tensor
    ) -> tuple[Tensor, Gradients]:
        return self.record_backward(context, saved, hy)  # its derivatives are 0 and 1


def _per_window(y: Tensor) -> Tensor:
    """One value for each window, to broadcast against their units."""
    return y[:, :, None, :, None]
