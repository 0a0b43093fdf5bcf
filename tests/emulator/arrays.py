"""The stand-in's device array: NumPy underneath, and as unwilling as CuPy to mix with it."""

import operator

import numpy as np

from . import streams
from .cuda import Device
from .machine import allocate, allocation_of, bytes_at, machine

# Each name maps to its parameters in CuPy's order. A test holds them against the real CuPy.
METHODS = {
    "all": "axis out keepdims",
    "any": "axis out keepdims",
    "argmax": "axis out",
    "argmin": "axis out",
    "astype": "dtype order casting subok copy",
    "clip": "min max out",
    "copy": "order",
    "fill": "value",
    "max": "axis out keepdims",
    "mean": "axis dtype out keepdims",
    "min": "axis out keepdims",
    "ravel": "order",
    "squeeze": "axis",
    "sum": "axis dtype out keepdims",
    "swapaxes": "axis1 axis2",
    "take": "indices axis out",
    "view": "dtype",
}
ATTRIBUTES = ["dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides"]
BINARY = ["add", "and", "floordiv", "matmul", "mod", "mul", "or", "pow", "sub", "truediv", "xor"]
OTHER_OPERATORS = ["abs", "eq", "ge", "gt", "invert", "le", "lt", "ne", "neg"]

UNCAPTURED = NotImplementedError("A capture takes no array operation: it may allocate.")
"""Stricter than CuPy, which refuses only those that need cuBLAS, and lets a graph use temporaries
that it has freed."""
_TRANSFER = RuntimeError("the current stream is capturing, so transfers are disallowed")


def unwrap(value):
    """The NumPy arrays behind device arrays. Host arrays are refused."""
    if isinstance(value, ndarray):
        return value._values
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, tuple | list):
        return type(value)(unwrap(item) for item in value)
    return value


def wrap(result):
    """NumPy's result as device arrays: views stay views, and the rest moves to guarded memory."""
    if isinstance(result, tuple | list):
        return type(result)(wrap(item) for item in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    if allocation_of(result) is None:
        values = allocate(result.shape, result.dtype)
        values[...] = result
        result = values
    return ndarray(result)


def require_here(*values):
    """A kernel reaches only the selected GPU's memory."""
    streams.refuse_capture(UNCAPTURED)
    for value in values:
        if isinstance(value, ndarray) and value.device.id != machine.current:
            raise ValueError(
                f"The device where the array resides ({value.device.id}) is different from the "
                f"current device ({machine.current})."
            )


def on_device(function, parameters=None, operands=1):
    """A NumPy function for device arrays. Its first `operands` arguments may not be lists."""
    names = None if parameters is None else parameters.split()

    def call(*arguments, **keywords):
        if names is not None and (len(arguments) > len(names) or set(keywords) - set(names)):
            raise TypeError(f"{function.__name__} takes only ({', '.join(names)})")
        if any(isinstance(argument, list | tuple) for argument in arguments[:operands]):
            raise TypeError("Unsupported type <class 'list'>")
        result = function(*unwrap(arguments), **{k: unwrap(v) for k, v in keywords.items()})
        for argument in (*arguments, *keywords.values()):
            if isinstance(argument, ndarray) and argument._values is result:
                if function.__name__ not in ("ascontiguousarray", "astype"):
                    streams.refuse_capture(UNCAPTURED)
                    machine.launches += 1
                return argument
        if allocation_of(result) is None:
            require_here(*arguments, *keywords.values())
            machine.launches += 1
        return wrap(result)

    def quietly(*arguments, **keywords):
        with np.errstate(all="ignore"):  # A GPU raises no floating-point warnings.
            return call(*arguments, **keywords)

    return quietly


def download(array):
    streams.refuse_capture(_TRANSFER)
    machine.transfers += 1
    streams.get_current_stream().synchronize()
    with array.device:
        return array._values.copy()


def upload(values):
    streams.refuse_capture(_TRANSFER)
    machine.transfers += 1
    return wrap(np.array(values))


def index(key):
    """An index for NumPy. CuPy uploads a host index, and waits for the count of a mask."""
    parts = key if isinstance(key, tuple) else (key,)
    machine.transfers += sum(isinstance(part, np.ndarray | list) for part in parts)
    parts = tuple(part._values if isinstance(part, ndarray) else part for part in parts)
    machine.synchronisations += any(getattr(part, "dtype", None) == np.bool for part in parts)
    return parts if any(part is ... for part in parts) else (*parts, ...)


class MemoryPointer:
    def __init__(self, ptr, device_id):
        self.ptr, self.device_id = ptr, device_id

    def __add__(self, offset):
        return MemoryPointer(self.ptr + offset, self.device_id)

    def copy_from_device_async(self, src, size):
        def ends():
            return bytes_at(self.ptr, size), bytes_at(src.ptr, size)

        streams.enqueue(lambda: np.copyto(*ends()), ends())


class ndarray:
    __module__ = "cupy"
    __hash__ = None

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *arguments, **keywords):
        return self.__array_function__(ufunc, (), arguments, keywords)

    def __array_function__(self, function, types, arguments, keywords):
        from . import cupy

        return getattr(cupy, function.__name__)(*arguments, **keywords)

    def __getitem__(self, key):
        result = self._values[index(key)]
        if allocation_of(result) is None:
            require_here(self)
            machine.launches += 1
        return wrap(result)

    def __setitem__(self, key, value):
        if isinstance(value, list | tuple):
            raise ValueError("non-scalar list cannot be used for fill")
        require_here(self, value)
        machine.launches += 1
        self._values[index(key)] = unwrap(value)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __bool__(self):
        return bool(download(self))

    def __float__(self):
        return float(download(self))

    def __int__(self):
        return int(download(self))

    def __repr__(self):
        return repr(download(self))

    @property
    def T(self):
        return self.transpose()

    @property
    def data(self):
        return MemoryPointer(self._values.ctypes.data, allocation_of(self._values).device)

    @property
    def device(self):
        return Device(allocation_of(self._values).device)

    def get(self):
        return download(self)

    def item(self):
        return download(self).item()

    def tolist(self):
        return download(self).tolist()

    def set(self, arr):
        if not isinstance(arr, np.ndarray) or (arr.dtype, arr.shape) != (self.dtype, self.shape):
            raise TypeError("set needs a NumPy array of the same dtype and shape")
        if not self.flags.c_contiguous:
            raise RuntimeError("Cannot set to non-contiguous array")
        streams.refuse_capture(_TRANSFER)
        machine.transfers += 1
        self._values[...] = arr

    def reshape(self, *shape):
        return on_device(np.ndarray.reshape)(self, *shape)

    def transpose(self, *axes):
        return on_device(np.ndarray.transpose)(self, *axes)


def reflected(function):
    return on_device(lambda left, right: function(right, left), operands=2)


for _name, _parameters in METHODS.items():
    setattr(ndarray, _name, on_device(getattr(np.ndarray, _name), f"self {_parameters}"))
for _name in ATTRIBUTES:
    setattr(ndarray, _name, property(operator.attrgetter(f"_values.{_name}")))
for _name in BINARY + OTHER_OPERATORS + [f"i{_name}" for _name in BINARY]:
    setattr(ndarray, f"__{_name}__", on_device(getattr(operator, f"__{_name}__"), operands=2))
for _name in BINARY:
    setattr(ndarray, f"__r{_name}__", reflected(getattr(operator, f"__{_name}__")))
