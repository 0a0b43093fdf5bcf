"""Which device and which engine run a network."""

import re
import warnings
from functools import lru_cache, partial

from gpunet.backend import devices
from gpunet.backend.base import Backend
from gpunet.backend.cpu import CpuBackend
from gpunet.engines import self_check
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Engine
from gpunet.errors import DeviceError, LimitError, SettingError
from gpunet.network import Network

ENGINES = ("auto", "array", "fused")


class Engines:
    """A network's engines on the device that `device` and `engine` ask for.

    "gpu" and "fused" get what they ask for or raise. "auto" takes the first GPU if it passes the
    self-check, and otherwise the CPU, with a warning if there is an NVIDIA driver.
    """

    backend: Backend
    note: str
    """One line for the user: which device was taken and, if not the GPU, why."""

    def __init__(self, network: Network, device: str = "auto", engine: str = "auto") -> None:
        index = gpu_index(device)
        if engine not in ENGINES:
            raise SettingError(f"Unknown engine {engine!r}. Use one of: {', '.join(ENGINES)}.")
        if engine == "fused" and device == "cpu":
            raise SettingError("The fused engine runs on a GPU only. On the CPU, use array.")
        self._fused: Engine | None = None
        if index is not None or engine == "fused":
            self._take_gpu(network, index or 0, engine)
        elif device == "cpu" or not devices.driver_version():
            self._take(network, CpuBackend())
        else:
            try:
                self._take_gpu(network, 0, engine)
            except (DeviceError, LimitError) as error:
                self._take(network, CpuBackend())
                self.note += f", not the GPU. {error}"
                warnings.warn(f"gpunet is using {self.note}", RuntimeWarning, stacklevel=3)

    def pick(self, batch_size: int) -> Engine:
        """The engine for training steps, or inference calls, of this many samples."""
        if self._fused and (self._always_fuse or self._fusing_pays(batch_size)):
            return self._fused
        return self.array

    def _take(self, network: Network, backend: Backend) -> None:
        self.backend, self.note = backend, f"{backend.name} ({backend.hardware})"
        self.array = ArrayEngine(network, backend)

    def _take_gpu(self, network: Network, index: int, engine: str) -> None:
        from gpunet.engines.fused import FusedEngine, fit, fusing_pays

        backend = devices.open_gpu(index)
        fuses = engine == "fused" or (engine == "auto" and fit(network, backend).fits)
        with backend.active():
            self._take(network, backend)
            fused = FusedEngine(network, backend) if fuses else None
        for each in filter(None, (self.array, fused)):
            self_check.verify(each)
        self._fused, self._always_fuse = fused, engine == "fused"
        self._fusing_pays = lru_cache(partial(fusing_pays, network, backend))


def gpu_index(device: str) -> int | None:
    """Which GPU a device's name demands, if any."""
    if device in ("auto", "cpu"):
        return None
    if match := re.fullmatch(r"gpu(?::([0-9]{1,9}))?", str(device)):
        return int(match[1] or 0)
    raise SettingError(f"Unknown device {device!r}. Use auto, cpu, gpu or gpu:N.")
