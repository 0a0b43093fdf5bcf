"""What the NVIDIA driver is asked directly, and how a thread's GPU is selected."""

import atexit
import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import TracebackType

from gpunet.errors import CudaError

# By name: importing the last one loads cuBLAS, which may be what is missing.
_CUDA_ERRORS = ("CUDARuntimeError", "CUDADriverError", "CUBLASError")


def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def has_context(index: int) -> bool:
    """Whether this process has opened that GPU, through any library. Asking does not open it."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    library().cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


@contextmanager
def selected(index: int) -> Iterator[None]:
    """Within this, CuPy works on GPU `index`, and a CUDA error becomes a `CudaError`.

    Selecting a GPU opens it, which takes memory there or fails if another job owns it. So, unlike
    CuPy's `Device`, this goes back to the earlier GPU only if that is open already.
    """
    runtime = sys.modules["cupy"].cuda.runtime
    try:
        earlier = runtime.getDevice()
        if earlier != index:
            runtime.setDevice(index)
        try:
            yield
        finally:
            if earlier != index and has_context(earlier):
                runtime.setDevice(earlier)
    except RuntimeError as error:
        if type(error).__name__ not in _CUDA_ERRORS:
            raise
        _silence_destructors()
        raise CudaError(
            f"gpu:{index} failed ({summary(error)}). Check it with nvidia-smi, and resume or "
            "start again in a new process."
        ) from error


def summary(error: BaseException) -> str:
    """The first line of a library's message that says anything."""
    if isinstance(error, CudaError):
        error = error.__cause__ or error
    lines = (line.strip() for line in str(error).splitlines() if any(map(str.isalpha, line)))
    return next(lines, type(error).__name__).rstrip(".")


@cache
def _silence_destructors() -> None:
    """After a CUDA error, each kernel and buffer that CuPy frees would print it twice more."""
    uncaught, unraisable = sys.excepthook, sys.unraisablehook
    names = _CUDA_ERRORS  # The hooks outlive this module's globals.

    def repeats(kind: type, trace: TracebackType | None) -> bool:
        called_by = trace.tb_frame.f_code.co_filename if trace else ""  # no Python code of anyone's
        return kind.__name__ in names and called_by.endswith(".pyx")

    sys.excepthook = lambda kind, error, trace: repeats(kind, trace) or uncaught(kind, error, trace)
    sys.unraisablehook = lambda it: repeats(it.exc_type, it.exc_traceback) or unraisable(it)
    atexit.register(gc.freeze)  # Python's last collection comes after the hooks have gone.
