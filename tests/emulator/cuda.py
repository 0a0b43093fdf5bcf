"""The stand-in's `cupy.cuda`: devices, streams and the runtime's queries."""

from types import SimpleNamespace

from .build import CompileException
from .machine import DEFAULT_SHARED, CUDARuntimeError, OutOfMemoryError, machine
from .streams import Stream, get_current_stream, wait

__all__ = ["Device", "compiler", "get_current_stream", "memory", "nvrtc", "runtime"]
__all__ += ["Stream", "set_allocator"]


def _select(device):
    if not 0 <= device < machine.devices:
        raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    machine.current = device
    machine.opened.add(device)


def _synchronize():
    wait()


class Device:
    def __init__(self, device=None):
        self.id = machine.current if device is None else int(device)

    def __enter__(self):
        self._earlier = machine.current
        return self.use()

    def __exit__(self, *error):
        _select(self._earlier)

    def use(self):
        _select(self.id)
        return self

    def synchronize(self):
        _synchronize()

    @property
    def attributes(self):
        return {
            "MaxSharedMemoryPerBlock": DEFAULT_SHARED,
            "MaxSharedMemoryPerBlockOptin": machine.shared_memory,
            "MaxThreadsPerBlock": 1024,
            "MultiProcessorCount": machine.multiprocessors,
        }

    @property
    def compute_capability(self):
        return machine.compute_capability

    @property
    def cublas_handle(self):
        return 1 + self.id

    @property
    def mem_info(self):
        with self:
            return machine.memory, machine.memory


def set_allocator(allocator=None):
    """Every allocation is guarded already."""


def _properties(device):
    return {
        "name": b"CUDA emulator",
        "major": int(machine.compute_capability[:-1]),
        "minor": int(machine.compute_capability[-1]),
        "multiProcessorCount": machine.multiprocessors,
        "sharedMemPerBlockOptin": machine.shared_memory,
        "totalGlobalMem": machine.memory,
    }


compiler = SimpleNamespace(CompileException=CompileException)
memory = SimpleNamespace(OutOfMemoryError=OutOfMemoryError)
nvrtc = SimpleNamespace(getVersion=lambda: (12, 9))
runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    deviceSynchronize=_synchronize,
    driverGetVersion=lambda: 12090,
    getDevice=lambda: machine.current,
    getDeviceCount=lambda: machine.devices,
    getDeviceProperties=_properties,
    runtimeGetVersion=lambda: 12090,
    setDevice=_select,
)
