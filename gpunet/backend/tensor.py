"""Recorded arrays: the one language that layers, losses, optimizers and warps are written in.

A `Tensor` holds no numbers. Its operators, which follow NumPy's, note what is to be computed, and
a back end then runs the resulting graph: NumPy node by node, CuPy as recorded launches, and LLVM
as machine code. What no result needs is never computed.

Activations are (maps, height, width, samples), or flattened (features, samples): a sample is a
column, as in the textbook's y = W x + b.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gpunet.backend.geometry import Geometry, Shape

COMPARISONS = frozenset({"equal", "greater"})
ELEMENTWISE = COMPARISONS | {
    *("add", "subtract", "multiply", "divide", "negative", "maximum", "minimum", "where"),
    *("sqrt", "exp", "log", "tanh", "floor", "astype"),
    *("bitwise_and", "bitwise_xor", "right_shift"),
}
VIEWS = frozenset({"reshape", "transpose", "index", "broadcast"})
LEAVES = frozenset({"argument", "constant", "number"})

Operand: TypeAlias = "Tensor | float"


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    op: str
    operands: tuple["Tensor", ...]
    shape: Shape
    dtype: str = "float"
    """Or "int32" or "uint8". A "float" has the back end's precision, and an int32 wraps around."""
    detail: Any = None
    """What `op` needs besides its operands: axes, a geometry, a constant's values."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the operators below

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __add__(self, other: Operand) -> "Tensor":
        return elementwise("add", self, other)

    def __radd__(self, other: float) -> "Tensor":
        return elementwise("add", other, self)

    def __sub__(self, other: Operand) -> "Tensor":
        return elementwise("subtract", self, other)

    def __rsub__(self, other: float) -> "Tensor":
        return elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return elementwise("multiply", self, other)

    def __rmul__(self, other: float) -> "Tensor":
        return elementwise("multiply", other, self)

    def __truediv__(self, other: Operand) -> "Tensor":
        return elementwise("divide", self, other)

    def __rtruediv__(self, other: float) -> "Tensor":
        return elementwise("divide", other, self)

    def __neg__(self) -> "Tensor":
        return elementwise("negative", self)

    def __and__(self, other: Operand) -> "Tensor":
        return elementwise("bitwise_and", self, other)

    def __xor__(self, other: Operand) -> "Tensor":
        return elementwise("bitwise_xor", self, other)

    def __rshift__(self, other: Operand) -> "Tensor":
        return elementwise("right_shift", self, other)

    def __gt__(self, other: Operand) -> "Tensor":
        """1 where it holds, and 0 elsewhere."""
        return elementwise("greater", self, other)

    def __matmul__(self, other: "Tensor") -> "Tensor":
        (rows, _), (_, columns) = self.shape, other.shape
        return Tensor("matmul", (self, other), (rows, columns))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Tensor":
        """Whole numbers and slices from the first axis on; None adds an axis."""
        parts = key if isinstance(key, tuple) else (key,)
        taken = [part for part in parts if part is not None]
        taken += [slice(None)] * (len(self.shape) - len(taken))
        picks = tuple(range(n)[part] for n, part in zip(self.shape, taken, strict=True))
        shape = tuple(len(pick) for pick in picks if isinstance(pick, range))
        whole = picks == tuple(map(range, self.shape))
        picked = self if whole else Tensor("index", (self,), shape, self.dtype, picks)
        return picked.reshape(*np.broadcast_to(0, self.shape)[key].shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Tensor":
        return self.transpose(*reversed(range(len(self.shape))))

    def transpose(self, *axes: int) -> "Tensor":
        return Tensor("transpose", (self,), tuple(self.shape[n] for n in axes), self.dtype, axes)

    def reshape(self, *shape: int) -> "Tensor":
        shape = tuple(self.size // -math.prod(shape) if n == -1 else n for n in shape)
        if math.prod(shape) != self.size:
            raise ValueError(f"{self} cannot take the shape {shape}.")
        source = self.unshaped
        return source if shape == source.shape else Tensor("reshape", (source,), shape, self.dtype)

    @property
    def unshaped(self) -> "Tensor":
        """What this is a reshape of, if it is one."""
        return self.operands[0] if self.op == "reshape" else self

    def broadcast_to(self, *shape: int) -> "Tensor":
        if np.broadcast_shapes(self.shape, shape) != shape:
            raise ValueError(f"{self} cannot be broadcast to {shape}.")
        return self if shape == self.shape else Tensor("broadcast", (self,), shape, self.dtype)

    def astype(self, dtype: str) -> "Tensor":
        return self if dtype == self.dtype else Tensor("astype", (self,), self.shape, dtype)

    def copy(self) -> "Tensor":
        """The same values, stored in the order of their axes: for a view that is read often."""
        return Tensor("copy", (self,), self.shape, self.dtype)

    def sum(self, *axes: int) -> "Tensor":
        return self._reduce("sum", axes)

    def max(self, *axes: int) -> "Tensor":
        return self._reduce("max", axes)

    def take(self, places: "Tensor") -> "Tensor":
        """The values of a row at these places, all of which must lie in it."""
        return Tensor("take", (self, places), places.shape, self.dtype)

    def pad(self, before: Sequence[int], after: Sequence[int], value: float = 0.0) -> "Tensor":
        """With so many more values before and after each axis."""
        shape = tuple(map(sum, zip(before, self.shape, after, strict=True)))
        padded = Tensor("pad", (self,), shape, self.dtype, (tuple(before), float(value)))
        return self if shape == self.shape else padded

    def _reduce(self, op: str, axes: Shape) -> "Tensor":
        axes = normalize_axis_tuple(axes or range(len(self.shape)), len(self.shape))
        shape = tuple(n for axis, n in enumerate(self.shape) if axis not in axes)
        if math.prod(shape) == self.size:
            return self.reshape(*shape)
        return Tensor(op, (self,), shape, detail=tuple(sorted(axes)))


Assignment = tuple[Tensor, Tensor]
"""An `argument`, and its new value. The values of a list of them all see the old arguments,
provided that each is computed: a mere view of another's target needs a `copy`."""


