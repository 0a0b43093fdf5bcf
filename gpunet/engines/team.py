"""Host threads that work in step. NumPy releases the interpreter lock while it computes."""

from collections.abc import Callable
from threading import Barrier, BrokenBarrierError, Thread

import numpy as np

Meet = Callable[[], object]

_UFUNC_BUFFER = 512
"""NumPy copies strided operands into a buffer to get longer loops. From here up that is a loss."""


def together(workers: int, work: Callable[[int, Meet], None]) -> None:
    """Call work(worker, meet) on `workers` threads; meet() returns once all have called it.

    The caller's thread is worker 0. The first failure, Ctrl-C included, stops all and is raised.
    """
    barrier = Barrier(workers)
    failures: list[BaseException] = []

    def guarded(worker: int) -> None:
        try:
            with np.errstate(all="ignore"):  # divergence is reported once, from the loss
                np.setbufsize(_UFUNC_BUFFER)  # until the end of this block
                work(worker, barrier.wait if workers > 1 else int)
        except BrokenBarrierError:
            pass
        except BaseException as failure:
            failures.append(failure)
            barrier.abort()

    threads = [Thread(target=guarded, args=(n,), daemon=True) for n in range(1, workers)]
    for thread in threads:
        thread.start()
    guarded(0)
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
