"""The one loop over epochs, for every engine.

All that is random is a function of the seed, the epoch and the position in it. So a seed is the
same experiment on every device, and a run's position is all the random state there is to keep.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from gpunet.backend.base import Array, take
from gpunet.core.scaling import InputTransform
from gpunet.core.state import Epoch
from gpunet.engines.base import Engine, Job, Steps
from gpunet.engines.choice import Engines
from gpunet.optimizers import LevenbergMarquardt
from gpunet.training.recipes import Recipe
from gpunet.training.schedules import factors

_ORDER, _WARPS, _CURVATURE, _DROPOUT = 1, 2, 3, 9
_CHUNK_BYTES = 64 << 20


@dataclass(frozen=True)
class Run:
    """One model's training at one moment."""

    recipe: Recipe
    seed: tuple[int, ...]
    state: Array
    """The parameters and the optimizer's slots; see `Trainer`."""
    position: int = 0
    """Samples seen so far."""
    loss: float = 0.0
    """Summed over the samples of the epoch that `position` is in, or has just ended."""
    weights: Array | None = None
    """How often each sample is drawn, beside the others. With None, each once in an epoch."""
    samples: int | None = None
    """How many rows of the data are samples, where pseudo-samples follow them."""

    @property
    def diverged(self) -> bool:
        return not math.isfinite(self.loss)

    def job(self, transform: InputTransform) -> Job:
        recipe = self.recipe
        terms = recipe.distortion.terms if recipe.warps else 0
        return Job(
            transform,
            recipe.loss,
            recipe.optimizer,
            recipe.batch_size,
            terms,
            recipe.frozen_statistics,
        )


@dataclass(frozen=True)
class Moment:
    """A run with its past. It is one value, so that Ctrl-C finds the parts in step."""

    run: Run
    epochs: tuple[Epoch, ...] = ()
    best: Array | None = None
    """The parameters after the epoch with the lowest validation loss."""


def train(
    engines: Engines, transform: InputTransform, inputs: Array, targets: Array, runs: Sequence[Run]
) -> Iterator[Sequence[Run]]:
    """Train `runs` side by side, and yield them after every fraction of a second's work.

    They must agree in their job, their epochs and their position. It ends early if all diverge.
    """
    job, position = runs[0].job(transform), runs[0].position
    count = runs[0].recipe.epoch_length(runs[0].samples or len(inputs))
    engine, backend = engines.for_job(job), engines.backend
    with backend.active():
        trainer = engine.trainer(job, len(runs))
        streamed = inputs.nbytes + targets.nbytes > backend.free_bytes() / 2
        if not streamed:
            trainer.set_data(inputs, targets)
        for model, run in enumerate(runs):
            trainer.set_state(model, run.state)
    chunk = _chunk_size(engine, job, len(runs), inputs[0].nbytes if streamed else 0)
    order = lru_cache(len(runs))(lambda model, epoch: _order(runs[model], count, epoch))

    def draw(position: int) -> list[Steps]:
        epoch, start = divmod(position, count)
        stop = min(start + chunk, count)
        return [
            _steps(run, transform, order(model, epoch), epoch, start, stop)
            for model, run in enumerate(runs)
        ]

    end, ahead = runs[0].recipe.epochs * count, None
    while position < end and not all(run.diverged for run in runs):
        epoch, start = divmod(position, count)
        steps = ahead or draw(position)
        position += len(steps[0].samples)
        with backend.active(), np.errstate(all="ignore"):
            if start == 0 and isinstance(job.optimizer, LevenbergMarquardt):
                for model, run in enumerate(runs):
                    state = _with_step_sizes(engines, transform, inputs, targets, run, epoch)
                    trainer.set_state(model, state)
            if streamed:
                rows = np.stack([each.samples for each in steps])
                trainer.set_data(take(inputs, rows.ravel()), targets[rows.ravel()])
                local = np.arange(rows.size, dtype=np.int32).reshape(rows.shape)
                steps = [replace(each, samples=own) for each, own in zip(steps, local, strict=True)]
            wait = trainer.start(steps)
            ahead = draw(position) if position < end else None  # while a GPU works
            losses = wait()
            states = [trainer.state(model) for model in range(len(runs))]
        runs = [
            _advanced(run, state, position, loss + (run.loss if start else 0))
            for run, state, loss in zip(runs, states, losses, strict=True)
        ]
        yield runs


