"""Layers whose units see a window of the input: with shared weights, or each with its own."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import index
from typing import Any, Literal

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.geometry import Geometry, Shape, Table, volume
from gpunet.backend.tensor import Tensor, convolve, input_gradient, kernel_gradient
from gpunet.errors import NetworkError
from gpunet.keywords import explained
from gpunet.layers.base import Gradients, Layer, LayerContext, like, per_axis
from gpunet.layers.dense import Dense
from gpunet.layers.settings import LARGE, bound


@dataclass(frozen=True)
class Windowed(Layer):
    """What `Conv` and `Local` share. The input decides between 1-D and 2-D.

    `size`, `stride` and `padding` are one number, or one per axis. Padding is zeros: "valid" is
    none, and "same" gives ceil(input / stride) positions, with the odd zero at the end. `table`
    lists the input maps that each output map reads; without one it reads them all.
    """

    maps: int
    size: int | tuple[int, ...]
    stride: int | tuple[int, ...] = 1
    padding: int | tuple[int, ...] | Literal["same", "valid"] = 0
    table: Sequence[Sequence[int]] | None = None
    gain: float = field(default=1.0, kw_only=True)
    """A factor on the initial weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._whole("maps")
        bound(self, gain=(0, LARGE))
        self._whole("size", per_axis=True)
        self._whole("stride", per_axis=True)
        if not isinstance(self.padding, str):
            self._whole("padding", least=0, per_axis=True)
        elif self.padding == "valid":
            object.__setattr__(self, "padding", 0)
        elif self.padding != "same":
            raise NetworkError(f"Unknown padding {self.padding!r}. Use valid, same or a number.")
        if self.table is not None:
            object.__setattr__(self, "table", _checked(self.table, self.maps))

    def geometry(self, shape: Shape) -> Geometry:
        size, stride = per_axis(self.size, shape, 1), per_axis(self.stride, shape, 1)
        if self.padding == "same":
            down, across = (
                max(window - 1 - (length - 1) % step, 0)
                for length, window, step in zip(volume(shape)[1:], size, stride, strict=True)
            )
            before, after = (down // 2, across // 2), (down - down // 2, across - across // 2)
        else:
            assert not isinstance(self.padding, str)
            before = after = per_axis(self.padding, shape, 0)
        table = None if self.table is None else tuple(map(tuple, self.table))
        if table and (last := max(map(max, table))) >= shape[0]:
            raise NetworkError(f"its table reads map {last}, but its input has {shape[0]} maps.")
        return Geometry(volume(shape), self.maps, size, stride, before, after, table)

    def output_shape(self, shape: Shape) -> Shape:
        return like(shape, *self.geometry(shape).output)

    def connections(self, shape: Shape) -> int:
        positions = math.prod(self.output_shape(shape)[1:])
        return positions * (math.prod(self._kernels_shape(shape)) + self.maps)

    def initial(self, shape: Shape, random: np.random.Generator) -> dict[str, Any]:
        geometry, full = self.geometry(shape), self.parameter_shapes(shape)["weight"]
        area = math.prod(geometry.size)
        owners = geometry.links[:, 0]
        fan_in = np.repeat(np.bincount(owners)[owners] * area, area)
        weight = self._uniform(random, (math.prod(full) // len(fan_in), len(fan_in)), fan_in)
        return {"weight": self.gain * weight.reshape(full)}

    def full_kernels(self, shape: Shape, weight: Array, gap: float = 0.0) -> Array:
        """Host weights as (sets, maps, C, height, width), with `gap` where the table has none.

        A convolution has one set of kernels, and a local layer one per position.
        """
        geometry = self.geometry(shape)
        kept = weight.reshape(-1, geometry.kernels, *geometry.size)
        full = np.full((len(kept), self.maps, shape[0], *geometry.size), gap, weight.dtype)
        full[:, *geometry.links.T] = kept
        return full

    def record_forward(self, context: LayerContext, x: Tensor) -> tuple[Tensor, Tensor]:
        geometry = self.geometry(context.input)
        x = x.pad(*geometry.margins)
        bias = context.parameters["bias"].reshape(
            self.maps, *self._own_positions(geometry) or (1, 1), 1
        )
        return convolve(x, self._kernels(context, geometry), geometry) + bias, x

    def record_backward(
        self, context: LayerContext, saved: Tensor, dy: Tensor
    ) -> tuple[Tensor, Gradients]:
        geometry = self.geometry(context.input)
        kernels = self._kernels(context, geometry)
        return input_gradient(kernels, dy, geometry)[geometry.inside], {
            "weight": kernel_gradient(saved, dy, geometry, kernels.shape),
            "bias": dy.sum(3) if self._own_positions(geometry) else dy.sum(1, 2, 3),
        }

    @abstractmethod
    def _own_positions(self, geometry: Geometry) -> Shape:
        """The rows and columns of positions with parameters of their own; none if all share."""

    def _kernels(self, context: LayerContext, geometry: Geometry) -> Tensor:
        weight = context.parameters["weight"]
        return weight.reshape(*self._own_positions(geometry), -1, *geometry.size)

    def _kernels_shape(self, shape: Shape) -> Shape:
        geometry = self.geometry(shape)
        maps = (geometry.kernels,) if self.table else (self.maps, shape[0])
        return *maps, *geometry.size[3 - len(shape) :]


@explained()
@dataclass(frozen=True)
class Conv(Windowed):
    """A convolution: y[map] = sum over its input maps of (kernel slid over that map) + bias.

    (C, H, W) -> (maps, rows, columns); weight (maps, C, *size), or with a table (kernels, *size),
    ordered by output map and then input map. Kernels are not flipped.
    """

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"weight": self._kernels_shape(shape), "bias": (self.maps,)}

    def record_forward(self, context: LayerContext, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.geometry(context.input).covers_input:
            return Dense(self.maps).record_forward(context, x)
        return super().record_forward(context, x)

    def record_backward(
        self, context: LayerContext, saved: Tensor, dy: Tensor
    ) -> tuple[Tensor, Gradients]:
        if self.geometry(context.input).covers_input:
            return Dense(self.maps).record_backward(context, saved, dy)
        return super().record_backward(context, saved, dy)

    def _own_positions(self, geometry: Geometry) -> Shape:
        return ()


@explained()
@dataclass(frozen=True)
class Local(Windowed):
    """A locally connected layer: a convolution whose every position has kernels of its own.

    (C, H, W) -> (maps, rows, columns); weight (rows, columns, *the convolution's weight),
    bias (maps, rows, columns)
    """

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        output = self.output_shape(shape)
        return {"weight": (*output[1:], *self._kernels_shape(shape)), "bias": output}

    def _own_positions(self, geometry: Geometry) -> Shape:
        return geometry.output[1:]


def _checked(table: Sequence[Sequence[int]], maps: int) -> Table:
    rows = tuple(tuple(sorted(map(index, row))) for row in table)
    if len(rows) != maps:
        raise NetworkError(f"The table has {len(rows)} rows for {maps} maps. Give one per map.")
    for row in rows:
        if not row or row[0] < 0 or len(set(row)) < len(row):
            raise NetworkError(f"Table row {row} must list input maps, from 0 and each once.")
    return rows
