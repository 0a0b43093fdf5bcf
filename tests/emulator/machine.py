"""The emulated device: its limits, its guarded memory, its launches and what it has counted."""

import bisect
import contextlib
import ctypes
import math
import mmap
import os
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from . import build, ptx

PAGE = mmap.PAGESIZE
POISON = b"\xff"  # NaN as a float, -1 as an int.
DEFAULT_SHARED = 48 * 1024
SPARSE = 1 << 30
"""A larger allocation is not poisoned, so that only the pages in use take memory."""
LAZY = mmap.MAP_PRIVATE | 0x4000  # MAP_NORESERVE


class KernelFault(RuntimeError):
    """A launch that a GPU would refuse, or a kernel that did something undefined."""


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    """An allocation was larger than the device."""


@dataclass
class Machine:
    """An H100's limits unless a test changes them, and the work asked of it so far.

    `launches` counts what the host submits: our kernels, which `kernels` lists by name, array
    operations, products, copies, and graphs, which count once and in `replays` too.
    With `interpret`, kernels run as NVRTC's PTX, and `traces` gets each launch's blocks' phases.
    With `watch`, blocks that touch the same memory are a fault: see conflicts.cpp.
    """

    shared_memory: int = 227 * 1024
    multiprocessors: int = 132
    memory: int = 8 << 30
    compute_capability: str = "90"
    devices: int = 1
    current: int = 0
    """The selected GPU. None of them can reach another's memory."""
    opened: set = field(default_factory=set)
    """The GPUs that have been selected or allocated on."""
    fails_after: float = math.inf
    """So many launches succeed."""
    interpret: bool = False
    watch: bool = bool(os.environ.get("GPUNET_EMULATOR_WATCH"))
    traces: list = field(default_factory=list)
    launches: int = 0
    replays: int = 0
    transfers: int = 0
    synchronisations: int = 0
    kernels: Counter = field(default_factory=Counter)
    unfinished: dict = field(default_factory=lambda: defaultdict(weakref.WeakSet))
    """The allocations that each stream has used since it was last waited for."""

    def reset(self, **limits):
        """Zero the counts and set the limits."""
        self.__init__(**limits)


machine = Machine()

_living, _mapped = weakref.WeakValueDictionary(), []
"""The allocations by the address of their pages, and all such addresses in order."""


class Allocation:
    """Poisoned memory with a guard page on each side, ending within 15 bytes of the second.

    Freed pages go back to a pool, as CuPy's do.
    """

    pool = defaultdict(list)  # noqa: RUF012

    def __init__(self, size, itemsize):
        self.size, self.itemsize, self.room = size, itemsize, (size // PAGE + 2) * PAGE
        self.device = machine.current
        machine.opened.add(self.device)
        self.spare = self.pool[self.room]
        self.pages, address = self.mapping = self.spare.pop() if self.spare else self.map()
        _living[address] = self
        self.start = PAGE + self.room - (size + 15) // 16 * 16
        poisoned = self.room if size < SPARSE else 2 * PAGE
        for at in {PAGE, PAGE + self.room - poisoned}:
            ctypes.memset(address + at, POISON[0], poisoned)
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (address + self.start, False),
        }

    def map(self):
        pages = mmap.mmap(-1, self.room + 2 * PAGE, flags=LAZY)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        for guard in (address, address + PAGE + self.room):
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(PAGE), 0)
        bisect.insort(_mapped, address)
        return pages, address

    def bytes_at(self, address, size):
        start = address - self.__array_interface__["data"][0]
        if not 0 <= start <= self.size - size:
            raise KernelFault(f"{size} bytes at {address:#x} lie outside a buffer")
        return np.asarray(self)[start : start + size]

    def margins_intact(self):
        margins = self.pages[PAGE : self.start] + self.pages[self.start + self.size : -PAGE]
        return margins == POISON * len(margins)

    def __del__(self):
        if self.room < 1 << 24:
            self.spare.append(self.mapping)


def allocate(shape, dtype):
    """A NumPy array in a new Allocation."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "biuf" or not dtype.isnative:
        raise ValueError(f"Unsupported dtype {dtype}")
    size = math.prod(shape if np.iterable(shape) else (shape,)) * dtype.itemsize
    if size > machine.memory:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
    return np.asarray(Allocation(int(size), dtype.itemsize)).view(dtype).reshape(shape)


def allocation_of(array):
    """The Allocation that a NumPy array is a view of, or None."""
    while array is not None and not isinstance(array, Allocation):
        array = getattr(array, "base", None)
    return array


def bytes_at(address, size):
    """So many bytes of the one Allocation that they must lie in."""
    for pages in reversed(_mapped[: bisect.bisect(_mapped, address)]):
        if allocation := _living.get(pages):
            return allocation.bytes_at(address, size)
    raise KernelFault(f"{address:#x} lies outside a buffer")


@contextlib.contextmanager
def watching(arrays):
    """Give conflicts.cpp a blank history for each element of these arrays' allocations."""
    table, histories = [], []
    for allocation in {allocation_of(array) for array in arrays}:
        start = allocation.__array_interface__["data"][0]
        elements = allocation.size // allocation.itemsize
        histories.append(np.frombuffer(mmap.mmap(-1, 4 * elements + 4, flags=LAZY), np.uint32))
        shift = allocation.itemsize.bit_length() - 1
        table += start, allocation.size, shift, histories[-1].ctypes.data
    buffers = (ctypes.c_size_t * len(table))(*table)
    build.scheduler().emulator_watch(buffers, len(histories))
    yield


def launch(source, name, grid, block, shared, slots, arrays):
    """Run a kernel. `slots` holds 8 bytes for each argument; `arrays` are those it points to."""
    grid, block = ([max(n, 1) for n in (*sizes, 1, 1)[:3]] for sizes in (grid, block))
    if math.prod(block) > 1024 or block[2] > 64 or max(grid[1:]) > 65535:
        raise KernelFault(f"{name}: invalid grid {grid} or block {block}")
    machine.kernels[name] += 1
    if machine.interpret:
        machine.traces.append(ptx.launch(source, name, grid, block, shared, slots, arrays))
        return
    entry = build.load(source, machine.watch)[f"emulator_entry_{name}"]
    sizes = (ctypes.c_uint * 6)(*grid, *block)
    seed = machine.kernels.total() * 0x9E3779B97F4A7C15 % 2**64
    limit = machine.shared_memory if shared else DEFAULT_SHARED
    run = build.scheduler().emulator_launch
    with watching(arrays if machine.watch else []):
        failure = run(entry, sizes, shared, limit, slots, len(slots) // 8, seed)
    if failure:
        raise KernelFault(f"{name}: {failure.decode()}")
    if not all(allocation_of(array).margins_intact() for array in arrays):
        raise KernelFault(f"{name}: write outside a buffer")
