"""A network: layers in a row, and where their parameters lie in one flat vector."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import islice, product
from numbers import Integral
from typing import Any

import numpy as np

from gpunet.backend.base import Array, to_host
from gpunet.backend.geometry import Shape
from gpunet.core.summary import Summary, shape_text
from gpunet.errors import LimitError, NetworkError
from gpunet.layers import BatchNorm, Dropout, Layer, Local, Rbf
from gpunet.layers.convolution import Windowed

MAX_PARAMETERS = 100_000_000
MAX_UNITS = 50_000_000
MAX_WORKSPACE = 250_000_000
MAX_GROUP_UNITS = 500_000_000
MAX_LAYERS = 1000

_TRAINING_BYTES = 64
"""Per parameter: gradients, the optimizer's state, and the copies that make a checkpoint."""


class Kind(IntEnum):
    """What training does with a parameter, in the order that the flat vector has them."""

    TRAINED = 0
    STATISTIC = 1
    FIXED = 2


@dataclass(frozen=True)
class Stage:
    """A layer with the name and the shapes that it has in one network."""

    name: str
    layer: Layer
    input: Shape
    output: Shape

    @property
    def parameter_shapes(self) -> dict[str, Shape]:
        return self.layer.parameter_shapes(self.input)

    @property
    def parameters(self) -> int:
        """Trainable parameters; fixed ones do not count."""
        shapes = self.parameter_shapes.items()
        return sum(math.prod(shape) for name, shape in shapes if self.kind(name) is Kind.TRAINED)

    def kind(self, parameter: str) -> Kind:
        if parameter in self.layer.running_statistics:
            return Kind.STATISTIC
        return Kind.TRAINED if self.layer.learns else Kind.FIXED

    @property
    def weights(self) -> int:
        """Trainable parameters other than biases."""
        bias = self.parameter_shapes.get("bias")
        return self.parameters - (0 if bias is None else self.layer.learns * math.prod(bias))

    @property
    def connections(self) -> int:
        return self.layer.connections(self.input)

    @property
    def workspace(self) -> int:
        """About how many values one sample's pass holds besides activations and parameters:
        the padded input, its windows, and kernels without their table for each row or position."""
        if not isinstance(self.layer, Windowed):
            return 0
        geometry = self.layer.geometry(self.input)
        (maps, rows, columns), (height, width) = geometry.output, geometry.padded
        window = geometry.window
        padded = self.input[0] * height * max(width, geometry.size[1] * columns)
        kernels = maps * window * rows * (columns if isinstance(self.layer, Local) else 1)
        return max(padded, window * rows * columns, kernels)


@dataclass(frozen=True)
class Slot:
    """One named parameter's place in the flat vector, in C order."""

    start: int
    shape: Shape

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


