"""A `Loop` as LLVM IR: the code around the kernels, which makes many steps one call."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial
from itertools import accumulate
from typing import TypedDict

from gpunet.backend.llvm import pool
from gpunet.backend.llvm.emit import emit
from gpunet.backend.llvm.ir import Function, Int, Module, Value
from gpunet.backend.llvm.kernels import ITEM_BYTES, Buffer, Call
from gpunet.backend.llvm.loop import ORDER, Loop, Role
from gpunet.backend.llvm.phases import Phase, aligned, allocate, phases
from gpunet.backend.llvm.target import Target

TASK_CYCLES = 3000
"""Less work than this does not pay for handing it to another core."""

WORKER_CYCLES = 20_000
"""The same for a round, which is worth a worker for each so many."""

_BALANCED_CYCLES = 400_000
"""From here on a phase has several tasks a worker, so that a slow worker can be relieved."""

_LONG_CYCLES = 3_000_000
"""A shorter micro-batch that is left over is not worth moving its activations between cores."""

SLACK = 4
"""Bytes after a micro-batch's rows, because a gather reads bytes four at a time."""

_ARRAY_DATA = object.__basicsize__
"""Where a NumPy array holds the address of its values: PyArray_DATA, which its ABI fixes."""


class Slot(IntEnum):
    """The 64-bit words through which a program gets all its addresses and sizes."""

    COUNT = pool.RESERVED
    """Of all samples."""
    BATCH = auto()
    ROUND_LENGTH = auto()
    """In samples."""
    FIRST_ROUND = auto()
    STOP_ROUND = auto()
    SCRATCH = auto()
    """Each worker's memory in turn."""
    KEPT = auto()
    CALLBACKS = auto()
    """For each worker, the function that takes a call's number and addresses."""
    STEP = auto()
    """This and the next three say where the program is."""
    START = auto()
    STOP = auto()
    MICRO_BATCH = auto()
    """The one that the workers are sharing; or, while each takes its own, how many there are."""
    ARRAYS = auto()
    """From here on, the NumPy array objects of `Loop.given`."""


class Needs(TypedDict):
    scratch: int
    """Bytes for each worker."""
    kept: int
    """Bytes for what the micro-batches keep, and for the round's own work."""
    constants: list[int]
    """Where among those bytes each of the loop's constants goes."""
    micro_batch_cycles: int
    round_cycles: int


def source(loop: Loop, target: Target) -> tuple[Module, Needs]:
    """The IR of the function `entry(slots)`."""
    driver = _Driver(loop, target)
    return driver.module, driver.needs


@dataclass(frozen=True)
class _Frame:
    """A function that has the slots."""

    f: Function

    def word(self, slot: int) -> Value:
        return self.f.offset(self.f.parameters[0], int(slot), "i64")

    def get(self, slot: int, kind: str = "i64") -> Value:
        return self.f.load(kind, self.word(slot))


