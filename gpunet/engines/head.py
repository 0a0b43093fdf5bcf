"""A large dense first layer, shared out by units instead of by samples.

Its weights are most of an MLP. If every worker read them all for its own samples, then after each
step the halves that the others had updated would have to cross between the cores. Instead a worker
applies its own rows to the whole batch, and the tiles start from the sums. Inference on a small
batch gains too, since a core then streams only its part of the weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from gpunet.backend.base import Array, Backend, Plan
from gpunet.backend.geometry import Shape, volume
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.passes import plan_scaling
from gpunet.layers import Dense
from gpunet.layers.base import Layer, LayerContext


class Head:
    """One worker's blocks of rows of `sums` = x @ weight.T."""

    def __init__(
        self,
        backend: Backend,
        transform: InputTransform,
        weight: Array,
        blocks: Sequence[slice],
        sums: Array,
    ) -> None:
        self._plan = plan = backend.plan()
        self.x = plan_scaling(plan, transform, plan.zeros(len(sums), weight.shape[1]))
        for rows in reversed(blocks):  # the last to be updated are still in cache
            plan.matmul(self.x, weight[rows].T, out=sums[:, rows])

    def run(self, stored: Array) -> None:
        self.x[: len(stored)] = stored
        self.x[len(stored) :] = 0
        self._plan.run()


def can_lead(network: Network) -> bool:
    """Whether the first layer is dense, and reads the samples as they are stored."""
    return type(network.stages[0].layer) is Dense and len(network.input_shape) == 1


def own_rows(units: int, blocks: int, worker: int, workers: int) -> list[slice]:
    """A worker's blocks of rows. Where they are cut does not depend on `workers`."""
    own = range(worker * blocks // workers, (worker + 1) * blocks // workers + 1)
    return [slice(a, b) for a, b in pairwise(n * units // blocks for n in own) if a < b]


def headless(network: Network) -> tuple[Network, InputTransform]:
    """The network from the first layer's sums on. Its parameters are those after that weight."""
    first = network.stages[0]
    bias = _Bias(activation=first.layer.activation, name=first.name)
    return Network(first.output, [bias, *network.layers[1:]]), InputTransform(volume(first.output))


@dataclass(frozen=True)
class _Bias(Layer):
    """What is left of a dense layer."""

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"bias": shape}

    def connections(self, shape: Shape) -> int:
        return math.prod(shape)

    def plan_forward(self, plan: Plan, context: LayerContext, x: Array) -> tuple[Array, None]:
        return context.add_bias(plan, x), None

    def plan_backward(self, plan: Plan, context: LayerContext, saved: None, dy: Array) -> None:
        context.sum_bias(plan, dy)
        plan.copy(plan.flatten(dy).T, context.factors["dy"])
