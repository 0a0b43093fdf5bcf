"""A large dense first layer, shared out by units instead of by samples.

Its weights are most of an MLP. If every worker read them all for its own samples, then after each
step the halves that the others had updated would have to cross between the cores. Instead a worker
applies its own rows to the whole batch, and the tiles start from the sums.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpunet.backend.base import Array, Backend, Plan
from gpunet.backend.geometry import Shape
from gpunet.engines.base import Feed
from gpunet.engines.passes import plan_scaling
from gpunet.layers.base import Layer, Site
from gpunet.network import Network


class Head:
    """One worker's blocks of rows of `sums` = x @ weight.T."""

    def __init__(
        self, backend: Backend, feed: Feed, weight: Array, blocks: Sequence[slice], sums: Array
    ) -> None:
        self._plan = plan = backend.plan()
        self.x = plan_scaling(plan, feed, plan.zeros(len(sums), weight.shape[1]))
        for rows in reversed(blocks):  # the last to be updated are still in cache
            plan.matmul(self.x, weight[rows].T, out=sums[:, rows])

    def run(self, stored: Array) -> None:
        self.x[: len(stored)] = stored
        self.x[len(stored) :] = 0
        self._plan.run()


def headless(network: Network) -> Network:
    """The network from the first layer's sums on. Its parameters are those after that weight."""
    first = network.stages[0]
    bias = _Bias(activation=first.layer.activation, name=first.name)
    return Network(first.output, [bias, *network.layers[1:]])


@dataclass(frozen=True)
class _Bias(Layer):
    """What is left of a dense layer."""

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def parameter_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"bias": shape}

    def connections(self, shape: Shape) -> int:
        return math.prod(shape)

    def plan_forward(self, plan: Plan, site: Site, x: Array) -> tuple[Array, None]:
        return site.add_bias(plan, x), None

    def plan_backward(self, plan: Plan, site: Site, saved: None, dy: Array) -> None:
        site.sum_bias(plan, dy)
        plan.copy(plan.flatten(dy).T, site.factors["dy"])
