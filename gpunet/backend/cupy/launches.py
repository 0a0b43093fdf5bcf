"""The primitives on a GPU, as launches whose arguments are checked once, when they are recorded.

A convolution is im2col and one large cuBLAS product. One with a connection table has kernels of
its own, which compute the listed pairs of maps only. Element-wise work is joined into chains, and
all that lies between two calls of a user's code into one CUDA graph.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.cupy.elementwise import Chain, Step, View
from gpunet.backend.cupy.graphs import Replay
from gpunet.backend.cupy.products import Operand, Product
from gpunet.backend.geometry import Geometry, Shape
from gpunet.errors import LimitError

if TYPE_CHECKING:
    from gpunet.backend.cupy.gpu import GpuBackend

THREADS = 256
REDUCTIONS = '#include "array/reductions.cu"'
TAKE = '#include "array/take.cu"'
LOWER = "Lower the batch size (--batch-size), or use a smaller network or the CPU."

_WARP = 32
_MOST_ELEMENTS = 2**31 - THREADS
"""Of one buffer: the kernels count in 32 bits."""

_LONGEST_SERIAL_SUM = 64
"""Two axes with more terms than this are not left to one thread."""

_WINDOWS_PER_UNIT = 8
"""A matrix of windows may be this many times a full micro-batch. Past that, none is made."""


def windows_source(samples: int) -> str:
    return f'constexpr int LANES = {_lanes(samples)};\n#include "array/windows.cu"'


class Launches:
    """Each primitive writes to `out`, which is contiguous, and returns it."""

    def __init__(self, backend: "GpuBackend") -> None:
        self.backend, self.xp = backend, backend.xp
        self._calls: list[Callable[[], object]] = []
        self._chain = Chain()
        self._columns: dict[tuple[int, Geometry], tuple[Array, Array]] = {}

    def run(self) -> None:
        self._end_chain()
        for call in self._calls:
            call()

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Python code, which may do anything, and so runs anew every time."""
        self._end_chain()
        self._calls.append(partial(function, *arguments))

    def zeros(self, shape: Shape, dtype: str = "float") -> Array:
        """A buffer that is zeroed now, not at every run."""
        if math.prod(shape) > _MOST_ELEMENTS:
            raise LimitError(
                f"A layer needs {math.prod(shape):,} values at once, and the GPU's kernels take "
                f"at most {_MOST_ELEMENTS:,}. {LOWER}"
            )
        return self.backend.zeros(shape, dtype)

    def constant(self, values: Any, dtype: str) -> Array:
        return self.xp.asarray(np.asarray(values, self.backend.type_of(dtype), order="C"))

    def apply(self, operation: str, *operands: Array | float, out: Array) -> Array:
        """Here `out` may have gaps, and may be one of the operands."""
        views = (x if isinstance(x, float) else View.of(x, out.shape) for x in operands)
        step = Step(operation, tuple(views), View.of(out, out.shape))
        if not self._chain.accepts(step):
            self._end_chain()
        self._chain.steps.append(step)
        return out

    def contiguous(self, x: Array) -> Array:
        if x.flags.c_contiguous:
            return x
        return self.apply("copy", x, out=self.zeros(x.shape, x.dtype.name))

    def matmul(self, a: Array, b: Array, out: Array) -> Array:
        a, b = (x if Operand.of(x) else self.contiguous(x) for x in (a, b))
        self._record(Product(self.xp, a, b, out, self.backend.workspace))
        return out

    def take(self, source: Array, places: Array, out: Array) -> Array:
        bits, places = f"u{out.itemsize}", self.contiguous(places)
        arguments = self.contiguous(source).view(bits), places, out.view(bits), out.size
        self._launch(TAKE, f"take_{out.itemsize}", out.size, *arguments)
        return out

    def reduce(self, how: str, a: Array, axes: Shape, out: Array) -> Array:
        """The "sum" or the "max". Two axes at a time at most, which leaves many sums to share."""
        first = axes[-1]
        if axes[-2:-1] == (first - 1,):
            terms, innermost = (
                a.shape[first - 1] * a.shape[first],
                math.prod(a.shape[first + 1 :]) == 1,
            )
            first -= innermost or terms <= _LONGEST_SERIAL_SUM
        rest, before, after = axes[: axes.index(first)], a.shape[:first], a.shape[axes[-1] + 1 :]
        part = self.zeros(before + after) if rest else out
        length, inner = a.size // part.size, math.prod(after)
        lanes = _group(length) if inner == 1 else 1  # so that a warp reads neighbours
        arguments = self.contiguous(a), part, part.size, length, inner, lanes
        self._launch(REDUCTIONS, f"reduce_{how}", part.size * lanes, *arguments)
        return self.reduce(how, part, rest, out) if rest else out

    def im2col(self, x: Array, geometry: Geometry, out: Array) -> Array:
        """Every window of the padded x as a column: (window, positions, samples), in any shape."""
        units = geometry.input[0] * math.prod(geometry.output[1:])
        self._slide("im2col", geometry, x.shape[-1], units, x, out)
        return out

    def col2im(self, columns: Array, geometry: Geometry, out: Array) -> Array:
        self._slide("col2im", geometry, out.shape[-1], math.prod(out.shape[:-1]), columns, out)
        return out

    def convolve(self, x: Array, weight: Array, geometry: Geometry, out: Array) -> Array:
        weight = self.contiguous(weight)
        if weight.ndim > 3:
            y = self.zeros(_by_position(out).shape)
            self.matmul(
                self._matrices(weight, geometry), _by_position(self._windows(x, geometry)), y
            )
            self.apply("copy", y, out=_by_position(out))
        elif self._lowers(geometry, out.shape[3]):
            self.matmul(weight.reshape(len(out), -1), _rows(self._windows(x, geometry)), _rows(out))
        else:
            table = self._integers(geometry.first_links, geometry.links[:, 1])
            units, samples = math.prod(geometry.output), out.shape[3]
            self._slide("table_forward", geometry, samples, units, *table, x, weight, out)
        return out

    def kernel_gradient(self, x: Array, dy: Array, geometry: Geometry, out: Array) -> Array:
        dy = self.contiguous(dy)
        maps, rows, width, samples = dy.shape
        if out.ndim > 3:
            shape = rows * width, maps, geometry.window
            full = self.zeros(shape) if geometry.table else out.reshape(shape)
            self.matmul(
                _by_position(dy), _by_position(self._windows(x, geometry)).transpose(0, 2, 1), full
            )
            for kept, dense in _kernel_pairs(out, full, geometry):
                self.apply("copy", dense, out=kept)
        elif self._lowers(geometry, samples):
            self.matmul(_rows(dy), _rows(self._windows(x, geometry)).T, out.reshape(maps, -1))
        else:
            targets, sources = self._integers(*geometry.links.T)
            sums, lanes = self.zeros((rows, out.size)), _group(width * samples // _lanes(samples))
            sizes, source = self._sizes(geometry, samples), windows_source(samples)
            arguments = sizes, sources, targets, self.contiguous(x), dy, sums, out.size, lanes
            self._launch(source, "table_kernel_gradient", sums.size * lanes, *arguments)
            self.reduce("sum", sums, (0,), out)
        return out

    def input_gradient(self, weight: Array, dy: Array, geometry: Geometry, out: Array) -> Array:
        weight, dy, samples = self.contiguous(weight), self.contiguous(dy), dy.shape[3]
        if weight.ndim == 3 and not self._lowers(geometry, samples):
            table = self._integers(*geometry.readers, geometry.links[:, 0])
            units = math.prod(out.shape[:3])
            self._slide("table_input_gradient", geometry, samples, units, *table, dy, weight, out)
            return out
        columns = self.zeros((geometry.window, *dy.shape[1:]))
        if weight.ndim == 3:
            self.matmul(weight.reshape(len(dy), -1).T, _rows(dy), _rows(columns))
        else:
            by_position = self.zeros(_by_position(columns).shape)
            self.matmul(
                self._matrices(weight, geometry).transpose(0, 2, 1), _by_position(dy), by_position
            )
            self.apply("copy", by_position, out=_by_position(columns))
        return self.col2im(columns, geometry, out)

    def _lowers(self, geometry: Geometry, samples: int) -> bool:
        """Whether a convolution is a matrix product. The table's kernels need no extra memory."""
        size = geometry.window * math.prod(geometry.output[1:]) * samples
        return geometry.table is None and size <= _WINDOWS_PER_UNIT * self.backend.micro_batch_units

    def _windows(self, x: Array, geometry: Geometry) -> Array:
        """(window, rows, columns, samples). The forward pass and the gradient share them."""
        if (key := (id(x), geometry)) not in self._columns:
            columns = self.zeros((geometry.window, *geometry.output[1:], x.shape[3]))
            self._columns[key] = x, self.im2col(x, geometry, columns)
        return self._columns[key][1]

    def _matrices(self, weight: Array, geometry: Geometry) -> Array:
        """A local layer's (positions, maps, window), zero where the table has a gap."""
        shape = math.prod(geometry.output[1:]), geometry.maps, geometry.window
        full = self.zeros(shape) if geometry.table else weight.reshape(shape)
        for kept, dense in _kernel_pairs(weight, full, geometry):
            self.apply("copy", kept, out=dense)
        return full

    def _integers(self, *lists: Any) -> list[Array]:
        return [self.constant(values, "int32") for values in lists]

    def _sizes(self, geometry: Geometry, samples: int) -> Array:
        """The `Window` of cuda/array/windows.cu."""
        outputs, *positions = geometry.output
        axes = np.transpose([geometry.padded, positions, geometry.size, geometry.stride])
        return self.constant(
            [*axes.flat, geometry.input[0], outputs, samples // _lanes(samples)], "int32"
        )

    def _slide(self, name: str, geometry: Geometry, samples: int, units: int, *rest: Array) -> None:
        """Launch a window kernel with a thread for each of `units` in every pack of samples."""
        threads, sizes = units * samples // _lanes(samples), self._sizes(geometry, samples)
        self._launch(windows_source(samples), name, threads, sizes, *map(self.contiguous, rest))

    def _launch(self, source: str, name: str, threads: int, *arguments: Any) -> None:
        kernel = self.backend.kernel(source, name).bind(*arguments)
        self._record(partial(kernel, math.ceil(threads / THREADS), THREADS))

    def _record(self, launch: Callable[[], None]) -> None:
        self._end_chain()
        if not self._calls or not isinstance(replay := self._calls[-1], Replay):
            self._calls.append(replay := Replay(self.xp))
        replay.calls.append(launch)

    def _end_chain(self) -> None:
        if self._chain.steps:
            chain, self._chain = self._chain, Chain()
            arguments = *self._integers(chain.layout()), *(view.origin for view in chain.views)
            threads = math.prod(chain.views[0].shape)
            self._launch(chain.source(), "elementwise", threads, *arguments, *chain.constants)


def _rows(x: Array) -> Array:
    return x.reshape(len(x), -1)


def _by_position(x: Array) -> Array:
    """(maps, rows, columns, samples) as (positions, maps, samples)."""
    return x.reshape(len(x), -1, x.shape[3]).transpose(1, 0, 2)


def _kernel_pairs(kept: Array, full: Array, geometry: Geometry) -> list[tuple[Array, Array]]:
    """Each kernel of a table as a view of the stored weights and of the full matrices."""
    if not geometry.table:
        return []
    kept = kept.reshape(len(full), geometry.kernels, -1)
    full = full.reshape(len(full), geometry.maps, geometry.input[0], -1)
    return [(kept[:, k], full[:, out, source]) for k, (out, source) in enumerate(geometry.links)]


def _lanes(samples: int) -> int:
    """How many neighbouring samples a thread takes: four, as one 16-byte access, if it can."""
    return 1 if samples % 4 else 4


def _group(terms: int) -> int:
    """How many lanes share a sum, so that each has some eight terms: a shuffle costs as much."""
    return min(_WARP, 1 << (terms // 16).bit_length())
