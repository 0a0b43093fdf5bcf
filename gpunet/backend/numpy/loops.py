"""Joins a run of recorded element-wise NumPy calls into one loop, which Numba compiles.

Adam's update is eleven passes over the parameters in NumPy, and five times as fast as one. Only
operations that IEEE 754 rounds exactly are joined, in their order, so no bit of a result changes.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import combinations, groupby
from typing import Any

import numpy as np

from gpunet.backend.base import Array

Call = Callable[[], object]

_EXACT = (np.add, np.subtract, np.multiply, np.divide, np.square, np.sqrt)


def available() -> bool:
    return find_spec("numba") is not None


def joined(calls: Sequence[Call]) -> list[Call]:
    """Calls with the same effect. The first loop of a process takes about 0.3 s and 100 MB."""
    try:
        numba = import_module("numba")
    except ImportError:  # which it raises beside a NumPy that is newer than itself
        return list(calls)
    if numba.config.DISABLE_JIT:
        return list(calls)
    return [call for _, run in groupby(calls, _extent) for call in _join(list(run))]


def _extent(call: Any) -> object:
    """What the calls of one loop agree in, or None for a call that no loop can take."""
    if call.func not in _EXACT:
        return None
    out = call.args[-1]
    alike = (x.dtype == out.dtype and x.shape in (out.shape, ()) for x in call.args)
    whole = out.ndim == 1 and all(x.flags.c_contiguous for x in call.args)
    return (out.size, out.dtype) if whole and all(alike) else None


def _join(run: list[Any]) -> Iterator[Call]:
    if len(run) < 2 or _extent(run[0]) is None:
        yield from run
        return
    arrays = {_place(x): x for call in run for x in call.args}
    if any(np.may_share_memory(a, b) for a, b in combinations(arrays.values(), 2)):
        yield from run  # one turn of the loop might need what another writes
        return
    number = {place: n for n, place in enumerate(arrays)}
    steps = [(call.func.__name__, [number[_place(x)] for x in call.args]) for call in run]
    yield partial(_compiled(_source(steps, [x.ndim for x in arrays.values()])), *arrays.values())


def _place(x: Array) -> tuple[int, int]:
    return x.ctypes.data, x.ndim


def _source(steps: list[tuple[str, list[int]]], axes: list[int]) -> str:
    """A step is a function and the numbers of its operands and its result among the arrays."""
    known = {n for n, count in enumerate(axes) if not count}
    lines = [f"def loop({', '.join(f'a{n}' for n in range(len(axes)))}):"]
    lines += [f"    x{n} = a{n}[()]" for n in sorted(known)]
    lines.append(f"    for i in range(len(a{axes.index(1)})):")
    for function, (*operands, out) in steps:
        lines += [f"        x{n} = a{n}[i]" for n in sorted({*operands} - known)]
        lines.append(f"        x{out} = np.{function}({', '.join(f'x{n}' for n in operands)})")
        known |= {*operands, out}
    lines += [f"        a{n}[i] = x{n}" for n in sorted({numbers[-1] for _, numbers in steps})]
    return "\n".join(lines)


@cache
def _compiled(source: str) -> Callable[..., None]:
    names: dict[str, Any] = {"np": np}
    exec(source, names)
    compiler = import_module("numba").njit(nogil=True, error_model="numpy")
    loop: Callable[..., None] = compiler(names["loop"])
    return loop
