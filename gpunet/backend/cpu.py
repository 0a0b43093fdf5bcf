"""NumPy as a backend.

A convolution lowers rows only: it copies the input once per kernel column, not once per weight.
The rows under one output row are then a contiguous matrix, and the whole convolution is one
stack of matrix products over overlapping views.
"""

import math
import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from gpunet.backend import blas
from gpunet.backend.base import Array, Backend, Plan, to_host
from gpunet.backend.geometry import Geometry

CACHE_LINE = 64


class CpuBackend(Backend):
    name = "cpu"
    xp = np
    tile_units = 300_000

    def __init__(self, threads: int | None = None, dtype: DTypeLike = np.float32) -> None:
        self.threads = threads or cores()
        self.dtype = dtype

    @property
    def hardware(self) -> str:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        return f"{names[0] if names else platform.machine()}, {self.threads} cores"

    def largest_tile(self, units: int, parameters: int) -> int:
        cached = min(64, self.tile_units // units)
        # A tile may outgrow the cache where reading the weights again would cost more, and to
        # keep the innermost loops from being very short.
        return max(cached, min(256, parameters // units), min(8, 16 * self.tile_units // units))

    def plan(self) -> Plan:
        return CpuPlan(self)

    def active(self) -> AbstractContextManager[object]:
        # Our threads split the batch; BLAS threads on top of them would only fight for the cores.
        return blas.one_thread

    def free_bytes(self) -> float:
        return math.inf

    def put(self, array: Array) -> Array:
        return np.ascontiguousarray(to_host(array))

    def gather(self, source: Array, indices: Array, out: Array) -> None:
        source.take(indices, 0, out, "wrap")  # the default mode goes through a temporary


def cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class CpuPlan(Plan):
    def zeros(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        # NumPy aligns to 16 bytes only, which makes every 64-byte vector straddle two cache lines.
        item = np.dtype(dtype or self.backend.dtype)
        size = math.prod(shape) * item.itemsize
        memory = np.zeros(size + CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % CACHE_LINE
        return memory[start : start + size].view(item).reshape(shape)

    def record(self, function: Callable[..., object], *args: Any, **keywords: Any) -> None:
        # At batch 1 the cost of a call is all there is, so take the shortest way into NumPy.
        if function is np.copyto:
            function, args = args[0].__setitem__, (..., args[1])
        elif isinstance(function, np.ufunc) and function not in (np.maximum, np.minimum):
            args = (*args, *keywords.values())  # those two want `out` by name
            keywords = {}
        super().record(function, *args, **keywords)

    def copy(self, source: Array, out: Array = None) -> Array:
        out = self.zeros(*source.shape) if out is None else out
        run = out.shape[-1] * out.itemsize
        alike = (source.shape, source.dtype) == (out.shape, out.dtype) and out.ndim > 1
        if (
            alike
            and out.itemsize < run <= 512
            and source.strides[-1] == out.strides[-1] == out.itemsize
        ):
            # Short rows move faster as single elements than as loops of their own.
            super().copy(source.view(f"V{run}"), out.view(f"V{run}"))
            return out
        return super().copy(source, out)

    def matmul(self, a: Array, b: Array, out: Array = None) -> Array:
        if a.shape[-1] == 1:  # an outer product, which matmul would not hand to BLAS
            return self.multiply(a, b, out)
        return super().matmul(a, b, out)

    def _record_product(self, a: Array, b: Array, out: Array) -> None:
        super()._record_product(*blas.in_blocks(a, b, out))

    def sum(self, a: Array, axis: int, out: Array = None) -> Array:
        # A product with ones is several times faster than NumPy's reduction.
        length = a.shape[axis]
        if out is None:
            out = self.zeros(*a.shape[:axis], *a.shape[axis + 1 :])
        ones = self.constant(np.ones(length))
        if length == 1:
            self.copy(a.reshape(out.shape), out)
        elif axis == 0:
            self.record(np.matmul, ones, _view(a, length, -1), _view(out, -1))
        else:
            self.record(np.matmul, _view(a.swapaxes(axis, -1), -1, length), ones, _view(out, -1))
        return out

    def im2col(self, x: Array, geometry: Geometry) -> Array:
        _, rows, columns = geometry.output
        windows = self.copy(_windows(self._pad(x, geometry), geometry))
        return windows.reshape(-1, rows * columns, x.shape[3])

    def col2im(self, columns: Array, geometry: Geometry) -> Array:
        total = self._cleared((geometry.input[0], *geometry.padded), columns.shape[2])
        windows = _windows(total, geometry)
        parts = columns.reshape(windows.shape)
        for i, j in np.ndindex(geometry.size):
            self.add(windows[:, i, j], parts[:, i, j], out=windows[:, i, j])
        return self._crop(total, geometry)

    def convolve(self, x: Array, weight: Array, geometry: Geometry) -> tuple[Array, Array]:
        lowered = self.copy(_shifts(self._pad(x, geometry), geometry))
        kernels = self._spread(weight, _slots(geometry))
        y = self.maps(geometry.output, x.shape[3])
        bands = _bands(lowered, geometry.size[0], geometry.stride[0])
        self.matmul(kernels.reshape(geometry.maps, -1), bands, y.reshape(*y.shape[:2], -1))
        return y, lowered

    def kernel_gradient(self, saved: Array, dy: Array, geometry: Geometry, out: Array) -> None:
        bands = _bands(saved, geometry.size[0], geometry.stride[0])
        per_row = self.matmul(dy.reshape(len(dy), geometry.maps, -1), bands.swapaxes(1, 2))
        slots = _slots(geometry).ravel()
        wanted = np.argsort(slots, kind="stable")[: out.size]
        self.take(self.sum(per_row, 0).reshape(-1), wanted, _view(out, -1))

    def input_gradient(self, weight: Array, dy: Array, geometry: Geometry) -> Array:
        (maps, height, width), samples = geometry.input, dy.shape[3]
        columns, step = geometry.size[1], geometry.stride[1]
        # The gradient by the lowered rows, each of which is followed by zeros.
        lowered = self.zeros(height, maps, columns, geometry.padded[1] + 1, samples)
        used = lowered[:, :, :, ::step][:, :, :, : dy.shape[2]]
        products = used if step == 1 else self.zeros(*used.shape)
        self._row_gradients(weight, dy, geometry, _view(products, height, maps * columns, -1))
        if step > 1:
            self.copy(products, used)
        # Read with rows that are one unit too short, kernel column j lies j units further right.
        # Undoing the lowering is then a plain sum.
        skewed = lowered.reshape(height * maps, -1)[:, : columns * geometry.padded[1] * samples]
        left = geometry.before[1] * samples
        shifted = _view(skewed, height * maps, columns, -1)[:, :, left : left + width * samples]
        dx = self.maps(geometry.input, samples)
        self.record(
            np.matmul, self.constant(np.ones(columns)), shifted, dx.reshape(height * maps, -1)
        )
        return dx

    def _row_gradients(self, weight: Array, dy: Array, geometry: Geometry, out: Array) -> None:
        """Each input row collects from a band of output rows, which is shorter near the edges."""
        size, step, maps = geometry.size[0], geometry.stride[0], geometry.maps
        order = sorted(range(size), key=lambda i: (i % step, -i))
        kernels = self._spread(weight, _slots(geometry)[:, order].transpose(2, 3, 1, 0))
        kernels = kernels.reshape(-1, size * maps)
        alike: dict[tuple[int, ...], list[int]] = {}
        for row in range(geometry.before[0], geometry.before[0] + len(out)):
            met = tuple(i for i in order if (row - i) % step == 0 and 0 <= row - i < len(dy) * step)
            alike.setdefault(met, []).append(row)
        for met, rows in alike.items():
            if met:
                first = order.index(met[0]) * maps
                bands = _bands(dy[(rows[0] - met[0]) // step :, :, np.newaxis], len(met), 1)
                into = out[rows[0] - geometry.before[0] :: step][: len(rows)]
                self.matmul(kernels[:, first : first + len(met) * maps], bands[: len(rows)], into)

    def _spread(self, weight: Array, slots: Array) -> Array:
        """The weights in the arrangement of `slots`, with zeros where there is no connection."""
        flat = _view(weight, -1)
        if slots.size > flat.size:
            padded = self.zeros(flat.size + 1)
            self.copy(flat, padded[:-1])
            flat = padded
        return self.take(flat, np.ascontiguousarray(slots))

    def _cleared(self, shape: tuple[int, ...], samples: int) -> Array:
        total = self.maps(shape, samples)
        self.record(total.reshape(-1).view(np.uint8).fill, 0)
        return total

    def _pad(self, x: Array, geometry: Geometry) -> Array:
        if geometry.padded == geometry.input[1:]:
            return x
        padded = self.maps((geometry.input[0], *geometry.padded), x.shape[3])
        self.copy(x, _inside(padded, geometry))
        return padded

    def _crop(self, x: Array, geometry: Geometry) -> Array:
        return x if geometry.padded == geometry.input[1:] else self.copy(_inside(x, geometry))


def _view(a: Array, *shape: int) -> Array:
    return np.reshape(a, shape, copy=False)


def _inside(padded: Array, geometry: Geometry) -> Array:
    (top, left), (_, height, width) = geometry.before, geometry.input
    return padded[top : top + height, :, left : left + width]


def _slots(geometry: Geometry) -> Array:
    """Which weight sits at (output map, kernel row, input map, kernel column).

    A pair of maps that is not connected gets the index just past the last weight.
    """
    count = geometry.kernels * math.prod(geometry.size)
    slots = np.full((geometry.maps, geometry.input[0], *geometry.size), count)
    slots[tuple(geometry.links.T)] = np.arange(count).reshape(-1, *geometry.size)
    return slots.swapaxes(1, 2)


def _shifts(x: Array, geometry: Geometry) -> Array:
    """A view (row, map, kernel column, output column, sample) of padded activations."""
    down, across, column, sample = x.strides
    shape = (*x.shape[:2], geometry.size[1], geometry.output[2], x.shape[3])
    return as_strided(x, shape, (down, across, column, column * geometry.stride[1], sample))


def _windows(x: Array, geometry: Geometry) -> Array:
    """A view (map, kernel row, kernel column, output row, output column, sample)."""
    shifts = _shifts(x, geometry)
    down, across, column, *rest = shifts.strides
    shape = (x.shape[1], *geometry.size, *geometry.output[1:], x.shape[3])
    return as_strided(shifts, shape, (across, down, column, down * geometry.stride[0], *rest))


def _bands(lowered: Array, height: int, step: int) -> Array:
    """Every `step`-th run of `height` lowered rows, each as a matrix."""
    rows = lowered.reshape(len(lowered), -1, math.prod(lowered.shape[3:]))
    _, depth, length = rows.shape
    shape = ((len(rows) - height) // step + 1, height * depth, length)
    item = rows.itemsize
    return as_strided(rows, shape, (step * depth * length * item, length * item, item))
