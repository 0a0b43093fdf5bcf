"""The questions that a single model and an ensemble answer alike."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpunet.backend.base import Array, array_module, device_of, on_gpu
from gpunet.core.scaling import Range
from gpunet.core.targets import Classes, labels_for
from gpunet.errors import SettingError
from gpunet.inference import metrics
from gpunet.inference.rejection import REJECT_BELOW
from gpunet.layers.settings import number


class Predictions(NamedTuple):
    """One entry per sample in each."""

    labels: Array
    confidence: Array
    """From 0 to 1: the winner's probability, lowered for samples unlike the training data."""
    rejected: Array


class Predictor(ABC):
    """Samples are in the training data's units, unless `input_range` says what they span.

    NumPy arrays in give NumPy arrays out, and CuPy gives CuPy, except for labels that are text.
    """

    @property
    @abstractmethod
    def classes(self) -> tuple[Any, ...] | None:
        """The labels, in the order of the outputs; None for regression."""

    @abstractmethod
    def predict(self, samples: Any, *, input_range: Range | None = None) -> Array:
        """Each sample's class label or, for regression, its values."""

    @abstractmethod
    def judge(self, samples: Any, input_range: Range | None) -> Iterator[tuple[Array, Array]]:
        """A chunk at a time, on the host: class probabilities, and the confidence in each class."""

    @abstractmethod
    def assess(
        self, samples: Any, labels: Any, input_range: Range | None
    ) -> Iterator[tuple[Any, float]]:
        """A chunk at a time: what `judge` or, for regression, `predict` gives; the summed loss."""

    def classify(
        self, samples: Any, *, input_range: Range | None = None, reject_below: float = REJECT_BELOW
    ) -> Predictions:
        """Labels, with a confidence and the verdict "rejected" where it is too low."""
        reject_below = number("reject_below", reject_below, 0, 1)
        self._need_classes()
        parts = (_winners(*verdict) for verdict in self.judge(samples, input_range))
        positions, confidence = map(np.concatenate, zip(*parts, strict=True))
        results = (np.array(self.classes)[positions], confidence, confidence < reject_below)
        return Predictions(*(beside(samples, result) for result in results))

    def evaluate(
        self,
        samples: Any,
        labels: Any,
        *,
        input_range: Range | None = None,
        reject_below: float = REJECT_BELOW,
        names: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """What `gpunet eval` prints: `test_error`, `accuracy`, `loss`, `confusion` and more.

        With a name for each sample, `mistakes` lists the worst by name.
        """
        reject_below = number("reject_below", reject_below, 0, 1)
        parts, total = [], 0.0
        for answers, loss in self.assess(samples, labels, input_range):
            parts.append(answers if self.classes is None else _winners(*answers))
            total += loss
        if self.classes is None:
            values = np.concatenate(parts)
            scores = metrics.regression(labels_for(labels, len(values)), values, names)
        else:
            positions, confidence = map(np.concatenate, zip(*parts, strict=True))
            truth = Classes(self.classes).encode(labels_for(labels, len(positions)))
            scores = metrics.classification(
                self.classes, truth, positions, confidence, confidence < reject_below, names
            )
        return scores | {"loss": total / scores["samples"] if math.isfinite(total) else None}

    def _need_classes(self) -> None:
        if self.classes is None:
            raise SettingError("This model predicts quantities, not classes. Use predict.")


def _winners(probabilities: Array, confidence: Array) -> tuple[Array, Array]:
    """Each sample's likeliest class, and the confidence in it."""
    positions = probabilities.argmax(1)
    return positions, confidence[np.arange(len(positions)), positions]


def beside(samples: Any, result: Array) -> Array:
    """A host result as the kind of array that the samples came in, and on their GPU."""
    if not on_gpu(samples) or result.dtype.kind == "U":
        return result
    with device_of(samples):
        return array_module(samples).asarray(result)
