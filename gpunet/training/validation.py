"""Samples that a run is scored on, and the choice of its best weights by them."""

import hashlib
from collections.abc import Iterable
from functools import partial
from itertools import chain

import numpy as np

from gpunet.backend.base import Array, to_host
from gpunet.core.scaling import Range
from gpunet.core.state import ModelState
from gpunet.core.targets import RegressionTargets, labels_for
from gpunet.engines.choice import Engines
from gpunet.inference import metrics, prediction
from gpunet.inference.prediction import Inputs


class ValidationSet:
    """Samples that a model is scored on but never learns from."""

    def __init__(
        self, state: ModelState, samples: Array, labels: Array, stated: Range | None
    ) -> None:
        self._inputs = Inputs.of(state, samples, stated)
        self._labels = labels_for(labels, len(self._inputs))
        self._encoded = prediction.targets_of(state).encode(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def digest(self) -> str:
        return digest(chain((stored for _, stored in self._inputs), [self._encoded]))

    def error(self, state: ModelState, engines: Engines) -> float:
        goal = state.targets
        read = (
            goal.decode
            if isinstance(goal, RegressionTargets)
            else partial(prediction.winners, state)
        )
        answers = prediction.answers(state, engines, self._inputs, read)
        if isinstance(goal, RegressionTargets):
            return float(metrics.regression(self._labels, answers)["test_error"])
        return float((answers != self._encoded).mean())

    def losses(self, state: ModelState, engines: Engines, weights: tuple[float, ...]) -> Array:
        """Each sample's squared error: of the scaled targets, or of the probabilities (Brier).

        Unlike the cross-entropy, that does not rise merely because a few mistakes grow surer.
        """
        parts = []
        for part, _, y in prediction.outputs(state, engines, self._inputs):
            wanted = self._encoded[part]
            if wanted.ndim == 1:
                y = prediction.probabilities(state, y)
                wanted = np.arange(y.shape[1]) == wanted[:, None]
            parts.append(np.square(y.astype(float) - wanted).sum(1))
        shares = np.take(weights, self._encoded) if weights else np.ones(len(self))
        return np.concatenate(parts) * shares / (shares.mean() or 1)


def digest(arrays: Iterable[Array]) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(np.ascontiguousarray(to_host(array)).data)
    return hashed.hexdigest()
