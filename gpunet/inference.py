"""Running a model forward: from the user's samples to outputs, probabilities and verdicts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunet import rejection, scaling, targets
from gpunet.backend.base import Array, to_host
from gpunet.engines.base import Feed
from gpunet.engines.choice import Engines
from gpunet.errors import DivergenceError
from gpunet.losses import Loss
from gpunet.recipes import usual_loss
from gpunet.record import Record
from gpunet.samples import arrange, chunks, numeric
from gpunet.scaling import Range, Scaling
from gpunet.targets import Classes, Targets


@dataclass(slots=True)
class Intake:
    """Samples that have been checked, and are converted a chunk at a time."""

    samples: Array
    scaling: Scaling
    stated: Range | None

    @classmethod
    def of(
        cls, record: Record, samples: Any, stated: Range | None, training: bool = False
    ) -> "Intake":
        samples, stated = numeric(samples), scaling.valid_range(stated)
        own = record.scaling or scaling.infer(
            samples, record.network.input_shape, record.scaling_kind, stated, training
        )
        samples = arrange(samples, own.shape)
        own.check(samples, stated)
        return cls(samples, own, stated)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def feed(self) -> Feed:
        return self.scaling.feed

    def stored(self, part: slice = slice(None)) -> Array:
        return self.scaling.store(self.samples[part], self.stated)

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        return ((part, self.stored(part)) for part in chunks(self.samples))


def outputs(
    record: Record, engines: Engines, intake: Intake
) -> Iterator[tuple[slice, Array, Array]]:
    """For each chunk: where it lies, its stored samples, and its outputs on the host."""
    for part in chunks(intake.samples, record.network.outputs):
        stored = intake.stored(part)
        yield part, stored, _forward(record, engines, intake, stored, part.start)


def answers(
    record: Record, engines: Engines, intake: Intake, read: Callable[[Array], Array]
) -> Array:
    """What `read` makes of the outputs, for all chunks in one array."""
    count = len(intake)
    if count == 1:  # walking the chunks would add a tenth to a small network's time
        return read(_forward(record, engines, intake, intake.stored(), 0))
    whole = None
    for part, _, y in outputs(record, engines, intake):
        answer = read(y)
        if len(answer) == count:
            return answer
        if whole is None:
            whole = np.empty((count, *answer.shape[1:]), answer.dtype)
        whole[part] = answer
    return whole


def _forward(record: Record, engines: Engines, intake: Intake, stored: Array, start: int) -> Array:
    engine, padded = engines.pick(len(intake)), 2 * len(stored) - 1  # at most, to a power of two
    with engine.backend.active(padded * record.network.largest_product):
        engine.load(record.vector)
        y = to_host(engine.outputs(intake.feed, stored))
    if np.count_nonzero(finite := np.isfinite(y)) < y.size:
        raise DivergenceError(
            f"The outputs for the sample at index {start + finite.all(1).argmin()} are not finite. "
            "The likely cause is too high a learning rate in training, or values far beyond the "
            "training data's."
        )
    return y


def targets_of(record: Record) -> Targets:
    return record.targets or targets.presumed(record.network)


def loss_of(record: Record) -> Loss:
    return record.loss or usual_loss(record.network, isinstance(targets_of(record), Classes))


def probabilities(record: Record, y: Array) -> Array:
    """softmax(gain * y), with the gain of the loss that the model was trained by."""
    scores = loss_of(record).gain * y
    shares = np.exp(scores - scores.max(1, keepdims=True))
    return shares / shares.sum(1, keepdims=True)


def judgement(record: Record, y: Array, likeness: Array | float = 1.0) -> tuple[Array, Array]:
    """The probability of each class, and the confidence in it: see `gpunet.rejection`."""
    shares = probabilities(record, y)
    confidence = shares * rejection.nearness(record.network, y)
    confidence *= likeness
    return shares, confidence


def winners(record: Record, y: Array) -> Array:
    return y.argmin(1) if record.network.gives_distances else y.argmax(1)
