"""Layers that users write."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Plan, on_gpu, samples_first, samples_last
from gpunet.backend.geometry import Shape
from gpunet.errors import NetworkError, SettingError
from gpunet.layers.base import Layer, LayerContext


class Custom(Layer):
    """Subclass this, and write `forward` and `backward` on (samples, *shape) arrays.

    They get NumPy or CuPy arrays (NumPy's functions hand the latter on to CuPy), must return
    new arrays, and must treat every sample on its own. Parameters are declared by
    `parameter_shapes` and `initial`, and arrive as keywords. The layer's attributes are its
    settings: a model file stores them, and passes them to the class when it is opened.
    Several threads call one layer at once, so it must keep nothing between calls.
    """

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def connections(self, shape: Shape) -> int:
        return sum(map(math.prod, self.parameter_shapes(shape).values()))

    @abstractmethod
    def forward(self, x: Array, **parameters: Array) -> Array: ...

    @abstractmethod
    def backward(self, x: Array, dy: Array, **parameters: Array) -> Any:
        """dx; or, with parameters, (dx, {name: gradient summed over the samples})."""

    def plan_forward(self, plan: Plan, context: LayerContext, x: Array) -> tuple[Array, Array]:
        shape = self.output_shape(context.input)
        y = plan.maps(shape, x.shape[3])

        def call() -> None:
            result = self.forward(_fresh(x, context.input), **context.parameters)
            y[...] = samples_last(self._expect("forward", result, (x.shape[3], *shape)))

        plan.record(call)
        return y, x

    def plan_backward(self, plan: Plan, context: LayerContext, saved: Array, dy: Array) -> Array:
        shape = self.output_shape(context.input)
        dx = plan.maps(context.input, dy.shape[3])

        def call() -> None:
            x = _fresh(saved, context.input)
            result = self.backward(x, _fresh(dy, shape), **context.parameters)
            by_input, by_name = (
                result if isinstance(result, tuple) and len(result) == 2 else (result, {})
            )
            if not isinstance(by_name, Mapping):
                raise NetworkError(
                    f"{type(self).__name__}.backward must return (dx, {{name: gradient}})."
                )
            dx[...] = samples_last(self._expect("backward", by_input, x.shape))
            for name, out in context.gradients.items():
                out[...] = self._expect(f"backward, for {name},", by_name.get(name), out.shape)

        plan.record(call)
        return dx

    def plan_curvature(self, plan: Plan, context: LayerContext, saved: Any, hy: Array) -> Array:
        raise SettingError(
            f"Levenberg-Marquardt needs second derivatives, which {type(self).__name__} does not "
            "give. Use another optimizer or recipe."
        )

    def _expect(self, method: str, result: Any, shape: Shape) -> Array:
        is_array = isinstance(result, np.ndarray | np.generic) or on_gpu(result)
        if not is_array or result.shape != shape:
            got = f"shape {result.shape}" if is_array else type(result).__name__
            raise NetworkError(
                f"{type(self).__name__}.{method} must return an array of shape {shape}, not {got}."
            )
        return result


def _fresh(x: Array, shape: Shape) -> Array:
    """A copy, so that a layer which writes to its arguments harms nothing."""
    return samples_first(x, shape).copy()
