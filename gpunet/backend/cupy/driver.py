"""What the NVIDIA driver is asked directly, and how a thread's GPU is selected."""

import atexit
import ctypes
import gc
import sys
from contextlib import nullcontext, suppress
from functools import cache
from types import TracebackType

from gpunet.errors import CudaError

# By name: importing the last two loads cuBLAS, which may be what is missing.
_CUDA_ERRORS = ("CUDARuntimeError", "CUDADriverError", "CUBLASError", "cuBLASError")


def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def has_context(index: int) -> bool:
    """Whether this process has opened that GPU, through any library. Asking does not open it."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    library().cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


class Selected:
    """Within this, CuPy works on GPU `index`, and a CUDA error becomes a `CudaError`.

    Selecting a GPU opens it, which takes memory there or fails if another job owns it. So, unlike
    CuPy's `Device`, this goes back to the earlier GPU only if that is open already.
    """

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        runtime, self._earlier = sys.modules["cupy"].cuda.runtime, self._index
        try:
            self._earlier = runtime.getDevice()
            if self._earlier != self._index:
                runtime.setDevice(self._index)
            self._prepare()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._earlier != self._index and has_context(self._earlier):
            with suppress(RuntimeError) if error else nullcontext():
                sys.modules["cupy"].cuda.runtime.setDevice(self._earlier)
        if error:
            self._explain(error)

    def _prepare(self) -> None:
        """What a subclass does once the GPU is selected."""

    def _explain(self, error: BaseException) -> None:
        if type(error).__name__ in _CUDA_ERRORS:
            _silence_destructors()
            raise CudaError(
                f"gpu:{self._index} failed ({summary(error)}). Check it with nvidia-smi, and "
                "resume or start again in a new process."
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
