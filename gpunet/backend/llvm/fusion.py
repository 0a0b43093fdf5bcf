"""Cuts a graph into kernels.

It goes from the results back to the arguments. By the time that it reaches a node, it knows every
kernel that uses the node, and at which places. A node with one user is computed there, in
registers; any other gets a buffer and a kernel of its own.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from gpunet.backend.geometry import Shape
from gpunet.backend.llvm import primitives
from gpunet.backend.llvm.kernels import Access, Axis, Buffer, Call, Expression, Index, Kernel, flat
from gpunet.backend.llvm.primitives import REDUCTIONS, Place
from gpunet.backend.tensor import ELEMENTWISE, LEAVES, VIEWS, Assignment, Tensor, in_order, splits

Group = Sequence[Assignment]
"""Assignments of one shape, which are made together. No group may read another's targets."""

Step = Kernel | Call

_WRITTEN_OUT = 4
"""So many terms are added up without a loop, as a 2 x 2 pooling's are."""

_RECOMPUTED = 4
"""A value may be asked for so often before it is stored. `schedule` unrolls that much."""

_LARGEST_KERNEL = 300
"""In operations, which bounds the compiler's time and recursion."""

_ALIASED, _CACHE_LINE = 256, 16
"""Maps that lie a multiple of so many values apart would crowd into a few of the cache's sets."""

_WEIGHT_SHAPED = "kernel_gradient", "over_micro_batches"


class _Use(NamedTuple):
    kernel: Kernel
    place: Place
    reducing: bool = False
    """Inside the loops of the kernel's reduction."""

    @property
    def evaluations(self) -> int:
        return self.kernel.size * (math.prod(self.kernel.reduced.values()) if self.reducing else 1)


def calls(groups: Sequence[Group]) -> list[Tensor]:
    """The nodes that `Call.number` counts."""
    return [node for node in nodes(groups) if node.op == "call"]


def nodes(groups: Sequence[Group]) -> list[Tensor]:
    return in_order(value for group in groups for _, value in group)


def fuse(groups: Sequence[Group]) -> list[Step]:
    """The kernels and calls that make these assignments, in the order in which they must run."""
    return _Fusion(groups).steps


