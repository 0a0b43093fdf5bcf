"""The stand-in for `nvmath.bindings.cublas`: addresses in, and matrices column by column."""

import ctypes
from types import SimpleNamespace

import numpy as np

from . import streams
from .machine import KernelFault, bytes_at

__all__ = ["set_stream", "set_workspace", "sgemm", "sgemm_strided_batched"]

_handle = SimpleNamespace(stream=0, workspace=None)


class cuBLASError(Exception):
    pass


def set_stream(handle, stream_id):
    _handle.stream, _handle.workspace = stream_id, None


def set_workspace(handle, workspace, workspace_size_in_bytes):
    if workspace % 256:
        raise cuBLASError("INVALID_VALUE: the workspace is not aligned")
    _handle.workspace = workspace, workspace_size_in_bytes


def sgemm(handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    sizes = transa, transb, m, n, k
    sgemm_strided_batched(handle, *sizes, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1)


def sgemm_strided_batched(
    handle, transa, transb, m, n, k, alpha, a, lda, stride_a, b, ldb, stride_b, beta, c, ldc,
    stride_c, batch_count,
):  # fmt: skip
    stream = streams.named(_handle.stream)
    if streams.capturing(stream) and not _handle.workspace:
        raise KernelFault("cuBLAS would allocate its workspace inside the graph")
    alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, beta))
    layouts = [
        (a, lda, stride_a, *((k, m) if transa else (m, k))),
        (b, ldb, stride_b, *((n, k) if transb else (k, n))),
        (c, ldc, stride_c, m, n),
    ]

    def matrices(address, leading, stride, rows, columns):
        if leading < rows:
            raise cuBLASError("INVALID_VALUE: a leading dimension is too small")
        span = (batch_count - 1) * stride + (columns - 1) * leading + rows
        floats = bytes_at(address, 4 * span).view(np.float32)
        steps = 4 * stride, 4, 4 * leading
        return np.lib.stride_tricks.as_strided(floats, (batch_count, rows, columns), steps)

    def work():
        left, right, out = (matrices(*layout) for layout in layouts)
        with np.errstate(all="ignore"):
            product = alpha * (left.mT if transa else left) @ (right.mT if transb else right)
            out[...] = product + beta * out if beta else product

    workspace = [bytes_at(*_handle.workspace)] if _handle.workspace else []
    streams.enqueue(work, [*(matrices(*layout) for layout in layouts), *workspace], stream)
