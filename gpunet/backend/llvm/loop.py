"""What a compiled program does: a loop over batches of samples.

A batch is cut into *rounds*, and a round into *micro-batches*, which workers take side by side.
Micro-batches share nothing but what they leave in KEPT buffers, which the round then adds up in
their order. So the workers decide who computes a sum, and never how.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from gpunet.backend.llvm.fusion import Group
from gpunet.backend.tensor import Tensor, in_order

ORDER = "order"
"""The argument that lists, as int32, the rows that DRAWN arguments are to give."""


class Role(Enum):
    """How an argument differs from the array that is given for it. Those without one do not."""

    DRAWN = auto()
    """(samples, ...): the micro-batch's rows, as the order names them."""
    LISTED = auto()
    """(samples, ...): the micro-batch's rows, as they come."""
    WRITTEN = auto()
    """The same, for results."""
    SHARE = auto()
    """(samples,): each sample's share of the batch. Those that only fill a micro-batch up, which
    repeat the batch's first, have none. No array is given."""
    KEPT = auto()
    """A micro-batch's own row of what the round sees as (micro-batches, ...). No array is given."""
    STEP = auto()
    """The batch's own row."""


@dataclass(frozen=True)
class Loop:
    samples: int
    """In a micro-batch."""
    micro_batches: int
    """In a round; or 0 where nothing is kept, and a round may be of any length."""
    roles: Mapping[str, Role]
    each_micro_batch: Sequence[Group]
    each_round: Sequence[Group] = ()
    each_batch: Sequence[Group] = ()

    @property
    def stages(self) -> tuple[Sequence[Group], ...]:
        return self.each_micro_batch, self.each_round, self.each_batch

    @cached_property
    def nodes(self) -> list[Tensor]:
        return in_order(
            x for stage in self.stages for group in stage for pair in group for x in pair
        )

    @cached_property
    def arguments(self) -> dict[str, list[Tensor]]:
        """By name. The micro-batch's come first."""
        found: dict[str, list[Tensor]] = {}
        for node in self.nodes:
            if node.op == "argument":
                found.setdefault(node.detail[0], []).append(node)
        return found

    @cached_property
    def given(self) -> list[str]:
        """The names of the arrays that a call takes, in the order of their slots."""
        own = Role.SHARE, Role.KEPT
        names = [name for name in self.arguments if self.roles.get(name) not in own]
        return names + [ORDER] * (Role.DRAWN in self.roles.values())

    @cached_property
    def constants(self) -> list[Tensor]:
        """They can be large, so they are no part of the code: a program copies them in."""
        return [node for node in self.nodes if node.op == "constant"]

    def digest(self) -> bytes:
        """Of all that the code depends on: the graph itself, not the Python that recorded it."""
        number = {node: n for n, node in enumerate(self.nodes)}
        stages = [[[(number[a], number[b]) for a, b in g] for g in stage] for stage in self.stages]
        digest = hashlib.sha256(
            repr((self.samples, self.micro_batches, self.roles, stages)).encode()
        )
        for node in self.nodes:
            operands = [number[x] for x in node.operands]
            digest.update(repr((node, operands, _detail(node))).encode())
        return digest.digest()


def _detail(node: Tensor) -> object:
    match node.op:
        case "over_micro_batches":
            return node.detail, node.detail.operands, node.detail.detail
        case "call" | "constant":
            return None
    return node.detail
