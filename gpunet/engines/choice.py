"""Which device and which engine run a network."""

from gpunet.backend.base import Backend
from gpunet.backend.cpu import CpuBackend
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Engine
from gpunet.errors import SettingError
from gpunet.network import Network


class Engines:
    """A network's engines on the device that `device` and `engine` ask for."""

    backend: Backend
    note: str
    """One line for the user: which device was taken and, if not the GPU, why."""

    def __init__(self, network: Network, device: str = "auto", engine: str = "auto") -> None:
        if device not in ("auto", "cpu") or engine not in ("auto", "array"):
            raise SettingError("Only the array engine on the CPU is available.")
        self.backend = CpuBackend()
        self.note = f"cpu ({self.backend.hardware})"
        self.array = ArrayEngine(network, self.backend)

    def pick(self, batch_size: int) -> Engine:
        """The engine for training steps, or inference calls, of this many samples."""
        return self.array
