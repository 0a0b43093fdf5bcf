"""Layers whose units see a window of the input: with shared weights, or each with its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import index
from typing import Any, Literal

import numpy as np

from gpunet.backend.base import Array, Plan
from gpunet.backend.geometry import Geometry, Shape, Table, volume
from gpunet.errors import NetworkError
from gpunet.keywords import explained
from gpunet.layers.base import Layer, LayerContext, like, per_axis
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

    def plan_forward(self, plan: Plan, context: LayerContext, x: Array) -> tuple[Array, Array]:
        geometry = self.geometry(context.input)
        if geometry.covers_input:
            return Dense(self.maps).plan_forward(plan, context, x)
        weight = context.parameters["weight"].reshape(-1, *geometry.size)
        y, saved = plan.convolve(x, weight, geometry)
        return context.add_bias(plan, y), saved

    def plan_backward(self, plan: Plan, context: LayerContext, saved: Array, dy: Array) -> Array:
        geometry = self.geometry(context.input)
        if geometry.covers_input:
            return Dense(self.maps).plan_backward(plan, context, saved, dy)
        kernels = (-1, *geometry.size)
        context.sum_bias(plan, dy)
        plan.kernel_gradient(saved, dy, geometry, out=context.gradients["weight"].reshape(kernels))
        if context.first:
            return None
        return plan.input_gradient(context.parameters["weight"].reshape(kernels), dy, geometry)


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

    def plan_forward(self, plan: Plan, context: LayerContext, x: Array) -> tuple[Array, Array]:
        geometry, samples = self.geometry(context.input), x.shape[3]
        maps, rows, columns = geometry.output
        windows = plan.im2col(x, geometry)
        y = plan.matmul(self._matrices(plan, context), windows.transpose(1, 0, 2))
        y = y.reshape(rows, columns, maps, samples).transpose(0, 2, 1, 3)
        bias = context.parameters["bias"].reshape(maps, rows, columns, 1).transpose(1, 0, 2, 3)
        return plan.add(y, bias), windows

    def plan_backward(self, plan: Plan, context: LayerContext, saved: Array, dy: Array) -> Array:
        geometry, samples = self.geometry(context.input), dy.shape[3]
        positions = saved.shape[1]
        plan.sum(plan.flatten(dy), 1, out=context.gradients["bias"].reshape(-1))
        dy = plan.copy(dy.transpose(0, 2, 1, 3)).reshape(positions, self.maps, samples)
        gradient = context.gradients["weight"].reshape(
            positions, self.maps if not self.table else 1, -1
        )
        if self.table:
            full = plan.matmul(dy, saved.transpose(1, 2, 0))
            for kept, dense in _kernel_pairs(gradient, full, geometry):
                plan.copy(dense, out=kept)
        else:
            plan.matmul(dy, saved.transpose(1, 2, 0), out=gradient)
        if context.first:
            return None
        matrices = self._matrices(plan, context).transpose(0, 2, 1)
        plan.matmul(matrices, dy, out=saved.transpose(1, 0, 2))
        return plan.col2im(saved, geometry)

    def _matrices(self, plan: Plan, context: LayerContext) -> Array:
        """(positions, maps, window): each position's weights, zero where the table has a gap."""
        geometry, weight = self.geometry(context.input), context.parameters["weight"]
        shape = math.prod(geometry.output[1:]), self.maps, geometry.window
        if not self.table:
            return weight.reshape(shape)
        full = plan.zeros(*shape)
        for kept, dense in _kernel_pairs(weight, full, geometry):
            plan.copy(kept, out=dense)
        return full


def _kernel_pairs(kept: Array, full: Array, geometry: Geometry) -> list[tuple[Array, Array]]:
    """Each kernel of the table as a view of the stored weights and of the full matrices."""
    kept = kept.reshape(len(full), geometry.kernels, -1)
    full = full.reshape(len(full), geometry.maps, geometry.input[0], -1)
    return [(kept[:, k], full[:, out, source]) for k, (out, source) in enumerate(geometry.links)]


def _checked(table: Sequence[Sequence[int]], maps: int) -> Table:
    rows = tuple(tuple(sorted(map(index, row))) for row in table)
    if len(rows) != maps:
        raise NetworkError(f"The table has {len(rows)} rows for {maps} maps. Give one per map.")
    for row in rows:
        if not row or row[0] < 0 or len(set(row)) < len(row):
            raise NetworkError(f"Table row {row} must list input maps, from 0 and each once.")
    return rows
