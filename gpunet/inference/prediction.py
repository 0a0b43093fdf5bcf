"""Running a model forward: from the user's samples to outputs, probabilities and verdicts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Backend, device_of, on_gpu, to_host
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core import scaling, targets
from gpunet.core.loss_choice import usual_loss
from gpunet.core.samples import arrange, chunk_size, chunks, is_frame, numeric
from gpunet.core.scaling import InputTransform, Range, Scaling
from gpunet.core.state import AbsentLoss, ModelState
from gpunet.core.targets import Classes, Targets
from gpunet.engines.base import Engine
from gpunet.engines.choice import Engines
from gpunet.errors import DataError, DivergenceError, FarFeatureError
from gpunet.inference import rejection
from gpunet.losses import Loss

_RESIDENT_CHUNKS = 16


@dataclass(slots=True)
class Inputs:
    """Samples that have been checked, and are converted a chunk at a time."""

    samples: Array
    scaling: Scaling
    stated: Range | None

    @classmethod
    def of(
        cls, state: ModelState, samples: Any, stated: Range | None, training: bool = False
    ) -> "Inputs":
        if hasattr(samples, "iloc") and samples.ndim == 1:  # a pandas Series: a row, or a column
            is_row = any(name in samples.index for name in state.columns or ())
            samples = samples.to_frame().T if is_row else samples
        if type(samples) is not np.ndarray and is_frame(samples):
            samples = features_of(state, samples)
        samples, stated = numeric(samples), scaling.valid_range(stated)
        try:
            with device_of(samples):
                own = state.scaling or scaling.infer(
                    samples, state.network.input_shape, state.scaling_kind, stated, training
                )
                samples = arrange(samples, own.shape)
                own.check(samples, stated)
        except FarFeatureError as error:
            if not state.encoding:
                raise
            raise DataError(f"{state.encoding.features[error.feature]!r}: {error}") from None
        return cls(samples, own, stated)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def transform(self) -> InputTransform:
        return self.scaling.transform

    def stored(self, part: slice = slice(None)) -> Array:
        with device_of(self.samples):
            return self.scaling.store(self.samples[part], self.stated)

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        return ((part, self.stored(part)) for part in chunks(self.samples))


def features_of(state: ModelState, frame: Any) -> Any:
    """A data frame, read as a file would be. A model that knows no columns takes it as it is."""
    if not state.encoding and not state.columns:
        return frame
    from gpunet.data.loading import rows
    from gpunet.data.reading import Request

    return next(rows(frame, state.table_encoding, Request()))


def parts(state: ModelState, backend: Backend, samples: Array) -> list[slice]:
    """Chunks, which are larger for samples on the model's GPU: all MNIST's are one."""
    count = len(samples)
    size = chunk_size(samples.size // count, state.network.outputs)
    size *= _RESIDENT_CHUNKS if on_gpu(samples) and backend.holds(samples) else 1
    return [slice(start, start + size) for start in range(0, count, size)]


def outputs(
    state: ModelState, engines: Engines, inputs: Inputs
) -> Iterator[tuple[slice, Array, Array]]:
    """For each chunk: where it lies, its stored samples, and its outputs on the host."""
    for part in parts(state, engines.backend, inputs.samples):
        stored = inputs.stored(part)
        yield (
            part,
            stored,
            forward(state, engines.for_outputs(len(inputs)), inputs.transform, stored, part.start),
        )


def answers(
    state: ModelState, engines: Engines, inputs: Inputs, read: Callable[[Array], Array]
) -> Array:
    """What `read` makes of the outputs, for all chunks in one array."""
    count = len(inputs.samples)
    whole = None
    for part, _, y in outputs(state, engines, inputs):
        answer = read(y)
        if len(answer) == count:
            return answer
        if whole is None:
            whole = np.empty((count, *answer.shape[1:]), answer.dtype)
        whole[part] = answer
    return whole


def as_stored(state: ModelState, samples: Any) -> Array | None:
    """Their rows, if these are one chunk of samples that need neither a check nor a conversion.

    `Inputs` would find the same, in as much time as a small network takes for one sample.
    """
    own = state.scaling
    if own is None or type(samples) is not np.ndarray or not own.stores_as_given(samples):
        return None
    fits = 0 < (count := len(samples)) <= chunk_size(samples.size // count, state.network.outputs)
    return samples.reshape(count, -1) if fits else None


def forward(
    state: ModelState, engine: Engine, transform: InputTransform, stored: Array, start: int = 0
) -> Array:
    """The outputs, on the host, for the stored samples from number `start` on."""
    with engine.backend.active():
        engine.load(state.folded_vector)
        return require_finite(to_host(engine.outputs(transform, stored)), start)


def require_finite(y: Array, start: int = 0) -> Array:
    if 0 in (finite := np.isfinite(y)).tobytes():  # which starts far sooner than `all`
        raise DivergenceError(
            f"The outputs for the sample at index {start + finite.all(1).argmin()} are not finite. "
            "The likely cause is too high a learning rate in training, or values far beyond the "
            "training data's."
        )
    return y


def targets_of(state: ModelState) -> Targets:
    return state.targets or targets.presumed(state.network)


def loss_of(state: ModelState) -> Loss | AbsentLoss:
    return state.loss or usual_loss(state.network, isinstance(targets_of(state), Classes))


def summed_loss(state: ModelState, y: Array, encoded: Array) -> float:
    """The loss that the model was trained by, over these outputs. NaN if its code is absent."""
    if isinstance(loss := loss_of(state), AbsentLoss):
        return math.nan
    wanted = np.arange(y.shape[1]) == encoded[:, None] if encoded.ndim == 1 else encoded
    losses, _ = CpuBackend(1, np.float64).evaluate(loss.value_and_gradient, y.T, wanted.T)
    return float(losses.sum())


def probabilities(state: ModelState, y: Array) -> Array:
    """softmax(gain * y), with the gain of the loss that the model was trained by."""
    scores = loss_of(state).gain * y
    shares = np.exp(scores - scores.max(1, keepdims=True))
    return shares / shares.sum(1, keepdims=True)


def judgement(state: ModelState, y: Array, likeness: Array | float = 1.0) -> tuple[Array, Array]:
    """Each class's probability, and the confidence in it: see `gpunet.inference.rejection`."""
    shares = probabilities(state, y)
    confidence = shares * rejection.nearness(state.network, y)
    confidence *= likeness
    return shares, confidence


def verdicts(state: ModelState, inputs: Inputs, stored: Array, y: Array) -> tuple[Array, Array]:
    """`judgement`, with less confidence for samples that are unlike the training data."""
    detector = state.detector
    likeness = detector.likeness(inputs.scaling, to_host(stored))[:, None] if detector else 1.0
    return judgement(state, y, likeness)


def winners(state: ModelState, y: Array) -> Array:
    return y.argmin(1) if state.network.gives_distances else y.argmax(1)
