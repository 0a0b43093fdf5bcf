"""Joins a run of element-wise operations into one kernel.

Called one by one, Adam's update is a dozen launches and as many trips through memory. A plan knows
the whole run in advance, so here each thread takes one element through all of it in registers.
Sizes and strides arrive at run time: a kernel's source depends on little but the operations.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.cupy.kernels import C_NAMES
from gpunet.backend.geometry import Shape

_AXES = 4
"""A kernel walks so many, or a multiple."""

_MOST_STEPS = 24


@dataclass(frozen=True)
class View:
    """An array as it is walked over a result's shape, without the axes of length 1."""

    address: int
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    """In elements; 0 where it is broadcast."""
    origin: Array = field(compare=False)
    """Its first element, which is what a kernel is given."""

    @classmethod
    def of(cls, array: Array, shape: Shape) -> Self:
        if np.broadcast_shapes(array.shape, shape) != shape:
            raise ValueError(f"An array of shape {array.shape} does not broadcast to {shape}.")
        own = zip(array.shape, array.strides, strict=True)
        strides = [0] * (len(shape) - array.ndim) + [s // array.itemsize * (n > 1) for n, s in own]
        axes = [axis for axis, length in enumerate(shape) if length > 1]
        origin = array[(*[0] * array.ndim, None)]
        lengths, steps = (tuple(values[axis] for axis in axes) for values in (shape, strides))
        return cls(origin.data.ptr, origin.dtype, lengths, steps, origin)

    @property
    def span(self) -> tuple[int, int]:
        """The addresses of its lowest and its highest element."""
        steps = zip(self.shape, self.strides, strict=True)
        reach = [(length - 1) * stride * self.dtype.itemsize for length, stride in steps]
        below, above = sum(min(r, 0) for r in reach), sum(max(r, 0) for r in reach)
        return self.address + below, self.address + above

    def clashes(self, other: "View") -> bool:
        """Whether one thread's element of this may be another thread's element of `other`."""
        (low, high), (other_low, other_high) = self.span, other.span
        overlap = low <= other_high and other_low <= high
        return overlap and self != other and not self._interleaves(other)

    def _interleaves(self, other: "View") -> bool:
        """Whether `other` is this view moved into its own gaps, as a pooling window's parts are.

        The outer axes move by multiples of a period, and the inner ones cannot make up the rest.
        """
        if (self.dtype, self.shape, self.strides) != (other.dtype, other.shape, other.strides):
            return False
        apart = (other.address - self.address) // self.dtype.itemsize
        reach = [(n - 1) * abs(stride) for n, stride in zip(self.shape, self.strides, strict=True)]
        splits = ((math.gcd(*self.strides[:n]), sum(reach[n:])) for n in range(1, len(reach) + 1))
        return any(period and inner < apart % period < period - inner for period, inner in splits)


@dataclass(frozen=True)
class Step:
    """out = operation(*operands). An operand is `out` itself, or shares no element with it."""

    operation: str
    operands: tuple[View | float, ...]
    out: View

    @property
    def views(self) -> list[View]:
        return [view for view in (*self.operands, self.out) if isinstance(view, View)]


class Chain:
    """Steps of one shape, in which no thread needs what another has written."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def accepts(self, step: Step) -> bool:
        return len(self.steps) < _MOST_STEPS and not any(
            earlier.out.shape != step.out.shape
            or any(map(earlier.out.clashes, step.views))
            or any(map(step.out.clashes, earlier.views))
            for earlier in self.steps
        )

    @property
    def views(self) -> list[View]:
        return list(dict.fromkeys(view for step in self.steps for view in step.views))

    @property
    def constants(self) -> list[float]:
        return [x for step in self.steps for x in step.operands if not isinstance(x, View)]

    def layout(self) -> Array:
        """The shape and each view's strides, innermost first, with axes merged where all allow."""
        views, axes = self.views, list[Array]()
        table = np.array([views[0].shape, *(view.strides for view in views)], np.int64)
        for axis in table.T[::-1]:
            if axes and (axis[1:] == axes[-1][1:] * axes[-1][0]).all():
                axes[-1][0] *= axis[0]
            else:
                axes.append(axis)
        return np.transpose(
            axes + [[1] + [0] * len(views)] * (-len(axes) % _AXES if axes else _AXES)
        )

    def source(self) -> str:
        """The kernel `elementwise(layout, *views, *constants)`. Each array is read at most once
        and written at most once."""
        number = {view: n for n, view in enumerate(self.views)}
        constants = [f"c{n}" for n in range(len(self.constants))]
        parameters = [f"{C_NAMES[view.dtype]}* a{n}" for view, n in number.items()]
        parameters += [f"float {name}" for name in constants]
        lines = ["const Element element(layout);", "if (!element.exists) return;"]
        known = set()
        for step in self.steps:
            for view in dict.fromkeys(step.views):
                if view not in known:
                    n = number[view]
                    value = f" = a{n}[element.in({n})]" if view in step.operands else ""
                    lines.append(f"{C_NAMES[view.dtype]} x{n}{value};")
                    known.add(view)
            names = [
                f"x{number[x]}" if isinstance(x, View) else constants.pop(0) for x in step.operands
            ]
            lines.append(f"x{number[step.out]} = op::{step.operation}({', '.join(names)});")
        written = sorted({number[step.out] for step in self.steps})
        lines += [f"a{n}[element.in({n})] = x{n};" for n in written]
        body = "".join(f"    {line}\n" for line in lines)
        signature = f"elementwise(const int* layout, {', '.join(parameters)})"
        head = f'constexpr int AXES = {self.layout().shape[1]};\n#include "array/elementwise.cuh"'
        return f'{head}\nextern "C" __global__ void {signature} {{\n{body}}}'
