"""Finding a GPU that works, or the reason why there is none."""

import ctypes
import os
import sys
from typing import TYPE_CHECKING, Any

from gpunet.backend.tensor import argument
from gpunet.errors import DeviceError, LimitError

if TYPE_CHECKING:
    from gpunet.backend.cupy.gpu import GpuBackend

OLDEST_DRIVER = 12000


def driver_version() -> int:
    """The newest CUDA that the NVIDIA driver runs, as 12040 for 12.4, or 0 if there is no driver.

    It asks the driver itself, because importing CuPy takes half a second.
    """
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int(0)
    driver.cuDriverGetVersion(ctypes.byref(version))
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
                f"this CuPy. Update the driver, or uninstall CuPy and run: {_install()}"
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


def summary(error: Exception) -> str:
    """The first line of a library's message that says anything."""
    lines = (line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line)))
    return next(lines, type(error).__name__).rstrip(".")


def _cupy() -> Any:
    if not (driver := driver_version()):
        raise DeviceError(
            "There is no NVIDIA driver. Install it from nvidia.com/drivers, or use --device cpu."
        )
    if driver < OLDEST_DRIVER:
        raise DeviceError(
            f"The NVIDIA driver runs CUDA {dotted(driver)}, which is too old: gpunet needs "
            f"{dotted(OLDEST_DRIVER)}. Update the driver."
        )
    try:
        import cupy
    except ImportError as error:
        absent = error.name == "cupy"
        cause = "is not installed" if absent else f"does not load ({summary(error)})"
        raise DeviceError(f"The GPU needs CuPy, which {cause}. Run: {_install()}") from error
    return cupy


def _diagnosis(error: Exception) -> str:
    text = summary(error)
    if isinstance(error, LimitError) or any(s in text for s in ("out of memory", "ALLOC_FAILED")):
        return "has no free memory. Stop the programs that hold it; nvidia-smi lists them."
    if any(sign in text for sign in ("gpu-architecture", "NO_BINARY_FOR_GPU", "NoKernelImage")):
        return f"is not supported by this CUDA ({text}). Older GPUs need the cuda12 extra."
    absent = ("libnvrtc", "nvrtc64", "nvrtc-builtins", "Failure finding", "CUDA headers")
    if isinstance(error, ImportError) or any(sign in str(error) for sign in absent):
        return f"lacks a CUDA library ({text}). Run: {_install()}"
    return f"does not work ({text}). Check it with nvidia-smi."


def _install() -> str:
    """Names CuPy itself, which works however gpunet was installed. [ctk] adds NVRTC and cuBLAS."""
    return f'pip install "cupy-cuda{13 if driver_version() >= 13000 else 12}x[ctk]>=14"'
