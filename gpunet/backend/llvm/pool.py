"""The process's worker pool: threads that wait, in machine code, for tasks to take.

The thread that calls a program leads. It announces each phase as a number of tasks, and then
everyone claims tasks, each starting at a place of its own so that data stays in the same core's
cache from step to step. A phase ends when its tasks are done, not when all workers have arrived.
So a worker that is asleep or has lost its core to another program holds nobody up, and a leader
that finds the pool taken simply does all tasks itself.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Lock, Thread

from gpunet.backend.llvm import jit
from gpunet.backend.llvm.ir import Function, Int, Module, Value
from gpunet.backend.llvm.target import Target, host
from gpunet.backend.locks import ForkSafeLock

ENTRY, WANTED, PARALLEL, WORKERS, RESERVED = range(5)
"""A program's first slots. It gives its function entry(slots), and how many workers it wants. It
gets parallel(slots, phase, tasks), which calls each phase(slots, task, tasks, worker), and how many
workers that has."""

MOST_WORKERS, MOST_TASKS = 255, 1023

_LINE = 16
"""Words that two cores should not both write to: processors fetch cache lines in pairs."""
_TICKET, _PHASE, _SLOTS = range(3)
"""The ticket is a phase's serial number, and below it its numbers of workers and of tasks."""
_DONE, _LEADING, _YIELD, _CLAIMS = (n * _LINE for n in range(1, 5))
_RANGE = 1024

_EAGER_SPINS, _SPINS_PER_YIELD, _IDLE_SPINS = 256, 16, 8192
"""A waiting worker offers its core after some microseconds, and sleeps after some hundreds."""

_FLUSH_DENORMALS = 0x8040
"""Many x86 cores take a hundred cycles for each, and a dead unit's momentum decays into them."""


class Pool:
    def __init__(self) -> None:
        self._code = jit.load(b"pool", host(), lambda: (source(host()), None))
        function, pointer = ctypes.CFUNCTYPE, ctypes.c_void_p
        self._lead = function(None, pointer)(self._code.address("lead"))
        self._serve = function(None, ctypes.c_int64)(self._code.address("serve"))
        self._reset = function(None, pointer)(self._code.address("reset"))
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def run(self, slots: ctypes.c_void_p, workers: int) -> None:
        """Call the program whose slots lie at this address, without the interpreter lock."""
        if workers > 1:
            if len(self._gates) < workers - 1:
                self._start(workers)
            for gate in self._gates[: workers - 1]:
                if gate.locked():
                    try:  # noqa: SIM105, which would take a microsecond
                        gate.release()
                    except RuntimeError:  # another leader has just opened it
                        pass
        self._lead(slots)

    def _start(self, workers: int) -> None:
        with self._starting, suppress(RuntimeError):  # no more threads: the others do the work
            for worker in range(len(self._gates) + 1, workers):
                self._gates.append(gate := Lock())
                Thread(target=self._work, args=(gate, worker), name="gpunet", daemon=True).start()

    def _work(self, gate: Lock, worker: int) -> None:
        while gate.acquire():
            self._serve(worker)

    def _start_afresh(self) -> None:
        self._gates: list[Lock] = []
        self._starting = Lock()
        if sys.platform == "win32":
            self._reset(ctypes.windll.kernel32.SwitchToThread)
        else:
            self._reset(ctypes.CDLL(None).sched_yield)


_pools: list[Pool] = []
_making = ForkSafeLock()


def pool() -> Pool:
    """There must never be a second: it would share the first one's words."""
    with _making:
        if not _pools:
            _pools.append(Pool())
        return _pools[0]


def source(target: Target) -> Module:
    return _Source(target).module


