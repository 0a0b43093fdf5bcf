"""What the model and the training loop ask of an engine.

Engines are told everything and decide nothing: samples arrive checked, and all that is random
arrives drawn. Calls are made inside `backend.active()`.

*inputs* are (samples, stored values), C-contiguous, uint8 or float32.
*targets* are class positions, (samples,) int32, or wanted outputs, (samples, outputs) float32.
Both may be on the host or on the engine's device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from gpunet.backend.base import Array, Backend
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.losses import LOSSES, Loss
from gpunet.optimizers import OPTIMIZERS, Optimizer


def built_in(*rules: Loss | Optimizer | None) -> bool:
    """Whether these are all ours. A user's own has no CUDA form, and may change between two calls
    while it still compares equal, so what was recorded from it is never kept."""
    return {*map(type, rules)} <= {*LOSSES.values(), *OPTIMIZERS.values(), type(None)}


@dataclass(frozen=True)
class Job:
    """What stays the same throughout a run, and for all models that train together."""

    transform: InputTransform
    loss: Loss
    optimizer: Optimizer
    batch_size: int
    warp_terms: int = 0
    """0 without distortions."""
    frozen_statistics: bool = False
    """Batch normalisation uses its running statistics, and leaves them as they are."""


@dataclass(frozen=True)
class Steps:
    """A chunk of one model's training, in host arrays. Only the last batch may be short."""

    samples: Array
    """(n,) int32: the rows of the data, batch after batch."""
    coefficients: Array
    """(batches, k) float32, from `Optimizer.coefficients`."""
    warps: Array | None = None
    """(n, 2, warp_terms) float32; see `gpunet.engines.warp`."""
    keys: Array | None = None
    """(n,) int32, from which dropout makes each sample's masks."""

    @property
    def dropout_keys(self) -> Array:
        return self.samples if self.keys is None else self.keys


class Trainer(ABC):
    """Trains several models of one network side by side, each exactly as it would train alone.

    A model's *state* is a host array (1 + optimizer.slots, network.size): its parameters, then
    the optimizer's slots. A step follows the gradient of the batch's mean loss, and changes the
    first `network.parameters` columns, and the running statistics that follow them in row 0.
    """

    @abstractmethod
    def set_data(self, inputs: Array, targets: Array) -> None:
        """What `Steps.samples` counts in. It is set again and again for data that is streamed."""

    @abstractmethod
    def set_state(self, model: int, state: Array) -> None: ...

    @abstractmethod
    def state(self, model: int) -> Array:
        """A copy of the model's state."""

    @abstractmethod
    def run(self, steps: Sequence[Steps]) -> list[float]:
        """Take each model's steps, which are equally many, and return its summed sample losses.

        How a run is cut into calls must not change the state that it ends in. A model that
        diverges gets a loss that is not finite, and does not disturb the others.
        """

    def start(self, steps: Sequence[Steps]) -> Callable[[], list[float]]:
        """`run`, but a GPU is left to work: the function returned waits, and gives the losses."""
        losses = self.run(steps)
        return lambda: losses


class Engine(ABC):
    """Runs one network on one device."""

    name: ClassVar[str]

    def __init__(self, network: Network, backend: Backend) -> None:
        self.network = network
        self.backend = backend

    @abstractmethod
    def load(self, parameters: Array) -> None:
        """Take the flat host vector that `outputs` and `gradients` use."""

    @abstractmethod
    def outputs(self, transform: InputTransform, inputs: Array) -> Array:
        """(samples, network.outputs), a new array on the device, which is not waited for.

        On a GPU, a sample's stored values may have any shape.
        """

    @abstractmethod
    def gradients(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array
    ) -> tuple[float, Array]:
        """The mean loss, and its gradient by the trainable parameters as a flat host vector.

        The samples are one batch in training, and their keys are 0, 1, 2, ...
        """

    @abstractmethod
    def trainer(self, job: Job, models: int = 1) -> Trainer: ...


class RecordedEngine(Engine):
    """One that runs the layers' own array code, and so has all that they can compute."""

    def gradients(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array
    ) -> tuple[float, Array]:
        return self._mean(transform, loss, inputs, targets, curvature=False)

    def curvature(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array
    ) -> Array:
        """The mean Gauss-Newton diagonal, as a flat host vector."""
        return self._mean(transform, loss, inputs, targets, curvature=True)[1]

    @abstractmethod
    def _mean(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array, curvature: bool
    ) -> tuple[float, Array]: ...
