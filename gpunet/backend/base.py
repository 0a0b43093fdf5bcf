"""The seam between array code and a device that runs it one array operation at a time."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend.cupy.driver import Selected
from gpunet.backend.tensor import Assignment, Tensor, argument

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""

Plan = Callable[[], None]
"""Carries out some assignments, on the arrays that it was made for, each time it is called."""


def on_gpu(array: object) -> bool:
    return type(array) is not np.ndarray and type(array).__module__.partition(".")[0] == "cupy"


def array_module(array: Array) -> Any:
    return sys.modules["cupy"] if on_gpu(array) else np


def device_of(array: Array) -> AbstractContextManager[object]:
    """The context in which to compute with a caller's array, which may be on any GPU."""
    return Selected(array.device.id) if on_gpu(array) else nullcontext()


def to_host(array: Array) -> Array:
    if type(array) is np.ndarray:
        return array
    with device_of(array):
        return array.get() if on_gpu(array) else np.asarray(array)


def take(array: Array, rows: Array) -> Array:
    """These rows of a caller's array, on its own device."""
    with device_of(array):
        return array[rows]


def locate(leaf: Tensor, arrays: Mapping[str, Array]) -> Array:
    """The view of a contiguous array that an argument stands for."""
    name, start = leaf.detail
    return arrays[name].reshape(-1)[start : start + leaf.size].reshape(leaf.shape)


def view(node: Tensor, x: Array) -> Array:
    """What one of `tensor.VIEWS` makes of its operand."""
    match node.op:
        case "reshape":
            return x.reshape(node.shape)
        case "transpose":
            return x.transpose(*node.detail)
        case "broadcast":
            return array_module(x).broadcast_to(x, node.shape)
    picks = (n if isinstance(n, int) else _as_slice(n) for n in node.detail)
    return x[(*picks, ...)]


def _as_slice(picks: range) -> slice:
    """A range that runs down to 0 stops at -1, which to a slice is the last element."""
    return slice(picks.start, None if picks.stop < 0 else picks.stop, picks.step)


def interior(pad: Tensor, padded: Array) -> Array:
    """The view of a "pad" node's array in which its operand lies."""
    corner, shape = pad.detail[0], pad.operands[0].shape
    return padded[*(slice(a, a + n) for a, n in zip(corner, shape, strict=True))]


class Backend(ABC):
    """One device and its array module."""

    name: str
    """As the user names it: cpu or gpu:N."""
    xp: Any
    dtype: DTypeLike = np.float32
    threads: int = 1
    """How many host threads may compute at once."""
    micro_batch_units: int
    """How many activations, over all its samples, one pass should hold."""

    @property
    @abstractmethod
    def hardware(self) -> str:
        """The processor's name, for reports."""

    @abstractmethod
    def plan(self, assignments: Sequence[Assignment], arrays: Mapping[str, Array]) -> Plan:
        """`arrays` holds the arguments by name, each contiguous and on this device."""

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """The context that all work on this device runs in."""

    @abstractmethod
    def free_bytes(self) -> float:
        """How much more the device can hold."""

    @abstractmethod
    def put(self, array: Array) -> Array:
        """A host or GPU array on this device, contiguous; not copied if it already is."""

    def holds(self, array: Array) -> bool:
        """Whether the array lies on this device."""
        return not on_gpu(array)

    def copy_rows(self, target: Array, at: int, source: Array, first: int, count: int) -> None:
        """Between two contiguous arrays on this device."""
        target[at : at + count] = source[first : first + count]

    def evaluate(self, record: Callable[..., Iterable[Tensor]], *arrays: Array) -> list[Array]:
        """Compute, once, the tensors that `record` makes of a tensor for each of these arrays."""
        # CuPy lacks some of NumPy's dtypes, such as the big-endian ones.
        moved = (self.put(x if on_gpu(x) else x.astype(self.dtype)) for x in arrays)
        given = {f"operand{n}": x.astype(self.dtype, copy=False) for n, x in enumerate(moved)}
        values = list(
            record(*(argument(name, x.shape) for name, x in zip(given, arrays, strict=True)))
        )
        results = {f"result{n}": self.zeros(x.shape) for n, x in enumerate(values)}
        targets = (argument(name, x.shape) for name, x in results.items())
        self.plan(list(zip(targets, values, strict=True)), given | results)()
        return list(results.values())

    def zeros(self, shape: tuple[int, ...], dtype: str = "float") -> Array:
        return self.xp.zeros(shape, self.type_of(dtype))

    def type_of(self, dtype: str) -> DTypeLike:
        """The array type of a tensor's `dtype`."""
        return self.dtype if dtype == "float" else np.dtype(dtype)
