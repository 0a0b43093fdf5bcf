"""Finding a GPU that works, or the reason why there is none."""

import ctypes
import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gpunet.backend.cupy import driver
from gpunet.backend.cupy.driver import summary
from gpunet.backend.tensor import argument
from gpunet.errors import DeviceError, LimitError

if TYPE_CHECKING:
    from gpunet.backend.cupy.gpu import GpuBackend

OLDEST_DRIVER = 12000
OLDEST_CUPY = "14.3"


def driver_version() -> int:
    """The newest CUDA that the NVIDIA driver runs, as 12040 for 12.4, or 0 if there is no driver.

    It asks the driver itself, because importing CuPy takes half a second.
    """
    version = ctypes.c_int(0)
    with suppress(OSError):
        driver.library().cuDriverGetVersion(ctypes.byref(version))
    return version.value


def dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def gpu_count() -> int:
    """How many GPUs there are: at least one, or else a `DeviceError` says why not."""
    runtime = _cupy().cuda.runtime
    try:
        count: int = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if "InsufficientDriver" in str(error):
            raise DeviceError(
                f"The NVIDIA driver runs CUDA {dotted(driver_version())}, which is too old for "
                f"this CuPy. Update the driver, or run: {_install()}"
            ) from error
        if "NoDevice" not in str(error):
            raise DeviceError(
                f"CUDA does not start ({summary(error)}). Check the driver with nvidia-smi."
            ) from error
        count = 0
    if count:
        return count
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        raise DeviceError(f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU to use. Unset it.")
    raise DeviceError("The NVIDIA driver finds no GPU. Check it with nvidia-smi.")


def open_gpu(index: int) -> "GpuBackend":
    """A GPU that has run one of our kernels and a cuBLAS product.

    CuPy loads its libraries at their first use, so nothing less shows that they are there.
    """
    from gpunet.backend.cupy.gpu import GpuBackend

    if index >= (count := gpu_count()):
        names = ", ".join(f"gpu:{n}" for n in range(count))
        raise DeviceError(f"There is no gpu:{index}. Use {names}.")
    try:
        backend = GpuBackend(index)
        with backend.active():
            square = argument("square", (2, 2))
            arrays = {name: backend.zeros(square.shape) for name in ("square", "product")}
            backend.plan([(argument("product", (2, 2)), square @ (square + 1))], arrays)()
            arrays["product"].get()
    except Exception as error:
        raise DeviceError(f"gpu:{index} {_diagnosis(error)}") from error
    return backend


def _cupy() -> Any:
    if not (version := driver_version()):
        raise DeviceError(
            "There is no NVIDIA driver. Install it from nvidia.com/drivers, or use --device cpu."
        )
    if version < OLDEST_DRIVER:
        raise DeviceError(
            f"The NVIDIA driver runs CUDA {dotted(version)}, which is too old: gpunet needs "
            f"{dotted(OLDEST_DRIVER)}. Update the driver."
        )
    try:
        import cupy
    except ImportError as error:
        absent = error.name == "cupy"
        cause = "is not installed" if absent else f"does not load ({summary(error)})"
        raise DeviceError(f"The GPU needs CuPy, which {cause}. Run: {_install()}") from error
    if _release(cupy.__version__) < _release(OLDEST_CUPY):
        raise DeviceError(
            f"CuPy {cupy.__version__} is too old: gpunet needs {OLDEST_CUPY}. Run: {_install()}"
        )
    return cupy


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _diagnosis(error: Exception) -> str:
    text = summary(error)
    if isinstance(error, LimitError) or any(s in text for s in ("out of memory", "ALLOC_FAILED")):
        return "has no free memory. Stop the programs that hold it; nvidia-smi lists them."
    if any(sign in text for sign in ("gpu-architecture", "NO_BINARY_FOR_GPU", "NoKernelImage")):
        return f"is not supported by this CUDA ({text}). Older GPUs need: {_install(12)}"
    absent = ("libnvrtc", "nvrtc64", "nvrtc-builtins", "Failure finding", "CUDA headers")
    if isinstance(error, ImportError) or any(sign in str(error) for sign in absent):
        return f"lacks a CUDA library ({text}). Run: {_install()}"
    return f"does not work ({text}). Check it with nvidia-smi."


def _install(newest: int = 13) -> str:
    """The commands that leave one CuPy, for CUDA `newest` at most, with NVRTC and cuBLAS ([ctk]).

    They name CuPy itself, which works however gpunet was installed. All its builds write the same
    folder, so one that suits the driver stays, and any others go first.
    """
    newest = min(newest, driver_version() // 1000)
    suitable = [f"cupy-cuda{major}x" for major in range(newest, OLDEST_DRIVER // 1000 - 1, -1)]
    present = _cupy_builds()
    build = next((name for name in suitable if name in present), suitable[0])
    install = f'pip install "{build}[ctk]>={OLDEST_CUPY}"'
    if present in ([], [build]):
        return install
    return f"pip uninstall -y {' '.join(present)} && {install}"


def _cupy_builds() -> list[str]:
    from importlib.metadata import distributions  # slow to import

    names = {str(each.name).lower().replace("_", "-") for each in distributions()}
    return sorted(name for name in names if name == "cupy" or name.startswith("cupy-cuda"))
