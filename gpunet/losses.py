"""What training minimises.

A loss sees outputs `y` and targets `t`, both (outputs, samples). For a class label, `t` is 1 in
that class's row and 0 elsewhere; for regression it holds the wanted values.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from gpunet.backend.tensor import Tensor, exp, log, maximum, number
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
    def value_and_gradient(self, y: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's loss, and its gradient by y."""

    @abstractmethod
    def curvature(self, y: Tensor, t: Tensor) -> Tensor:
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

    def value_and_gradient(self, y: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        dy = self.scale * t
        return (y * dy).sum(0), dy

    def curvature(self, y: Tensor, t: Tensor) -> Tensor:
        return self.scale * t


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

    def value_and_gradient(self, y: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        scores = (-self.scale * y).pad((0, 0), (1, 0), -self.j)
        losses, gradient = _cross_entropy(scores, t)
        return losses, -self.scale * gradient


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """E = -log softmax(y)_label."""

    name = "cross-entropy"
    needs_classes = True

    @property
    def gain(self) -> float:
        return 1.0

    def value_and_gradient(self, y: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        return _cross_entropy(y, t)

    def curvature(self, y: Tensor, t: Tensor) -> Tensor:
        p = softmax(y)[0]
        return p * (1 - p)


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

    def value_and_gradient(self, y: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        dy = y - (self.low + (1 - self.low) * t)
        return 0.5 * (dy * dy).sum(0), dy

    def curvature(self, y: Tensor, t: Tensor) -> Tensor:
        return number(1).broadcast_to(*y.shape)


LOSSES: dict[str, type[Loss]] = {
    kind.name: kind for kind in (Distance, Map, CrossEntropy, SquaredError)
}


def softmax(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The softmax down each column, the scores less their largest, and their total of exp."""
    shifted = scores - scores.max(0)
    powers = exp(maximum(shifted, SMALLEST_EXPONENT))
    total = powers.sum(0)
    return powers / total, shifted, total


def _cross_entropy(scores: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """-log softmax(scores)_label and its gradient. `scores` may have more rows than `t`."""
    p, shifted, total = softmax(scores)
    return log(total) - (shifted[: len(t)] * t).sum(0), p[: len(t)] - t
