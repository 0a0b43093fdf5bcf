"""How sure a model is of an answer, and when it had better give none."""

from dataclasses import dataclass

import numpy as np

from gpunet.backend.base import Array

REJECT_BELOW = 0.5


@dataclass(frozen=True)
class Screen:
    """What the training samples were like."""


def learn(scaling, stored, loss, y) -> Screen:
    return Screen()


def confidence(screen, scaling, stored, loss, y) -> Array:
    s = loss.gain * y
    return 1 / np.exp(s - s.max(1, keepdims=True)).sum(1)
