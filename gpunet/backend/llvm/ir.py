"""Writes LLVM's intermediate representation, with Python's loops and operators.

`for i in f.loop(n)` is a loop in the machine code, while `for i in range(n)` unrolls. A `pure`
instruction is written once, and outside all loops that it does not depend on. That is all the
optimising that kernels need, so LLVM is only asked to select instructions and registers.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, count, groupby
from typing import TypeAlias

Int: TypeAlias = "Value | int"

_PART = 300_000
"""Characters of IR, which take LLVM some tenths of a second."""

_EXTERNAL = {"f": "declare void {}()", "c": "{} = external constant i8"}


@dataclass(frozen=True)
class Value:
    """A register or a constant. The operators are those of signed 64-bit integers."""

    type: str
    name: str
    function: "Function | None" = field(default=None, compare=False)
    depth: int = 0
    """How many loops and branches enclose it."""

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, other: Int) -> "Value":
        return self if other == 0 else self._apply("add nsw", other)

    def __sub__(self, other: Int) -> "Value":
        return self if other == 0 else self._apply("sub nsw", other)

    def __mul__(self, other: Int) -> "Value":
        return self if other == 1 else self._apply("mul nsw", other)

    def __floordiv__(self, other: Int) -> "Value":
        return self if other == 1 else self._apply("udiv", other)

    def __mod__(self, other: Int) -> "Value":
        return self._apply("urem", other)

    def __lt__(self, other: Int) -> "Value":
        return self._apply("icmp slt", other, "i1")

    def __gt__(self, other: Int) -> "Value":
        return self._apply("icmp sgt", other, "i1")

    def equals(self, other: Int) -> "Value":
        return self._apply("icmp eq", other, "i1")

    __radd__, __rmul__ = __add__, __mul__

    def _apply(self, op: str, other: Int, kind: str = "i64") -> "Value":
        assert self.function
        return self.function.pure(kind, f"{op} {{}}, {{.name}}", self, other)


def integer(value: Int) -> Value:
    return Value("i64", str(value)) if isinstance(value, int) else value


@dataclass
class _Scope:
    floor: int
    """Nothing moves out past this depth: the innermost branch's."""
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Module:
    def __init__(self) -> None:
        self.intrinsics: dict[str, None] = {}
        self._names: dict[str, str] = {}
        """Of each definition, whose text has {} in the name's place."""

    def parts(self) -> Iterator[str]:
        """Modules that together are this one. LLVM cannot be interrupted within one of them."""
        # Without these attributes LLVM splits 512-bit vectors on some processors.
        wide = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
        ends = accumulate(map(len, self._names))
        for _, own in groupby(
            zip(self._names.items(), ends, strict=True), lambda each: each[1] // _PART
        ):
            texts = {name: text.replace("{}", name, 1) for (text, name), _ in own}
            used = dict.fromkeys(re.findall(r"@[fc]\d+", "".join(texts.values())))
            others = [_EXTERNAL[name[1]].format(name) for name in used if name not in texts]
            attributes = f"attributes #0 = {{ nounwind {wide} }}"
            yield "\n".join([*self.intrinsics, *others, *texts.values(), attributes])

    def define(self, function: "Function", name: str | None = None) -> Value:
        """The function's address. Unnamed ones that read alike are defined once."""
        return self._add(
            f"define void {{}}{function.text()} ; {name}", name or f"f{len(self._names)}"
        )

    def constant(self, data: bytes) -> Value:
        text = "\\" + data.hex("\\")
        return self._add(
            f'{{}} = constant [{len(data)} x i8] c"{text}", align 4', f"c{len(self._names)}"
        )

    def variable(self, name: str, size: int) -> Value:
        """Bytes that start as zeros, for a module of one part."""
        return self._add(f"{{}} = internal global [{size} x i8] zeroinitializer, align 128", name)

    def _add(self, text: str, name: str) -> Value:
        return Value("ptr", self._names.setdefault(text, f"@{name}"))


