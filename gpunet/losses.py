"""What training minimises.

A loss sees outputs `y` and targets `t`, both (outputs, samples). For a class label, `t` is 1 in
that class's row and 0 elsewhere; for regression it holds the wanted values.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from gpunet.backend.base import Array, Plan
from gpunet.layers.settings import LARGE, Named, bound

SMALLEST_EXPONENT = -40.0
"""Keeps the softmax's tail, and all gradients made from it, clear of slow denormal numbers."""


class Loss(Named, ABC):
    on_distances: ClassVar[bool] = False
    """Whether it is for the outputs of an RBF layer."""
    needs_classes: ClassVar[bool] = False
    """Whether it makes no sense for regression."""

    @property
    @abstractmethod
    def gain(self) -> float:
        """Class probabilities are softmax(gain * y)."""

    @abstractmethod
    def plan(self, plan: Plan, y: Array, t: Array) -> tuple[Array, Array]:
        """Each sample's loss, and its gradient by y. May overwrite `t`."""

    @abstractmethod
    def plan_curvature(self, plan: Plan, y: Array, t: Array) -> Array:
        """What the Gauss-Newton pass starts from."""


@dataclass(frozen=True)
class Distance(Loss):
    """E = scale * y_label. Trainable centres collapse under it."""

    name = "distance"
    on_distances = needs_classes = True
    scale: float = 1.0

    def __post_init__(self) -> None:
        bound(self, scale=(1e-6, 1_000_000))

    @property
    def gain(self) -> float:
        return -self.scale

    def plan(self, plan: Plan, y: Array, t: Array) -> tuple[Array, Array]:
        dy = plan.multiply(t, self.scale, out=t)
        return plan.sum(plan.multiply(y, dy), 0), dy

    def plan_curvature(self, plan: Plan, y: Array, t: Array) -> Array:
        return plan.multiply(t, self.scale)


@dataclass(frozen=True)
class Map(Distance):
    """Maximum a posteriori: with d = scale * y, E = d_label + log(exp(-j) + sum_i exp(-d_i)).

    `j` stands for "none of these". The curvature is that of the first term alone.
    """

    name = "map"
    j: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        bound(self, j=(0, LARGE))

    def plan(self, plan: Plan, y: Array, t: Array) -> tuple[Array, Array]:
        scores = plan.copy(plan.constant(-self.j), out=plan.zeros(len(y) + 1, y.shape[1]))
        plan.multiply(y, -self.scale, out=scores[:-1])
        losses, gradient = _cross_entropy(plan, scores, t)
        return losses, plan.multiply(gradient, -self.scale, out=gradient)


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """E = -log softmax(y)_label."""

    name = "cross-entropy"
    needs_classes = True

    @property
    def gain(self) -> float:
        return 1.0

    def plan(self, plan: Plan, y: Array, t: Array) -> tuple[Array, Array]:
        return _cross_entropy(plan, y, t)

    def plan_curvature(self, plan: Plan, y: Array, t: Array) -> Array:
        p = _softmax(plan, y)[0]
        return plan.multiply(p, plan.subtract(1.0, p))


@dataclass(frozen=True)
class SquaredError(Loss):
    """E = 1/2 sum (y - d)^2, where d = low + (1 - low) * t.

    `low` is the target of the classes that a sample is not in: -1 suits the scaled tanh.
    """

    name = "squared-error"
    low: float = 0.0

    def __post_init__(self) -> None:
        bound(self, low=(-10, 0.9))

    @property
    def gain(self) -> float:
        return 8 / (1 - self.low)  # outputs that meet their targets give odds of e^8 to 1

    def plan(self, plan: Plan, y: Array, t: Array) -> tuple[Array, Array]:
        if self.low:
            plan.add(plan.multiply(t, 1 - self.low, out=t), self.low, out=t)
        dy = plan.subtract(y, t, out=t)
        return plan.multiply(plan.sum(plan.square(dy), 0), 0.5), dy

    def plan_curvature(self, plan: Plan, y: Array, t: Array) -> Array:
        return plan.copy(plan.constant(1.0), out=plan.zeros(*y.shape))


LOSSES: dict[str, type[Loss]] = {
    kind.name: kind for kind in (Distance, Map, CrossEntropy, SquaredError)
}


def _softmax(plan: Plan, scores: Array) -> tuple[Array, Array, Array]:
    """The softmax down each column, the scores less their largest, and their total of exp."""
    shifted = plan.subtract(scores, plan.reduce("max", scores, 0))
    p = plan.apply("maximum", shifted, SMALLEST_EXPONENT)
    total = plan.sum(plan.apply("exp", p, out=p), 0)
    return plan.apply("divide", p, total, out=p), shifted, total


def _cross_entropy(plan: Plan, scores: Array, t: Array) -> tuple[Array, Array]:
    """-log softmax(scores)_label and its gradient. `scores` may have more rows than `t`."""
    p, shifted, total = _softmax(plan, scores)
    wanted = plan.sum(plan.multiply(shifted[: len(t)], t), 0)
    return plan.subtract(plan.apply("log", total), wanted), plan.subtract(p[: len(t)], t, out=t)
