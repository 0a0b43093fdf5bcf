"""A scheduled kernel as an LLVM function of (task, tasks, *buffers)."""

from collections.abc import Iterator, Sequence
from itertools import groupby, product

from gpunet.backend.llvm.arithmetic import Arithmetic
from gpunet.backend.llvm.ir import Function, Int, Module, Value
from gpunet.backend.llvm.kernels import Access, Axis, Buffer, Expression, Index, Lookup
from gpunet.backend.llvm.tiling import Schedule
from gpunet.backend.llvm.vectors import SCALARS

Point = tuple[tuple[Axis, int], ...]
"""How far one of a tile's unrolled copies lies from the tile's corner."""

_NEUTRAL = {"sum": 0.0, "max": float("-inf")}


def emit(module: Module, schedule: Schedule, lanes: int) -> tuple[Value, list[Buffer]]:
    """The function, and the buffers that it takes. Any number of tasks gives the same bits."""
    emitter = _Emitter(module, schedule, lanes)
    return module.define(emitter.f), list(emitter.buffers)


class _Emitter:
    def __init__(self, module: Module, schedule: Schedule, lanes: int) -> None:
        self._schedule, self._kernel, self._lanes = schedule, schedule.kernel, lanes
        kernel = schedule.kernel
        lookups = [axis.limit for axis in kernel.reduced if axis.limit]
        lookups += [lookup for access in kernel.accesses for lookup in access.index.lookups]
        for lookup in lookups:
            lookups += lookup.index.lookups
        buffers = dict.fromkeys([*kernel.writes, *kernel.reads, *(each.table for each in lookups)])
        self.f = Function(module, "i64", "i64", *["ptr"] * len(buffers))
        self._task, self._tasks, *addresses = self.f.parameters
        self.buffers = dict(zip(buffers, addresses, strict=True))
        self._v, self._written = Arithmetic(self.f, lanes), set(kernel.writes)
        self._corner: dict[Axis, Int] = {}
        self._span = kernel.axes | kernel.reduced
        """How far the present tile reaches along each axis."""
        self._values: dict[tuple[Expression, Point], Value] = {}
        self._block: tuple[Value, Value] | None = None
        """Where the present block of the outermost reduction starts and stops."""
        if schedule.shared:
            self._outer_loops(schedule.order)
        else:
            with self.f.when(self._task.equals(0)):
                self._outer_loops(schedule.order)

    def _outer_loops(self, axes: Sequence[Axis]) -> None:
        if not axes:
            return self._tile()
        (axis, *inner), f = axes, self.f
        if (block := self._schedule.block) and axis in self._kernel.reduced:
            for start in f.loop(0, extent := self._kernel.reduced[axis], block):
                assert isinstance(start, Value)
                self._block = start, f.least(start + block, extent)
                self._outer_loops(inner)
        else:
            for _ in self._tiles(axis, self._kernel.axes[axis]):
                self._outer_loops(inner)
        return None

    def _tiles(self, axis: Axis, extent: int) -> Iterator[None]:
        """Loops over the whole tiles along an axis, and then goes to the part that is left."""
        f, step = self.f, self._schedule.tile.get(axis, 1) * self._step(axis)
        (full, rest), shared = divmod(extent, step), axis is self._schedule.shared
        first: Int = 0
        stop: Int = full
        if shared:
            first, end = ((self._task + n) * (full + bool(rest)) // self._tasks for n in (0, 1))
            stop = f.least(end, full)
        for turn in f.loop(first, stop):
            self._corner[axis], self._span[axis] = turn * step, step
            yield
        self._corner[axis], self._span[axis] = full * step, rest
        if rest and shared:
            with f.when((self._task + 1).equals(self._tasks)):
                yield
        elif rest:
            yield

    def _step(self, axis: Axis) -> int:
        return self._lanes if axis is self._schedule.vector else 1

    def _points(self, axes: Sequence[Axis]) -> list[Point]:
        offsets = (
            [(axis, n) for n in range(0, self._span[axis], self._step(axis))] for axis in axes
        )
        return list(product(*offsets))

    def _width(self, point: Point) -> int:
        """How many lanes are in use."""
        vector = self._schedule.vector
        return min(self._lanes, self._span[vector] - dict(point)[vector]) if vector else 1

    def _tile(self) -> None:
        kernel, points = self._kernel, self._points(list(self._kernel.axes))
        self._values = {}
        if kernel.reduction:
            sums = self._reduce(kernel.reduction, points)
            if self._schedule.vector in kernel.reduced:
                return self._store_folded(points, sums)
            self._values = {(kernel.reduction, p): s for p, s in zip(points, sums, strict=True)}
        strided: dict[Access, dict[int, tuple[Value, int]]] = {}
        for point in points:
            values = [
                self._v.astype(self._value(v, point), a.buffer.dtype) for a, v in kernel.stores
            ]
            for (access, _), value in zip(kernel.stores, values, strict=True):
                start = _shift(access.index, point)
                stride = access.index.stride(self._schedule.vector)
                cells = {start + n * stride: (value, n) for n in range(self._width(point))}
                if stride == 1 or kernel.overlapping is not None:
                    self._store(access, cells)
                else:  # the other points may fill the gaps
                    strided.setdefault(access, {}).update(cells)
        for access, cells in strided.items():
            self._store(access, cells)
        return None

    def _reduce(self, reduction: Expression, points: list[Point]) -> list[Value]:
        f, v, axes = self.f, self._v, list(self._kernel.reduced)
        slots = {point: f.variable(v.floats) for point in points}
        for slot in slots.values():
            f.store(v.constant(_NEUTRAL[reduction.op]), slot)
        for _ in self._inner_loops(axes):
            self._values = {}
            sums = {point: f.load(v.floats, slot) for point, slot in slots.items()}
            terms = list(product(self._points(axes), points))
            for turn, point in self._streamed(reduction.operands[0].resolved, terms):
                sums[point] = self._accumulate(reduction, sums[point], point + turn)
            for point, slot in slots.items():
                f.store(sums[point], slot)
        return [f.load(v.floats, slot) for slot in slots.values()]

    def _inner_loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        if not axes:
            yield
            return
        (axis, *inner), extent = axes, self._kernel.reduced[axes[0]]
        if axis is self._schedule.vector or axis in self._schedule.tile:
            for _ in self._tiles(axis, extent):
                yield from self._inner_loops(inner)
            return
        first: Int = 0
        stop: Int = self._look_up(axis.limit, ()) if axis.limit else extent
        if self._block and axis in self._schedule.order:
            first, stop = self._block
        for turn in self.f.loop(first, stop):
            self._corner[axis], self._span[axis] = turn, 1
            yield from self._inner_loops(inner)

    def _streamed(
        self, body: Expression, terms: list[tuple[Point, Point]]
    ) -> list[tuple[Point, Point]]:
        """In the order that uses up each vector of the most varied factor before the next."""
        factors = [x.resolved.detail.index for x in body.operands if x.resolved.op == "load"]
        keys = [[_place(index, turn + point) for turn, point in terms] for index in factors]
        key = max(keys, key=lambda places: len(set(places)), default=None)
        return [terms[n] for n in sorted(range(len(terms)), key=key.__getitem__)] if key else terms

    def _accumulate(self, reduction: Expression, total: Value, point: Point) -> Value:
        v, body, vector = self._v, reduction.operands[0].resolved, self._schedule.vector
        factors = [x.resolved for x in body.operands] if body.op == "multiply" else [body]
        values = [self._value(x, point) for x in factors]
        if reduction.op == "max":
            result = v.maximum(total, self._value(body, point))
        elif len(values) == 2:
            result = v.multiply_add(values[0], values[1], total)
        else:
            result = v.add(total, values[0])
        if vector not in self._kernel.reduced or (width := self._width(point)) == self._lanes:
            return result
        if reduction.op == "sum" and all(
            x.op == "load" and x.detail.index.stride(vector) for x in factors
        ):
            return result  # the idle lanes were loaded as zeros
        return v.where(v.first_lanes(width), result, total)

    def _combine(self, a: Value, b: Value) -> Value:
        """Two parts of one result."""
        maximum = self._kernel.reduction and self._kernel.reduction.op == "max"
        return self._v.maximum(a, b) if maximum else self._v.add(a, b)

    def _store_folded(self, points: list[Point], sums: list[Value]) -> None:
        access = self._kernel.stores[0][0]
        shifts = [_shift(access.index, point) for point in points]
        order = sorted(range(len(points)), key=shifts.__getitem__)
        size = self._lanes if self._kernel.overlapping is None else 1  # or two might be one place
        for some in (order[n : n + size] for n in range(0, len(order), size)):
            folded = self._v.fold([sums[n] for n in some], self._combine)
            self._store(access, {shifts[n]: (folded, lane) for lane, n in enumerate(some)})

    def _store(self, access: Access, cells: dict[int, tuple[Value, int]]) -> None:
        """`cells` holds a vector and a lane for each offset. Neighbours are stored together."""
        f, v = self.f, self._v
        for _, pairs in groupby(enumerate(sorted(cells)), lambda pair: pair[1] - pair[0]):
            run = [offset for _, offset in pairs]
            for part in (run[n : n + self._lanes] for n in range(0, len(run), self._lanes)):
                value = v.assemble([cells[offset] for offset in part])
                address = f.offset(self._address(access, ()), part[0], SCALARS[access.buffer.dtype])
                if self._kernel.overlapping is not None or self._block:
                    kind = v.type("float", len(part))
                    before = v.widen(
                        f.do(f"load {kind}, {{}}, align 4", address, kind=kind), len(part)
                    )
                    total = self._combine(before, value)
                    if self._block:  # the first block starts the sum
                        total = f.select(self._block[0].equals(0), value, total)
                    value = total
                v.store(value, address, len(part))

    def _value(self, expression: Expression, point: Point) -> Value:
        key = expression.resolved, point
        if key not in self._values:
            self._values[key] = self._compute(*key)
        return self._values[key]

    def _compute(self, expression: Expression, point: Point) -> Value:
        v, op, operands = self._v, expression.op, [x.resolved for x in expression.operands]
        if op == "number":
            return v.constant(expression.detail)
        if op == "load":
            return self._load(expression.detail, point)
        outer, inside = _scaled(expression)
        if inside.op == "tanh":
            inner, x = _scaled(inside.operands[0].resolved)
            return v.tanh(self._value(x, point), inner, outer)
        if op == "add":
            for term, other in (operands[::-1], operands):
                if term.op == "multiply" and _scaled(term)[1].op != "tanh":
                    a, b, c = (self._value(x, point) for x in (*term.operands, other))
                    return v.multiply_add(a, b, c)
        values = [self._value(x, point) for x in operands]
        if op == "gather":
            return self._gather(expression.detail, values[0], self._width(point))
        result: Value = getattr(v, op)(*values, *[expression.detail] * (op == "astype"))
        return result

    def _load(self, access: Access, point: Point) -> Value:
        across, stride = self._schedule.transposed, access.index.stride(self._schedule.vector)
        if across is None or access.index.stride(across) != 1 or stride <= 2:
            return self._row(access, self._address(access, point), stride, self._width(point))
        scalar, column = SCALARS[access.buffer.dtype], dict(point)[across]
        start = self._address(access, tuple(pair for pair in point if pair[0] is not across))
        rows = (self.f.offset(start, n * stride, scalar) for n in range(self._width(point)))
        loaded = [self._row(access, row, 1, self._span[across]) for row in rows]
        return self._v.transpose(loaded)[column]

    def _row(self, access: Access, address: Value, stride: int, width: int) -> Value:
        # Around a reduction, a value that was moved out of a loop would take a register from it.
        here = bool(self._kernel.reduction) or access.buffer in self._written
        v = self._v
        value = v.load(address, SCALARS[access.buffer.dtype], stride, width, here)
        return v.convert("uitofp", value, v.floats) if access.buffer.dtype == "uint8" else value

    def _gather(self, access: Access, places: Value, width: int) -> Value:
        """Bytes come four at a time, so that neighbours share a gather. See `driver.SLACK`."""
        scalar, start = SCALARS[access.buffer.dtype], access.index.offset
        address = self.f.offset(
            self.buffers[access.buffer], start & ~3 if scalar == "i8" else start, scalar
        )
        if scalar != "i8":
            return self._v.gather(address, scalar, scalar, places, width)
        words = self._v.gather(address, scalar, "i32", places, width)
        return self._v.byte(words, start & 3)

    def _address(self, access: Access, point: Point) -> Value:
        scalar, address = SCALARS[access.buffer.dtype], self.buffers[access.buffer]
        offset, moves = access.index.offset + _shift(access.index, point), []
        for variable, stride in access.index.terms:
            if isinstance(variable, Axis):
                value = self._corner.get(variable, 0)
            else:
                value = self._look_up(variable, point)
            if isinstance(value, int):
                offset += value * stride
            else:
                moves.append(value * stride)
        for move in sorted(moves, key=lambda move: move.depth):  # so that each loop adds its own
            address = self.f.offset(address, move, scalar)
        return self.f.offset(address, offset, scalar)

    def _look_up(self, lookup: Lookup, point: Point) -> Value:
        address = self._address(Access(lookup.table, lookup.index), point)
        return self.f.pure("i64", "sext {} to i64", self.f.pure("i32", "load i32, {}", address))


def _scaled(expression: Expression) -> tuple[float, Expression]:
    """An expression as a factor of about 1 that is a number, and the rest."""
    if expression.op == "multiply":
        factor, rest = (x.resolved for x in expression.operands)
        if factor.op == "number" and 0.1 < factor.detail < 10:
            return factor.detail, rest
    return 1.0, expression


def _shift(index: Index, point: Point) -> int:
    return sum(index.stride(axis) * offset for axis, offset in point)


def _place(index: Index, point: Point) -> tuple[object, ...]:
    """Equal for two points that read the same vector."""
    return *(_place(lookup.index, point) for lookup in index.lookups), _shift(index, point)