class _Driver:
    def __init__(self, loop: Loop, target: Target) -> None:
        self.module, self._loop, self._target = Module(), loop, target
        self._rows, rows_end = self._lay_out(Role.DRAWN, Role.LISTED, Role.WRITTEN, Role.SHARE)
        self._kept, kept_end = self._lay_out(Role.KEPT)
        sizes = (aligned(node.size * ITEM_BYTES[node.dtype] + SLACK) for node in loop.constants)
        *constants, kept_end = accumulate(sizes, initial=kept_end)
        self._constants = {
            id(x.detail): at for x, at in zip(loop.constants, constants, strict=True)
        }
        self.stages = [phases(groups, target) for groups in loop.stages]
        self._private, self._scratch = allocate(self.stages[0], rows_end)
        self._common, kept_end = allocate([*self.stages[1], *self.stages[2]], kept_end)
        cycles = [sum(phase.cycles for phase in stage) for stage in self.stages]
        self.needs = Needs(
            scratch=self._scratch,
            kept=kept_end,
            constants=constants,
            micro_batch_cycles=cycles[0],
            round_cycles=sum(cycles[1:]),
        )
        self._functions = {
            id(phase): self._phase(phase) for stage in self.stages for phase in stage
        }
        self._fetch, self._deliver = self._fetch_rows(), self._deliver_rows()
        self._entry()

    def _lay_out(self, *roles: Role) -> tuple[dict[str, int], int]:
        offsets, end = {}, 0
        for name in self._named(*roles):
            copies = self._loop.micro_batches if self._loop.roles[name] is Role.KEPT else 1
            offsets[name], end = end, end + aligned(copies * self._bytes(name) + SLACK)
        return offsets, end

    def _named(self, *roles: Role) -> Iterator[str]:
        return (name for name in self._loop.arguments if self._loop.roles.get(name) in roles)

    def _bytes(self, name: str) -> int:
        """Of an argument with a role, as one micro-batch or one batch sees it."""
        node = self._loop.arguments[name][0]
        return node.size * ITEM_BYTES[node.dtype]

    def _frame(self, integers: int) -> _Frame:
        return _Frame(Function(self.module, "ptr", *["i64"] * integers))

    def _array(self, frame: _Frame, name: str) -> Value:
        array = frame.get(Slot.ARRAYS + self._loop.given.index(name), "ptr")
        return frame.f.load("ptr", frame.f.offset(array, _ARRAY_DATA))

    def _own(self, frame: _Frame, worker: Value, offset: int) -> Value:
        return frame.f.offset(frame.get(Slot.SCRATCH, "ptr"), worker * self._scratch + offset)

    def _address(self, frame: _Frame, buffer: Buffer, worker: Value, micro_batch: Value) -> Value:
        f, name = frame.f, buffer.name
        if id(buffer.values) in self._constants:
            return f.offset(frame.get(Slot.KEPT, "ptr"), self._constants[id(buffer.values)])
        if buffer.values is not None:  # a table
            return self.module.constant(buffer.values.tobytes())
        if buffer in self._common:
            return f.offset(frame.get(Slot.KEPT, "ptr"), self._common[buffer])
        if name is None or name in self._rows:
            return self._own(frame, worker, self._rows[name] if name else self._private[buffer])
        if name in self._kept:
            return f.offset(
                frame.get(Slot.KEPT, "ptr"), micro_batch * self._bytes(name) + self._kept[name]
            )
        if self._loop.roles.get(name) is Role.STEP:
            return f.offset(self._array(frame, name), frame.get(Slot.STEP) * self._bytes(name))
        return f.offset(self._array(frame, name), buffer.start * ITEM_BYTES[buffer.dtype])

    def _phase(self, phase: Phase) -> Value:
        """(slots, task, tasks, worker, owner, micro-batch), in the scratch memory of `owner`."""
        frame = self._frame(5)
        f, (_, task, tasks, worker, owner, micro_batch) = frame.f, frame.f.parameters
        address = partial(self._address, frame, worker=owner, micro_batch=micro_batch)
        for step in phase.steps:
            if isinstance(step, Call):
                with f.when(task.equals(0)):
                    _call_back(
                        frame, worker, [step.number, *map(address, step.writes + step.reads)]
                    )
            else:
                kernel, buffers = emit(self.module, step, self._target.lanes)
                f.call(kernel, task, tasks, *map(address, buffers))
        return self.module.define(f)

    def _fetch_rows(self) -> Value:
        """(slots, worker, micro-batch): its samples, into the worker's memory."""
        frame = self._frame(2)
        f, (_, worker, micro_batch), samples = frame.f, frame.f.parameters, self._loop.samples
        first, stop = frame.get(Slot.STEP) * frame.get(Slot.BATCH), frame.get(Slot.STOP)
        start, one = frame.get(Slot.START) + micro_batch * samples, Value("float", "1.0")
        share = f.pure(
            "float", "fdiv {}, {.name}", one, f.pure("float", "sitofp {} to float", stop - first)
        )
        for n in f.loop(0, samples):
            listed = f.select(real := start + n < stop, start + n, first)
            for name in self._named(Role.DRAWN, Role.LISTED):
                row, size = listed, self._bytes(name) // samples
                if self._loop.roles[name] is Role.DRAWN:
                    row = f.load("i32", f.offset(self._array(frame, ORDER), listed, "i32"))
                    row = f.pure("i64", "sext {} to i64", row)
                own = f.offset(self._own(frame, worker, self._rows[name]), n * size)
                _copy(f, own, f.offset(self._array(frame, name), row * size), size)
            for name in self._named(Role.SHARE):
                own = f.offset(self._own(frame, worker, self._rows[name]), n, "float")
                f.store(f.select(real, share, Value("float", "0.0")), own)
        return self.module.define(f)

    def _deliver_rows(self) -> Value:
        """The same, for its results."""
        frame = self._frame(2)
        f, (_, worker, micro_batch), samples = frame.f, frame.f.parameters, self._loop.samples
        start = frame.get(Slot.START) + micro_batch * samples
        with f.when((real := f.least(frame.get(Slot.STOP) - start, samples)) > 0):
            for name in self._named(Role.WRITTEN):
                size, own = self._bytes(name) // samples, self._own(frame, worker, self._rows[name])
                _copy(f, f.offset(self._array(frame, name), start * size), own, real * size)
        return self.module.define(f)

    def _micro_batches(self, frame: _Frame) -> Value:
        """How many the present round has."""
        left = frame.f.least(
            frame.get(Slot.STOP) - frame.get(Slot.START), frame.get(Slot.ROUND_LENGTH)
        )
        samples = frame.get(Slot.ROUND_LENGTH) if self._loop.micro_batches else left
        return (samples + (self._loop.samples - 1)) // self._loop.samples

    def _side_by_side(self) -> Value:
        """A phase of the pool in which a task is some whole micro-batches."""
        frame = self._frame(3)
        f, (slots, task, tasks, worker) = frame.f, frame.f.parameters
        count = frame.get(Slot.MICRO_BATCH)
        for micro_batch in f.loop(task * count // tasks, (task + 1) * count // tasks):
            f.call(self._fetch, slots, worker, micro_batch)
            for phase in self.stages[0]:
                f.call(self._functions[id(phase)], slots, 0, 1, worker, worker, micro_batch)
            f.call(self._deliver, slots, worker, micro_batch)
        return self.module.define(f)

    def _together(self, frame: _Frame, stage: list[Phase], micro_batch: Int) -> None:
        """One stage, in the leader's memory, with each large phase shared among the workers."""
        f, slots = frame.f, frame.f.parameters[0]
        for phase in stage:
            function, most = self._functions[id(phase)], phase.shared_cycles // TASK_CYCLES
            if most < 2:
                f.call(function, slots, 0, 1, 0, 0, micro_batch)
                continue
            shared = self._frame(3)
            which = 0 if micro_batch == 0 else shared.get(Slot.MICRO_BATCH)
            shared.f.call(function, *shared.f.parameters, 0, which)
            tasks = frame.get(pool.WORKERS) * (4 if phase.cycles > _BALANCED_CYCLES else 1)
            self._parallel(frame, self.module.define(shared.f), f.least(tasks, most))

    def _parallel(self, frame: _Frame, phase: Value, tasks: Value) -> None:
        f = frame.f
        f.call(
            frame.get(pool.PARALLEL, "ptr"), f.parameters[0], phase, f.least(tasks, pool.MOST_TASKS)
        )

    def _entry(self) -> None:
        frame = self._frame(0)
        f, batch, length = frame.f, frame.get(Slot.BATCH), frame.get(Slot.ROUND_LENGTH)
        rounds = (batch + length - 1) // length
        for number in f.loop(frame.get(Slot.FIRST_ROUND), frame.get(Slot.STOP_ROUND)):
            assert isinstance(number, Value)
            step = number // rounds
            start = step * batch + number % rounds * length
            stop = f.least((step + 1) * batch, frame.get(Slot.COUNT))
            for slot, value in ((Slot.STEP, step), (Slot.START, start), (Slot.STOP, stop)):
                f.store(value, frame.word(slot))
            with f.when(start < stop):
                self._round(frame)
                with f.when(start + length > stop - 1):
                    self._together(frame, self.stages[2], 0)
        self.module.define(f, "entry")

    def _round(self, frame: _Frame) -> None:
        """Micro-batches that are left over, too few for the workers, are shared one by one."""
        f, slots, count = frame.f, frame.f.parameters[0], self._micro_batches(frame)
        cycles = self.needs["micro_batch_cycles"]
        shortest = sum(p.cycles / max(1, p.shared_cycles // TASK_CYCLES) for p in self.stages[0])
        together = f.least(frame.get(pool.WORKERS), max(1, int(cycles / (shortest + 1))))
        left = count % frame.get(pool.WORKERS) if cycles > _LONG_CYCLES else count
        apart = count - f.select(left * 2 > together, 0, left)
        with f.when(apart > 0):
            f.store(apart, frame.word(Slot.MICRO_BATCH))
            tasks = f.least(apart * cycles // WORKER_CYCLES + 1, apart)
            self._parallel(frame, self._side_by_side(), tasks)
        for micro_batch in f.loop(apart, count):
            f.store(micro_batch, frame.word(Slot.MICRO_BATCH))
            f.call(self._fetch, slots, 0, micro_batch)
            self._together(frame, self.stages[0], micro_batch)
            f.call(self._deliver, slots, 0, micro_batch)
        self._together(frame, self.stages[1], 0)


def _call_back(frame: _Frame, worker: Value, words: list[Int]) -> None:
    f, request = frame.f, frame.f.variable(f"[{len(words)} x i64]")
    for n, word in enumerate(words):
        f.store(word, f.offset(request, n, "i64"))
    f.call(f.load("ptr", f.offset(frame.get(Slot.CALLBACKS, "ptr"), worker, "ptr")), request)


def _copy(f: Function, to: Value, source: Value, size: Int) -> None:
    operands = to, source, size, Value("i1", "false")
    f.do(f.intrinsic("void", "memcpy.p0.p0.i64", *operands), *operands)
