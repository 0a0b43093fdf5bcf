"""Gives each node of a graph a CuPy array, and records the launches that fill it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpunet.backend.base import Array, Plan, interior, locate, view
from gpunet.backend.cupy.launches import Launches
from gpunet.backend.tensor import ELEMENTWISE, LEAVES, VIEWS, Assignment, Tensor, in_order, splits


def lower(
    assignments: Sequence[Assignment], arrays: Mapping[str, Array], launches: Launches
) -> Plan:
    lowering = _Lowering(assignments, arrays, launches)
    for node in lowering.nodes:
        lowering.values[node] = lowering.value(node)
    for target, value in assignments:
        if lowering.in_place.get(value.unshaped) is not target:
            launches.apply("copy", lowering.values[value], out=locate(target, arrays))
    return launches.run


class _Lowering:
    """A result goes straight to its target, or over an operand, if nothing needs that any more."""

    def __init__(
        self, assignments: Sequence[Assignment], arrays: Mapping[str, Array], launches: Launches
    ) -> None:
        self._arrays, self._launches = arrays, launches
        self.nodes = in_order(value for _, value in assignments)
        self.values: dict[Tensor, Array] = {}
        self.in_place: dict[Tensor, Tensor] = {}
        """The results that lie in a target already, and in which."""
        self._targets = {value.unshaped: target for target, value in assignments}
        reads = [x for node in self.nodes if node.op not in VIEWS for x in node.operands]
        self._readers = Counter(map(_memory, [*reads, *(value for _, value in assignments)]))

    def value(self, node: Tensor) -> Array:
        launches, operands = self._launches, [self.values[x] for x in node.operands]
        match node.op, operands:
            case "argument", []:
                return locate(node, self._arrays)
            case "number", [] if node.dtype == "float":
                return node.detail  # a kernel's parameter
            case "constant" | "number", []:
                return launches.constant(node.detail, node.dtype)
            case op, [x] if op in VIEWS:
                x = launches.constant(x, "float") if isinstance(x, float) else x
                # CuPy would make its copy now, not at every run.
                merges = op == "reshape" and not splits(x.shape, node.shape)
                return view(node, launches.contiguous(x) if merges else x)
        self._readers.subtract(map(_memory, node.operands))
        out = self._place(node)
        match node.op, operands:
            case "astype" | "copy", [x]:
                return launches.apply("copy", x, out=out)
            case op, _ if op in ELEMENTWISE:
                return launches.apply(op, *operands, out=out)
            case "sum" | "max", [x]:
                return launches.reduce(node.op, x, node.detail, out)
            case "matmul" | "take", _:
                return getattr(launches, node.op)(*operands, out)
            case "convolve" | "kernel_gradient" | "input_gradient" | "im2col" | "col2im", _:
                return getattr(launches, node.op)(*operands, node.detail, out)
            case "pad", [x]:
                out.fill(node.detail[1])  # once: nothing else writes to it
                launches.apply("copy", x, out=interior(node, out))
                return out
            case "call", _:
                launches.call(node.detail, out, *operands)
                return out
        raise NotImplementedError(f"The CuPy back end lacks {node.op}.")

    def _place(self, node: Tensor) -> Array:
        target, own = self._targets.get(node), node.op in ELEMENTWISE
        if target is not None and node.op != "pad" and not self._readers[_memory(target)]:
            over = [x for x in node.operands if _memory(x) == _memory(target)]
            if not over or (own and all(x.op == "argument" for x in over)):
                self.in_place[node] = target
                return locate(target, self._arrays).reshape(node.shape)
        for x in node.operands if own else ():
            spent = x.unshaped.op not in {*LEAVES, *VIEWS, "pad"} and not self._readers[_memory(x)]
            alone = all(y is x or _memory(y) != _memory(x) for y in node.operands)
            if spent and alone and (x.shape, x.dtype) == (node.shape, node.dtype):
                return self.values[x][...]  # a new object: `Launches` tells values by identity
        return self._launches.zeros(node.shape, node.dtype)


def _memory(node: Tensor) -> object:
    """What holds a node's values."""
    while node.op in VIEWS:
        node = node.operands[0]
    return node.detail if node.op == "argument" else node