class _Fusion:
    def __init__(self, groups: Sequence[Group]) -> None:
        graph, self._calls = nodes(groups), calls(groups)
        self._uses: dict[Tensor, dict[_Use, Expression]] = defaultdict(dict)
        self._operations: dict[Kernel, int] = defaultdict(int)
        self._buffers: dict[Tensor, Buffer] = {}
        self._maps_apart = _spaced_maps(graph)
        self._needs_buffer = {x for node in graph for x in _addressed(node)}
        results = [self._assign(group) for group in groups if not self._stored_in_place(group)]
        steps = [step for node in reversed(graph) for step in reversed(self._visit(node))][::-1]
        # Each result follows the last step that it needs, while that step's values are in cache.
        ready = {buffer: n for n, step in enumerate(steps) for buffer in step.writes}
        order = [(n, step) for n, step in enumerate(steps)]
        order += [(max((ready.get(b, -1) for b in k.reads), default=-1), k) for k in results]
        self.steps = [step for _, step in sorted(order, key=lambda pair: pair[0])]

    def _stored_in_place(self, group: Group) -> bool:
        """Make a lone value's buffer its target, so that one with further users is not copied."""
        target, node = group[0][0], group[0][1].unshaped
        if len(group) > 1 or node.op in LEAVES or node.op in VIEWS or node in self._buffers:
            return False
        self._buffers[node] = self._buffer(target)
        self._needs_buffer.add(node)
        self._maps_apart.pop(node, None)
        return True

    def _assign(self, group: Group) -> Kernel:
        kernel, place = _loops(group[0][0].shape)
        for target, value in group:
            access = Access(self._buffer(target), flat(place, target.shape))
            kernel.stores.append((access, self._read(value, _Use(kernel, place))))
        return kernel

    def _visit(self, node: Tensor) -> list[Step]:
        uses = self._uses.pop(node, {})
        inlined = self._inlines(node, list(uses))
        for use, hole in uses.items():
            value = self._value(node, use) if inlined else self._load(node, use.place)
            hole.operands = (value,)
        return [] if inlined or node.op in ("argument", "constant") else self._store(node)

    def _inlines(self, node: Tensor, uses: list[_Use]) -> bool:
        if node in self._needs_buffer:
            return False
        if node.op in VIEWS or node.op == "number":
            return True
        if not uses or not (node.op in ELEMENTWISE or node.op in REDUCTIONS or node.op == "take"):
            return False
        kernel, count = uses[0].kernel, sum(use.evaluations for use in uses)
        if any(use.kernel is not kernel for use in uses) or count > _RECOMPUTED * node.size:
            return False
        if self._operations[kernel] > _LARGEST_KERNEL or primitives.domain(node) != node.shape:
            return False
        if node.op not in REDUCTIONS or _few(primitives.terms(node, uses[0].place).axes):
            return True
        return len(uses) == 1 and count <= node.size and not kernel.reduction

    def _read(self, node: Tensor, use: _Use) -> Expression:
        """Stands for the node's value at a place, until the node is visited."""
        return self._uses[node].setdefault(use, Expression("same"))

    def _value(self, node: Tensor, use: _Use) -> Expression:
        """The node's formula at one place."""
        place = use.place

        def read(x: Tensor, place: Place) -> Expression:
            return self._read(x, use._replace(place=place))

        if node.op == "number":
            return Expression("number", detail=node.detail)
        if node.op == "reshape" and not splits(node.operands[0].shape, node.shape):
            return self._load(node.operands[0], place, node.shape)
        if node.op in VIEWS or node.op == "copy":
            return read(node.operands[0], _behind(node, place))
        self._operations[use.kernel] += 1
        if node.op in REDUCTIONS:
            return self._reduction(node, use)
        if node.op == "take":
            (row, start), places = _row(node.operands[0]), read(node.operands[1], place)
            return Expression("gather", (places,), Access(self._buffer(row), Index(offset=start)))
        operands = tuple(read(x, _broadcast(place, x.shape)) for x in node.operands)
        return Expression(node.op, operands, node.dtype)

    def _reduction(self, node: Tensor, use: _Use) -> Expression:
        axes, places = primitives.terms(node, use.place)
        op, combine = ("max", "maximum") if node.op == "max" else ("sum", "add")

        def term(move: Callable[[Index], Index], reducing: bool) -> Expression:
            factors = (
                self._read(x, _Use(use.kernel, tuple(map(move, place)), reducing))
                for x, place in zip(node.operands, places, strict=True)
            )
            return reduce(lambda a, b: Expression("multiply", (a, b)), factors)

        if _few(axes):
            turns = product(*(range(axis.extent) for axis in axes))
            moves = (_fixing(dict(zip(axes, turn, strict=True))) for turn in turns)
            terms = [term(move, use.reducing) for move in moves]
            return reduce(lambda a, b: Expression(combine, (a, b)), terms)
        use.kernel.reduced = {axis: axis.extent for axis in axes}
        use.kernel.reduction = Expression(op, (term(lambda index: index, True),))
        return use.kernel.reduction

    def _store(self, node: Tensor) -> list[Step]:
        """The steps that fill the node's buffer."""
        if node.op == "call":
            operands = [self._buffer(x.unshaped) for x in node.operands]
            return [Call(self._calls.index(node), [self._buffer(node)], operands)]
        if node.op == "pad":
            return self._pad(node)
        if node.op == "assemble":
            return self._assemble(node)
        kernel, place = _loops(shape := primitives.domain(node))
        value = self._value(node, _Use(kernel, place))
        if node.op != "input_gradient":
            kernel.stores.append((self._access(node, place, shape), value))
            return [kernel]
        kernel.stores.append((self._access(node, primitives.scattered(node, place)), value))
        kernel.overlapping = tuple(kernel.axes)[1:5]
        return [self._fill(node, (0,) * len(node.shape), node.shape, 0.0), kernel]

    def _pad(self, node: Tensor) -> list[Step]:
        (x,), (before, value), steps = node.operands, node.detail, list[Step]()
        for n, (first, length) in enumerate(zip(before, x.shape, strict=True)):
            for start, stop in ((0, first), (first + length, node.shape[n])):
                corner = *before[:n], start, *[0] * len(before[n + 1 :])
                shape = *x.shape[:n], stop - start, *node.shape[n + 1 :]
                steps += [self._fill(node, corner, shape, value)] if start < stop else []
        kernel, place = _loops(x.shape)
        inside = self._access(node, tuple(map(Index.__add__, place, before)))
        kernel.stores.append((inside, self._read(x, _Use(kernel, place))))
        return [*steps, kernel]

    def _assemble(self, node: Tensor) -> list[Step]:
        """One kernel puts each operand where an index of the node would find it. `detail` has those
        indices and, if operands meet and add up, the axes along which they do."""
        (picks, overlapping), (kernel, place) = node.detail, _loops(node.operands[0].shape)
        for x, own in zip(node.operands, picks, strict=True):
            access = self._access(node, _picked(own, place))
            kernel.stores.append((access, self._read(x, _Use(kernel, place))))
        if overlapping is None:
            return [kernel]
        kernel.overlapping = tuple(list(kernel.axes)[n] for n in overlapping)
        return [self._fill(node, (0,) * len(node.shape), node.shape, 0.0), kernel]

    def _fill(self, node: Tensor, corner: Shape, shape: Shape, value: float) -> Kernel:
        kernel, place = _loops(shape)
        access = self._access(node, tuple(map(Index.__add__, place, corner)))
        kernel.stores.append((access, Expression("number", detail=value)))
        return kernel

    def _load(self, node: Tensor, place: Place, shape: Shape | None = None) -> Expression:
        return Expression("load", detail=self._access(node, place, shape))

    def _access(self, node: Tensor, place: Place, shape: Shape | None = None) -> Access:
        """An element of the node's buffer, by its place in the node or in a reshape of it."""
        shape = node.shape if shape is None else shape
        apart = self._maps_apart.get(node, ())
        index = flat(place[len(apart) :], shape[len(apart) :])
        for part, stride in reversed(list(zip(place, apart, strict=False))):
            index = part * stride + index
        return Access(self._buffer(node), index)

    def _buffer(self, node: Tensor) -> Buffer:
        if node not in self._buffers:
            if node.op == "argument":
                buffer = Buffer(node.size, node.dtype, *node.detail)
            elif node.op == "constant":
                buffer = Buffer(node.size, node.dtype, values=node.detail)
            else:
                apart = self._maps_apart.get(node)
                dtype = "int32" if node.dtype == "int32" else "float"  # bytes are loaded as floats
                buffer = Buffer(apart[0] * len(node) if apart else node.size, dtype)
            self._buffers[node] = buffer
        return self._buffers[node]


