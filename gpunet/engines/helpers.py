"""Helper processes, which stand in for a team's threads on Linux.

A helper is a fresh interpreter, never a fork of a program whose other threads we do not know. It
talks over one socket and ends when that closes, so it cannot outlive its parent. Buffers lie in
anonymous memory files, which leave nothing behind either.
"""

import atexit
import itertools
import math
import mmap
import os
import pickle
import select
import socket
import struct
import subprocess
import sys
import time
import weakref
from contextlib import suppress
from threading import Lock

import numpy as np

from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.backend.numpy.numpy_plan import CACHE_LINE
from gpunet.engines.task import Shared, Task, Work, perform
from gpunet.errors import WorkerError

_WORTH_STARTING = 0.05
"""Seconds of threaded work after which there is likely to be more."""

_SPIN = 0.001
"""Seconds to poll before sleeping. Waking from sleep would cost a tenth of a step."""

_ORDER = struct.Struct("qq")
"""An arena's number, and a count of samples; a count of 0 means: forget that arena."""

_START = "import sys; sys.path[:] = sys.argv[1:]; from gpunet.engines.helpers import serve; serve()"


class Arena:
    """A memory file that holds a pickled task, and then its shared buffers."""

    _numbers = itertools.count()

    def __init__(self, task: Task, workers: int) -> None:
        self.number, self.workers = next(self._numbers), workers
        self.file = os.memfd_create("gpunet")
        weakref.finalize(self, _release, self.file, self.number)
        size = os.write(self.file, pickle.dumps((task, workers)))
        os.ftruncate(self.file, _aligned(size) + _layout(task)[1])
        self.shared = _attach(self.file, task)


class Line:
    """One end of the socket between a parent and a helper."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def has_news(self) -> bool:
        return bool(self._poller.poll(0))

    def spin(self) -> None:
        deadline = time.perf_counter() + _SPIN
        while not self._poller.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()

    def signal(self) -> None:
        self.socket.send(b".", socket.MSG_NOSIGNAL)

    def wait(self) -> None:
        self.spin()
        if not self.socket.recv(1):
            raise ConnectionError


class Helper:
    """The parent's handle on one process."""

    def __init__(self, worker: int) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "GPUNET_WORKER": str(worker)},
                process_group=0,  # Ctrl-C is the parent's business
            )
        self.line = Line(ours)
        self._up = False
        self._known: set[int] = set()

    def is_up(self) -> bool:
        """One that failed to start never is, and the threads carry on."""
        if not self._up and self.line.has_news():
            self._up = bool(self.line.socket.recv(1))
        return self._up

    def order(self, arena: Arena, count: int) -> None:
        files = [] if arena.number in self._known else [arena.file]
        self._known.add(arena.number)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", file)) for file in files]
        self.line.socket.sendmsg([_ORDER.pack(arena.number, count)], rights, socket.MSG_NOSIGNAL)

    def forget(self, number: int) -> None:
        if number in self._known:
            self._known.remove(number)
            self.line.socket.send(_ORDER.pack(number, 0), socket.MSG_NOSIGNAL)

    def stop(self) -> None:
        self.line.socket.close()
        self._process.kill()
        self._process.wait()


class Helpers:
    """This process's helpers. They serve one team at a time; any other keeps to threads."""

    possible = hasattr(os, "memfd_create") and not getattr(sys, "frozen", False)

    def __init__(self) -> None:
        self.crew: list[Helper] = []
        self.released: list[int] = []
        self._busy = Lock()
        self._threaded = 0.0

    def missed(self, seconds: float, wanted: int) -> None:
        """Note that threads did some work which `wanted` helpers could have joined."""
        self._threaded += seconds
        if self._threaded >= _WORTH_STARTING and self._busy.acquire(blocking=False):
            try:
                with suppress(OSError):
                    while len(self.crew) < wanted:
                        self.crew.append(Helper(len(self.crew) + 1))
            finally:
                self._busy.release()

    def run(self, arena: Arena, own: Work, count: int) -> bool:
        """Do `own` while the helpers do the rest. False, with nothing done, if they cannot."""
        if not self._busy.acquire(blocking=False):
            return False
        crew, begun = self.crew[: arena.workers - 1], False
        try:
            if len(crew) < arena.workers - 1 or not all(helper.is_up() for helper in crew):
                return False
            self._send_orders(crew, arena, count)
            begun = True
            perform(own, count, lambda: _meet(crew))
            for helper in crew:
                helper.line.wait()
        except ConnectionError:
            self.stop()
            if begun:
                raise WorkerError(
                    "A worker process died. The machine may be out of memory."
                ) from None
        except BaseException:
            self.stop()  # they are in the middle of a step that will never end
            raise
        finally:
            self._busy.release()
        return begun

    def stop(self) -> None:
        while self.crew:
            self.crew.pop().stop()

    def disown(self) -> None:
        """In a forked child: the helpers stay the parent's."""
        for helper in self.crew:
            helper.line.socket.close()
        self.crew, self._busy = [], Lock()

    def _send_orders(self, crew: list[Helper], arena: Arena, count: int) -> None:
        while self.released:
            number = self.released.pop()
            for helper in self.crew:
                helper.forget(number)
        for helper in crew:
            helper.order(arena, count)


helpers = Helpers()
if helpers.possible:
    atexit.register(helpers.stop)
    os.register_at_fork(after_in_child=helpers.disown)


def serve() -> None:
    """A helper's whole life."""
    line, backend = Line(socket.socket(fileno=0)), CpuBackend(threads=1)
    works: dict[int, Work] = {}

    def meet() -> None:
        line.signal()
        line.wait()

    with backend.active():
        line.signal()
        while True:
            line.spin()
            order, files, _, _ = socket.recv_fds(line.socket, _ORDER.size, 1)
            if not order:
                return
            number, count = _ORDER.unpack(order)
            for file in files:
                with mmap.mmap(file, 0) as memory:
                    task, workers = pickle.load(memory)
                worker = int(os.environ["GPUNET_WORKER"])
                works[number] = task.prepare(backend, _attach(file, task), worker, workers)
                os.close(file)
            if count:
                perform(works[number], count, meet)
                line.signal()
            else:
                del works[number]


def _meet(crew: list[Helper]) -> None:
    for helper in crew:
        helper.line.wait()
    for helper in crew:
        helper.line.signal()


def _release(file: int, number: int) -> None:
    os.close(file)
    helpers.released.append(number)


def _aligned(size: int) -> int:
    return size + -size % CACHE_LINE


def _layout(task: Task) -> tuple[dict[str, int], int]:
    """Where each buffer starts, and where the last one ends."""
    starts, end = {}, 0
    for name, (shape, kind) in task.buffers().items():
        starts[name] = end
        end += _aligned(math.prod(shape) * np.dtype(kind).itemsize)
    return starts, end


def _attach(file: int, task: Task) -> Shared:
    memory, (starts, size) = mmap.mmap(file, 0), _layout(task)
    return {
        name: np.ndarray(shape, kind, memory, len(memory) - size + starts[name])
        for name, (shape, kind) in task.buffers().items()
    }
