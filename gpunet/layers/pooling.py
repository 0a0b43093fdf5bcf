"""Layers that shrink each map by windows that do not overlap. A ragged edge is dropped."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Plan
from gpunet.backend.geometry import Pair, Shape, volume
from gpunet.errors import NetworkError
from gpunet.keywords import explained
from gpunet.layers.base import Layer, LayerContext, like, per_axis

_DOWN, _ACROSS = 0, 2


@dataclass(frozen=True)
class Pooling(Layer):
    """(maps, H, W) -> (maps, H // size, W // size); `size` is one number, or one per axis."""

    size: int | tuple[int, ...] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self._whole("size", per_axis=True)

    def window(self, shape: Shape) -> Pair:
        return per_axis(self.size, shape, 1)

    def output_shape(self, shape: Shape) -> Shape:
        (maps, height, width), (down, across) = volume(shape), self.window(shape)
        return like(shape, maps, height // down, width // across)

    def _pool(
        self, plan: Plan, context: LayerContext, ufunc: str, x: Array
    ) -> tuple[Array, Array, Array]:
        """Fold each window down and then across. Returns the result, that of the first fold, and
        a copy of it in parts."""
        down, across = self.window(context.input)
        folded = _fold(plan, ufunc, _parts(x, _DOWN, down))
        columns = plan.copy(_parts(folded, _ACROSS, across))
        return _fold(plan, ufunc, columns), folded, columns


@explained()
@dataclass(frozen=True)
class Subsample(Pooling):
    """LeNet's trainable pooling: y = weight * (sum of a window) + bias, per map."""

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"weight": shape[:1], "bias": shape[:1]}

    def connections(self, shape: Shape) -> int:
        return math.prod(self.output_shape(shape)) * (math.prod(self.window(shape)) + 1)

    def initial(self, shape: Shape, random: np.random.Generator) -> dict[str, Any]:
        return {"weight": 1 / math.prod(self.window(shape))}

    def plan_forward(self, plan: Plan, context: LayerContext, x: Array) -> tuple[Array, Array]:
        sums = self._pool(plan, context, "add", x)[0]
        y = plan.multiply(sums, context.parameters["weight"][:, None, None])
        return context.add_bias(plan, y), sums

    def plan_backward(self, plan: Plan, context: LayerContext, saved: Array, dy: Array) -> Array:
        context.sum_bias(plan, dy)
        plan.sum_maps(plan.multiply(saved, dy, out=saved), out=context.gradients["weight"])
        if context.first:
            return None
        plan.multiply(dy, context.parameters["weight"][:, None, None], out=dy)
        down, across = self.window(context.input)
        dx = plan.maps(context.input, dy.shape[3])
        top, *others = _parts(dx, _DOWN, down)
        for part in _parts(top, _ACROSS, across):
            plan.copy(dy, out=part)
        for part in others:
            plan.copy(top, out=part)
        return dx


@explained()
@dataclass(frozen=True)
class MaxPool(Pooling):
    """y = the largest value of a window. Of equal values the leftmost, then the topmost, wins."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation:
            raise NetworkError("MaxPool takes no activation. Put it on the layer before.")

    def connections(self, shape: Shape) -> int:
        return math.prod(self.output_shape(shape)) * math.prod(self.window(shape))

    def plan_forward(self, plan: Plan, context: LayerContext, x: Array) -> tuple[Array, Any]:
        y, folded, columns = self._pool(plan, context, "maximum", x)
        return context.add_bias(plan, y), (x, folded, columns)

    def plan_backward(self, plan: Plan, context: LayerContext, saved: Any, dy: Array) -> Array:
        """Each value gives way to its gradient, which halves the memory that a step walks.
        The layer before does not miss x, since its activation comes after the pooling."""
        context.sum_bias(plan, dy)
        if context.first:
            return None
        (x, folded, columns), (down, across) = saved, self.window(context.input)
        _route(plan, columns, dy)
        for share, part in zip(columns, _parts(folded, _ACROSS, across), strict=True):
            plan.copy(share, out=part)
        for ragged in (folded[:, :, dy.shape[2] * across :], x[len(dy) * down :]):
            if ragged.size:
                plan.copy(plan.constant(0.0), out=ragged)
        _route(plan, _parts(x, _DOWN, down), folded)
        return x

    def plan_curvature(self, plan: Plan, context: LayerContext, saved: Any, hy: Array) -> Array:
        return self.plan_backward(plan, context, saved, hy)  # its slopes are 0 and 1


def _parts(x: Array, axis: int, size: int) -> Array:
    """A view whose first axis runs over the units of each window along `axis`."""
    windows = x.shape[axis] // size
    whole = x[(slice(None),) * axis + (slice(windows * size),)]
    split = whole.reshape(*x.shape[:axis], windows, size, *x.shape[axis + 1 :])
    return split.transpose(axis + 1, *(n for n in range(5) if n != axis + 1))


def _fold(plan: Plan, ufunc: str, parts: Array) -> Array:
    first, *others = parts
    total = plan.apply(ufunc, first, others[0]) if others else plan.copy(first)
    for part in others[1:]:
        plan.apply(ufunc, total, part, out=total)
    return total


def _route(plan: Plan, parts: Array, dy: Array) -> None:
    """Replace the first of each window's parts that no later one exceeds by dy, and the others
    by zero."""
    wins = plan.zeros(len(parts) - 1, *dy.shape, dtype=bool)
    for n, won in enumerate(wins):
        rest = parts[-1] if n == len(parts) - 2 else _fold(plan, "maximum", parts[n + 1 :])
        plan.apply("greater_equal", parts[n], rest, out=won)
    for part, won in zip(parts[:-1], wins, strict=True):
        dy = plan.subtract(dy, plan.multiply(dy, won, out=part), out=parts[-1])
    if len(parts) == 1:
        plan.copy(dy, out=parts[0])
