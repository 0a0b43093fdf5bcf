"""What is timed, and the check that it computes what gpunet's NumPy engine does."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from gpunet.backend.base import Array

TRIAL_STEPS = 2

TOLERANCES = {"outputs": 1e-4, "losses": 1e-3, "updates": 0.05}
"""Relative, by norm. Adam's first steps have the same length however small the gradient is, so
rounding reverses a few of them; a wrong gradient reverses about half, an error above 1."""

TF32_TOLERANCES = {"outputs": 1e-2, "losses": 5e-2, "updates": 0.5}


@dataclass(frozen=True)
class Trial:
    """The first batch's outputs, or its losses and the weights over `TRIAL_STEPS` steps on it."""

    values: Array
    before: Mapping[str, Array] = field(default_factory=dict)
    after: Mapping[str, Array] = field(default_factory=dict)


class Contestant(ABC):
    """One way to run one case. A step is a training step or an inference call."""

    note = ""
    turns = 1.0
    """The length of its turn, in ordinary turns."""

    @abstractmethod
    def trial(self) -> Trial:
        """Called once, before any timed step."""

    @abstractmethod
    def run(self, steps: int) -> None:
        """Return only when the device has finished."""

    def arranged(self, parameters: Mapping[str, Array]) -> Mapping[str, Array]:
        """gpunet's parameters in the layout of this contestant's `Trial.after`."""
        return parameters

    def possible(self, steps: int) -> int:
        """The nearest number of steps that `run` takes."""
        return steps

    def seconds(self, steps: int) -> float:
        start = time.perf_counter()
        self.run(steps)
        return time.perf_counter() - start

    def errors(self, own: Trial, reference: Trial) -> dict[str, float]:
        """How far two trials are apart. For the updates, the worst parameter counts."""
        if not reference.after:
            return {"outputs": _distance(own.values, reference.values)}
        before, after = self.arranged(reference.before), self.arranged(reference.after)
        updates = [
            _distance(own.after[name] - start, after[name] - start)
            for name, start in before.items()
            if (after[name] != start).any()
        ]
        return {
            "losses": _distance(own.values, reference.values),
            "updates": float(np.max(updates)),
        }


def _distance(value: Array, expected: Array) -> float:
    return float(np.linalg.norm(value - expected) / np.linalg.norm(expected))
