"""Pseudo-rehearsal: fine-tuning that keeps what a model knew, without its old training data.

The new samples are scrambled into inputs that are spread over all classes. The model's own answers
for those, before it is tuned, are then trained on beside the new samples (distillation).
"""

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.geometry import Volume
from gpunet.core.samples import chunks
from gpunet.core.scaling import Features, Scaling
from gpunet.core.state import ModelState
from gpunet.engines.choice import Engines
from gpunet.inference import prediction
from gpunet.losses import Loss, Map, SquaredError

_POOL = 4096
_POOL_VALUES = 1 << 23
_CANDIDATES = 4
"""For each pseudo-sample that is kept."""
_REFERENCES = 256


def rehearsed(
    state: ModelState,
    engines: Engines,
    loss: Loss,
    stored: Array,
    targets: Array,
    seed: tuple[int, ...],
) -> tuple[Array, Array]:
    """The stored samples and then `pool_size` pseudo-samples; and targets, one for each output."""
    assert state.scaling
    random, size, classes = np.random.default_rng(seed), pool_size(stored), targets.ndim == 1
    references = stored[random.permutation(len(stored))[:_REFERENCES]].astype(np.float32)
    candidates = np.empty((_CANDIDATES * size, stored.shape[1]), stored.dtype)
    y = np.empty((len(candidates), state.network.outputs), np.float32)
    close = np.empty(len(candidates), bool)
    engine = engines.for_outputs(len(candidates))
    for part in chunks(candidates):
        candidates[part] = _scrambled(stored, len(y[part]), state.scaling, random)
        y[part] = prediction.forward(state, engine, state.scaling.transform, candidates[part])
        close[part] = _among(candidates[part].astype(np.float32), references)
    # Among the new samples their labels count, not the old answers. The classes take turns, and
    # the collages that the model is surest of come first, as most like what it learnt from.
    answers = prediction.winners(state, y) if classes else np.zeros(len(y), int)
    collages = classes and len(state.scaling.shape) > 1
    doubts = -(loss.gain * y).max(1) if collages else np.zeros(len(y))
    kept = np.lexsort((_ranks(2 * answers + close, doubts), close))[:size]
    if classes:
        targets = np.arange(y.shape[1]) == targets[:, None]
    wanted = _distilled(loss, y[kept], classes)
    return np.r_[stored, candidates[kept]], np.r_[targets, wanted].astype(np.float32)


def pool_size(stored: Array) -> int:
    return min(_POOL, max(512, 32 * len(stored)), max(64, _POOL_VALUES // stored.shape[1]))


def _distilled(loss: Loss, y: Array, classes: bool) -> Array:
    """The targets for which the outputs y have no gradient."""
    if isinstance(loss, SquaredError):
        return (y - loss.low) / (1 - loss.low)
    if not classes:
        return y
    scores, rubbish = loss.gain * y, -loss.j if isinstance(loss, Map) else -np.inf
    return np.exp(scores - np.logaddexp(np.logaddexp.reduce(scores, 1, keepdims=True), rubbish))


def _ranks(keys: Array, values: Array) -> Array:
    """Each value's rank among those with the same key."""
    order = np.lexsort((values, keys))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks


def _among(points: Array, references: Array) -> Array:
    """Whether each point is as near to a reference as nine in ten of those are to another."""

    def squared_distances(a: Array) -> Array:
        return (a * a).sum(1)[:, None] - 2 * a @ references.T + (references * references).sum(1)

    if len(references) < 2:
        return np.zeros(len(points), bool)
    neighbours = np.partition(squared_distances(references), 1)[:, 1]
    return squared_distances(points).min(1) <= np.quantile(neighbours, 0.9)


def _scrambled(stored: Array, count: int, scaling: Scaling, random: np.random.Generator) -> Array:
    if len(scaling.shape) > 1:
        return _collages(stored, count, scaling.transform.shape, random)
    # Each feature comes from a row of its own. Standardised ones tell where the old data lay, too.
    size = count, stored.shape[1]
    mixed = np.take_along_axis(stored, random.integers(len(stored), size=size), 0)
    if not isinstance(scaling, Features):
        return mixed
    spread = np.subtract((scaling.low, scaling.high), scaling.mean) / scaling.deviation
    old = random.standard_normal(size).clip(*spread)
    return np.where(random.random(size) < random.uniform(0, 2, (count, 1)), old, mixed)


def _collages(stored: Array, count: int, shape: Volume, random: np.random.Generator) -> Array:
    """Two halves of two samples, each turned, mirrored, zoomed, shifted and bent at random."""
    maps, height, width = shape
    sides = np.array([height, width], np.float32)[:, None]
    places = (np.indices((height, width), np.float32).reshape(2, -1) + 0.5) / sides - 0.5

    def uniform(limit: float, *axes: int) -> Array:
        return random.uniform(-limit, limit, (count, *axes)).astype(np.float32)

    def half() -> Array:
        angle = uniform(np.pi) * (height > 1)
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]).T
        moved = (np.sign(uniform(1, 2, 1)) + uniform(0.2, 2, 1)) * turn @ places
        moved += uniform(0.07, 2, 1) + 0.08 * np.sin(
            uniform(9, 2, 2) @ places + uniform(np.pi, 2, 1)
        )
        down, across = ((moved + 0.5) * sides).clip(0, sides - 1).astype(np.intp).swapaxes(0, 1)
        some = stored[random.integers(len(stored), size=count)].reshape(count, maps, -1)
        return np.take_along_axis(some, (down * width + across)[:, None], 2)

    first = uniform(1, 1, 2) @ places > uniform(0.08, 1, 1)
    collages: Array = np.where(first, half(), half())
    return collages.reshape(count, -1)
