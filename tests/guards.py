"""Memory between pages that may not be touched, so that compiled code which strays is caught."""

import ctypes
import mmap
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from gpunet.backend.llvm import program

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(values, at_end=True):
    """A copy that ends just before a forbidden page, or starts just after one."""
    page = mmap.PAGESIZE
    inner = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page, mmap.MAP_PRIVATE), np.uint8)
    for offset in (0, page + inner):
        assert _protect(memory.ctypes.data + offset, page, 0) == 0
    start = page + (inner - values.nbytes) * at_end
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@contextmanager
def guarding(at_end=True):
    """Programs get guarded copies of all their arrays, and guarded scratch memory full of NaN."""
    run = program.Program.run

    def run_on_copies(self, arrays, count, batch):
        copies = {name: guarded(array, at_end) for name, array in arrays.items()}
        run(self, copies, count, batch)
        for name, array in arrays.items():
            if array.tobytes() != copies[name].tobytes():
                array[...] = copies[name]

    def empty(size, dtype=np.float32):
        return guarded(np.full(size * np.dtype(dtype).itemsize, 255, np.uint8), at_end).view(dtype)

    with patch.object(program.Program, "run", run_on_copies), patch.object(program, "empty", empty):
        yield
