"""What every layer knows: its shapes, its counts, and its passes in array code."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.geometry import Pair, Shape, volume
from gpunet.backend.tensor import Tensor
from gpunet.errors import NetworkError
from gpunet.layers.activations import ACTIVATIONS

Gradients = dict[str, Tensor]
"""By the parameter's name, summed over the samples."""


@dataclass(frozen=True)
class Training:
    """What a layer may know of a micro-batch that is trained on. Tensors are (samples,)."""

    shares: Tensor
    """Each sample's part in the batch's mean. Those that only fill the micro-batch up have none."""
    keys: Tensor
    """A random int32 for each, drawn from the seed and its position in the run."""
    frozen_statistics: bool = False
    """Batch normalisation uses its running statistics, and leaves them as they are."""


@dataclass(frozen=True)
class LayerContext:
    """A layer's place in a network."""

    input: Shape
    parameters: Mapping[str, Tensor]
    training: Training | None = None
    """None in inference."""
    number: int = 0
    """How many layers come before it."""


@dataclass(frozen=True)
class Layer(ABC):
    """An immutable description. The parameters belong to the model, and the engine applies
    the activation."""

    activation: str | None = field(default=None, kw_only=True)
    name: str | None = field(default=None, kw_only=True)
    running_statistics: ClassVar[tuple[str, ...]] = ()
    """Those of its `parameter_shapes` that follow the batches' statistics, and not a gradient."""

    def __post_init__(self) -> None:
        if self.activation is not None and self.activation not in ACTIVATIONS:
            choices = ", ".join(ACTIVATIONS)
            if self.activation == "softmax":
                raise NetworkError("Leave the softmax out: the loss and `probabilities` apply it.")
            raise NetworkError(f"Unknown activation {self.activation!r}. Use {choices} or None.")

    @property
    def learns(self) -> bool:
        """Whether training changes this layer's parameters."""
        return True

    @abstractmethod
    def output_shape(self, shape: Shape) -> Shape: ...

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {}

    @abstractmethod
    def connections(self, shape: Shape) -> int:
        """How many inputs all units have together, a bias counting as one."""

    def initial(self, shape: Shape, random: np.random.Generator) -> dict[str, Any]:
        """Starting values, broadcast to the parameters' shapes. Those left out start at zero."""
        return {}

    @abstractmethod
    def record_forward(self, context: LayerContext, x: Tensor) -> tuple[Tensor, Any]:
        """The output before the activation, and what the backward pass needs of the input.

        x and the output are (maps, height, width, samples); a feature is a map of one unit.
        """

    @abstractmethod
    def record_backward(
        self, context: LayerContext, saved: Any, dy: Tensor
    ) -> tuple[Tensor, Gradients]:
        """The gradients by the input and by the parameters."""

    def record_curvature(
        self, context: LayerContext, saved: Any, hy: Tensor
    ) -> tuple[Tensor, Gradients]:
        """The Gauss-Newton diagonal: the backward pass with weights and inputs squared."""
        squared = {name: value * value for name, value in context.parameters.items()}
        return self.record_backward(replace(context, parameters=squared), saved * saved, hy)

    def _uniform(self, random: np.random.Generator, shape: Shape, fan_in: Any) -> Array:
        """Weights that keep the variance of the signal from layer to layer."""
        variance = ACTIVATIONS[self.activation].variance if self.activation else 1.0
        return random.uniform(-1, 1, shape) * np.sqrt(3 * variance / fan_in)

    def _whole(self, setting: str, least: int = 1, per_axis: bool = False) -> None:
        """Check a setting that is a whole number, and store it in plain Python types."""
        value = getattr(self, setting)
        several = per_axis and isinstance(value, tuple | list)
        numbers = value if several else [value]
        if not all(isinstance(n, Integral) and int(n) >= least for n in numbers):
            raise NetworkError(
                f"{type(self).__name__}: {setting} must be a whole number of at least {least}, "
                f"not {value!r}."
            )
        object.__setattr__(self, setting, tuple(map(int, value)) if several else int(value))


def flatten(x: Tensor) -> Tensor:
    """Activations as (features, samples)."""
    return x.reshape(-1, x.shape[-1])


def unflatten(x: Tensor, shape: Shape) -> Tensor:
    """The inverse of `flatten`, for samples of this shape."""
    return x.reshape(*volume(shape), -1)


def per_map(values: Tensor) -> Tensor:
    """One value for each map, to broadcast against activations."""
    return values[:, None, None, None]


def per_axis(value: int | tuple[int, ...], shape: Shape, neutral: int) -> Pair:
    """A window setting as (down, across). On a 1-D input, down is `neutral`."""
    axes = len(shape) - 1
    if not axes:
        raise NetworkError(
            f"a window needs (maps, length) or (maps, height, width), but its input is {shape}."
        )
    values = value if isinstance(value, tuple) else (value,) * axes
    if len(values) != axes:
        raise NetworkError(f"{value} does not suit the {axes}-D maps of its input, {shape}.")
    return values[0] if axes == 2 else neutral, values[-1]


def like(shape: Shape, maps: int, rows: int, columns: int) -> Shape:
    """(maps, rows, columns), without the rows if `shape` is 1-D."""
    if rows < 1 or columns < 1:
        raise NetworkError(f"its window is larger than its input, {shape} with the maps first.")
    return (maps, rows, columns) if len(shape) == 3 else (maps, columns)