def argument(name: str, shape: Shape, dtype: str = "float", start: int = 0) -> Tensor:
    """The array that is given under this name, or a part of it from its element `start` on."""
    return Tensor("argument", (), tuple(shape), dtype, (name, start))


def constant(values: Any, dtype: str = "float") -> Tensor:
    array = np.asarray(values, dtype, order="C")
    return Tensor("constant", (), array.shape, dtype, array)


def number(value: float, dtype: str = "float") -> Tensor:
    return Tensor("number", (), (), dtype, float(value) if dtype == "float" else int(value))


def elementwise(op: str, *operands: Operand) -> Tensor:
    dtype = next(x.dtype for x in operands if isinstance(x, Tensor))
    tensors = tuple(x if isinstance(x, Tensor) else number(x, dtype) for x in operands)
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    node = Tensor(op, tensors, shape, "float" if op in COMPARISONS else dtype)
    # Work on a result whose axes were merged is done before the merging, where it can join the
    # work that made it: a pooling's backward pass and the derivative below it are then one pass.
    for x in tensors if all(y.shape in (shape, ()) for y in tensors) else ():
        fine = x.unshaped
        merged = splits(x.shape, fine.shape) and not splits(fine.shape, x.shape)
        if merged and (fine.op in ELEMENTWISE or fine.op == "broadcast"):
            alike = tuple(y.reshape(*fine.shape) if y.shape else y for y in tensors)
            return replace(node, operands=alike, shape=fine.shape).reshape(*shape)
    return node


def splits(coarse: Shape, fine: Shape) -> bool:
    """Whether reshaping `coarse` to `fine` only splits axes, and so suits any strides."""
    edges = {math.prod(fine[n:]) for n in range(len(fine) + 1)}
    return all(math.prod(coarse[n:]) in edges for n in range(len(coarse)))


def maximum(a: Operand, b: Operand) -> Tensor:
    """Like NumPy's, this and `minimum` hand a NaN on, so that divergence shows."""
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return elementwise("minimum", a, b)


def equal(a: Operand, b: Operand) -> Tensor:
    return elementwise("equal", a, b)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return elementwise("where", condition, a, b)


def sqrt(x: Tensor) -> Tensor:
    return elementwise("sqrt", x)


def exp(x: Tensor) -> Tensor:
    return elementwise("exp", x)


def log(x: Tensor) -> Tensor:
    return elementwise("log", x)


def tanh(x: Tensor) -> Tensor:
    return elementwise("tanh", x)


def floor(x: Tensor) -> Tensor:
    return elementwise("floor", x)


def convolve(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """`x` is padded already. `weight` is (kernels, height, width) in the order of the geometry's
    links or, where each position has its own, (rows, columns, kernels, height, width)."""
    return Tensor("convolve", (x, weight), (*geometry.output, x.shape[3]), detail=geometry)


def kernel_gradient(x: Tensor, dy: Tensor, geometry: Geometry, shape: Shape) -> Tensor:
    """The gradient of `convolve` by a weight of this shape, summed over the samples."""
    return Tensor("kernel_gradient", (x, dy), shape, detail=geometry)


def input_gradient(weight: Tensor, dy: Tensor, geometry: Geometry) -> Tensor:
    """The gradient of `convolve` by its padded input."""
    shape = (geometry.input[0], *geometry.padded, dy.shape[3])
    return Tensor("input_gradient", (weight, dy), shape, detail=geometry)


def call(
    function: Callable[..., Sequence[Any]], operands: Iterable[Tensor], shapes: Sequence[Shape]
) -> list[Tensor]:
    """Python code in the middle of a graph. `function` gets the operands as arrays of the back
    end, which it must neither change nor keep, and returns arrays of these shapes."""
    ends = np.cumsum([0, *map(math.prod, shapes)]).tolist()

    def fill(out: Any, *arrays: Any) -> None:
        for start, stop, result in zip(ends, ends[1:], function(*arrays), strict=False):
            out[start:stop] = result.reshape(-1)

    joined = Tensor("call", tuple(operands), (ends[-1],), detail=fill)
    return [
        joined[a:b].reshape(*shape) for a, b, shape in zip(ends, ends[1:], shapes, strict=False)
    ]


def in_order(results: Iterable[Tensor]) -> list[Tensor]:
    """All that these depend on, themselves included, each after its operands."""
    done: dict[Tensor, None] = {}
    pending = list(results)[::-1]
    while pending:
        if waiting := [x for x in pending[-1].operands if x not in done]:
            pending += waiting[::-1]
        else:
            done[pending.pop()] = None
    return list(done)
