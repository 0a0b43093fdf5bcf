"""CuPy as a back end: a graph becomes a list of launches, on buffers that are allocated once."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, lru_cache
from threading import get_ident
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Backend, Plan, on_gpu, to_host
from gpunet.backend.cupy.driver import Selected
from gpunet.backend.cupy.graphs import CAPTURE
from gpunet.backend.cupy.kernels import C_NAMES, Kernel, paste_includes
from gpunet.backend.cupy.launches import LOWER, THREADS, Launches
from gpunet.backend.cupy.lowering import lower
from gpunet.backend.cupy.products import WORKSPACE_BYTES
from gpunet.backend.tensor import Assignment
from gpunet.errors import LimitError

_BYTES_PER_UNIT = 1024
"""Of the device's memory per unit of a micro-batch: room for its deltas, windows and data."""

_SMALL_BYTES = 64 << 10
"""The driver queues so much itself. `asarray` would first copy it to pinned memory."""

_PER_THREAD_STREAM = 2
"""CUDA's one name for each thread's own default stream."""


def rescale_source(dtype: np.dtype[Any]) -> str:
    return f'using Given = {C_NAMES[dtype]};\n#include "array/rescale.cu"'


class GpuBackend(Backend):
    """GPU number `index`. `devices.open_gpu` gives one that is known to work."""

    def __init__(self, index: int = 0) -> None:
        import cupy

        self.xp, self.index, self.name = cupy, index, f"gpu:{index}"
        self._properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.memory: int = self._properties["totalGlobalMem"]
        # From all its memory, not what is free: micro-batches decide the order of sums.
        self.micro_batch_units = min(1 << 26, self.memory // _BYTES_PER_UNIT)
        self._stream: object = None
        self.kernel = cache(lambda source, name: Kernel(paste_includes(source), name))

    @property
    def hardware(self) -> str:
        return f"{self._properties['name'].decode()}, {self.memory / 2**30:.0f} GiB"

    @cached_property
    def workspace(self) -> Array:
        """For cuBLAS; smaller on a small GPU. All plans share it, so they must take turns."""
        return self.xp.empty(min(WORKSPACE_BYTES, self.memory >> 19 << 8), np.uint8)

    def plan(self, assignments: Sequence[Assignment], arrays: Mapping[str, Array]) -> Plan:
        return lower(assignments, arrays, Launches(self))

    def active(self) -> AbstractContextManager[object]:
        return _Active(self)

    def free_bytes(self) -> float:
        pool = self.xp.get_default_memory_pool()
        free: int = self.xp.cuda.Device(self.index).mem_info[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def holds(self, array: Array) -> bool:
        return on_gpu(array) and array.data.device_id == self.index

    def put(self, array: Array) -> Array:
        if self.holds(array) and array.flags.c_contiguous:
            return array
        if type(array) is np.ndarray and array.nbytes <= _SMALL_BYTES and array.flags.c_contiguous:
            (moved := self.xp.empty(array.shape, array.dtype)).set(array)
            return moved
        if on_gpu(array) and array.device.id != self.index:
            array = to_host(array)  # A direct copy would not wait for the other GPU's work.
        return self.xp.ascontiguousarray(self.xp.asarray(array))

    def copy_rows(self, target: Array, at: int, source: Array, first: int, count: int) -> None:
        """Without the views and the kernel of an assignment, which take the host far longer."""
        alike = target.dtype == source.dtype and target.shape[1:] == source.shape[1:]
        if not alike or at + count > len(target) or first + count > len(source):
            return super().copy_rows(target, at, source, first, count)
        row = target.nbytes // len(target)
        (target.data + at * row).copy_from_device_async(source.data + first * row, count * row)

    def rescaling(
        self, origin: Any, factor: Any, values: int, dtype: np.dtype[Any]
    ) -> Callable[[Array], Array]:
        """Makes float32 rows, (x - origin) * factor, of samples with so many values, in one launch.
        The two constants are numbers, or one for each channel."""
        given, channels = dtype if dtype in C_NAMES else np.dtype(float), np.size(origin)
        constants = (self.put(np.array(x, float).ravel()) for x in (origin, factor))
        rescale = self.kernel(rescale_source(given), "rescale")
        rescale = rescale.bind(*constants, channels, values // channels)

        sized = lru_cache(rescale.bind)

        def rescaled(x: Array) -> Array:
            x = self.put(x if x.dtype == given else x.astype(given))
            rows = self.xp.empty((len(x), values), np.float32)
            sized(x.size)(-(-x.size // THREADS), THREADS, x, rows)
            return rows

        return rescaled

    def follow_stream(self) -> None:
        """Work is queued on the caller's stream. If that is another than last time, the earlier
        one may still be using our buffers."""
        current = self.xp.cuda.get_current_stream()
        stream = current, current.ptr == _PER_THREAD_STREAM and get_ident()
        if self._stream not in (stream, None):
            with CAPTURE:
                self.xp.cuda.runtime.deviceSynchronize()
        self._stream = stream


class _Active(Selected):
    def __init__(self, backend: GpuBackend) -> None:
        self._backend, self._index = backend, backend.index

    def _prepare(self) -> None:
        self._backend.follow_stream()

    def _explain(self, error: BaseException) -> None:
        backend = self._backend
        if isinstance(error, backend.xp.cuda.memory.OutOfMemoryError):
            message = f"{backend.name} ({backend.hardware}) is out of memory. {LOWER}"
            raise LimitError(message) from error
        super()._explain(error)