@dataclass(frozen=True, init=False, repr=False)
class Network:
    """An architecture. It allocates nothing, so it can describe networks of any size.

    `input_shape` is (features,), (maps, length) or (maps, height, width).
    """

    input_shape: Shape
    stages: tuple[Stage, ...]

    def __init__(self, input_shape: int | Iterable[int], layers: Iterable[Layer]) -> None:
        shape = tuple(input_shape) if isinstance(input_shape, Iterable) else (input_shape,)
        if not is_shape(shape):
            raise NetworkError(
                f"The input shape is {shape}, but must be (features,), (maps, length) or "
                "(maps, height, width)."
            )
        object.__setattr__(self, "input_shape", tuple(map(int, shape)))
        object.__setattr__(self, "stages", _connect(self.input_shape, layers))

    @property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(stage.layer for stage in self.stages)

    @cached_property
    def output_shape(self) -> Shape:
        return self.stages[-1].output

    @cached_property
    def outputs(self) -> int:
        return math.prod(self.output_shape)

    @property
    def gives_distances(self) -> bool:
        """Whether the smallest output wins, not the largest."""
        return isinstance(self.stages[-1].layer, Rbf)

    @cached_property
    def parameters(self) -> int:
        """Trainable parameters. They come first in the flat vector."""
        return sum(stage.parameters for stage in self.stages)

    @cached_property
    def connections(self) -> int:
        return sum(stage.connections for stage in self.stages)

    @cached_property
    def units(self) -> int:
        """The activations of one sample, its input included."""
        return math.prod(self.input_shape) + sum(math.prod(stage.output) for stage in self.stages)

    @cached_property
    def slots(self) -> dict[str, Slot]:
        """{"layer.parameter": its place}, by their `Kind` and then in layer order."""
        slots, start = {}, 0
        for kind, stage in product(Kind, self.stages):
            for name, shape in stage.parameter_shapes.items():
                if stage.kind(name) is kind:
                    slots[f"{stage.name}.{name}"] = slot = Slot(start, tuple(shape))
                    start = slot.stop
        return slots

    @cached_property
    def statistics(self) -> int:
        """How many running statistics follow the trainable parameters."""
        return sum(len(s.layer.running_statistics) * s.input[0] for s in self.stages)

    @cached_property
    def has_dropout(self) -> bool:
        return any(isinstance(layer, Dropout) and layer.rate for layer in self.layers)

    def whole_groups(self, samples: int, batch: int) -> int:
        """The smallest micro-batch of at least `samples` that leaves batch normalisation's groups
        whole, in batches of this size."""
        groups = [layer.group or batch for layer in self.layers if isinstance(layer, BatchNorm)]
        step = math.lcm(*(group for group in groups if group < batch))
        size = -(-max(samples, batch * any(group >= batch for group in groups)) // step) * step
        if groups and size * self.units > MAX_GROUP_UNITS:
            raise LimitError(
                f"Batch normalisation would hold {size * self.units:,} units at once, and at most "
                f"{MAX_GROUP_UNITS:,} can be run. Use smaller samples (--size), a smaller batch, "
                "or a smaller group in BatchNorm(group=)."
            )
        return size

    @cached_property
    def size(self) -> int:
        """The length of the flat vector, fixed parameters included."""
        return max((slot.stop for slot in self.slots.values()), default=0)

    def summary(self) -> Summary:
        """The layer table."""
        return Summary(self)

    def __repr__(self) -> str:
        shapes = f"{shape_text(self.input_shape)} -> {shape_text(self.output_shape)}"
        layers = f"{len(self.stages)} layer{'s' * (len(self.stages) > 1)}"
        return f"<Network: {shapes}, {layers}, {self.parameters:,} parameters>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def check_size(self) -> None:
        """Refuse, before anything is allocated, a network that is too large to run."""
        for what, count, limit in (
            ("parameters", self.size, MAX_PARAMETERS),
            ("units", self.units, MAX_UNITS),
            ("window values", sum(stage.workspace for stage in self.stages), MAX_WORKSPACE),
        ):
            if count > limit:
                raise LimitError(
                    f"The network has {count:,} {what}, and at most {limit:,} can be run. "
                    "Make its layers or its input smaller."
                )
        if (needed := _TRAINING_BYTES * self.size) > (memory := _memory()):
            raise LimitError(
                f"The network's {self.size:,} parameters need about {needed / 1e9:.1f} GB, and "
                f"this machine has {memory / 1e9:.1f} GB. Make its layers or its input smaller."
            )

    def views(self, vector: Array) -> dict[str, Array]:
        """The named parts of a flat vector. A gradient is shorter: it lacks the fixed ones."""
        return {
            name: vector[slot.start : slot.stop].reshape(slot.shape)
            for name, slot in self.slots.items()
            if slot.stop <= len(vector)
        }

    def initial(self, random: np.random.Generator) -> Array:
        vector = np.zeros(self.size, np.float32)
        views = self.views(vector)
        for stage in self.stages:
            for name, value in stage.layer.initial(stage.input, random).items():
                try:
                    views[f"{stage.name}.{name}"][...] = value
                except (KeyError, ValueError):
                    raise NetworkError(
                        f"Layer {stage.name}: the initial {name!r} does not match its "
                        f"parameter_shapes, {stage.parameter_shapes}."
                    ) from None
        return vector

    def pack(self, named: Mapping[str, Array]) -> Array:
        """The strict inverse of `views`: every name, no other, each finite and in its shape."""
        for problem, names in (
            ("Missing", self.slots.keys() - named.keys()),
            ("Unknown", named.keys() - self.slots.keys()),
        ):
            if names:
                raise NetworkError(f"{problem} parameters: {', '.join(sorted(map(str, names)))}.")
        vector = np.empty(self.size, np.float32)
        for name, view in self.views(vector).items():
            value = to_host(named[name])
            if value.shape != view.shape:
                raise NetworkError(f"{name} has the shape {value.shape}, but needs {view.shape}.")
            if value.dtype.kind not in "biuf":
                raise NetworkError(f"{name} must hold numbers, not {value.dtype}.")
            with np.errstate(over="ignore"):
                view[...] = value
            if not np.isfinite(view).all():
                raise NetworkError(f"{name} holds values that are NaN or infinite.")
            if name.endswith(".running_var") and view.min() < 0:
                raise NetworkError(f"{name} holds negative values, which no variance has.")
        return vector


def _memory() -> float:
    """The machine's memory in bytes. Windows does not say, but fails an allocation cleanly."""
    known = hasattr(os, "sysconf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else math.inf


def is_shape(shape: Any) -> bool:
    """Whether this is one to three positive whole numbers."""
    return (
        isinstance(shape, tuple | list)
        and 1 <= len(shape) <= 3
        and all(isinstance(n, Integral) and not isinstance(n, bool) and int(n) > 0 for n in shape)
    )


def _connect(shape: Shape, layers: Iterable[Layer]) -> tuple[Stage, ...]:
    layers = list(islice(layers, MAX_LAYERS + 1)) if isinstance(layers, Iterable) else []
    if not layers:
        raise NetworkError("A network needs a list of at least one layer.")
    if len(layers) > MAX_LAYERS:
        raise LimitError(f"A network can have at most {MAX_LAYERS:,} layers. Use fewer.")
    stages: dict[str, Stage] = {}
    for number, layer in enumerate(layers, 1):
        if not isinstance(layer, Layer):
            raise NetworkError(f"Layer {number} is {layer!r}, not one of gpunet.layers.")
        name = layer.name or f"{type(layer).__name__}{number}"
        if not isinstance(name, str) or not name.isprintable():
            raise NetworkError(f"Layer {number} is named {name!r}. Give it a name in plain text.")
        if name in stages:
            raise NetworkError(f"Two layers are named {name}. Give each a name of its own.")
        try:
            if not is_shape(output := layer.output_shape(shape)):
                raise NetworkError(f"its output_shape is {output!r}, not 1 to 3 positive sizes.")
            stages[name] = Stage(name, layer, shape, tuple(map(int, output)))
        except NetworkError as error:
            raise NetworkError(f"Layer {name}: {error}") from None
        shape = stages[name].output
    return tuple(stages.values())
