"""Getting the most out of the BLAS library that NumPy came with."""

from functools import cache
from threading import Lock
from typing import Any

import numpy as np

from gpunet.backend.base import Array

THREADED_PRODUCT = 1 << 18
"""OpenBLAS does fewer multiplications than this on one thread, whatever its setting."""

_AVX512 = {"SkylakeX", "Cooperlake", "SapphireRapids"}
_SMALL_PRODUCT = 1_000_000
_SMALL_RESULT = 1200


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_threads(library: Any, threads: int) -> None:
    library.set_num_threads(threads)
    # Newer threadpoolctl now ignores all other threads' settings, until this one lets go.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


class OneThread:
    """Holds BLAS to one thread for as long as any of the program's threads is inside."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._inside = 0
        self._before: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._before = [library.get_num_threads() for library in _libraries()]
                for library in _libraries():
                    _set_threads(library, 1)
            self._inside += 1

    def __exit__(self, *failure: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                for library, threads in zip(_libraries(), self._before, strict=True):
                    _set_threads(library, threads)


one_thread = OneThread()


def in_blocks(a: Array, b: Array, out: Array) -> tuple[Array, Array, Array]:
    """The same product as a stack of smaller ones, where that is faster.

    With AVX-512, OpenBLAS has kernels that work on their operands in place, without packing
    them first. It takes them for up to a million multiplications and, if `b` is transposed, up to
    1,200 results. Packing costs up to half the time of a convolution's thin products.
    """
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    transposed = b.strides[-1] != b.itemsize
    thin = out.ndim > 2 or min(rows, columns) <= 64 or (columns <= 128 and not transposed)
    if not thin or not _has_small_kernels():
        return a, b, out
    room = min(_SMALL_PRODUCT // depth, _SMALL_RESULT if transposed else _SMALL_PRODUCT)
    if rows * columns <= room or (transposed and depth < 32):
        return a, b, out
    blocks = [
        (m, n)
        for m in _divisors(rows, 4)
        for n in _divisors(columns, 16)
        if m * n <= room and (transposed or n % 16 == 0 or n == columns)
    ]
    if not blocks:
        return a, b, out
    m, n = max(blocks, key=lambda block: _merit(*block, transposed=transposed))
    if m < 16 and n % 16 and min(rows, columns) > 32:  # too few rows to pay for unaligned loads
        return a, b, out
    return (
        _view(a, rows // m, 1, m, depth),
        np.moveaxis(_view(b, 1, depth, columns // n, n), -2, -3),
        _view(out, rows // m, m, columns // n, n).swapaxes(-2, -3),
    )


def _merit(rows: int, columns: int, *, transposed: bool) -> tuple[int, ...]:
    """The kernels take four rows at a time, and 64 columns unless `b` is transposed."""
    size = min(rows, 32) * min(columns, 128) if transposed else min(columns, 64)
    return rows % 4 == 0, size, columns if transposed else rows, columns


def _has_small_kernels() -> bool:
    return any(getattr(library, "architecture", "") in _AVX512 for library in _libraries())


def _divisors(number: int, least: int) -> list[int]:
    return [n for n in range(min(least, number), min(number, 512) + 1) if number % n == 0]


def _view(matrices: Array, *shape: int) -> Array:
    return np.reshape(matrices, (*matrices.shape[:-2], *shape), copy=False)