def _addressed(node: Tensor) -> list[Tensor]:
    """The operands that this node can only read from memory."""
    if node.op == "reshape" and not splits(node.operands[0].shape, node.shape):
        return [node.operands[0]]
    if node.op == "take":
        return [_row(node.operands[0])[0]]
    return [x.unshaped for x in node.operands] if node.op == "call" else []


def _spaced_maps(graph: list[Tensor]) -> dict[Tensor, Shape]:
    """The strides of the leading axes, for those nodes that gain by a gap between their maps."""

    def gapped(stride: int) -> int:
        return stride + _CACHE_LINE * (stride % _ALIASED == 0)

    spaced: dict[Tensor, Shape] = {}
    for node in graph:
        if node.op in ("assemble", "einsum") and len(node.shape) == 5:  # a stack of activations
            apart = gapped(math.prod(node.shape[2:]))
            spaced[node] = gapped(node.shape[1] * apart), apart
        elif len(node.shape) > 1 and node.operands and node.op not in _WEIGHT_SHAPED:
            area = node.size // len(node)
            spaced |= {node: (gapped(area),)} if area % _ALIASED == 0 else {}
    for node in graph:
        for x in _addressed(node):
            if node.op != "reshape" or node.shape[:1] != x.shape[:1]:
                spaced.pop(x, None)
    return spaced


def _row(row: Tensor) -> tuple[Tensor, int]:
    """What holds a row that is gathered from, and where in it the row starts."""
    if row.op == "index" and len(row.detail) == 1 and row.detail[0].step == 1:
        return row.operands[0].unshaped, row.detail[0].start
    return row.unshaped, 0


def _loops(shape: Shape) -> tuple[Kernel, Place]:
    axes = list(map(Axis, shape))
    return Kernel({axis: axis.extent for axis in axes}), tuple(map(Index.of, axes))


def _few(axes: list[Axis]) -> bool:
    return math.prod(axis.extent for axis in axes) <= _WRITTEN_OUT and not any(
        a.limit for a in axes
    )


def _fixing(values: dict[Axis, int]) -> Callable[[Index], Index]:
    def move(index: Index) -> Index:
        offset = index.offset + sum(index.stride(axis) * value for axis, value in values.items())
        return Index(tuple(term for term in index.terms if term[0] not in values), offset)

    return move


def _broadcast(place: Place, shape: Shape) -> Place:
    own = place[len(place) - len(shape) :]
    return tuple(index if n > 1 else Index() for index, n in zip(own, shape, strict=True))


def _picked(picks: Sequence[int | range], place: Place) -> Place:
    rest = iter(place)
    return tuple(
        Index(offset=pick) if isinstance(pick, int) else next(rest) * pick.step + pick.start
        for pick in picks
    )


def _behind(view: Tensor, place: Place) -> Place:
    """Where a place in a view lies in its operand."""
    shape = view.operands[0].shape
    match view.op:
        case "transpose":
            return tuple(place[view.detail.index(n)] for n in range(len(shape)))
        case "index":
            return _picked(view.detail, place)
        case "reshape":  # which only splits axes
            parts, whole = zip(place, view.shape, strict=True), []
            for length in shape:
                index, covered = Index(), 1
                while covered < length:
                    part, n = next(parts)
                    index, covered = index * n + part, covered * n
                whole.append(index)
            return tuple(whole)
    return _broadcast(place, shape)
