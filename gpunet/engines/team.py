"""Workers that run one task in step, on shared buffers.

They begin as threads, since NumPy releases the interpreter lock while it computes. A pass is over
a hundred short calls, though, and threads lose a third of their time queueing for the lock in
between. So on Linux, once there has been enough work to pay for it, helper processes are started
and take the other threads' places as soon as they are up. A worker's results are the same either
way, which is why timing may decide this.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from threading import Barrier, BrokenBarrierError, Thread

from gpunet.backend.base import Backend
from gpunet.engines.helpers import Arena, helpers
from gpunet.engines.task import Meet, Task, Work, perform


class Team:
    def __init__(self, task: Task, backend: Backend, workers: int) -> None:
        self.workers = workers
        self._arena: Arena | None = None
        if workers > 1 and task.portable and helpers.possible:
            with suppress(OSError):  # out of file handles, say: threads need none
                self._arena = Arena(task, workers)
        if self._arena:
            self.shared = self._arena.shared
        else:
            zeros = backend.plan().zeros
            self.shared = {
                name: zeros(*shape, dtype=kind) for name, (shape, kind) in task.buffers().items()
            }
        shared = self.shared
        self._work: Callable[[int], Work] = cache(
            lambda n: task.prepare(backend, shared, n, workers)
        )

    def run(self, count: int) -> None:
        """Have every worker do its part of `count` samples."""
        if self.workers == 1:
            return perform(self._work(0), count, _alone)
        if self._arena and helpers.run(self._arena, self._work(0), count):
            return None
        started = time.perf_counter()
        _in_threads([self._work(n) for n in range(self.workers)], count)
        if self._arena:
            helpers.missed(time.perf_counter() - started, self.workers - 1)


def _alone() -> None:
    pass


def _in_threads(works: list[Work], count: int) -> None:
    """The caller's thread does the first. The first failure, Ctrl-C included, stops them all."""
    barrier = Barrier(len(works))
    failures: list[BaseException] = []
    meet: Meet = barrier.wait

    def guarded(work: Work) -> None:
        try:
            perform(work, count, meet)
        except BrokenBarrierError:
            pass
        except BaseException as failure:
            failures.append(failure)
            barrier.abort()

    threads = [Thread(target=guarded, args=(work,), daemon=True) for work in works[1:]]
    try:
        for thread in threads:
            thread.start()
        guarded(works[0])
        for thread in threads:
            thread.join()
    except BaseException:
        barrier.abort()
        for thread in filter(Thread.is_alive, threads):
            thread.join()  # or it would still write to the buffers during the next call
        raise
    if failures:
        raise failures[0]
