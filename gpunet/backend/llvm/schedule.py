"""Chooses how a kernel's loops are run.

Nothing is timed, so a kernel always sums in the same order on one kind of processor.
"""

from dataclasses import replace
from heapq import nsmallest

from gpunet.backend.llvm.kernels import (
    Access,
    Buffer,
    Expression,
    Index,
    Kernel,
    flat,
)
from gpunet.backend.llvm.locality import block_size, ordered
from gpunet.backend.llvm.target import Target
from gpunet.backend.llvm.tiling import Reduction, Schedule, elementwise

_FINALISTS = 4
"""So many of the best tiles are also judged by their traffic between the caches."""


def schedule(kernel: Kernel, target: Target) -> list[Schedule]:
    """One schedule, or two for a kernel that is better run in two parts."""
    kernel.merge_axes()
    kernel.check_bounds()
    if not kernel.reduction:
        return [ordered(elementwise(kernel, target), target)]
    close = nsmallest(_FINALISTS, Reduction(kernel, target).candidates(), lambda each: each.cycles)
    finalists = (ordered(replace(each, block=block_size(each, target)), target) for each in close)
    best = min(finalists, key=lambda each: each.cycles)
    apart = best.block or best.vector in kernel.reduced
    if apart and [value.resolved for _, value in kernel.stores] != [kernel.reduction]:
        return [each for part in _without_epilogue(kernel) for each in schedule(part, target)]
    return [best]


def _without_epilogue(kernel: Kernel) -> tuple[Kernel, Kernel]:
    """For sums that are not whole at the end of a tile, or not side by side in a vector."""
    assert kernel.reduction
    place = (Index(((axis, 1),)) for axis in kernel.axes)
    sums = Access(Buffer(kernel.size), flat(place, kernel.axes.values()))
    alone = replace(kernel.reduction)
    first = Kernel(dict(kernel.axes), [(sums, alone)], alone, kernel.reduced)
    kernel.reduction.op, kernel.reduction.operands = "same", (Expression("load", detail=sums),)
    return first, replace(kernel, reduction=None, reduced={})
