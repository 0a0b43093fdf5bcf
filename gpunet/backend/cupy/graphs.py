"""CUDA graphs: launches that never change cost the host one call, however many they are."""

import warnings
from collections.abc import Callable
from typing import Any

from gpunet.backend.cupy.driver import summary
from gpunet.backend.locks import ForkSafeLock

CAPTURE = ForkSafeLock()
"""While any thread captures, a wait for the whole GPU fails, and spoils the capture too."""


class Replay:
    """Launches that run one by one the first time, and as one graph from the second time on.

    The first run compiles them and loads their libraries, which cannot be captured. A graph holds
    addresses and nothing else, so `calls` must keep all their arrays and allocate none.
    """

    def __init__(self, xp: Any) -> None:
        self.calls: list[Callable[[], object]] = []
        self._xp, self._has_run = xp, False
        self._graph: Any = None

    def __call__(self) -> None:
        if self._graph is None and self._has_run:
            self._graph = self._capture()
        if self._graph:
            self._graph.launch()
        else:
            self._one_by_one()
        self._has_run = True

    def _one_by_one(self) -> None:
        for call in self.calls:
            call()

    def _capture(self) -> Any:
        """A graph for any stream, or False: a caller's other threads may spoil the capture."""
        _ = self._xp.cuda.Device().cublas_handle  # This thread's may have to be made first.
        with CAPTURE, self._xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()  # which the default stream cannot
            try:
                try:
                    self._one_by_one()
                finally:
                    graph = stream.end_capture()
            except Exception as error:
                failure = summary(error)
            else:
                return graph
        self._xp.cuda.get_current_stream().synchronize()  # which raises if the GPU has failed
        message = f"Kernels are launched one by one, which is slower: no CUDA graph ({failure})."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
