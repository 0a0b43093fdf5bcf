"""A kernel: a nest of loops around one expression, whose addresses are linear in the loops."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

ITEM_BYTES = {"float": 4, "int32": 4, "uint8": 1}


@dataclass(frozen=True, eq=False)
class Buffer:
    """An argument if it has a name, a constant if it has values, and otherwise scratch memory."""

    size: int
    dtype: str = "float"
    name: str | None = None
    start: int = 0
    values: Any = None

    @property
    def bytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop's variable."""

    extent: int
    limit: "Lookup | None" = None
    """Where a ragged loop stops; at `extent` at the latest."""


@dataclass(frozen=True)
class Lookup:
    """table[index]: how a connection table enters an address."""

    table: Buffer
    index: "Index"


@dataclass(frozen=True)
class Index:
    """offset + the sum of coefficient * variable over the terms."""

    terms: tuple[tuple[Axis | Lookup, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, variable: Axis | Lookup) -> "Index":
        return (
            cls() if isinstance(variable, Axis) and variable.extent == 1 else cls(((variable, 1),))
        )

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        terms = dict(self.terms)
        for variable, coefficient in other.terms:
            terms[variable] = terms.get(variable, 0) + coefficient
        return Index(tuple(terms.items()), self.offset + other.offset)

    def __mul__(self, factor: int) -> "Index":
        return Index(tuple((v, c * factor) for v, c in self.terms), self.offset * factor)

    def stride(self, axis: Axis | None) -> int:
        return next((c for variable, c in self.terms if variable is axis), 0)

    @property
    def lookups(self) -> list[Lookup]:
        return [variable for variable, _ in self.terms if isinstance(variable, Lookup)]

    @property
    def axes(self) -> list[Axis]:
        """All that it depends on, through tables too."""
        inner = [axis for lookup in self.lookups for axis in lookup.index.axes]
        return [variable for variable, _ in self.terms if isinstance(variable, Axis)] + inner

    def bounds(self, extents: Mapping[Axis, int]) -> tuple[int, int]:
        low = high = self.offset
        for variable, coefficient in self.terms:
            if isinstance(variable, Axis):
                ends = 0, extents.get(variable, 1) - 1
            else:
                ends = int(variable.table.values.min()), int(variable.table.values.max())
            low += min(coefficient * end for end in ends)
            high += max(coefficient * end for end in ends)
        return low, high


def flat(index: Iterable[Index], shape: Iterable[int]) -> Index:
    """An element's number in C order."""
    total = Index()
    for part, length in zip(index, shape, strict=True):
        total = total * length + part
    return total


@dataclass(frozen=True)
class Access:
    buffer: Buffer
    index: Index


@dataclass(eq=False)
class Expression:
    """An element-wise operation, or one of these:

    number: `detail`              load: the `Access` in `detail`
    gather: the same, moved on by its operand        sum, max: its operand over the kernel's
    same: its operand, which was not known yet                 reduction axes
    """

    op: str
    operands: tuple["Expression", ...] = ()
    detail: Any = None

    @property
    def resolved(self) -> "Expression":
        expression = self
        while expression.op == "same":
            expression = expression.operands[0]
        return expression


def walk(roots: Iterable[Expression], skip: Expression | None = None) -> Iterator[Expression]:
    """Every part of these expressions once, but nothing within `skip`."""
    seen, pending = {skip}, list(roots)
    while pending:
        if (expression := pending.pop()) not in seen:
            seen.add(expression)
            yield expression
            pending += expression.operands


def loads(expressions: Iterable[Expression]) -> list[Access]:
    return list(dict.fromkeys(each.detail for each in expressions if each.op == "load"))


@dataclass(eq=False)
class Kernel:
    """For every place on `axes`: compute the values of `stores`, and then store them."""

    axes: dict[Axis, int]
    """With their extents, the outermost first. An axis that is in no list stands at zero."""
    stores: list[tuple[Access, Expression]] = field(default_factory=list)
    reduction: Expression | None = None
    """The one "sum" or "max" among the values."""
    reduced: dict[Axis, int] = field(default_factory=dict)
    overlapping: tuple[Axis, ...] | None = None
    """Set if it adds to its buffer: the axes along which it meets a place again."""

    @property
    def expressions(self) -> Iterator[Expression]:
        return walk(value for _, value in self.stores)

    @property
    def epilogue(self) -> Iterator[Expression]:
        """What is computed outside the reduction's loops."""
        return walk((value for _, value in self.stores), self.reduction)

    @property
    def accesses(self) -> list[Access]:
        """The stores, and the loads whose addresses do not depend on data."""
        return [access for access, _ in self.stores] + loads(self.expressions)

    @property
    def reads(self) -> list[Buffer]:
        return [each.detail.buffer for each in self.expressions if each.op in ("load", "gather")]

    @property
    def writes(self) -> list[Buffer]:
        return [access.buffer for access, _ in self.stores]

    @property
    def tabled(self) -> set[Axis]:
        """The axes that select from a table, or that a table limits."""
        ragged = [axis for axis in self.reduced if axis.limit]
        lookups = [lookup for access in self.accesses for lookup in access.index.lookups]
        lookups += [axis.limit for axis in ragged if axis.limit]
        return {*ragged, *(axis for lookup in lookups for axis in lookup.index.axes)}

    def merge_axes(self) -> None:
        """Two loops that every address walks as one become one, and loops of one turn go."""
        indices, tabled = [access.index for access in self.accesses], self.tabled
        for axes in (self.axes, self.reduced):
            inner = None
            for axis in reversed(list(axes)):
                if axes[axis] == 1 and not axis.limit:
                    del axes[axis]
                elif (
                    inner
                    and not tabled & {axis, inner}
                    and len({each in (self.overlapping or ()) for each in (axis, inner)}) == 1
                    and all(i.stride(axis) == i.stride(inner) * axes[inner] for i in indices)
                ):
                    axes[inner] *= axes.pop(axis)
                else:
                    inner = axis

    def check_bounds(self) -> None:
        """Prove that no address leaves its buffer, since machine code would not notice."""
        accesses = self.accesses
        accesses += [Access(each.table, each.index) for a in accesses for each in a.index.lookups]
        for access in accesses:
            low, high = access.index.bounds(self.axes | self.reduced)
            if low < 0 or high >= access.buffer.size:
                raise IndexError(f"A kernel reaches {low}..{high} in {access.buffer.size} values.")

    @property
    def size(self) -> int:
        return math.prod(self.axes.values())


@dataclass(frozen=True, eq=False)
class Call:
    """Python code between kernels: the function of the graph's "call" node with this number."""

    number: int
    writes: list[Buffer]
    reads: list[Buffer]
