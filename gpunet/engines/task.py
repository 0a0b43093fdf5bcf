"""What a team of workers can be given to do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextvars import Context, copy_context

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend.base import Array, Backend
from gpunet.backend.geometry import Shape

Buffers = dict[str, tuple[Shape, DTypeLike]]
Shared = Mapping[str, Array]

Meet = Callable[[], object]
"""Returns once every worker has called it."""

Work = Callable[[int, Meet], None]
"""One worker's part of the first so many samples in the shared buffers."""

_UFUNC_BUFFER = 512
"""NumPy copies strided operands into a buffer to get longer loops. From here up that is a loss."""

_NUMPY_SETTINGS = Context()
"""NumPy keeps its settings in context variables. Copying these is quicker than `errstate`."""
_NUMPY_SETTINGS.run(np.seterr, all="ignore")  # divergence is reported once, from the loss
_NUMPY_SETTINGS.run(np.setbufsize, _UFUNC_BUFFER)


class Task(ABC):
    @property
    @abstractmethod
    def portable(self) -> bool:
        """Whether another process can unpickle it."""

    @abstractmethod
    def buffers(self) -> Buffers:
        """The arrays that the workers share with each other and with the caller."""

    @abstractmethod
    def prepare(self, backend: Backend, shared: Shared, worker: int, workers: int) -> Work:
        """Record one worker's plans."""


def perform(work: Work, count: int, meet: Meet) -> None:
    context = copy_context()
    for variable, value in _NUMPY_SETTINGS.items():
        context.run(variable.set, value)
    context.run(work, count, meet)
