"""All that a model is, apart from the device that it runs on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NotRequired, TypedDict

import numpy as np

from gpunet.backend.base import Array
from gpunet.core.columns import Encoding
from gpunet.core.folding import fold
from gpunet.core.network import Network
from gpunet.core.outliers import OutlierDetector
from gpunet.core.scaling import Scaling
from gpunet.core.targets import Targets
from gpunet.layers.settings import LARGE, bound
from gpunet.losses import Loss


class Epoch(TypedDict):
    epoch: int
    loss: float
    """The mean over the epoch's samples, as they were trained on."""
    held_out_error: NotRequired[float]
    validation_loss: NotRequired[float]
    """What the best weights are chosen by: see `gpunet.training.validation`."""
    kept_epoch: NotRequired[int]
    """In a run's last entry: the earlier epoch whose weights it ended with."""


@dataclass(frozen=True)
class AbsentLoss:
    """What a model file, which holds no code, keeps of a user's own loss: enough to predict."""

    kind: ClassVar[str] = "custom"
    name: str
    gain: float

    def __post_init__(self) -> None:
        bound(self, gain=(-LARGE, LARGE))


@dataclass(frozen=True, eq=False)
class ModelState:
    """What is None has not been learnt yet: the first `fit` settles it."""

    network: Network
    vector: Array
    """The parameters, flat, on the host."""
    scaling: Scaling | None = None
    targets: Targets | None = None
    loss: Loss | AbsentLoss | None = None
    detector: OutlierDetector | None = None
    history: tuple[Epoch, ...] = ()
    preparation: str | None = None
    """How a picture file becomes a sample: see `gpunet.preprocessing.preparation`."""
    columns: tuple[str, ...] | None = None
    """The names of the columns that it takes, where a table's header gave them."""
    scaling_kind: str = "auto"
    """The kind of `scaling` to learn, and to use until then: one of `scaling.KINDS`."""
    encoding: Encoding | None = None
    """How a table's columns become features, where the model learnt from a table."""
    held_out: Mapping[str, str] = field(default_factory=dict)
    """Which samples of its data the model never saw: see `gpunet.data.split.HeldOut`."""

    def __post_init__(self) -> None:
        self.vector.flags.writeable = False  # so engines can tell by identity that it is loaded

    @cached_property
    def folded_vector(self) -> Array:
        """The parameters that inference uses: see `gpunet.core.folding`."""
        vector = fold(self.network, self.vector)
        vector.flags.writeable = False
        return vector

    @property
    def table_encoding(self) -> Encoding:
        """How to read a table. A model without an encoding takes plain numbers."""
        if self.encoding:
            return self.encoding
        shape = self.scaling.shape if self.scaling else self.network.input_shape
        return Encoding.plain(self.columns, math.prod(shape), pictures=len(shape) == 3)

    @classmethod
    def drawn(cls, network: Network, seed: int) -> "ModelState":
        """A model that knows nothing yet, with weights drawn from the seed."""
        network.check_size()
        return cls(network, network.initial(np.random.default_rng(seed)))
