"""A narrow, strict stand-in for CuPy. To add a name, add it to UFUNCS or FUNCTIONS."""

import struct
from types import SimpleNamespace

import numpy as np

from . import arrays, build, cuda, streams
from .arrays import ndarray, on_device
from .machine import DEFAULT_SHARED, KernelFault, allocate, bytes_at, launch, machine

__all__ = ["RawKernel", "array", "asarray", "asnumpy", "cuda", "dot", "empty", "empty_like"]
__all__ += ["get_array_module", "get_default_memory_pool", "lib", "ndarray"]
__version__ = "14.3.0+emulator"

DTYPES = ["bool_", "dtype", "float32", "float64", "int32", "int64", "intp", "uint8", "uint64"]
UFUNCS = [
    *(
        "abs",
        "absolute",
        "add",
        "ceil",
        "divide",
        "equal",
        "exp",
        "floor",
        "greater",
        "greater_equal",
    ),
    *("isfinite", "isnan", "less", "less_equal", "log", "log1p", "logaddexp", "logical_and"),
    *("logical_not", "logical_or", "matmul", "maximum", "minimum", "multiply", "negative"),
    *("not_equal", "reciprocal", "rint", "sign", "sqrt", "square", "subtract", "tanh"),
]
# Each name maps to its parameters in CuPy's order. A test holds them against the real CuPy.
FUNCTIONS = {
    "all": "a axis out keepdims",
    "any": "a axis out keepdims",
    "arange": "start stop step dtype",
    "argmax": "a axis",
    "argmin": "a axis",
    "ascontiguousarray": "a dtype",
    "broadcast_to": "array shape",
    "clip": "a a_min a_max out",
    "concatenate": "tup axis out",
    "copyto": "dst src casting",
    "full": "shape fill_value dtype",
    "max": "a axis out keepdims",
    "mean": "a axis dtype out keepdims",
    "min": "a axis out keepdims",
    "moveaxis": "a source destination",
    "ones": "shape dtype",
    "ones_like": "a dtype",
    "pad": "array pad_width mode",
    "reshape": "a shape",
    "stack": "tup axis out",
    "sum": "a axis dtype out keepdims",
    "swapaxes": "a axis1 axis2",
    "take": "a indices axis out",
    "transpose": "a axes",
    "where": "condition x y",
    "zeros": "shape dtype",
    "zeros_like": "a dtype",
}


def _ufunc(function):
    inputs = " ".join(f"x{i}" for i in range(function.nin))
    return on_device(function, f"{inputs} out dtype casting", operands=function.nin)


def _function(name, parameters):
    takes_a_sequence = parameters.split()[0] in ("shape", "tup")
    return on_device(getattr(np, name), parameters, operands=0 if takes_a_sequence else 1)


globals().update({name: getattr(np, name) for name in DTYPES})
globals().update({name: _ufunc(getattr(np, name)) for name in UFUNCS})
globals().update({name: _function(name, parameters) for name, parameters in FUNCTIONS.items()})
dot = on_device(np.dot, "a b out", operands=2)
lib = SimpleNamespace(
    stride_tricks=SimpleNamespace(
        as_strided=on_device(np.lib.stride_tricks.as_strided, "x shape strides"),
        sliding_window_view=on_device(
            np.lib.stride_tricks.sliding_window_view, "x window_shape axis"
        ),
    )
)


def empty(shape, dtype=float):
    streams.refuse_capture(arrays.UNCAPTURED)
    return ndarray(allocate(shape, dtype))


def empty_like(prototype, dtype=None):
    return empty(prototype.shape, dtype or prototype.dtype)


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a if dtype is None else a.astype(dtype, copy=False)
    return arrays.upload(np.asarray(a, dtype))


def array(obj, dtype=None):
    return asarray(obj, dtype).copy() if isinstance(obj, ndarray) else asarray(obj, dtype)


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def get_array_module(*args):
    from . import cupy

    return cupy if ndarray in map(type, args) else np


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0, used_bytes=lambda: 0, get_limit=lambda: 0)


def _slot(argument):
    """An argument's bytes as CuPy passes them, whatever the kernel expects."""
    if isinstance(argument, ndarray):
        return struct.pack("Q", argument.data.ptr)
    if isinstance(argument, np.generic):
        return argument.tobytes().ljust(8, b"\xff")
    if isinstance(argument, int | float):
        return struct.pack("q" if isinstance(argument, int) else "d", argument)
    raise TypeError(f"Unsupported type {type(argument)}")


class RawKernel:
    def __init__(self, code, name, options=()):
        if not isinstance(options, tuple):
            raise TypeError("options must be a tuple")
        self.code, self.name, self._shared_limit = code, name, DEFAULT_SHARED

    def compile(self):
        build.load(self.code)

    @property
    def max_dynamic_shared_size_bytes(self):
        return self._shared_limit

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size):
        if size > machine.shared_memory:
            raise KernelFault(f"{self.name}: the device has no {size} bytes of shared memory")
        self._shared_limit = size

    def __call__(self, grid, block, args, *, shared_mem=0):
        if not (isinstance(grid, tuple) and isinstance(block, tuple) and isinstance(args, tuple)):
            raise TypeError("grid, block and args must be tuples")
        if shared_mem > self._shared_limit:
            raise KernelFault(f"{self.name}: {shared_mem} bytes of shared memory need an opt-in")
        buffers = [arrays.unwrap(argument) for argument in args if isinstance(argument, ndarray)]
        how = self.code, self.name, grid, block, shared_mem, b"".join(map(_slot, args))
        spans = [(buffer.ctypes.data, buffer.nbytes) for buffer in buffers]
        streams.enqueue(lambda: launch(*how, [bytes_at(*span) for span in spans]), buffers)
