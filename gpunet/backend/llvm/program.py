"""A compiled `Loop`, with the memory that it works in."""

import ctypes
from array import array
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend.base import Array
from gpunet.backend.llvm import driver, fusion, jit, pacing, pool
from gpunet.backend.llvm.callbacks import Callbacks
from gpunet.backend.llvm.driver import WORKER_CYCLES, Slot
from gpunet.backend.llvm.loop import ORDER, Loop, Role
from gpunet.backend.llvm.phases import ALIGNMENT
from gpunet.backend.llvm.target import Target
from gpunet.backend.tensor import Tensor

_FIRST_ROUND, _STOP_ROUND = int(Slot.FIRST_ROUND), int(Slot.STOP_ROUND)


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
        self._needs: driver.Needs = self._code.metadata
        self._samples, self._micro_batches = loop.samples, loop.micro_batches
        self._threads, self._pool = min(threads, pool.MOST_WORKERS), pool.pool()
        self._requirements = {name: _requirements(loop, name) for name in loop.given}
        drawn = [name for name in loop.given if loop.roles.get(name) is Role.DRAWN]
        self._drawn = [(name, loop.arguments[name][0].size // loop.samples) for name in drawn]
        self._scratch, self._kept = empty(0, np.uint8), empty(self._needs["kept"], np.uint8)
        for node, at in zip(loop.constants, self._needs["constants"], strict=True):
            values = node.detail.astype(_type(node)).ravel().view(np.uint8)
            self._kept[at : at + len(values)] = values
        calls = fusion.calls(loop.each_micro_batch)
        self._callbacks = Callbacks(calls, self._threads) if calls else None
        self._slots = array("q", [0] * (Slot.ARRAYS + len(loop.given)))
        self._slots[pool.ENTRY] = self._code.address("entry")
        self._slots[Slot.KEPT] = self._kept.ctypes.data
        self._slots[Slot.CALLBACKS] = self._callbacks.address if self._callbacks else 0
        self._address = ctypes.c_void_p(self._slots.buffer_info()[0])
        self._sized_for, self._paced = (0, 0), lru_cache(1)(pacing.Pacing)

    def run(self, arrays: Mapping[str, Array], count: int, batch: int) -> None:
        """Take `count` samples, `batch` at a time."""
        if self._sized_for != (count, batch):
            self._size_up(count, batch)
        slots = self._slots
        for slot, name, dtype, size in self._checks:
            given = arrays[name]
            if given.dtype != dtype or given.size < size or not given.flags.c_contiguous:
                raise ValueError(f"{name}, {given.dtype}{given.shape}, does not suit the program.")
            slots[slot] = id(given)
        for name, row_size in self._drawn:
            _check_order(arrays[ORDER][:count], arrays[name], row_size)
        calls = self._pacing.lone_call() if self._rounds == 1 else self._pacing.calls(self._rounds)
        for first, stop, workers in calls:
            slots[_FIRST_ROUND], slots[_STOP_ROUND], slots[pool.WANTED] = first, stop, workers
            if self._callbacks:
                with self._callbacks:
                    self._pool.run(self._address, workers)
            else:
                self._pool.run(self._address, workers)

    def _size_up(self, count: int, batch: int) -> None:
        """Worked out once for a series of like calls: one sample's answer takes microseconds."""
        self._sized_for, slots, batches = (0, 0), self._slots, -(-count // batch)
        self._checks = [
            (slot, name, dtype, fixed + count * per_sample + batches * per_batch)
            for slot, (name, (dtype, fixed, per_sample, per_batch)) in enumerate(
                self._requirements.items(), Slot.ARRAYS
            )
        ]
        each = self._needs["micro_batch_cycles"] + 1
        micro_batches = self._micro_batches or min(
            -(-batch // self._samples), self._threads * -(-pacing.CALL_CYCLES // each)
        )
        cycles = micro_batches * each + self._needs["round_cycles"]
        workers, length = (
            min(self._threads, cycles // WORKER_CYCLES + 1),
            micro_batches * self._samples,
        )
        if len(self._scratch) < (size := workers * self._needs["scratch"]):
            self._scratch = empty(size, np.uint8)
        slots[Slot.SCRATCH] = self._scratch.ctypes.data
        slots[Slot.COUNT], slots[Slot.BATCH], slots[Slot.ROUND_LENGTH] = count, batch, length
        self._rounds, self._pacing = batches * -(-batch // length), self._paced(cycles, workers)
        self._sized_for = count, batch


def _requirements(loop: Loop, name: str) -> tuple[np.dtype[np.generic], int, int, int]:
    """An array's type, and how many values it needs in all, for each sample and for each batch."""
    if name == ORDER:
        return np.dtype(np.int32), 0, 1, 0
    nodes, role = loop.arguments[name], loop.roles.get(name)
    dtype = _type(nodes[0])
    size = max(node.detail[1] + node.size for node in nodes)
    if role in (Role.LISTED, Role.WRITTEN):
        return dtype, 0, size // loop.samples, 0
    return dtype, size * (role is None), 0, size * (role is Role.STEP)


def _type(node: Tensor) -> np.dtype[np.generic]:
    return np.dtype("float32" if node.dtype == "float" else node.dtype)


def _check_order(order: Array, rows: Array, row_size: int) -> None:
    if order.min() < 0 or (int(order.max()) + 1) * row_size > rows.size:
        raise IndexError(f"The order names a row outside the {len(rows)} that there are.")
