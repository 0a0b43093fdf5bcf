"""CuPy as a backend.

A convolution is im2col and one large cuBLAS product. One with a connection table has kernels of
its own, which compute the listed pairs of maps only. Element-wise work is joined into few
launches, whose arguments are checked once, when they are recorded.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend.base import Array, Backend, Plan
from gpunet.backend.cupy.elementwise import AXES, OPERATIONS, Chain, Step, View
from gpunet.backend.cupy.kernels import Kernel, paste_includes
from gpunet.backend.geometry import Geometry
from gpunet.errors import LimitError

THREADS = 256
REDUCTIONS = '#include "array/reductions.cu"'

_WARP = 32
_MOST_ELEMENTS = 2**31 - THREADS
"""Of one buffer: the kernels count in 32 bits."""

_BYTES_PER_UNIT = 1024
"""Of the device's memory per unit of a tile: room for its deltas, its windows and the data."""

_WINDOWS_PER_UNIT = 8
"""A matrix of windows may be this many times a full tile. Past that, none is made."""

_LOWER = "Lower the batch size (--batch-size), or use a smaller network or the CPU."


class GpuBackend(Backend):
    """GPU number `index`. `devices.open_gpu` gives one that is known to work."""

    def __init__(self, index: int = 0) -> None:
        import cupy

        self.xp, self.index, self.name = cupy, index, f"gpu:{index}"
        self._properties = cupy.cuda.runtime.getDeviceProperties(index)
        # From all its memory, not what is free: tiles decide the order of sums.
        self.tile_units = min(1 << 26, self._properties["totalGlobalMem"] // _BYTES_PER_UNIT)
        self.kernel = cache(lambda source, name: Kernel(paste_includes(source), name))

    @property
    def hardware(self) -> str:
        name, memory = self._properties["name"].decode(), self._properties["totalGlobalMem"]
        return f"{name}, {memory / 2**30:.0f} GiB"

    def plan(self, fixed: Array = None) -> Plan:
        return GpuPlan(self)

    @contextmanager
    def active(self, largest_product: float = math.inf) -> Iterator[None]:
        try:
            with self.xp.cuda.Device(self.index):
                yield
        except self.xp.cuda.memory.OutOfMemoryError as error:
            raise LimitError(f"{self.name} ({self.hardware}) is out of memory. {_LOWER}") from error

    def free_bytes(self) -> float:
        pool = self.xp.get_default_memory_pool()
        free: int = self.xp.cuda.Device(self.index).mem_info[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def put(self, array: Array) -> Array:
        return self.xp.ascontiguousarray(self.xp.asarray(array))

    def gather(self, source: Array, indices: Array, out: Array) -> None:
        source.take(indices, 0, out)


def windows_source(samples: int) -> str:
    return f'constexpr int LANES = {_lanes(samples)};\n#include "array/windows.cu"'


class GpuPlan(Plan):
    backend: GpuBackend

    def __init__(self, backend: GpuBackend) -> None:
        super().__init__(backend)
        self._chain = Chain()
        self._by_map: tuple[Array, Array] = None, None

    def run(self) -> None:
        self._end_chain()
        super().run()

    def record(self, function: Any, *args: Any, **keywords: Any) -> None:
        self._end_chain()
        super().record(function, *args, **keywords)

    def zeros(self, *shape: int, dtype: DTypeLike | None = None) -> Array:
        if math.prod(shape) > _MOST_ELEMENTS:
            raise LimitError(
                f"A layer needs {math.prod(shape):,} values at once, and the GPU's kernels take "
                f"at most {_MOST_ELEMENTS:,}. {_LOWER}"
            )
        return super().zeros(*shape, dtype=dtype)

    def apply(self, ufunc: str, *operands: Array | float, out: Array = None) -> Array:
        if out is None:
            out = self.zeros(*np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands)))
        if ufunc not in OPERATIONS or out.ndim > AXES:
            return super().apply(ufunc, *operands, out=out)
        views = (x if isinstance(x, int | float) else View.of(x, out.shape) for x in operands)
        step = Step(ufunc, tuple(views), View.of(out, out.shape))
        if not self._chain.accepts(step):
            self._end_chain()
        self._chain.steps.append(step)
        return out

    def copy(self, source: Array, out: Array = None) -> Array:
        out = self.zeros(*source.shape) if out is None else out
        if out.ndim <= AXES:
            return self.apply("copy", source, out=out)
        for part, place in zip(self.xp.broadcast_to(source, out.shape), out, strict=True):
            self.copy(part, place)  # The parts join one chain.
        return out

    def reduce(self, how: str, a: Array, axis: int, out: Array = None) -> Array:
        if out is None:
            out = self.zeros(*a.shape[:axis], *a.shape[axis + 1 :])
        a = a if a.flags.c_contiguous else self.copy(a)
        length, inner = a.shape[axis], math.prod(a.shape[axis + 1 :])
        lanes = _team(length) if inner == 1 else 1  # so that a warp reads neighbours
        sizes = out.size, length, inner, lanes
        self._launch(REDUCTIONS, f"reduce_{how}", out.size * lanes, a, out, *sizes)
        return out

    def im2col(self, x: Array, geometry: Geometry) -> Array:
        maps, positions, samples = geometry.input[0], math.prod(geometry.output[1:]), x.shape[3]
        columns = self.zeros(geometry.window, positions, samples)
        self._slide("im2col", geometry, samples, maps * positions, x, columns)
        return columns

    def col2im(self, columns: Array, geometry: Geometry) -> Array:
        x = self.maps(geometry.input, samples := columns.shape[2])
        self._slide("col2im", geometry, samples, math.prod(geometry.input), columns, x)
        return x

    def convolve(self, x: Array, weight: Array, geometry: Geometry) -> tuple[Array, Array]:
        (maps, rows, width), samples = geometry.output, x.shape[3]
        if self._lowers(geometry, samples):
            columns = self.im2col(x, geometry).reshape(-1, rows * width * samples)
            y = self.matmul(weight.reshape(maps, -1), columns).reshape(maps, rows, width, samples)
            # The bias and the activation join this copy, so it costs no pass of its own.
            return self.copy(y.transpose(1, 0, 2, 3)), columns
        y = self.maps(geometry.output, samples)
        table = self._integers(geometry.first_links, geometry.links[:, 1])
        self._slide("table_forward", geometry, samples, maps * rows * width, *table, x, weight, y)
        return y, x

    def kernel_gradient(self, saved: Array, dy: Array, geometry: Geometry, out: Array) -> None:
        rows, maps, width, samples = dy.shape
        if self._lowers(geometry, samples):
            self.matmul(self._map_rows(dy), saved.T, out.reshape(maps, -1))
            return
        targets, sources = self._integers(*geometry.links.T)
        sums, lanes = self.zeros(rows, out.size), _team(width * samples // _lanes(samples))
        arguments = self._sizes(geometry, samples), sources, targets, saved, dy, sums, out.size
        source = windows_source(samples)
        self._launch(source, "table_kernel_gradient", sums.size * lanes, *arguments, lanes)
        self.sum(sums, 0, out.reshape(-1))

    def input_gradient(self, weight: Array, dy: Array, geometry: Geometry) -> Array:
        samples = dy.shape[3]
        if self._lowers(geometry, samples):
            columns = self.matmul(weight.reshape(geometry.maps, -1).T, self._map_rows(dy))
            return self.col2im(columns.reshape(len(columns), -1, samples), geometry)
        dx, units = self.maps(geometry.input, samples), math.prod(geometry.input)
        table = self._integers(*geometry.readers, geometry.links[:, 0])
        self._slide("table_input_gradient", geometry, samples, units, *table, dy, weight, dx)
        return dx

    def _lowers(self, geometry: Geometry, samples: int) -> bool:
        """Whether a convolution is a matrix product. The table's kernels need no extra memory."""
        size = geometry.window * math.prod(geometry.output[1:]) * samples
        return geometry.table is None and size <= _WINDOWS_PER_UNIT * self.backend.tile_units

    def _map_rows(self, dy: Array) -> Array:
        """`dy` with one row per map. A convolution's two gradients share the copy."""
        if self._by_map[0] is not dy:
            self._by_map = dy, self.copy(dy.transpose(1, 0, 2, 3)).reshape(dy.shape[1], -1)
        return self._by_map[1]

    def _integers(self, *lists: Any) -> list[Array]:
        return [self.constant(np.ascontiguousarray(values), np.int32) for values in lists]

    def _sizes(self, geometry: Geometry, samples: int) -> Array:
        """The `Window` of cuda/array/windows.cu."""
        (inputs, *lengths), (outputs, *positions) = geometry.input, geometry.output
        axes = np.transpose([lengths, positions, geometry.size, geometry.stride, geometry.before])
        return self.constant([*axes.flat, inputs, outputs, samples // _lanes(samples)], np.int32)

    def _slide(self, name: str, geometry: Geometry, samples: int, units: int, *rest: Array) -> None:
        """Launch a window kernel with a thread for each of `units` in every pack of samples."""
        threads = units * samples // _lanes(samples)
        self._launch(windows_source(samples), name, threads, self._sizes(geometry, samples), *rest)

    def _launch(self, source: str, name: str, threads: int, *arguments: Any) -> None:
        kernel = self.backend.kernel(source, name).bind(*arguments)
        self.record(kernel, (math.ceil(threads / THREADS),), (THREADS,))

    def _end_chain(self) -> None:
        if self._chain.steps:
            chain, self._chain = self._chain, Chain()
            arguments = *self._integers(chain.layout()), *(view.origin for view in chain.views)
            threads = math.prod(chain.views[0].shape)
            self._launch(chain.source(), "elementwise", threads, *arguments, *chain.constants)


def _lanes(samples: int) -> int:
    """How many neighbouring samples a thread takes: four, as one 16-byte access, if it can."""
    return 1 if samples % 4 else 4


def _team(terms: int) -> int:
    """How many lanes share a sum, so that each has some eight terms: a shuffle costs as much."""
    return min(_WARP, 1 << (terms // 16).bit_length())
