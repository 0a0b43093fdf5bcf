"""The functions that follow a layer."""

from abc import ABC, abstractmethod

from gpunet.backend.tensor import Tensor, maximum, tanh, where


class Activation(ABC):
    targets: tuple[float, float] = (0.0, 1.0)
    """What an output unit is trained towards for "no" and for "yes"."""
    variance: float = 1.0
    """The variance of the initial weights that feed it, times their fan-in."""

    @abstractmethod
    def __call__(self, a: Tensor) -> Tensor: ...

    @abstractmethod
    def derivative(self, y: Tensor) -> Tensor:
        """f'(a), from y = f(a)."""


class ScaledTanh(Activation):
    """f(a) = 1.7159 tanh(2a / 3), which maps 1 to 1 and -1 to -1."""

    AMPLITUDE = 1.7159
    STEEPNESS = 2 / 3
    targets = (-1.0, 1.0)

    def __call__(self, a: Tensor) -> Tensor:
        return self.AMPLITUDE * tanh(self.STEEPNESS * a)

    def derivative(self, y: Tensor) -> Tensor:
        return self.STEEPNESS / self.AMPLITUDE * (self.AMPLITUDE**2 - y * y)


class Tanh(Activation):
    targets = (-1.0, 1.0)

    def __call__(self, a: Tensor) -> Tensor:
        return tanh(a)

    def derivative(self, y: Tensor) -> Tensor:
        return 1 - y * y


class Sigmoid(Activation):
    """f(a) = 1 / (1 + exp(-a)), computed through tanh, which cannot overflow."""

    def __call__(self, a: Tensor) -> Tensor:
        return 0.5 + 0.5 * tanh(0.5 * a)

    def derivative(self, y: Tensor) -> Tensor:
        return y * (1 - y)


class Relu(Activation):
    """f(a) = max(a, 0)."""

    variance = 2.0

    def __call__(self, a: Tensor) -> Tensor:
        return maximum(a, 0)

    def derivative(self, y: Tensor) -> Tensor:
        return y > 0


class LeakyRelu(Activation):
    """f(a) = max(a, 0.01 a)."""

    SLOPE = 0.01
    variance = 2.0

    def __call__(self, a: Tensor) -> Tensor:
        return where(a > 0, a, self.SLOPE * a)

    def derivative(self, y: Tensor) -> Tensor:
        return where(y > 0, 1, self.SLOPE)


ACTIVATIONS: dict[str, Activation] = {
    "scaled_tanh": ScaledTanh(),
    "tanh": Tanh(),
    "sigmoid": Sigmoid(),
    "relu": Relu(),
    "leaky_relu": LeakyRelu(),
}
