"""The fixed rule for when to fuse. It never times anything, so that runs repeat."""

from dataclasses import dataclass

from gpunet.backend.base import Backend
from gpunet.core.network import Network
from gpunet.engines.fused.layout import FLOAT_BYTES, Layout, ceil_div
from gpunet.engines.fused.source import has_kernel
from gpunet.errors import LimitError, SettingError

# What the array engine costs, in bytes that one multiprocessor could have streamed from L2 instead.
# Both are estimates, not measurements.
_ARRAY_BYTES_PER_STEP = 12_000_000  # Dozens of launches, or 170 microseconds at 70 GB/s.
_ARRAY_BYTES_PER_UNIT = 120  # Each activation passes through memory some 30 times.


@dataclass(frozen=True)
class Limits:
    shared_bytes: int
    """The most that one block can have."""
    multiprocessors: int

    @classmethod
    def of(cls, backend: Backend) -> "Limits":
        with backend.active():
            attributes = backend.xp.cuda.Device().attributes
        return cls(attributes["MaxSharedMemoryPerBlockOptin"], attributes["MultiProcessorCount"])


@dataclass(frozen=True)
class Fit:
    """Whether a network can be fused on a device. Sizes are bytes of shared memory per block."""

    needed: int
    available: int
    own_layers: tuple[str, ...]
    """The layers that have no kernel: a user's own, and batch normalisation."""

    @property
    def fits(self) -> bool:
        return self.needed <= self.available and not self.own_layers

    def require(self) -> None:
        """Raise the error that says why not."""
        if self.own_layers:
            raise SettingError(
                f"The fused engine has no kernel for {', '.join(self.own_layers)}: it runs the "
                "built-in layers but BatchNorm. Use the array engine."
            )
        if not self.fits:
            raise LimitError(
                f"The fused engine needs {self.needed:,} bytes of shared memory for this network, "
                f"but the GPU has {self.available:,}. Use the array engine, or a smaller network."
            )


def fit(network: Network, backend: Backend) -> Fit:
    available = Limits.of(backend).shared_bytes
    own = tuple(stage.name for stage in network.stages if not has_kernel(stage.layer))
    return Fit(Layout(network, available).needed_bytes, available, own)


def fusing_pays(network: Network, backend: Backend, batch_size: int) -> bool:
    """Whether a network that fits should be fused at a batch size.

    Weights that do not fit shared memory stream from L2 for every sample, where cuBLAS reads them
    once a batch: forward and backward, and at batch 1 for the update and the optimizer's state too.
    """
    limits = Limits.of(backend)
    layout = Layout(network, limits.shared_bytes)
    rounds = ceil_div(batch_size, limits.multiprocessors)
    passes = 6 if batch_size == 1 else 2 * rounds
    streamed = passes * FLOAT_BYTES * (layout.size - layout.resident)
    return streamed <= _ARRAY_BYTES_PER_STEP + rounds * network.units * _ARRAY_BYTES_PER_UNIT
