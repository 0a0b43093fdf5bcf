"""Update rules.

Everything that changes from step to step is worked out on the host, as a row of coefficients per
step, so that a device needs no counter and no power function.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.tensor import Tensor, sqrt
from gpunet.keywords import explained
from gpunet.layers.settings import LARGE, Named, bound

_BELOW_ONE = 0.999999
_WHERE_THE_RATE_GOES = "The learning rate goes to fit: model.fit(..., lr=0.001)."


class Optimizer(Named, ABC):
    @property
    @abstractmethod
    def slots(self) -> int:
        """How many numbers it keeps per parameter. They start at zero."""

    def coefficients(self, rates: Array, steps: Array) -> Array:
        """(steps, k): what `update` needs at these steps, which count from 0, and these rates."""
        return rates[:, None]

    @abstractmethod
    def update(self, w: Tensor, g: Tensor, state: Sequence[Tensor], c: Tensor) -> list[Tensor]:
        """The new `w`, and then the new `state`. `c` holds the step's coefficients."""


@explained(_WHERE_THE_RATE_GOES)
@dataclass(frozen=True, kw_only=True)
class Sgd(Optimizer):
    """v = momentum * v + g; w -= rate * v. Without momentum, plain gradient descent."""

    name = "sgd"
    momentum: float = 0.0

    def __post_init__(self) -> None:
        bound(self, momentum=(0, _BELOW_ONE))

    @property
    def slots(self) -> int:
        return 1 if self.momentum else 0

    def update(self, w: Tensor, g: Tensor, state: Sequence[Tensor], c: Tensor) -> list[Tensor]:
        rate = c[0]
        if not self.momentum:
            return [w - rate * g]
        v = self.momentum * state[0] + g
        return [w - rate * v, v]


@explained(_WHERE_THE_RATE_GOES)
@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam with decoupled weight decay:
    w = (1 - rate * decay) * w - rate * mean(g) / (sqrt(mean(g^2)) + epsilon).

    The state holds the decaying sums of g and g^2. The factors that turn them into unbiased
    means are folded into the coefficients (step, epsilon, keep), which saves operations.
    """

    name = "adam"
    beta1: float = 0.9
    beta2: float = 0.99
    epsilon: float = 1e-8
    decay: float = 0.0

    def __post_init__(self) -> None:
        bound(self, beta1=(0, _BELOW_ONE), beta2=(0, _BELOW_ONE))
        bound(self, epsilon=(1e-30, LARGE), decay=(0, LARGE))

    @property
    def slots(self) -> int:
        return 2

    def coefficients(self, rates: Array, steps: Array) -> Array:
        first = (1 - self.beta1) / (1 - self.beta1 ** (steps + 1.0))
        second = np.sqrt((1 - self.beta2) / (1 - self.beta2 ** (steps + 1.0)))
        return np.stack([rates * first / second, self.epsilon / second, 1 - rates * self.decay], 1)

    def update(self, w: Tensor, g: Tensor, state: Sequence[Tensor], c: Tensor) -> list[Tensor]:
        (m, v), (step, epsilon, keep) = state, (c[0], c[1], c[2])
        m = self.beta1 * m + g
        v = self.beta2 * v + g * g
        return [keep * w - step * (m / (sqrt(v) + epsilon)), m, v]


@explained(_WHERE_THE_RATE_GOES)
@dataclass(frozen=True, kw_only=True)
class LevenbergMarquardt(Optimizer):
    """Stochastic diagonal Levenberg-Marquardt: w -= rate / (mu + h) * g.

    Before each epoch the training loop averages h, the Gauss-Newton diagonal, over `samples`
    samples and stores 1 / (mu + h) as the state.
    """

    name = "levenberg-marquardt"
    mu: float = 0.02
    samples: int = 500

    def __post_init__(self) -> None:
        bound(self, mu=(1e-30, LARGE))
        bound(self, whole=True, samples=(1, LARGE))

    @property
    def slots(self) -> int:
        return 1

    def update(self, w: Tensor, g: Tensor, state: Sequence[Tensor], c: Tensor) -> list[Tensor]:
        rate, step_sizes = c[0], state[0]
        return [w - rate * (step_sizes * g), step_sizes]


OPTIMIZERS: dict[str, type[Optimizer]] = {
    kind.name: kind for kind in (Sgd, Adam, LevenbergMarquardt)
}
