"""Batch normalisation."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpunet.backend.geometry import Shape
from gpunet.backend.tensor import Tensor, maximum, sqrt, where
from gpunet.keywords import explained
from gpunet.layers.base import Gradients, Layer, LayerContext, Training, per_map

EPSILON = 1e-5
MOMENTUM = 0.1
"""How far a step moves the running statistics towards its batch's."""


class _Saved(NamedTuple):
    """`mean` and `variance` broadcast against x."""

    x: Tensor
    mean: Tensor
    variance: Tensor
    groups: "_Groups | None"

    def times(self, factor: Tensor) -> Tensor:
        """factor * (x - mean) / deviation. It is cheaper to compute anew than to keep."""
        return (self.x - self.mean) * self.over_deviation(factor)

    def over_deviation(self, factor: Tensor) -> Tensor:
        scale = factor / sqrt(self.variance + EPSILON)
        return scale * self.groups.present if self.groups else scale


@explained("It takes the number of maps from its input.")
@dataclass(frozen=True)
class BatchNorm(Layer):
    """y = weight * (x - mean) / sqrt(variance + 1e-5) + bias, per map or feature.

    In training, the mean and the variance are those of the batch or, with `group`, of each run of
    so many samples in it. Otherwise they are `running_mean` and `running_var`.
    """

    group: int | None = field(default=None, kw_only=True)
    running_statistics = ("running_mean", "running_var")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group is not None:
            self._whole("group", least=2)

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(("weight", "bias", *self.running_statistics), shape[:1])

    def connections(self, shape: Shape) -> int:
        return 2 * math.prod(shape)

    def initial(self, shape: Shape, random: Any) -> dict[str, Any]:
        return {"weight": 1, "running_var": 1}

    def record_forward(self, context: LayerContext, x: Tensor) -> tuple[Tensor, _Saved]:
        weight, bias, mean, variance = map(per_map, context.parameters.values())
        groups = None
        if context.training and not context.training.frozen_statistics:
            groups = _Groups(context.training, x.shape, self.group)
            mean = groups.mean(x.sum(1, 2))
            centred = x - mean
            variance = groups.mean((centred * centred).sum(1, 2))
        saved = _Saved(x, mean, variance, groups)
        return saved.times(weight) + bias, saved

    def record_backward(
        self, context: LayerContext, saved: _Saved, dy: Tensor
    ) -> tuple[Tensor, Gradients]:
        """Under the running statistics' names it gives the batch's own."""
        (x, mean, variance, groups), weight = saved, per_map(context.parameters["weight"])
        sums, moments = dy.sum(1, 2), (dy * (x - mean)).sum(1, 2)
        by_weight = saved.over_deviation(moments[:, None, None]).sum(1, 2, 3)
        gradients = {"weight": by_weight, "bias": sums.sum(1)}
        if groups:
            slope = groups.mean(moments) / (variance + EPSILON)
            dy = dy - groups.mean(sums) - (x - mean) * slope
            unbiased = variance * groups.values / maximum(groups.values - 1, 1)
            for name, own in zip(self.running_statistics, (mean, unbiased), strict=True):
                # A single value is no statistic, and so confirms the running ones.
                told = where(groups.values > 1, own, per_map(context.parameters[name]))
                gradients[name] = (told * groups.shares).sum(1, 2, 3)
        return dy * saved.over_deviation(weight), gradients

    def record_curvature(
        self, context: LayerContext, saved: _Saved, hy: Tensor
    ) -> tuple[Tensor, Gradients]:
        """With the statistics taken as constants: a diagonal has no terms between samples."""
        weight = per_map(context.parameters["weight"])
        scale, normal = saved.over_deviation(weight), saved.over_deviation(saved.x - saved.mean)
        by_weight = (hy * normal * normal).sum(1, 2, 3)
        return hy * scale * scale, {"weight": by_weight, "bias": hy.sum(1, 2, 3)}


class _Groups:
    """A micro-batch's samples in runs of `size`. Those that only fill it up count for nothing.

    A size that does not divide the micro-batch is the whole batch's: see `Network.whole_groups`.
    """

    def __init__(self, training: Training, shape: Shape, size: int | None) -> None:
        _, height, width, samples = shape
        self._size = size if size and samples % size == 0 else samples
        self.shares, self.present = training.shares, training.shares > 0
        self.values = maximum(self._totals(self.present[None])[0], 1) * (height * width)
        """How many of one map each sample's group has."""

    def mean(self, sums: Tensor) -> Tensor:
        """From each sample's sums over its maps, (maps, samples), the means of its group."""
        return (self._totals(sums * self.present) / self.values)[:, None, None]

    def _totals(self, rows: Tensor) -> Tensor:
        grouped = rows.reshape(len(rows), -1, self._size)
        return grouped.sum(2)[:, :, None].broadcast_to(*grouped.shape).reshape(*rows.shape)
