"""A compiled `Loop`, with the memory that it works in."""

import ctypes
import math
from collections.abc import Mapping
from contextlib import nullcontext

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend.base import Array
from gpunet.backend.llvm import driver, fusion, jit, pool
from gpunet.backend.llvm.callbacks import Callbacks
from gpunet.backend.llvm.driver import TASK_CYCLES, Slot
from gpunet.backend.llvm.loop import ORDER, Loop, Role
from gpunet.backend.llvm.phases import ALIGNMENT
from gpunet.backend.llvm.target import Target

CALL_CYCLES = 500_000_000
"""About a fifth of a second of one core. Ctrl-C is seen between calls."""

_NO_CALLBACKS = nullcontext()


def empty(size: int, dtype: DTypeLike = np.float32) -> Array:
    """NumPy aligns to 16 bytes only, which would make many vectors straddle two cache lines."""
    length = size * np.dtype(dtype).itemsize
    memory = np.empty(length + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + length].view(dtype)


class Program:
    """It serves one call at a time."""

    def __init__(self, loop: Loop, target: Target, threads: int) -> None:
        self._code = jit.load(loop.digest(), target, lambda: driver.source(loop, target))
        needs: driver.Needs = self._code.metadata
        self._samples, self._threads = loop.samples, min(threads, pool.MOST_WORKERS)
        self._micro_batch_cycles, self._round_cycles = (
            needs["micro_batch_cycles"] + 1,
            needs["round_cycles"],
        )
        self._fixed_length = loop.samples * loop.micro_batches
        self._longest = (
            loop.samples * self._threads * math.ceil(CALL_CYCLES / self._micro_batch_cycles)
        )
        self._arguments = [(name, *_requirements(loop, name)) for name in loop.given]
        drawn = [name for name in loop.given if loop.roles.get(name) is Role.DRAWN]
        self._drawn = [(name, loop.arguments[name][0].size // loop.samples) for name in drawn]
        self._scratch_bytes, self._workers = needs["scratch"], 0
        self._kept, self._calls = (
            empty(needs["kept"], np.uint8),
            fusion.calls(loop.each_micro_batch),
        )
        self._callbacks = Callbacks(self._calls, self._threads) if self._calls else None
        self._slots = (ctypes.c_int64 * (Slot.ARRAYS + len(loop.given)))()
        self._slots[pool.ENTRY] = self._code.address("entry")
        self._slots[Slot.KEPT] = self._kept.ctypes.data
        self._slots[Slot.CALLBACKS] = self._callbacks.address if self._callbacks else 0
        self._address, self._pool = ctypes.addressof(self._slots), pool.pool()

    def run(self, arrays: Mapping[str, Array], count: int, batch: int) -> None:
        """Take `count` samples, `batch` at a time."""
        batches, slots, length = (
            -(-count // batch),
            self._slots,
            self._fixed_length or min(batch, self._longest),
        )
        for slot, (name, dtype, fixed, per_sample, per_batch) in enumerate(
            self._arguments, _ARRAYS
        ):
            array = arrays[name]
            if (
                array.dtype != dtype
                or array.size < fixed + count * per_sample + batches * per_batch
                or not array.flags.c_contiguous
            ):
                raise ValueError(f"{name}, {array.dtype}{array.shape}, does not suit the program.")
            slots[slot] = id(array)
        for name, row_size in self._drawn:
            _check_order(arrays[ORDER][:count], arrays[name], row_size)
        cycles = -(-length // self._samples) * self._micro_batch_cycles + self._round_cycles
        workers = min(self._threads, cycles // (4 * TASK_CYCLES) + 1)
        if workers > self._workers:
            self._scratch = empty(workers * self._scratch_bytes, np.uint8)
            slots[Slot.SCRATCH], self._workers = self._scratch.ctypes.data, workers
        rounds, most = batches * -(-batch // length), CALL_CYCLES // cycles + 1
        for first in range(0, rounds, most):
            slots[_SIZES] = [workers, count, batch, length, first, min(first + most, rounds)]
            with self._callbacks or _NO_CALLBACKS:
                self._pool.run(self._address, workers)


_ARRAYS, _SIZES = int(Slot.ARRAYS), slice(pool.WORKERS, Slot.STOP_ROUND + 1)


def _requirements(loop: Loop, name: str) -> tuple[np.dtype[np.generic], int, int, int]:
    """An array's type, and how many values it needs in all, for each sample and for each batch."""
    if name == ORDER:
        return np.dtype(np.int32), 0, 1, 0
    nodes, role = loop.arguments[name], loop.roles.get(name)
    dtype = np.dtype(nodes[0].dtype.replace("float", "float32"))
    size = max(node.detail[1] + node.size for node in nodes)
    if role in (Role.LISTED, Role.WRITTEN):
        return dtype, 0, size // loop.samples, 0
    return dtype, size * (role is None), 0, size * (role is Role.STEP)


def _check_order(order: Array, rows: Array, row_size: int) -> None:
    if order.min() < 0 or (int(order.max()) + 1) * row_size > rows.size:
        raise IndexError(f"The order names a row outside the {len(rows)} that there are.")
