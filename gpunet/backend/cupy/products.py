"""Matrix products by cuBLAS, in a form that a CUDA graph can capture.

cuBLAS supports capture, but CuPy's `matmul` refuses it and may allocate. So this calls the library
through NVIDIA's bindings, which CuPy itself is built on.
"""

from typing import Any, NamedTuple

import numpy as np

from gpunet.backend.base import Array

WORKSPACE_BYTES = 32 << 20
"""What NVIDIA recommends for Hopper. Without one of ours, cuBLAS would allocate inside a graph."""

_ONE, _ZERO = np.ones(1, np.float32), np.zeros(1, np.float32)


class Operand(NamedTuple):
    """Matrices as cuBLAS, which counts column by column, finds their transposes."""

    transposed: bool
    address: int
    leading: int
    stride: int

    def place(self, batched: object) -> tuple[int, ...]:
        return (self.address, self.leading, self.stride)[: 3 if batched else 2]

    @classmethod
    def of(cls, x: Array) -> "Operand | None":
        """None unless the rows, or the columns, have no gaps and do not overlap."""
        *_, rows, columns = x.shape
        *between, down, across = (stride // x.itemsize for stride in x.strides)
        stride = between[0] if between else 0
        for transposed, (lines, apart), (length, step) in (
            (False, (rows, down), (columns, across)),
            (True, (columns, across), (rows, down)),
        ):
            leading = apart if lines > 1 else length
            if (step == 1 or length == 1) and leading >= length and stride >= 0:
                return cls(transposed, x.data.ptr, leading, stride)
        return None


class Product:
    """out = a @ b, for matrices or equally many of each. Each must be an `Operand`."""

    def __init__(self, xp: Any, a: Array, b: Array, out: Array, workspace: Array) -> None:
        from nvmath.bindings import cublas

        self._cuda, self._cublas, self._workspace = xp.cuda, cublas, workspace
        self._arrays = a, b, out  # From here on they are only addresses.
        first, second, result = Operand.of(b), Operand.of(a), Operand.of(out)  # out.T = b.T @ a.T
        assert first and second and result and not result.transposed
        *count, rows, columns = out.shape
        self._multiply = cublas.sgemm_strided_batched if count else cublas.sgemm
        self._arguments = (
            *(int(first.transposed), int(second.transposed), columns, rows, a.shape[-1]),
            *(_ONE.ctypes.data, *first.place(count), *second.place(count)),
            *(_ZERO.ctypes.data, *result.place(count), *count),
        )

    def __call__(self) -> None:
        handle, workspace = self._cuda.Device().cublas_handle, self._workspace
        self._cublas.set_stream(handle, self._cuda.get_current_stream().ptr)  # drops the workspace
        self._cublas.set_workspace(handle, workspace.data.ptr, workspace.nbytes)
        self._multiply(handle, *self._arguments)
