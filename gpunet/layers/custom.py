"""Layers that users write."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpunet.backend.base import Array, on_gpu
from gpunet.backend.geometry import Shape
from gpunet.backend.tensor import Tensor, call
from gpunet.errors import NetworkError, SettingError
from gpunet.layers.base import Gradients, Layer, LayerContext, flatten, unflatten


class Custom(Layer):
    """Subclass this, and write `forward` and `backward` on (samples, *shape) arrays.

    They get NumPy or CuPy arrays (NumPy's functions hand the latter on to CuPy), must return
    new arrays, and must treat every sample on its own. Parameters are declared by
    `parameter_shapes` and `initial`, and arrive as keywords. The layer's attributes are its
    settings: a model file stores them, and passes them to the class when it is opened.
    A `forward` with the argument `training` is told whether its output will be trained on.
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

    def record_forward(self, context: LayerContext, x: Tensor) -> tuple[Tensor, Tensor]:
        x, parameters = _samples_first(x, context.input), context.parameters
        shape, asks = self.output_shape(context.input), inspect.signature(self.forward).parameters
        mode = {"training": bool(context.training)} if "training" in asks else {}

        def forward(x: Array, *values: Array) -> list[Array]:
            # Copies, so that a layer which writes to its arguments harms nothing.
            y = self.forward(x.copy(), **mode | dict(zip(parameters, values, strict=True)))
            return [self._expect("forward", y, (len(x), *shape))]

        (y,) = call(forward, [x, *parameters.values()], [(len(x), *shape)])
        return _samples_last(y), x

    def record_backward(
        self, context: LayerContext, saved: Tensor, dy: Tensor
    ) -> tuple[Tensor, Gradients]:
        dy, parameters = _samples_first(dy, self.output_shape(context.input)), context.parameters
        shapes = {name: value.shape for name, value in parameters.items() if self.learns}

        def backward(x: Array, dy: Array, *values: Array) -> list[Array]:
            result = self.backward(
                x.copy(), dy.copy(), **dict(zip(parameters, values, strict=True))
            )
            by_input, by_name = (
                result if isinstance(result, tuple) and len(result) == 2 else (result, {})
            )
            if not isinstance(by_name, Mapping):
                raise NetworkError(
                    f"{type(self).__name__}.backward must return (dx, {{name: gradient}})."
                )
            return [self._expect("backward", by_input, x.shape)] + [
                self._expect(f"backward, for {name},", by_name.get(name), shape)
                for name, shape in shapes.items()
            ]

        operands = saved, dy, *parameters.values()
        dx, *gradients = call(backward, operands, [saved.shape, *shapes.values()])
        return _samples_last(dx), dict(zip(shapes, gradients, strict=True))

    def record_curvature(
        self, context: LayerContext, saved: Any, hy: Tensor
    ) -> tuple[Tensor, Gradients]:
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


def _samples_first(x: Tensor, shape: Shape) -> Tensor:
    return flatten(x).T.copy().reshape(-1, *shape)


def _samples_last(x: Tensor) -> Tensor:
    return unflatten(x.reshape(len(x), -1).T.copy(), x.shape[1:])
