"""One call of `fit`: from the user's data and settings to a trained model."""

import math
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from gpunet.core.state import Epoch, ModelState
from gpunet.engines.choice import Engines
from gpunet.training import recipes
from gpunet.training.checkpoint import Checkpoint
from gpunet.training.loop import Moment, Run, train
from gpunet.training.progress import Callback, Progress
from gpunet.training.recipes import Recipe
from gpunet.training.training_data import TrainingData

_LANDMARKS = 12


class TrainingRun:
    """One run on the training data. The arguments are those of `Model.fit`."""

    def __init__(
        self,
        training_data: TrainingData,
        recipe: str | Recipe,
        settings: Mapping[str, Any],
        seed: int,
        held_out: tuple[Any, Any] | None,
    ) -> None:
        self._training_data, self._request, self._seed = training_data, (recipe, settings), seed
        self._recipe = recipes.resolve(recipe, training_data.problem, settings)
        self._held_out = training_data.scored_on("held_out", held_out)
        self._checkpoint: Checkpoint | None = None
        self._moment = Moment(self._start(self._recipe))

    def keep_in(self, path: Path, resume: bool) -> None:
        """Write checkpoints to `path` and, with `resume`, go on from the one that is there."""
        identity = (
            self._training_data.identity(self._seed) | self._training_data.validation_identity()
        )
        identity["test data"] = self._held_out.digest() if self._held_out else None
        self._checkpoint = Checkpoint(path, identity, *self._request)
        if resume and path.exists():
            self._moment = self._checkpoint.resume(
                self._recipe, self._training_data.problem, self._start
            )
            self._recipe = self._moment.run.recipe

    def complete(self, engines: Engines, progress: Callback) -> ModelState:
        """Train to the end, and return the trained model."""
        training_data, recipe, run = self._training_data, self._recipe, self._moment.run
        report = partial(
            Progress, recipe, engines.for_job(run.job(training_data.inputs.transform)).name
        )
        total, seconds = recipe.epochs * recipe.epoch_length(len(training_data.stored)), 0.0
        arrays = training_data.arrays(run, engines)
        chunks = train(engines, training_data.inputs.transform, *arrays, [run])
        self._keep()
        progress(report(run.position, total, seconds, notes=training_data.notes(run)))
        try:
            clock = time.perf_counter()
            for (run,) in chunks:
                seconds += time.perf_counter() - clock
                epoch, landmark = self._advance(run, engines)
                if self._checkpoint and self._checkpoint.due:
                    self._keep()
                progress(report(run.position, total, seconds, epoch, landmark))
                if self._moment.run.diverged:
                    break
                clock = time.perf_counter()
        finally:
            self._keep()
        return training_data.finish(engines, self._moment)

    def _start(self, recipe: Recipe) -> Run:
        return self._training_data.start(recipe, self._seed, self._training_data.state.vector)

    def _advance(self, run: Run, engines: Engines) -> tuple[Epoch | None, bool]:
        """Move on to `run`. Returns the epoch that it ends, if any, and if that is a landmark."""
        moment, count = self._training_data.advance(self._moment, run, engines), self._recipe.epochs
        epoch = moment.epochs[-1] if len(moment.epochs) > len(self._moment.epochs) else None
        landmark = (count - len(moment.epochs)) % math.ceil(count / _LANDMARKS) == 0
        if epoch and landmark and self._held_out:
            state = self._training_data.so_far(run, ())
            epoch["held_out_error"] = self._held_out.error(state, engines)
        self._moment = moment
        return epoch, bool(epoch) and landmark

    def _keep(self) -> None:
        if self._checkpoint and not self._moment.run.diverged:
            self._checkpoint.save(self._moment)
