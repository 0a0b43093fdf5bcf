"""Layers that shrink each map by windows that do not overlap. A ragged edge is dropped."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Plan
from gpunet.backend.geometry import Pair, Shape, volume
from gpunet.errors import NetworkError
from gpunet.layers.base import Layer, Site, like, per_axis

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


@dataclass(frozen=True)
class Subsample(Pooling):
    """LeNet's trainable pooling: y = weight * (sum of a window) + bias, per map."""

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"weight": shape[:1], "bias": shape[:1]}

    def connections(self, shape: Shape) -> int:
        return math.prod(self.output_shape(shape)) * (math.prod(self.window(shape)) + 1)

    def initial(self, shape: Shape, random: np.random.Generator) -> dict[str, Any]:
        return {"weight": 1 / math.prod(self.window(shape))}

    def plan_forward(self, plan: Plan, site: Site, x: Array) -> tuple[Array, Array]:
        down, across = self.window(site.input)
        sums = _fold(plan, "add", _fold(plan, "add", x, _DOWN, down), _ACROSS, across)
        y = plan.multiply(sums, site.parameters["weight"][:, None, None])
        return plan.add(y, site.parameters["bias"][:, None, None], out=y), sums

    def plan_backward(self, plan: Plan, site: Site, saved: Array, dy: Array) -> Array:
        plan.sum_maps(dy, out=site.gradients["bias"])
        plan.sum_maps(plan.multiply(saved, dy, out=saved), out=site.gradients["weight"])
        if site.first:
            return None
        plan.multiply(dy, site.parameters["weight"][:, None, None], out=dy)
        down, across = self.window(site.input)
        dx = plan.maps(site.input, dy.shape[3])
        top, *others = _parts(dx, _DOWN, down)
        for part in _parts(top, _ACROSS, across):
            plan.copy(dy, out=part)
        for part in others:
            plan.copy(top, out=part)
        return dx


@dataclass(frozen=True)
class MaxPool(Pooling):
    """y = the largest value of a window. Of equal values the leftmost, then the topmost, wins."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation:
            raise NetworkError("MaxPool takes no activation. Put it on the layer before.")

    def connections(self, shape: Shape) -> int:
        return math.prod(self.output_shape(shape)) * math.prod(self.window(shape))

    def plan_forward(self, plan: Plan, site: Site, x: Array) -> tuple[Array, Any]:
        down, across = self.window(site.input)
        columns = _fold(plan, "maximum", x, _DOWN, down)
        y = _fold(plan, "maximum", columns, _ACROSS, across)
        return y, (x, columns, y)

    def plan_backward(self, plan: Plan, site: Site, saved: Any, dy: Array) -> Array:
        if site.first:
            return None
        (x, columns, y), (down, across) = saved, self.window(site.input)
        return _route(plan, x, columns, _route(plan, columns, y, dy, _ACROSS, across), _DOWN, down)

    def plan_curvature(self, plan: Plan, site: Site, saved: Any, hy: Array) -> Array:
        return self.plan_backward(plan, site, saved, hy)  # its slopes are 0 and 1


def _parts(x: Array, axis: int, size: int) -> list[Array]:
    """Views of the first, second, ... unit of every window along an axis."""
    end = x.shape[axis] // size * size
    return [x[(slice(None),) * axis + (slice(i, end, size),)] for i in range(size)]


def _fold(plan: Plan, ufunc: str, x: Array, axis: int, size: int) -> Array:
    first, *others = _parts(x, axis, size)
    total = plan.apply(ufunc, first, others[0]) if others else plan.copy(first)
    for part in others[1:]:
        plan.apply(ufunc, total, part, out=total)
    return total


def _route(plan: Plan, x: Array, largest: Array, dy: Array, axis: int, size: int) -> Array:
    """Hand each gradient to the first unit of its window that holds the largest value."""
    dx = plan.zeros(*x.shape)
    wins = plan.zeros(*dy.shape, dtype=bool)
    *earlier, last = _parts(dx, axis, size)
    for part, share in zip(_parts(x, axis, size), earlier, strict=False):
        plan.multiply(dy, plan.apply("equal", part, largest, out=wins), out=share)
        dy = plan.subtract(dy, share, out=last)
    if not earlier:
        plan.copy(dy, out=last)
    return dx
