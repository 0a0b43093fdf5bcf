"""NumPy as a back end: it works through a graph node by node. It is written to be read."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend import processor
from gpunet.backend.base import Array, Backend, Plan, interior, locate, to_host, view
from gpunet.backend.numpy import blas, convolution
from gpunet.backend.tensor import ELEMENTWISE, VIEWS, Assignment, Tensor, in_order

_NOTHING = nullcontext()


class CpuBackend(Backend):
    name = "cpu"
    xp = np
    micro_batch_units = 300_000

    def __init__(self, threads: int | None = None, dtype: DTypeLike = np.float32) -> None:
        self.threads = threads or processor.cores()
        self.dtype = dtype

    @property
    def hardware(self) -> str:
        return f"{processor.name()}, {self.threads} core{'s' * (self.threads > 1)}"

    def plan(self, assignments: Sequence[Assignment], arrays: Mapping[str, Array]) -> Plan:
        nodes = in_order(value for _, value in assignments)
        last_reader = {x: node for node in nodes for x in node.operands}
        last_reader |= {value: target for target, value in assignments}

        def run() -> None:
            values: dict[Tensor, Array] = {}
            with blas.one_thread, np.errstate(all="ignore"):  # divergence shows in the loss
                for node in nodes:
                    result = self._evaluate(node, [values[x] for x in node.operands], arrays)
                    values[node] = np.asarray(result, self.type_of(node.dtype))
                    for x in node.operands:
                        if last_reader[x] is node:
                            values.pop(x, None)
            for target, value in assignments:
                locate(target, arrays)[...] = values[value]

        return run

    def _evaluate(self, node: Tensor, operands: list[Array], arrays: Mapping[str, Array]) -> Array:
        match node.op, operands:
            case "argument", []:
                return locate(node, arrays)
            case "constant" | "number", []:
                return node.detail
            case "astype" | "copy", [x]:
                return x.copy()
            case op, _ if op in ELEMENTWISE or op == "matmul":
                return getattr(np, op)(*operands)
            case op, [x] if op in VIEWS:
                return view(node, x)
            case "sum" | "max", [x]:
                return getattr(x, node.op)(node.detail)
            case "take", [x, places]:
                return x.take(places)
            case "pad", [x]:
                padded = np.full(node.shape, node.detail[1], x.dtype)
                interior(node, padded)[...] = x
                return padded
            case "convolve" | "input_gradient" | "im2col" | "col2im", _:
                return getattr(convolution, node.op)(*operands, node.detail)
            case "kernel_gradient", [x, dy]:
                return convolution.kernel_gradient(x, dy, node.detail, node.shape)
            case "call", _:
                read_only = (np.broadcast_to(x, x.shape) for x in operands)
                node.detail(out := self.zeros(node.shape), *read_only)
                return out
        raise NotImplementedError(f"The NumPy back end lacks {node.op}.")

    def active(self) -> AbstractContextManager[object]:
        return _NOTHING

    def free_bytes(self) -> float:
        return math.inf

    def put(self, array: Array) -> Array:
        return np.ascontiguousarray(to_host(array))
