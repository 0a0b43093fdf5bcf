"""Calls from machine code back into Python, for a user's own layer."""

import ctypes
from collections.abc import Generator, Sequence
from contextvars import Context, copy_context
from functools import lru_cache

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.numpy import blas
from gpunet.backend.tensor import Tensor

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Callbacks:
    """Serves the "call" nodes of one graph, on each worker's own thread.

    A failure cannot pass through machine code. Later calls are skipped instead, and leaving this
    context raises it.
    """

    def __init__(self, nodes: Sequence[Tensor], workers: int) -> None:
        self._nodes, self._failures = nodes, list[BaseException]()
        self._context, self._views = Context(), lru_cache(4096)(self._view)
        servers = [self._serve() for _ in range(workers)]
        for server in servers:
            next(server)
        self._functions = (_CALLBACK * workers)(*(_CALLBACK(server.send) for server in servers))
        self.address = ctypes.addressof(self._functions)

    def __enter__(self) -> None:
        with np.errstate(all="ignore"):  # divergence shows in the loss
            self._context = copy_context()
        blas.one_thread.__enter__()

    def __exit__(self, *failure: object) -> None:
        blas.one_thread.__exit__()
        failures, self._failures = self._failures, []
        if failures:
            raise failures[0]

    def _serve(self) -> Generator[None, int, None]:
        """A generator, because it resumes inside its `try`. A Ctrl-C that came during machine
        code is raised on a function's first line, where ctypes would print it and go on."""
        while True:
            try:
                while True:
                    request = yield
                    if not self._failures:
                        self._call(request)
            except GeneratorExit:
                return
            except BaseException as failure:
                self._failures.append(failure)

    def _call(self, request: int) -> None:
        node = self._nodes[ctypes.c_int64.from_address(request).value]
        addresses = (ctypes.c_int64 * (1 + len(node.operands))).from_address(request + 8)
        operands = (
            self._views(at, x.shape) for at, x in zip(addresses[1:], node.operands, strict=True)
        )
        self._context.copy().run(
            node.detail, self._views(addresses[0], node.shape, True), *operands
        )

    @staticmethod
    def _view(address: int, shape: tuple[int, ...], writeable: bool = False) -> Array:
        values = (ctypes.c_float * int(np.prod(shape))).from_address(address)
        view = np.asarray(values).reshape(shape)
        view.flags.writeable = writeable
        return view
