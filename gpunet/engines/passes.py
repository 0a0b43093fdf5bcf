"""One tile of samples on its way through the layers' array code, as a recorded plan."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Backend
from gpunet.backend.geometry import volume
from gpunet.distortion import plan_warp
from gpunet.engines.base import Feed
from gpunet.layers.activations import ACTIVATIONS, Activation
from gpunet.layers.base import Site
from gpunet.layers.pooling import MaxPool
from gpunet.losses import Loss
from gpunet.network import Network, Stage


class Forward:
    """Fill `inputs` (and `warps`), run `plan`, and read `outputs`.

    `activations` holds the outputs of all layers if `every_layer` is set.
    """

    def __init__(
        self,
        network: Network,
        backend: Backend,
        parameters: Array,
        feed: Feed,
        stored: Any,
        samples: int,
        warp_terms: int = 0,
        every_layer: bool = False,
    ) -> None:
        self.network, self.samples = network, samples
        self.plan = plan = backend.plan()
        self._parameters = network.views(parameters)
        self.inputs = plan.zeros(samples, math.prod(feed.shape), dtype=stored)
        self.warps = plan.zeros(samples, 2, warp_terms) if warp_terms else None
        self.activations: list[Array] = []
        self.saved: list[Any] = []
        x = self._intake(feed)
        self.functions = _functions(network, every_layer)
        for stage, function in zip(network.stages, self.functions, strict=True):
            x, saved = stage.layer.plan_forward(plan, self.site(stage, {}), x)
            if function:
                function.plan_forward(plan, x)
            self.activations.append(x)
            self.saved.append(saved)
        self.outputs = plan.flatten(x)

    def site(self, stage: Stage, gradients: dict[str, Array]) -> Site:
        def own(views: dict[str, Array]) -> dict[str, Array]:
            keys = {name: f"{stage.name}.{name}" for name in stage.parameter_shapes}
            return {name: views[key] for name, key in keys.items() if key in views}

        first = stage is self.network.stages[0]
        return Site(stage.input, own(self._parameters), own(gradients), first)

    def _intake(self, feed: Feed) -> Array:
        plan, shape = self.plan, self.network.input_shape
        x = plan.maps(shape, self.samples)
        if len(shape) == 1:
            inside = x.reshape(*feed.shape, self.samples)
        else:
            x.fill(feed.offset)
            _, height, width = feed.shape
            top, left = (volume(shape)[1] - height) // 2, (volume(shape)[2] - width) // 2
            inside = x[top : top + height, :, left : left + width].transpose(1, 0, 2, 3)
        if self.warps is None:
            stored = plan.copy(self.inputs.T).reshape(inside.shape)
        else:
            stored = plan_warp(plan, self.inputs, self.warps, feed.shape)
        plan.add(plan.multiply(stored, feed.scale, out=stored), feed.offset, out=inside)
        return x


class Backward:
    """Extends a forward pass. Fill `targets` and `weights` too, and read `losses` and `gradient`.

    `gradient` is the samples' weighted sum, so a sample of weight zero pads a short tile.
    With `curvature` it is the Gauss-Newton diagonal instead, and `losses` stays zero.
    The dense layers named in `factored` fill `factors` instead of their weights' part of it.
    """

    def __init__(
        self,
        forward: Forward,
        loss: Loss,
        classes: bool,
        curvature: bool = False,
        gradient: Array = None,
        factored: Collection[str] = (),
    ) -> None:
        self.forward = forward
        plan, network, samples = forward.plan, forward.network, forward.samples
        self.weights = plan.zeros(samples)
        self.gradient = plan.zeros(network.parameters) if gradient is None else gradient
        if classes:
            self.targets = plan.zeros(samples, dtype=np.int32)
            rows = plan.constant(np.arange(network.outputs)[:, None], np.int32)
            wanted = plan.apply("equal", rows, self.targets)
        else:
            self.targets = plan.zeros(samples, network.outputs)
            wanted = plan.copy(self.targets.T)
        if curvature:
            self.losses, dy = (
                plan.zeros(samples),
                loss.plan_curvature(plan, forward.outputs, wanted),
            )
        else:
            self.losses, dy = loss.plan(plan, forward.outputs, wanted)
        dy = plan.unflatten(plan.multiply(dy, self.weights, out=dy), network.output_shape)

        gradients = network.views(self.gradient)
        self.factors: dict[str, tuple[Array, Array]] = {}
        trail = zip(
            network.stages, forward.functions, forward.activations, forward.saved, strict=True
        )
        for stage, function, y, saved in reversed(list(trail)):
            if function:
                slope = function.plan_slope(plan, y)
                for _ in range(2 if curvature else 1):
                    plan.multiply(dy, slope, out=dy)
            step = stage.layer.plan_curvature if curvature else stage.layer.plan_backward
            site = forward.site(stage, gradients)
            if stage.name in factored:
                units, inputs = math.prod(stage.output), math.prod(stage.input)
                self.factors[stage.name] = plan.zeros(samples, units), plan.zeros(samples, inputs)
            dy = step(plan, replace(site, factors=self.factors.get(stage.name)), saved, dy)
        self._weighting = (0, 0)

    def weigh(self, used: int, batch: int) -> None:
        """Count the first `used` samples towards the mean over `batch` samples."""
        if self._weighting != (used, batch):
            self._weighting = used, batch
            self.weights[:used].fill(1 / batch)
            self.weights[used:].fill(0)


def _functions(network: Network, every_layer: bool) -> list[Activation | None]:
    """The function to apply after each layer. All of them rise, so one that comes before a max
    pooling can as well come after it, where there are fewer units."""
    functions = [ACTIVATIONS.get(layer.activation or "") for layer in network.layers]
    for n, layer in enumerate(network.layers[1:], 1):
        if isinstance(layer, MaxPool) and not every_layer:
            functions[n - 1 : n + 1] = None, functions[n - 1]
    return functions
