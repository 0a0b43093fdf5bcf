"""The seam between layer code and a device.

Layers do not compute; they write array code against a `Plan`, which allocates every buffer and
takes every view once, and records the calls. A step then replays that list, with no allocation,
reshaping or dispatch of ours in between.

Inside a plan, activations are laid out as (height, maps, width, samples). With the samples
innermost every inner loop is long, and a band of rows is one contiguous matrix.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend.geometry import Geometry, Shape, volume

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""


def on_gpu(array: object) -> bool:
    return type(array) is not np.ndarray and type(array).__module__.partition(".")[0] == "cupy"


def array_module(array: Array) -> Any:
    return sys.modules["cupy"] if on_gpu(array) else np


def to_host(array: Array) -> Array:
    return array.get() if on_gpu(array) else np.asarray(array)


def samples_first(x: Array, shape: Shape) -> Array:
    """A plan's activations as (samples, *shape)."""
    return x.transpose(3, 1, 0, 2).reshape(-1, *shape)


def samples_last(x: Array) -> Array:
    """(samples, *shape) in a plan's axis order."""
    return x.reshape(len(x), *volume(x.shape[1:])).transpose(2, 1, 3, 0)


class Backend(ABC):
    """One device and its array module."""

    name: str
    """As the user names it: cpu or gpu:N."""
    xp: Any
    dtype: DTypeLike = np.float32
    threads: int = 1
    """How many host threads may replay plans at once."""
    tile_units: int
    """How many activations, over all its samples, one pass should hold."""

    @property
    @abstractmethod
    def hardware(self) -> str:
        """The processor's name, for reports."""

    def largest_tile(self, units: int, parameters: int) -> int:
        """How many samples of a network with so many units and parameters one pass should take."""
        return self.tile_units // units

    @abstractmethod
    def plan(self, fixed: Array = None) -> "Plan":
        """`fixed` is an array that seldom changes. Call the plan's `refresh` whenever it has."""

    @abstractmethod
    def active(self, largest_product: float = math.inf) -> AbstractContextManager[object]:
        """The context that all work on this device runs in. It may be quicker to enter if no
        product in it will have more than `largest_product` multiplications."""

    @abstractmethod
    def free_bytes(self) -> float:
        """How much more the device can hold."""

    @abstractmethod
    def put(self, array: Array) -> Array:
        """A host or device array on this device, contiguous; not copied if it already is."""

    @abstractmethod
    def gather(self, source: Array, indices: Array, out: Array) -> None:
        """out = source[indices], for indices that are known to be in range."""


class Plan(ABC):
    """Array operations that are recorded once and replayed by `run`.

    Each method returns the buffer that its result will be in: `out`, or else a new one.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.xp = backend.xp
        self.calls: list[Callable[[], object]] = []

    def run(self) -> None:
        for call in self.calls:
            call()

    def refresh(self) -> None:  # noqa: B027
        """Redo whatever has been worked out in advance from the fixed array."""

    def record(self, function: Callable[..., object], *args: Any, **keywords: Any) -> None:
        self.calls.append(partial(function, *args, **keywords))

    def zeros(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        """A buffer that is zeroed now, not at every replay."""
        return self.xp.zeros(shape, dtype or self.backend.dtype)

    def maps(self, shape: Shape, samples: int) -> Array:
        """A buffer for `samples` activations of the given shape."""
        maps, height, width = volume(shape)
        return self.zeros(height, maps, width, samples)

    def constant(self, values: Any, dtype: DTypeLike | None = None) -> Array:
        return self.xp.asarray(np.asarray(values, dtype or self.backend.dtype))

    def apply(self, ufunc: str, *operands: Array | float, out: Array = None) -> Array:
        """Any element-wise function that both array modules have under this name."""
        arrays = [self.constant(x) if isinstance(x, int | float) else x for x in operands]
        if out is None:
            out = self.zeros(*np.broadcast_shapes(*(x.shape for x in arrays)))
        self.record(getattr(self.xp, ufunc), *arrays, out=out)
        return out

    def add(self, a: Array | float, b: Array | float, out: Array = None) -> Array:
        return self.apply("add", a, b, out=out)

    def subtract(self, a: Array | float, b: Array | float, out: Array = None) -> Array:
        return self.apply("subtract", a, b, out=out)

    def multiply(self, a: Array | float, b: Array | float, out: Array = None) -> Array:
        return self.apply("multiply", a, b, out=out)

    def square(self, a: Array, out: Array = None) -> Array:
        return self.apply("square", a, out=out)

    def copy(self, source: Array, out: Array = None) -> Array:
        """Broadcasts, and converts to the type of `out`."""
        out = self.zeros(*source.shape) if out is None else out
        self.record(self.xp.copyto, out, source, "unsafe")
        return out

    def take(self, source: Array, indices: Array, out: Array = None) -> Array:
        if out is None:
            out = self.zeros(*indices.shape, *source.shape[1:], dtype=source.dtype)
        self.record(self.backend.gather, source, indices, out)
        return out

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        """A matrix product, or a stack of them."""
        if out is None:
            stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
            out = self.zeros(*stack, a.shape[-2], b.shape[-1])
        self._record_product(a, b, out)
        return out

    def _record_product(self, a: Array, b: Array, out: Array) -> None:
        self.record(self.xp.matmul, a, b, out=out)

    def sum(self, a: Array, axis: int, out: Array = None) -> Array:
        return self.reduce("sum", a, axis, out)

    def reduce(self, how: str, a: Array, axis: int, out: Array = None) -> Array:
        """The "sum" or the "max" along an axis."""
        if out is None:
            out = self.zeros(*a.shape[:axis], *a.shape[axis + 1 :])
        self.record(getattr(a, how), axis=axis, out=out)
        return out

    def sum_maps(self, a: Array, out: Array) -> Array:
        """Each map's total over its units and samples."""
        height, maps = a.shape[:2]
        rows = self.sum(a.reshape(height * maps, -1), 1, out if height == 1 else None)
        return out if height == 1 else self.sum(rows.reshape(height, maps), 0, out)

    def flatten(self, x: Array) -> Array:
        """Activations as (features, samples), the features in the order maps, height, width."""
        height, maps, _, samples = x.shape
        if height > 1 and maps > 1:
            x = self.copy(x.transpose(1, 0, 2, 3))
        return x.reshape(-1, samples)

    def unflatten(self, x: Array, shape: Shape) -> Array:
        """The inverse of `flatten`."""
        maps, height, width = volume(shape)
        if height > 1 and maps > 1:
            return self.copy(x.reshape(maps, height, width, -1).transpose(1, 0, 2, 3))
        return x.reshape(height, maps, width, -1)

    @abstractmethod
    def im2col(self, x: Array, geometry: Geometry) -> Array:
        """Every window as a column: (maps * window size, positions, samples)."""

    @abstractmethod
    def col2im(self, columns: Array, geometry: Geometry) -> Array:
        """The transpose of `im2col`: each unit gets the sum of its copies."""

    @abstractmethod
    def convolve(self, x: Array, weight: Array, geometry: Geometry) -> tuple[Array, Array]:
        """The output maps, and the input in the form that `kernel_gradient` takes.

        `weight` is (kernels, height, width), in the order of `geometry.links`.
        """

    @abstractmethod
    def kernel_gradient(self, saved: Array, dy: Array, geometry: Geometry, out: Array) -> None:
        """The gradient of `convolve` by its weight, summed over the samples."""

    @abstractmethod
    def input_gradient(self, weight: Array, dy: Array, geometry: Geometry) -> Array:
        """The gradient of `convolve` by its input."""
