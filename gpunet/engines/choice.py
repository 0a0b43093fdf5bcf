"""Which device and which engine run a network."""

import re
import warnings
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec

from gpunet.backend.base import Backend
from gpunet.backend.cupy import devices
from gpunet.backend.cupy.driver import summary
from gpunet.backend.locks import ForkSafeLock
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.folding import folded
from gpunet.core.network import Network
from gpunet.engines import self_check
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Engine, Job, RecordedEngine, built_in
from gpunet.errors import DeviceError, LimitError, MissingExtraError, SettingError
from gpunet.optimizers import LevenbergMarquardt

ENGINES = ("auto", "array", "fused")

_USUAL_BATCH = 64

_COMPILING_PAYS = 300_000_000
"""Connections that take NumPy about as long as it takes to compile a small network."""

_NUMPY_CALL = 5_000_000
"""What one call's overhead is worth in them."""


class Engines:
    """A network's engines on the device that `device` and `engine` ask for.

    "gpu" and "fused" get what they ask for or raise. The device "auto" takes the CPU where there is
    no NVIDIA driver, and else the first GPU; if that does not work, the CPU with a warning.

    A check compiles kernels. So only the engine of a default run is checked at once, and the rest
    when it is first asked for.
    """

    backend: Backend
    note: str
    """One line for the user: which device was taken and, if not the GPU, why."""

    def __init__(self, network: Network, device: str = "auto", engine: str = "auto") -> None:
        index = gpu_index(device)
        if engine not in ENGINES:
            raise SettingError(f"Unknown engine {engine!r}. Use one of: {', '.join(ENGINES)}.")
        self._network, self._device, self._engine = network, device, engine
        self._needs_gpu = index is not None
        self._checked: set[tuple[Engine, int]] = set()
        self._lock, self._on_numpy = ForkSafeLock(), 0
        if index is None and (device == "cpu" or not devices.driver_version()):
            self._take_cpu()
            return
        try:
            self._take_gpu(index or 0, engine)
        except (DeviceError, LimitError) as error:
            self._give_up(error)
        self.pick(_USUAL_BATCH)

    @property
    def array(self) -> ArrayEngine:
        self._check(self._array)
        return self._array

    def for_outputs(self, samples: int) -> Engine:
        """The engine for inference. Its network is the folded one: load `folded_vector`."""
        engines = self._folded or self
        engines._insist_on_fusing()
        return engines.pick(samples)

    def pick(self, batch_size: int) -> Engine:
        """The engine for steps of this many samples."""
        if self.backend.name != "cpu":
            fuse = self._fused and (self._engine == "fused" or self._fusing_pays(batch_size))
            self._check(engine := self._fused if self._fused and fuse else self._array)
            if self.backend.name != "cpu":  # still, after the check
                return engine
        if self._on_numpy:
            work = batch_size * self._network.connections + _NUMPY_CALL
            self._on_numpy = max(0, self._on_numpy - work)
        return self._array if self._on_numpy else self._compiled

    @property
    def recorded(self) -> RecordedEngine:
        """The fastest engine that has second derivatives."""
        return self._compiled if self.backend.name == "cpu" else self.array

    def for_job(self, job: Job) -> Engine:
        """As `pick`, once all that the run needs is checked, so that it stays on one device."""
        self._insist_on_fusing()
        if isinstance(job.optimizer, LevenbergMarquardt):
            self._check(self._array)  # for the curvature
        if self._fused and self._engine == "auto" and not built_in(job.loss, job.optimizer):
            self._check(self._array)
            return self.recorded
        if job.batch_size == 1 and (engine := self.pick(1)) is self._fused:
            self._check(engine, samples=1)  # which has a kernel of its own
        return self.pick(job.batch_size)

    def for_part(self, part: Network, samples: int) -> Engine:
        """An engine on the same device for another network, which is to run only once."""
        backend, long = self.array.backend, samples * part.connections > _COMPILING_PAYS
        compiles = long and backend.name == "cpu" and self._compiled is not self._array
        return (type(self._compiled) if compiles else ArrayEngine)(part, backend)

    def start_on_numpy(self) -> None:
        """For a process that may end after a few answers: leave those to NumPy, which has them
        sooner than LLVM starts. A count decides, so the same calls give the same bits."""
        self._on_numpy = _COMPILING_PAYS * (self._engine == "auto")

    @cached_property
    def _folded(self) -> "Engines | None":
        if (network := folded(self._network)) is self._network:
            return None
        device = "cpu" if self.backend.name == "cpu" else self._device
        engines = Engines(network, device, self._engine)
        engines._on_numpy = self._on_numpy
        return engines

    @cached_property
    def _compiled(self) -> RecordedEngine:
        """The CPU's fused engine if it is wanted and works. Importing it takes 0.07 s."""
        if self._engine == "array" or not find_spec("llvmlite"):
            return self._array
        try:
            from gpunet.engines.compiled import CompiledEngine

            return CompiledEngine(self._network, self.backend)
        except (ImportError, OSError) as error:
            cause = f"does not load ({summary(error)})"
            self._without_llvmlite(cause)
            warnings.warn(f"NumPy runs, slowly: llvmlite {cause}", RuntimeWarning, stacklevel=2)
            return self._array

    def _insist_on_fusing(self) -> None:
        if self._engine == "fused" and self.backend.name != "cpu" and not self._fused:
            raise SettingError(
                "On a GPU, batch normalisation trains on the array engine, and fuses only once it "
                "is folded into the layer before it. Use the engine auto."
            )

    def _check(self, engine: Engine, samples: int = self_check.SAMPLES) -> None:
        if self.backend.name == "cpu":
            return
        with self._lock:  # another thread may have given the GPU up meanwhile
            if self.backend.name != "cpu" and (engine, samples) not in self._checked:
                try:
                    self_check.verify(engine, samples=samples)
                    self._checked.add((engine, samples))
                except (DeviceError, LimitError) as error:
                    self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        too_large_to_fuse = self._engine == "fused" and isinstance(error, LimitError)
        if self._needs_gpu or too_large_to_fuse:
            raise error
        self._take_cpu()
        self.note += f", not the GPU. {error}"
        warnings.warn(f"gpunet is using {self.note}", RuntimeWarning, stacklevel=4)

    def _take(self, backend: Backend) -> None:
        self.backend, self.note = backend, f"{backend.name} ({backend.hardware})"
        self._array = ArrayEngine(self._network, backend)
        self._fused: Engine | None = None

    def _take_cpu(self) -> None:
        self._take(CpuBackend())
        if self._engine != "array" and not find_spec("llvmlite"):
            self._without_llvmlite("is not installed")

    def _without_llvmlite(self, cause: str) -> None:
        if self._engine == "fused":
            raise MissingExtraError(
                f"The CPU's fused engine needs llvmlite, which {cause}. Run: pip install llvmlite"
            )
        self.note += f" on NumPy, which is slow: llvmlite {cause}"

    def _take_gpu(self, index: int, engine: str) -> None:
        from gpunet.engines.fused import FusedEngine, fit, fusing_pays

        network, backend = self._network, devices.open_gpu(index)
        self._take(backend)
        self._fusing_pays = lru_cache(partial(fusing_pays, network, backend))
        if network.statistics:  # a block has one sample, and batch normalisation needs a group
            return
        if engine == "fused" or (engine == "auto" and fit(network, backend).fits):
            with backend.active():
                self._fused = FusedEngine(network, backend)


def gpu_index(device: str) -> int | None:
    """Which GPU a device's name demands, if any."""
    if device in ("auto", "cpu"):
        return None
    if match := re.fullmatch(r"(?:gpu|cuda)(?::([0-9]{1,9}))?", str(device)):
        return int(match[1] or 0)
    raise SettingError(f"Unknown device {device!r}. Use auto, cpu, gpu or gpu:N; cuda means gpu.")