class _Source:
    def __init__(self, target: Target) -> None:
        self.module, self._target = Module(), target
        words = _CLAIMS + _LINE * MOST_TASKS
        self.module.variable("pool", 8 * words)
        self._claim = self._define_claim()
        self._define_lead(self._define_parallel())
        self._define_serve()
        self._define_reset()

    def _define_reset(self) -> None:
        """A forked child must not take up the phase that its parent was in."""
        f = Function(self.module, "ptr")
        f.store(f.parameters[0], _word(f, _YIELD))
        f.store(_next_ticket(f, 0, 0), _word(f, _TICKET))
        f.store(0, _word(f, _LEADING))
        self.module.define(f, "reset")

    def _define_claim(self) -> Value:
        """Take tasks upwards from the worker's own place, then downwards, until one is taken.

        A task is claimed by raising its word to the ticket, so an old ticket claims nothing.
        """
        f = Function(self.module, "i64", "i64")
        ticket, worker = f.parameters
        tasks, workers, done = ticket % _RANGE, ticket // _RANGE % _RANGE, _Counter(f)
        with f.when(worker < workers):
            home = worker * tasks // workers
            for first, step in ((home, 1), (home + tasks - 1, tasks - 1)):
                turn = _Counter(f)
                with f.repeat() as end:
                    task = (first + turn.next() * step) % tasks
                    word = _word(f, task * _LINE + _CLAIMS)
                    f.leave(end, (last := _acquire(f, word)) > ticket - 1)
                    swap = f.do(
                        "cmpxchg {}, {}, {} acq_rel acquire", word, last, ticket, kind="{i64, i1}"
                    )
                    f.leave(end, f.do("extractvalue {}, 0", swap, kind="i64") > last)
                    phase, slots = (f.load("ptr", _word(f, n)) for n in (_PHASE, _SLOTS))
                    f.call(phase, slots, task, tasks, worker)
                    done.next()
            with f.when(done.value > 0):
                f.do("atomicrmw add {}, {} release", _word(f, _DONE), done.value, kind="i64")
        return self.module.define(f)

    def _define_parallel(self) -> Value:
        f = Function(self.module, "ptr", "ptr", "i64")
        slots, phase, tasks = f.parameters
        workers = f.least(f.load("i64", f.offset(slots, WORKERS, "i64")), tasks)
        with f.when(workers < 2):
            f.call(phase, slots, 0, 1, 0)
        with f.when(workers > 1):
            for value, word in ((phase, _PHASE), (slots, _SLOTS), (0, _DONE)):
                f.store(value, _word(f, word))
            ticket = _next_ticket(f, workers, tasks)
            _release(f, ticket, _word(f, _TICKET))
            f.call(self._claim, ticket, 0)
            spins = _Counter(f)
            with f.repeat() as end:
                f.leave(end, _acquire(f, _word(f, _DONE)).equals(tasks))
                self._wait(f, spins.next())
        return self.module.define(f)

    def _define_lead(self, parallel: Value) -> None:
        f = Function(self.module, "ptr")
        (slots,), leading = f.parameters, _word(f, _LEADING)
        entry, own, workers = (f.offset(slots, n, "i64") for n in (ENTRY, PARALLEL, WORKERS))
        f.store(parallel, own)
        f.store(1, workers)
        with f.when((wanted := f.load("i64", f.offset(slots, WANTED, "i64"))) > 1):
            swap = f.do("cmpxchg {}, {}, {} acq_rel acquire", leading, 0, wanted, kind="{i64, i1}")
            f.store(f.select(f.do("extractvalue {}, 1", swap, kind="i1"), wanted, 1), workers)
        with self._without_denormals(f):
            f.call(f.load("ptr", entry), slots)
        with f.when(f.load("i64", workers) > 1):
            _release(f, 0, leading)
        self.module.define(f, "lead")

    def _define_serve(self) -> None:
        """Returns once no leader has wanted this worker for a while."""
        f = Function(self.module, "i64")
        (worker,), seen, spins = f.parameters, _Counter(f), _Counter(f)
        with self._without_denormals(f), f.repeat() as end:
            with f.when((ticket := _acquire(f, _word(f, _TICKET))) > seen.value):
                seen.set(ticket)
                f.call(self._claim, ticket, worker)
                spins.set(f.select(worker < ticket // _RANGE % _RANGE, 0, spins.value))
            self._wait(f, spun := spins.next())
            with f.when(spun > _IDLE_SPINS):
                f.leave(end, _acquire(f, _word(f, _LEADING)) < worker + 1)
        self.module.define(f, "serve")

    def _wait(self, f: Function, spins: Value) -> None:
        if self._target.is_x86:
            f.do(f.intrinsic("void", "x86.sse2.pause"))
        with f.when(spins > _EAGER_SPINS), f.when((spins % _SPINS_PER_YIELD).equals(0)):
            f.call(f.load("ptr", _word(f, _YIELD)))

    @contextmanager
    def _without_denormals(self, f: Function) -> Iterator[None]:
        if not self._target.is_x86:
            yield
            return
        before, during = f.variable("i32"), f.variable("i32")
        f.do(f.intrinsic("void", "x86.sse.stmxcsr", before), before)
        f.store(f.do(f"or {{}}, {_FLUSH_DENORMALS}", f.load("i32", before), kind="i32"), during)
        f.do(f.intrinsic("void", "x86.sse.ldmxcsr", during), during)
        yield
        f.do(f.intrinsic("void", "x86.sse.ldmxcsr", before), before)


class _Counter:
    """A variable that starts at zero."""

    def __init__(self, f: Function) -> None:
        self._f, self._address = f, f.variable("i64")
        self.set(0)

    @property
    def value(self) -> Value:
        return self._f.load("i64", self._address)

    def set(self, value: Int) -> None:
        self._f.store(value, self._address)

    def next(self) -> Value:
        """Its value, before it goes up by one."""
        self.set((value := self.value) + 1)
        return value


def _next_ticket(f: Function, workers: Int, tasks: Int) -> Value:
    serial = _acquire(f, _word(f, _TICKET)) // _RANGE**2 + 1
    return (serial * _RANGE + workers) * _RANGE + tasks


def _word(f: Function, number: Int) -> Value:
    return f.offset(Value("ptr", "@pool"), number, "i64")


def _acquire(f: Function, word: Value) -> Value:
    return f.do("load atomic i64, {} acquire, align 8", word, kind="i64")


def _release(f: Function, value: Int, word: Value) -> None:
    f.do("store atomic {}, {} release, align 8", value, word)
