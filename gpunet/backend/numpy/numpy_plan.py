"""For each operation of a plan, the cheapest NumPy call that does it.

A call on whole contiguous arrays costs about 0.3 µs, and one that has to walk strides or to
broadcast over 1 µs, plus 10 ns for each innermost loop. At small batches that is all the cost
there is.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend.base import Array, Backend, Plan
from gpunet.backend.numpy import blas

CACHE_LINE = 64

_SHORT_RUN = 1024
"""Bytes up to which a copy's innermost loop moves faster as one element."""

_SHORT_LOOP = 8
"""Elements up to which a transposing copy's innermost loop is better run as the outermost."""

_SMALL = 16_384
"""Elements up to which a result costs more to start on than to write twice."""


class NumpyPlan(Plan):
    """Operands that lie in `fixed` are arranged by `refresh`, not at every replay."""

    def __init__(self, backend: Backend, fixed: Array = None) -> None:
        super().__init__(backend)
        self._fixed = fixed
        self._early = None if fixed is None else type(self)(backend)

    def refresh(self) -> None:
        if self._early:
            self._early.run()

    def zeros(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        # NumPy aligns to 16 bytes only, which makes every 64-byte vector straddle two cache lines.
        item = np.dtype(dtype or self.backend.dtype)
        size = math.prod(shape) * item.itemsize
        memory = np.zeros(size + CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % CACHE_LINE
        return memory[start : start + size].view(item).reshape(shape)

    def record(self, function: Callable[..., object], *args: Any, **keywords: Any) -> None:
        if function is np.copyto:
            function, args = args[0].__setitem__, (..., args[1])
        elif isinstance(function, np.ufunc) and function not in (np.maximum, np.minimum):
            args = (*args, *keywords.values())  # those two want `out` by name
            keywords = {}
        super().record(function, *args, **keywords)

    def apply(self, ufunc: str, *operands: Array | float, out: Array = None) -> Array:
        if out is None:
            out = self.zeros(*np.broadcast_shapes(*map(np.shape, operands)))
        return super().apply(ufunc, *(self._plain(x, out) for x in operands), out=out)

    def _plain(self, x: Array | float, out: Array) -> Array | float:
        """An operand in the form that is quickest to combine into `out`."""
        if not isinstance(x, np.ndarray) or (x.shape == out.shape and x.flags.c_contiguous):
            return x
        if x.size == 1:
            return x.reshape(())
        if (early := self._planner(x)) is self:
            return x
        if out.size <= _SMALL:
            return early.copy(x, self.zeros(*out.shape))
        if x.ndim < out.ndim and out[0].size <= _SMALL:
            return early.copy(x, self.zeros(*out.shape[1:]))
        return x

    def _planner(self, operand: Array) -> Plan:
        """Where to record work on this operand alone."""
        return self._early if self._early and np.may_share_memory(operand, self._fixed) else self

    def copy(self, source: Array, out: Array = None) -> Array:
        out = self.zeros(*source.shape) if out is None else out
        if (source.shape, source.dtype) != (out.shape, out.dtype):
            return super().copy(source, out)
        parts = [_as_runs(source, out)]
        short = out.size > _SMALL and out.shape[-1] <= _SHORT_LOOP
        if short and source.strides[-1] > out.strides[-1]:
            parts = [(source[..., n], out[..., n]) for n in range(out.shape[-1])]
        for part, place in parts:
            super().copy(part, place)
        return out

    def _record_product(self, a: Array, b: Array, out: Array) -> None:
        if a.shape[-1] == 1 and not _suits_dot(a, b, out):
            # matmul would not hand an outer product to BLAS, so it gets a second term of zeros.
            wide, tall = self.zeros(*a.shape[:-1], 2), self.zeros(*b.shape[:-2], 2, b.shape[-1])
            self.copy(a, wide[..., :1])
            self.copy(b, tall[..., :1, :])
            a, b = wide, tall
        self._product(*blas.in_blocks(a, b, out))

    def _product(self, a: Array, b: Array, out: Array) -> None:
        if _suits_dot(a, b, out):
            self.record(a.dot, b, out)
        else:
            self.record(np.matmul, a, b, out)

    def sum(self, a: Array, axis: int, out: Array = None) -> Array:
        length = a.shape[axis]
        if out is None:
            out = self.zeros(*a.shape[:axis], *a.shape[axis + 1 :])
        if length == 1:
            return self.copy(view(a, *out.shape), out)
        ones = self.constant(np.ones(length))  # a product is several times faster than a reduction
        if axis == 0:
            self._product(ones, view(a, length, -1), view(out, -1))
        elif axis == a.ndim - 2:
            self._product(ones, a, out)
        else:
            self._product(view(a.swapaxes(axis, -1), -1, length), ones, view(out, -1))
        return out


def view(a: Array, *shape: int) -> Array:
    """A reshape that fails where it would have to copy."""
    return np.reshape(a, shape, copy=False)


def _suits_dot(a: Array, b: Array, out: Array) -> bool:
    """`dot` starts sooner than `matmul`, but clears its result first and copies what has gaps."""
    whole = all(x.ndim <= 2 and x.flags.forc for x in (a, b))
    return whole and out.ndim <= 2 and out.flags.c_contiguous and out.size <= _SMALL


def _as_runs(source: Array, out: Array) -> tuple[Array, Array]:
    """Two arrays of one shape, with what is contiguous in both as one element if that is short."""
    axis = out.ndim
    while axis and all(x[(*[0] * (axis - 1), ...)].flags.c_contiguous for x in (source, out)):
        axis -= 1
    run = math.prod(out.shape[axis:]) * out.itemsize
    if not axis or not out.itemsize < run <= _SHORT_RUN:
        return source, out
    source, out = (view(x, *x.shape[:axis], -1).view(f"V{run}") for x in (source, out))
    return source, out
