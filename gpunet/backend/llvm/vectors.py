"""Vectors of one width: how they are loaded, rearranged and stored.

Only the first `width` lanes of a vector may be in use. No access touches memory beyond them.
"""

import struct
from collections.abc import Callable, Sequence

from gpunet.backend.llvm.ir import Function, Value

SCALARS = {"float": "float", "int32": "i32", "uint8": "i8"}
_MANGLED = {"float": "f32", "i32": "i32", "i8": "i8"}
_ALIGNMENT = Value("i32", "1")


class Vectors:
    def __init__(self, function: Function, lanes: int) -> None:
        self.f, self.lanes = function, lanes
        self.floats, self.ints, self.flags = (self.type(each) for each in ("float", "i32", "i1"))

    def type(self, scalar: str, width: int | None = None) -> str:
        return f"<{width or self.lanes} x {scalar}>"

    def constant(self, value: float) -> Value:
        """In every lane: whole numbers for an `int`, and otherwise floats."""
        if isinstance(value, int):
            return Value(self.ints, f"splat (i32 {value})")
        single = struct.unpack("f", struct.pack("f", value))[0]
        return Value(self.floats, f"splat (float 0x{struct.pack('>d', single).hex()})")

    def first_lanes(self, width: int) -> Value:
        return _literal("i1", [int(n < width) for n in range(self.lanes)])

    def convert(self, op: str, x: Value, kind: str) -> Value:
        return self.f.pure(kind, f"{op} {{}} to {kind}", x)

    def shuffle(self, a: Value, b: Value | None, lanes: Sequence[int]) -> Value:
        """Lanes of `a`, and from its width on of `b` or else zeros."""
        b = b or Value(a.type, "zeroinitializer")
        kind = self.type(_scalar(a), len(lanes))
        return self.f.pure(kind, "shufflevector {}, {}, {}", a, b, _literal("i32", lanes))

    def load(self, address: Value, scalar: str, stride: int, width: int, here: bool) -> Value:
        """Elements `stride` apart. Idle lanes hold zero, unless all lanes hold one element."""
        if stride == 0:
            return self.shuffle(self._plain(address, scalar, 1, here), None, [0] * self.lanes)
        if stride == 1 or width == 1:
            return self._run(address, scalar, width, here)
        if stride != 2:
            places = _literal("i64", [n * stride * (n < width) for n in range(self.lanes)])
            return self.gather(address, scalar, scalar, places, width, here)
        span = 2 * width - 1  # as two runs, which overlap rather than go past it
        second = max(0, span - self.lanes)
        runs = [
            self._run(self.f.offset(address, n, scalar), scalar, span - second, here)
            for n in (0, second)
        ]
        picks = [n if n < self.lanes else self.lanes + n - second for n in range(0, span, 2)]
        picked = self.shuffle(runs[0], runs[1], picks)
        return self.widen(picked, width)

    def gather(
        self, address: Value, unit: str, scalar: str, places: Value, width: int, here: bool = False
    ) -> Value:
        """A `scalar` from each of the places, which count in `unit`s."""
        pointers = self.f.pure(
            self.type("ptr"), f"getelementptr {unit}, {{}}, {{}}", address, places
        )
        return self._masked("gather", pointers, f"v{self.lanes}p0", scalar, width, here)

    def store(self, x: Value, address: Value, width: int) -> None:
        whole = x if width == self.lanes else self.shuffle(x, None, range(width))
        self.f.do("store {}, {}, align 4", whole, address)

    def widen(self, x: Value, width: int) -> Value:
        return (
            x
            if width == self.lanes
            else self.shuffle(x, None, [min(n, width) for n in range(self.lanes)])
        )

    def assemble(self, cells: Sequence[tuple[Value, int]]) -> Value:
        """A vector of these (vector, lane) pairs."""
        result, *others = dict.fromkeys(source for source, _ in cells)
        picks = [lane if source == result else 0 for source, lane in cells]
        picks += [0] * (self.lanes - len(cells))
        for other in others:
            for n, (source, lane) in enumerate(cells):
                picks[n] = self.lanes + lane if source == other else picks[n]
            result, picks = self.shuffle(result, other, picks), list(range(self.lanes))
        return result if others else self.shuffle(result, None, picks)

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Lane n of result k is lane k of row n."""
        rows = [*rows, *[Value(rows[0].type, "zeroinitializer")] * (self.lanes - len(rows))]
        for apart in self._halves():
            for n in (n for n in range(self.lanes) if not n & apart):
                rows[n], rows[n + apart] = self._exchange(rows[n], rows[n + apart], apart)
        return rows

    def fold(self, rows: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
        """Lane n holds all lanes of row n combined: a transposition that halves at each stage."""
        for apart in self._halves():
            pairs = (
                (rows[n], rows[n + apart if n + apart < len(rows) else n])
                for n in range(min(apart, len(rows)))
            )
            rows = [combine(*self._exchange(a, b, apart)) for a, b in pairs]
        return rows[0]

    def _halves(self) -> list[int]:
        return [self.lanes >> n for n in range(1, self.lanes.bit_length())]

    def _exchange(self, a: Value, b: Value, apart: int) -> tuple[Value, Value]:
        """Swap the odd blocks of `apart` lanes in `a` with the even ones in `b`."""
        even = [self.lanes + n - apart if n & apart else n for n in range(self.lanes)]
        return self.shuffle(a, b, even), self.shuffle(a, b, [n + apart for n in even])

    def _run(self, address: Value, scalar: str, width: int, here: bool) -> Value:
        if width.bit_count() == 1 or scalar == "i8":
            return self.widen(self._plain(address, scalar, width, here), width)
        return self._masked("load", address, "p0", scalar, width, here)

    def _plain(self, address: Value, scalar: str, width: int, here: bool) -> Value:
        kind = self.type(scalar, width)
        return self.f.pure(kind, f"load {kind}, {{}}, align 1", address, here=here)

    def _masked(
        self, op: str, where: Value, suffix: str, scalar: str, width: int, here: bool
    ) -> Value:
        kind = self.type(scalar)
        operands = where, _ALIGNMENT, self.first_lanes(width), Value(kind, "zeroinitializer")
        name = f"masked.{op}.v{self.lanes}{_MANGLED[scalar]}.{suffix}"
        return self.f.pure(kind, self.f.intrinsic(kind, name, *operands), *operands, here=here)


def _scalar(x: Value) -> str:
    return x.type[:-1].rpartition(" ")[2]


def _literal(scalar: str, values: Sequence[int]) -> Value:
    return Value(f"<{len(values)} x {scalar}>", f"<{', '.join(f'{scalar} {n}' for n in values)}>")
