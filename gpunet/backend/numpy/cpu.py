"""NumPy as a backend.

A convolution lowers rows only: it copies the input once per kernel column, not once per weight.
The rows under one output row are then a contiguous matrix, and the whole convolution is one
stack of matrix products over overlapping views.
"""

import math
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from gpunet.backend.base import Array, Backend, Plan, to_host
from gpunet.backend.geometry import Geometry
from gpunet.backend.numpy import blas
from gpunet.backend.numpy.numpy_plan import NumpyPlan, view

_NOTHING = nullcontext()
_LONG_ROW = 1024
_SHEETS = 1_000_000
"""Values up to which `col2im` trades memory for calls."""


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

    def plan(self, fixed: Array = None) -> Plan:
        return CpuPlan(self, fixed)

    def active(self, largest_product: float = math.inf) -> AbstractContextManager[object]:
        # Our threads split the batch; BLAS threads on top of them would only fight for the cores.
        return blas.one_thread if largest_product >= blas.THREADED_PRODUCT else _NOTHING

    def free_bytes(self) -> float:
        return math.inf

    def put(self, array: Array) -> Array:
        return np.ascontiguousarray(to_host(array))

    def gather(self, source: Array, indices: Array, out: Array) -> None:
        source.take(indices, 0, out, "wrap")  # the default mode goes through a temporary


def cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class CpuPlan(NumpyPlan):
    def im2col(self, x: Array, geometry: Geometry) -> Array:
        # In memory each position's window is one piece, which is how a local layer reads them.
        windows = self.copy(_windows(self._pad(x, geometry), geometry))
        return windows.reshape(math.prod(geometry.output[1:]), -1, x.shape[3]).swapaxes(0, 1)

    def col2im(self, columns: Array, geometry: Geometry) -> Array:
        windows, samples = columns.swapaxes(0, 1), columns.shape[2]
        if math.prod((*_overlaps(geometry), *geometry.input, samples)) <= _SHEETS:
            return self._add_sheets(windows, geometry)
        total = self.maps((geometry.input[0], *geometry.padded), samples)
        self.record(total.fill, 0)
        places = _windows(total, geometry)
        parts = view(windows, *places.shape)
        for i, j in np.ndindex(geometry.size):
            self.add(places[..., i, j, :], parts[..., i, j, :], out=places[..., i, j, :])
        return self.copy(_inside(total, geometry))

    def _add_sheets(self, windows: Array, geometry: Geometry) -> Array:
        """`col2im` in two calls: windows that do not overlap are put on one sheet, a blank copy
        of the input, and the sheets are added up."""
        sheets, samples = math.prod(_overlaps(geometry)), windows.shape[2]
        places = _places(geometry)
        spread = self.zeros(sheets * math.prod(geometry.input) + 1, samples)
        windows = windows if windows.flags.c_contiguous else self.copy(windows)
        if samples == 1:
            self.record(spread.ravel().__setitem__, places, windows.ravel())
        else:
            unit = f"V{samples * spread.itemsize}"
            self.record(spread.view(unit).put, places, windows.view(unit), "wrap")
        x = self.maps(geometry.input, samples)
        return self.sum(spread[:-1].reshape(sheets, *x.shape), 0, x)

    def convolve(self, x: Array, weight: Array, geometry: Geometry) -> tuple[Array, Array]:
        lowered = self.copy(_shifts(self._pad(x, geometry), geometry))
        kernels = self._spread(weight, _slots(geometry))
        y = self.maps(geometry.output, x.shape[3])
        bands = _bands(lowered, geometry.size[0], geometry.stride[0])
        self.matmul(kernels.reshape(geometry.maps, -1), bands, y.reshape(*y.shape[:2], -1))
        return y, lowered

    def kernel_gradient(self, saved: Array, dy: Array, geometry: Geometry, out: Array) -> None:
        bands = _bands(saved, geometry.size[0], geometry.stride[0])
        # Long rows, such as a signal's only one, are cut into pieces that stay in cache.
        length = bands.shape[2]
        pieces = max(n for n in range(1, 2 + length // _LONG_ROW) if length % n == 0)
        dy, bands = (view(a, *a.shape[:2], pieces, -1).swapaxes(1, 2) for a in (dy, bands))
        per_row = self.matmul(dy, bands.swapaxes(2, 3)).reshape(len(dy) * pieces, -1)
        slots = _slots(geometry).ravel()
        wanted = np.argsort(slots, kind="stable")[: out.size]
        self.take(self.sum(per_row, 0), wanted, view(out, -1))

    def input_gradient(self, weight: Array, dy: Array, geometry: Geometry) -> Array:
        (maps, height, width), samples = geometry.input, dy.shape[3]
        columns, step = geometry.size[1], geometry.stride[1]
        # The gradient by the lowered rows, each of which is followed by zeros.
        lowered = self.zeros(height, maps, columns, geometry.padded[1] + 1, samples)
        used = lowered[:, :, :, ::step][:, :, :, : dy.shape[2]]
        products = used if step == 1 else self.zeros(*used.shape)
        self._row_gradients(weight, dy, geometry, view(products, height, maps * columns, -1))
        if step > 1:
            self.copy(products, used)
        # Read with rows that are one unit too short, kernel column j lies j units further right.
        # Undoing the lowering is then a plain sum.
        skewed = lowered.reshape(height * maps, -1)[:, : columns * geometry.padded[1] * samples]
        left = geometry.before[1] * samples
        shifted = view(skewed, height * maps, columns, -1)[:, :, left : left + width * samples]
        dx = self.maps(geometry.input, samples)
        self.sum(shifted, 1, dx.reshape(height * maps, -1))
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
        flat, plan = view(weight, -1), self._planner(weight)
        if slots.size > flat.size:
            padded = self.zeros(flat.size + 1)
            plan.copy(flat, padded[:-1])
            flat = padded
        return plan.take(flat, np.ascontiguousarray(slots))

    def _pad(self, x: Array, geometry: Geometry) -> Array:
        if geometry.padded == geometry.input[1:]:
            return x
        padded = self.maps((geometry.input[0], *geometry.padded), x.shape[3])
        self.copy(x, _inside(padded, geometry))
        return padded


def _inside(padded: Array, geometry: Geometry) -> Array:
    (top, left), (_, height, width) = geometry.before, geometry.input
    return padded[top : top + height, :, left : left + width]


def _overlaps(geometry: Geometry) -> list[int]:
    """How many windows can cover one unit, down and across."""
    axes = zip(geometry.size, geometry.stride, geometry.output[1:], strict=True)
    return [min(math.ceil(size / step), count) for size, step, count in axes]


def _places(geometry: Geometry) -> Array:
    """Where on the sheets each unit of each window goes. Padding goes to a spare place, -1."""
    (maps, height, width), (_, *positions) = geometry.input, geometry.output
    down, across = _overlaps(geometry)
    numbers = np.full((geometry.padded[0], maps, geometry.padded[1], 1), -1)
    _inside(numbers, geometry)[...] = np.arange(height * maps * width).reshape(height, maps, -1, 1)
    units = _windows(numbers, geometry).reshape(*positions, -1)
    rows, columns = np.indices((*positions, 1))[:2]
    starts = (rows % down * across + columns % across) * height * maps * width
    return np.where(units < 0, -1, starts + units).ravel()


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
    """A view (output row, output column, map, kernel row, kernel column, sample)."""
    down, across, column, sample = x.strides
    steps = down * geometry.stride[0], column * geometry.stride[1]
    shape = (*geometry.output[1:], x.shape[1], *geometry.size, x.shape[3])
    return as_strided(x, shape, (*steps, across, down, column, sample))


def _bands(lowered: Array, height: int, step: int) -> Array:
    """Every `step`-th run of `height` lowered rows, each as a matrix."""
    rows = lowered.reshape(len(lowered), -1, math.prod(lowered.shape[3:]))
    _, depth, length = rows.shape
    shape = ((len(rows) - height) // step + 1, height * depth, length)
    item = rows.itemsize
    return as_strided(rows, shape, (step * depth * length * item, length * item, item))