class Function:
    """Returns nothing."""

    def __init__(self, module: Module, *parameters: str) -> None:
        self.module, self._numbers = module, count()
        self.parameters = [self._new(kind, 0) for kind in parameters]
        self._scopes = [_Scope(0)]
        self._variables: list[str] = []

    def text(self) -> str:
        body = "\n".join([*self._variables, *self._scopes[0].lines, "ret void"])
        return f"({', '.join(map(str, self.parameters))}) #0 {{\n{body}\n}}"

    def pure(self, kind: str, template: str, *operands: Int, here: bool = False) -> Value:
        """An instruction whose result follows from its operands. `here` keeps it in this loop."""
        values = [integer(operand) for operand in operands]
        least = len(self._scopes) - 1 if here else self._scopes[-1].floor
        depth = max([least, *(value.depth for value in values)])
        scope, text = self._scopes[depth], template.format(*values)
        if text not in scope.known:
            scope.known[text] = result = self._new(kind, depth)
            scope.lines.append(f"{result.name} = {text}")
        return scope.known[text]

    def do(self, template: str, *operands: Int, kind: str = "void") -> Value:
        """An instruction that stays where it is."""
        text, result = (
            template.format(*map(integer, operands)),
            self._new(kind, len(self._scopes) - 1),
        )
        self._scopes[-1].lines.append(text if kind == "void" else f"{result.name} = {text}")
        return result

    def intrinsic(self, kind: str, name: str, *operands: Int) -> str:
        """The template that calls one of LLVM's own functions."""
        kinds = ", ".join(integer(operand).type for operand in operands)
        self.module.intrinsics[f"declare {kind} @llvm.{name}({kinds})"] = None
        return f"call {kind} @llvm.{name}({', '.join(['{}'] * len(operands))})"

    def call(self, function: Value, *operands: Int) -> None:
        self.do(f"call void {{.name}}({', '.join(['{}'] * len(operands))})", function, *operands)

    def variable(self, kind: str) -> Value:
        """The address of a local variable. LLVM turns it into a register."""
        address = self._new("ptr", 0)
        self._variables.append(f"{address.name} = alloca {kind}")
        return address

    def load(self, kind: str, address: Value) -> Value:
        return self.do(f"load {kind}, {{}}", address, kind=kind)

    def store(self, value: Int, address: Value) -> None:
        self.do("store {}, {}", value, address)

    def offset(self, address: Value, elements: Int, kind: str = "i8") -> Value:
        template = f"getelementptr {kind}, {{}}, {{}}"
        return address if elements == 0 else self.pure("ptr", template, address, elements)

    def select(self, condition: Value, a: Int, b: Int) -> Value:
        return self.pure(integer(a).type, "select {}, {}, {}", condition, a, b)

    def least(self, a: Value, b: Int) -> Value:
        return self.select(a < b, a, b)

    def loop(self, start: Int, stop: Int, step: int = 1) -> Iterator[Int]:
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            yield from range(start, stop, step)
            return
        turn, (first, end, size) = (
            self._new("i64", len(self._scopes)),
            map(integer, (start, stop, step)),
        )
        i, label = turn.name, turn.name[1:]
        opening = [
            f"{i}.any = icmp slt {first}, {end.name}",
            f"br i1 {i}.any, label {i}.before, label {i}.after",
            f"{label}.before:\nbr label {i}.body",
            f"{label}.body:\n{i} = phi i64 [{first.name}, {i}.before], [{i}.next, {i}.again]",
        ]
        closing = [
            f"br label {i}.again\n{label}.again:",
            f"{i}.next = add nsw {turn}, {size.name}",
            f"{i}.more = icmp slt i64 {i}.next, {end.name}",
            f"br i1 {i}.more, label {i}.body, label {i}.after\n{label}.after:",
        ]
        with self._nested(self._scopes[-1].floor, opening, closing):
            yield turn

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"b{next(self._numbers)}"
        opening = [f"br {condition}, label %{label}, label %{label}.after\n{label}:"]
        with self._nested(len(self._scopes), opening, [f"br label %{label}.after\n{label}.after:"]):
            yield

    @contextmanager
    def repeat(self) -> Iterator[str]:
        """An endless loop. It gives the label that `leave` takes."""
        label = f"b{next(self._numbers)}"
        jump = f"br label %{label}\n{label}"
        with self._nested(len(self._scopes), [f"{jump}:"], [f"{jump}.after:"]):
            yield f"{label}.after"

    def leave(self, label: str, condition: Value) -> None:
        stay = f"b{next(self._numbers)}"
        self.do(f"br {{}}, label %{label}, label %{stay}\n{stay}:", condition)

    @contextmanager
    def _nested(self, floor: int, opening: Sequence[str], closing: Sequence[str]) -> Iterator[None]:
        """The body joins its parent only at its end, so what is moved out comes before it."""
        self._scopes.append(_Scope(floor))
        yield
        body = self._scopes.pop().lines
        self._scopes[-1].lines += [*opening, *body, *closing]

    def _new(self, kind: str, depth: int) -> Value:
        return Value(kind, f"%v{next(self._numbers)}", self, depth)
