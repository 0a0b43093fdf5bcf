"""A lock that a forked child can take, though another of its parent's threads held it."""

import os
from threading import RLock
from weakref import WeakSet


class ForkSafeLock:
    """Reentrant. What it guards must be usable after a holder has vanished half-way."""

    def __init__(self) -> None:
        self._lock = RLock()
        _LOCKS.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *failure: object) -> None:
        self._lock.release()

    def _release_for_the_vanished(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = RLock()


def _after_fork() -> None:
    for lock in _LOCKS:
        lock._release_for_the_vanished()


_LOCKS: WeakSet[ForkSafeLock] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
