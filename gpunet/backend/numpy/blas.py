"""Holds NumPy's BLAS to one thread, or the order of its sums would follow the number of cores."""

from functools import cache
from typing import Any

from gpunet.backend.locks import ForkSafeLock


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
        self._lock = ForkSafeLock()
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
