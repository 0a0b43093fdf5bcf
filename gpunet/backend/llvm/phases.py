"""Groups scheduled kernels into phases, and gives their buffers places in scratch memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpunet.backend.llvm.fusion import Group, fuse
from gpunet.backend.llvm.kernels import Buffer, Call
from gpunet.backend.llvm.schedule import schedule
from gpunet.backend.llvm.target import Target
from gpunet.backend.llvm.tiling import Schedule
from gpunet.backend.llvm.winograd import rewritten

ALIGNMENT = 128

_CALL_CYCLES = 30_000
"""At least, for a call into Python."""


@dataclass
class Phase:
    """Steps of which none needs another, so that workers need not meet between them."""

    steps: list[Schedule | Call] = field(default_factory=list)
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)

    @property
    def cycles(self) -> int:
        return round(sum(_CALL_CYCLES if isinstance(s, Call) else s.cycles for s in self.steps))

    @property
    def shared_cycles(self) -> int:
        """Those that several workers can share."""
        return round(sum(s.cycles for s in self.steps if isinstance(s, Schedule) and s.shared))


def phases(groups: Sequence[Group], target: Target) -> list[Phase]:
    result: list[Phase] = []
    for fused in fuse(rewritten(groups)):
        for step in [fused] if isinstance(fused, Call) else schedule(fused, target):
            work = step if isinstance(step, Call) else step.kernel
            adds = isinstance(step, Schedule) and step.kernel.overlapping is not None
            if not result or set(result[-1].writes) & {*work.reads, *(work.writes if adds else ())}:
                result.append(Phase())
            result[-1].steps.append(step)
            result[-1].reads += work.reads
            result[-1].writes += work.writes
    return result


def allocate(phases: Sequence[Phase], start: int) -> tuple[dict[Buffer, int], int]:
    """Each scratch buffer's offset, and where they end. A buffer's memory is used again after its
    last reader, the lowest first, which keeps a step in as little cache as can be."""
    last = {buffer: n for n, phase in enumerate(phases) for buffer in (*phase.writes, *phase.reads)}
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for n, phase in enumerate(phases):
        live = [buffer for buffer in live if last[buffer] >= n]
        for buffer in phase.writes:
            if buffer.name is None and buffer not in offsets:
                offset = start
                for other in sorted(live, key=offsets.__getitem__):
                    if offset + buffer.bytes <= offsets[other]:
                        break
                    offset = offsets[other] + aligned(other.bytes)
                offsets[buffer] = offset
                live.append(buffer)
    return offsets, max([start, *(at + aligned(buffer.bytes) for buffer, at in offsets.items())])


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
