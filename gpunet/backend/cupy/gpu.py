"""CuPy as a back end: a graph becomes a list of launches, on buffers that are allocated once."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

from gpunet.backend.base import Array, Backend, Plan, on_gpu, to_host
from gpunet.backend.cupy.driver import selected
from gpunet.backend.cupy.kernels import Kernel, paste_includes
from gpunet.backend.cupy.launches import LOWER, Launches
from gpunet.backend.cupy.lowering import lower
from gpunet.backend.tensor import Assignment
from gpunet.errors import LimitError

_BYTES_PER_UNIT = 1024
"""Of the device's memory per unit of a micro-batch: room for its deltas, windows and data."""


class GpuBackend(Backend):
    """GPU number `index`. `devices.open_gpu` gives one that is known to work."""

    def __init__(self, index: int = 0) -> None:
        import cupy

        self.xp, self.index, self.name = cupy, index, f"gpu:{index}"
        self._properties = cupy.cuda.runtime.getDeviceProperties(index)
        # From all its memory, not what is free: micro-batches decide the order of sums.
        self.micro_batch_units = min(1 << 26, self._properties["totalGlobalMem"] // _BYTES_PER_UNIT)
        self.kernel = cache(lambda source, name: Kernel(paste_includes(source), name))

    @property
    def hardware(self) -> str:
        name, memory = self._properties["name"].decode(), self._properties["totalGlobalMem"]
        return f"{name}, {memory / 2**30:.0f} GiB"

    def plan(self, assignments: Sequence[Assignment], arrays: Mapping[str, Array]) -> Plan:
        return lower(assignments, arrays, Launches(self))

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with selected(self.index):
                yield
        except self.xp.cuda.memory.OutOfMemoryError as error:
            raise LimitError(f"{self.name} ({self.hardware}) is out of memory. {LOWER}") from error

    def free_bytes(self) -> float:
        pool = self.xp.get_default_memory_pool()
        free: int = self.xp.cuda.Device(self.index).mem_info[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def put(self, array: Array) -> Array:
        if on_gpu(array) and array.device.id != self.index:
            array = to_host(array)  # A direct copy would not wait for the other GPU's work.
        return self.xp.ascontiguousarray(self.xp.asarray(array))