def _advanced(run: Run, state: Array, position: int, loss: float) -> Run:
    sound = not run.diverged and np.isfinite(state).all()
    return replace(run, state=state, position=position, loss=loss if sound else math.nan)


def _random(seed: tuple[int, ...], purpose: int, epoch: int, skip: int = 0) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64([*seed, purpose, epoch]).advance(skip))


def _order(run: Run, count: int, epoch: int) -> Array:
    """An epoch's samples. Weighted ones are drawn by systematic resampling, which takes each as
    often as its weight asks, to within one."""
    recipe = run.recipe
    # One weighted draw for all epochs would leave some samples out for good.
    anew = recipe.reshuffle or recipe.class_weights or recipe.rehearsal
    random = _random(run.seed, _ORDER, epoch if anew else 0)
    if run.weights is None:
        return random.permutation(count)
    order = random.permutation(len(run.weights))
    ends = np.cumsum(run.weights[order])
    points = (np.arange(1, count + 1) - random.random()) / count * ends[-1]
    return random.permutation(order[np.searchsorted(ends, points)])


def _steps(
    run: Run, transform: InputTransform, order: Array, epoch: int, start: int, stop: int
) -> Steps:
    """The steps that take `run` through order[start:stop]."""
    recipe, batch = run.recipe, run.recipe.batch_size
    per_epoch = math.ceil(len(order) / batch)
    numbers = epoch * per_epoch + np.arange(start // batch, math.ceil(stop / batch))
    rates = recipe.lr * factors(recipe.schedule, numbers / (recipe.epochs * per_epoch))
    coefficients = recipe.optimizer.coefficients(rates, numbers).astype(np.float32)
    warps = None
    if recipe.warps:
        draws = recipe.distortion.draws
        uniform = _random(run.seed, _WARPS, epoch, start * draws).random((stop - start, draws))
        warps = recipe.distortion.warps(uniform, recipe.distort, transform.shape)
        if transform.shape[1] == 1:  # to interpolate a signal would damp its high frequencies
            warps[:, 1, 0] = np.rint(warps[:, 1, 0])
        if run.samples:  # a pseudo-sample's target is the answer for it as it is
            warps[order[start:stop] >= run.samples] = 0
    keys = _random(run.seed, _DROPOUT, epoch, start).bit_generator.random_raw(stop - start)
    return Steps(order[start:stop].astype(np.int32), coefficients, warps, keys.astype(np.int32))


def _with_step_sizes(
    engines: Engines, transform: InputTransform, inputs: Array, targets: Array, run: Run, epoch: int
) -> Array:
    """The run's state with Levenberg-Marquardt's 1 / (mu + h) brought up to date."""
    optimizer = run.recipe.optimizer
    assert isinstance(optimizer, LevenbergMarquardt)
    size = min(optimizer.samples, len(inputs))
    rows = _random(run.seed, _CURVATURE, epoch).choice(len(inputs), size, replace=False)
    engines.recorded.load(run.state[0])
    h = engines.recorded.curvature(transform, run.recipe.loss, take(inputs, rows), targets[rows])
    state = run.state.copy()
    state[1, : len(h)] = 1 / (optimizer.mu + h)
    return state


def _chunk_size(engine: Engine, job: Job, models: int, streamed_bytes: int) -> int:
    """How many samples to train on between looks at Ctrl-C, the progress and the checkpoint.

    A count, never a timing, so that the reported losses are summed alike in every run. Work is
    counted in connections, with a step's overhead as so many more.
    """
    network = engine.network

    def work(samples: int, overhead: float) -> float:
        return samples * network.connections + 10 * network.parameters + overhead

    if engine.backend.name == "cpu":
        steps = 1e10 / work(job.batch_size, 3e6) / models
    elif engine.name == "array":
        steps = 1e11 / work(job.batch_size, 1e9) / models
    else:
        from gpunet.engines.fused.rule import Limits

        # Samples run side by side only until every multiprocessor has one.
        rounds = math.ceil(models * job.batch_size / Limits.of(engine.backend).multiprocessors)
        steps = 1e11 / max(work(job.batch_size, 5e6), rounds * work(1, 5e6))
    per_sample = 64 + 32 * job.warp_terms + streamed_bytes * models
    return max(1, int(min(steps, _CHUNK_BYTES / per_sample / job.batch_size))) * job.batch_size
