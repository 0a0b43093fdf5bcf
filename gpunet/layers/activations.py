"""The functions that follow a layer. Both directions work in place."""

from abc import ABC, abstractmethod

import numpy as np

from gpunet.backend.base import Array, Plan


class Activation(ABC):
    targets: tuple[float, float] = (0.0, 1.0)
    """What an output unit is trained towards for "no" and for "yes"."""
    variance: float = 1.0
    """The variance of the initial weights that feed it, times their fan-in."""

    @abstractmethod
    def plan_forward(self, plan: Plan, a: Array) -> None:
        """Overwrite a with f(a)."""

    @abstractmethod
    def plan_slope(self, plan: Plan, y: Array) -> Array:
        """f'(a), from y = f(a), which may be overwritten."""


class ScaledTanh(Activation):
    """f(a) = 1.7159 tanh(2a / 3), which maps 1 to 1 and -1 to -1."""

    AMPLITUDE = 1.7159
    STEEPNESS = 2 / 3
    targets = (-1.0, 1.0)

    def plan_forward(self, plan: Plan, a: Array) -> None:
        plan.multiply(a, self.STEEPNESS, out=a)
        plan.apply("tanh", a, out=a)
        plan.multiply(a, self.AMPLITUDE, out=a)

    def plan_slope(self, plan: Plan, y: Array) -> Array:
        plan.square(y, out=y)
        plan.subtract(self.AMPLITUDE**2, y, out=y)
        return plan.multiply(y, self.STEEPNESS / self.AMPLITUDE, out=y)


class Sigmoid(Activation):
    """f(a) = 1 / (1 + exp(-a)), computed as (1 + tanh(a / 2)) / 2, which cannot overflow."""

    def plan_forward(self, plan: Plan, a: Array) -> None:
        plan.multiply(a, 0.5, out=a)
        plan.apply("tanh", a, out=a)
        plan.add(a, 1.0, out=a)
        plan.multiply(a, 0.5, out=a)

    def plan_slope(self, plan: Plan, y: Array) -> Array:
        return plan.multiply(y, plan.subtract(1.0, y), out=y)


class Relu(Activation):
    """f(a) = max(a, 0)."""

    variance = 2.0

    def plan_forward(self, plan: Plan, a: Array) -> None:
        # NumPy vectorises maximum and minimum against a row, but not against one number.
        plan.apply("maximum", a, plan.zeros(*a.shape[1:]), out=a)

    def plan_slope(self, plan: Plan, y: Array) -> Array:
        plan.apply("minimum", y, plan.constant(np.ones(y.shape[1:])), out=y)
        return plan.apply("ceil", y, out=y)


ACTIVATIONS: dict[str, Activation] = {
    "scaled_tanh": ScaledTanh(),
    "sigmoid": Sigmoid(),
    "relu": Relu(),
}
