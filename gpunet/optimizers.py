"""Update rules.

Everything that changes from step to step is worked out on the host, as a row of coefficients per
step, so that a device needs no counter and no power function.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpunet.backend.base import Array, Plan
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
        """(steps, k): what `plan` needs at these steps, which count from 0, and these rates."""
        return rates[:, None]

    @abstractmethod
    def plan(self, plan: Plan, w: Array, g: Array, state: Sequence[Array], c: Array) -> None:
        """Update `w` and `state` in place. `g` is scratch; `c` is the step's coefficients."""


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

    def plan(self, plan: Plan, w: Array, g: Array, state: Sequence[Array], c: Array) -> None:
        direction = g
        if self.momentum:
            (v,) = state
            direction = plan.add(plan.multiply(v, self.momentum, out=v), g, out=v)
        plan.subtract(w, plan.multiply(direction, c[0, ...], out=g), out=w)


@explained(_WHERE_THE_RATE_GOES)
@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam with decoupled weight decay:
    w = (1 - rate * decay) * w - rate * mean(g) / (sqrt(mean(g^2)) + epsilon).

    The state holds the decaying sums of g and g^2. The factors that turn them into unbiased
    means are folded into the coefficients (step, epsilon, keep), which saves passes over memory.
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

    def plan(self, plan: Plan, w: Array, g: Array, state: Sequence[Array], c: Array) -> None:
        m, v = state
        step, epsilon, keep = (c[i, ...] for i in range(3))
        plan.add(plan.multiply(m, self.beta1, out=m), g, out=m)
        plan.add(plan.multiply(v, self.beta2, out=v), plan.square(g, out=g), out=v)
        plan.add(plan.apply("sqrt", v, out=g), epsilon, out=g)
        plan.multiply(plan.apply("divide", m, g, out=g), step, out=g)
        if self.decay:
            plan.multiply(w, keep, out=w)
        plan.subtract(w, g, out=w)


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

    def plan(self, plan: Plan, w: Array, g: Array, state: Sequence[Array], c: Array) -> None:
        plan.multiply(plan.multiply(g, state[0], out=g), c[0, ...], out=g)
        plan.subtract(w, g, out=w)


OPTIMIZERS: dict[str, type[Optimizer]] = {
    kind.name: kind for kind in (Sgd, Adam, LevenbergMarquardt)
}
