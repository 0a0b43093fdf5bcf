"""One call of `fit`: from the user's data and settings to a trained model."""

import hashlib
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gpunet import evaluation, inference, recipes, rejection, targets
from gpunet.backend.base import Array, to_host
from gpunet.checkpoint import Checkpoint
from gpunet.engines.choice import Engines
from gpunet.errors import DataError, DivergenceError, SettingError
from gpunet.inference import Intake
from gpunet.model_file import describe, describe_network
from gpunet.pictures.preparation import decide, style_of
from gpunet.recipes import Problem, Recipe
from gpunet.record import Epoch, Record
from gpunet.scaling import Pixels, Range
from gpunet.targets import Classes, Quantities, labels_for
from gpunet.training import Run, train

_LANDMARKS = 12


@dataclass(frozen=True)
class Progress:
    """What `fit` tells its `progress` callback, before it starts and several times a second."""

    recipe: Recipe
    engine: str
    done: int
    total: int
    """Both count samples, over all epochs."""
    seconds: float
    """Spent on training steps in this call."""
    finished: Epoch | None = None
    """The epoch that has just ended, if one has."""
    landmark: bool = False
    """That epoch is one of about a dozen, the last among them, that are scored and shown."""


class Lesson:
    """Training data, checked and converted once for any number of runs of one model."""

    def __init__(
        self,
        record: Record,
        samples: Any,
        labels: Any,
        input_range: Range | None = None,
        squared_error: bool = False,
    ) -> None:
        self.intake = Intake.of(record, samples, input_range, training=True)
        labels = labels_for(labels, len(self.intake))
        goal = record.targets or targets.infer(
            labels, record.network, squared_error, rescale=record.scaling_kind != "none"
        )
        prepare = record.preparation or decide(self.intake.samples, self.intake.scaling)
        self.record = replace(
            record, scaling=self.intake.scaling, targets=goal, preparation=prepare
        )
        self.inputs, self.targets = self.intake.stored(), goal.encode(labels)
        classes = isinstance(goal, Classes)
        if classes and not record.history and len(labels) > 1 and np.ptp(self.targets) == 0:
            raise DataError("All samples have the same label. A classifier needs two classes.")
        if not record.network.parameters:
            raise SettingError("The network has no trainable parameters.")
        pictures = isinstance(self.intake.scaling, Pixels) and len(self.intake.scaling.shape) == 3
        strokes = style_of(prepare) is not None
        self.problem = Problem(record.network, len(labels), pictures, classes, strokes)

    def start(self, recipe: Recipe, seed: int, vector: Array) -> Run:
        state = np.zeros((1 + recipe.optimizer.slots, len(vector)), np.float32)
        state[0] = vector
        return Run(recipe, (seed, len(self.record.history)), state)

    def epoch(self, run: Run) -> Epoch | None:
        """The history's entry for the epoch that `run` has just ended, if it has."""
        number, rest = divmod(run.position, len(self.inputs))
        if rest:
            return None
        return {"epoch": len(self.record.history) + number, "loss": run.loss / len(self.inputs)}

    def finish(self, engines: Engines, run: Run, epochs: Sequence[Epoch]) -> Record:
        """The trained model."""
        if run.diverged:
            epoch = math.ceil(run.position / len(self.inputs))
            raise DivergenceError(
                f"The loss stopped being finite in epoch {epoch}. "
                f"The likely cause is the learning rate, {run.recipe.lr:g}: try a tenth of it."
            )
        record = self.so_far(run, epochs)
        # The last step may have left weights that are finite, and yet overflow.
        few = replace(self.intake, samples=self.intake.samples[:8])
        next(inference.outputs(record, engines, few))
        if not self.problem.classes:
            return record
        screen = rejection.learn(self.intake.scaling, self.inputs, record.screen)
        return replace(record, screen=screen)

    def so_far(self, run: Run, epochs: Sequence[Epoch]) -> Record:
        history = (*self.record.history, *epochs)
        return replace(
            self.record, vector=run.state[0].copy(), loss=run.recipe.loss, history=history
        )

    def identity(self, seed: int) -> dict[str, Any]:
        """What decides a run apart from its recipe, under the names that a user knows."""
        network, vector = self.record.network, self.record.vector
        drawn = np.array_equal(vector, network.initial(np.random.default_rng(seed)))
        return {
            "network": describe_network(network),
            "number of samples": len(self.inputs),
            "data": _digest([self.inputs, self.targets]),
            "classes": describe(self.record.targets),
            "scaling": describe(self.record.scaling),
            "seed": seed,
            # No digest of drawn weights: a later release may draw them in another way.
            "starting weights": "drawn from the seed" if drawn else _digest([vector]),
        }


class Exam:
    """Samples that a model is scored on but never learns from."""

    def __init__(self, record: Record, samples: Any, labels: Any, stated: Range | None) -> None:
        self._intake = Intake.of(record, samples, stated)
        self._labels = labels_for(labels, len(self._intake))
        self._encoded = inference.targets_of(record).encode(self._labels)

    def digest(self) -> str:
        return _digest(chain((stored for _, stored in self._intake), [self._encoded]))

    def error(self, record: Record, engines: Engines) -> float:
        goal = record.targets
        read = goal.decode if isinstance(goal, Quantities) else partial(inference.winners, record)
        answers = inference.answers(record, engines, self._intake, read)
        if isinstance(goal, Quantities):
            return float(evaluation.regression(self._labels, answers)["test_error"])
        return float((answers != self._encoded).mean())


class Course:
    """One run of a lesson. The arguments are those of `Model.fit`."""

    def __init__(
        self,
        lesson: Lesson,
        recipe: str | Recipe,
        settings: Mapping[str, Any],
        seed: int,
        held_out: tuple[Any, Any] | None,
    ) -> None:
        self._lesson, self._request, self._seed = lesson, (recipe, settings), seed
        self._recipe = recipes.resolve(recipe, lesson.problem, settings)
        if held_out is not None and (not isinstance(held_out, tuple | list) or len(held_out) != 2):
            raise SettingError("held_out must be a pair: (samples, labels).")
        self._exam = Exam(lesson.record, *held_out, lesson.intake.stated) if held_out else None
        self._checkpoint: Checkpoint | None = None
        # The run and its finished epochs are assigned as one, so that Ctrl-C finds them in step.
        self._moment: tuple[Run, list[Epoch]] = self._start(self._recipe), []

    def keep_in(self, path: Path, resume: bool) -> None:
        """Write checkpoints to `path` and, with `resume`, go on from the one that is there."""
        identity = self._lesson.identity(self._seed)
        identity["test data"] = self._exam.digest() if self._exam else None
        self._checkpoint = Checkpoint(path, identity, *self._request)
        if resume and path.exists():
            self._moment = self._checkpoint.resume(self._recipe, self._lesson.problem, self._start)
            self._recipe = self._moment[0].recipe

    def complete(self, engines: Engines, progress: Callable[[Progress], None]) -> Record:
        """Train to the end, and return the trained model."""
        lesson, recipe, (run, _) = self._lesson, self._recipe, self._moment
        report = partial(Progress, recipe, engines.for_job(run.job(lesson.intake.feed)).name)
        total, seconds = recipe.epochs * len(lesson.inputs), 0.0
        stretches = train(engines, lesson.intake.feed, lesson.inputs, lesson.targets, [run])
        self._keep()
        progress(report(run.position, total, seconds))
        try:
            clock = time.perf_counter()
            for (run,) in stretches:
                seconds += time.perf_counter() - clock
                epoch, landmark = self._advance(run, engines)
                if self._checkpoint and self._checkpoint.due:
                    self._keep()
                progress(report(run.position, total, seconds, epoch, landmark))
                clock = time.perf_counter()
        finally:
            self._keep()
        return lesson.finish(engines, *self._moment)

    def _start(self, recipe: Recipe) -> Run:
        return self._lesson.start(recipe, self._seed, self._lesson.record.vector)

    def _advance(self, run: Run, engines: Engines) -> tuple[Epoch | None, bool]:
        """Move on to `run`. Returns the epoch that it ends, if any, and if that is a landmark."""
        epochs, count = self._moment[1], self._recipe.epochs
        if run.diverged or not (epoch := self._lesson.epoch(run)):
            self._moment = run, epochs
            return None, False
        landmark = (count - len(epochs) - 1) % math.ceil(count / _LANDMARKS) == 0
        if landmark and self._exam:
            epoch["held_out_error"] = self._exam.error(self._lesson.so_far(run, ()), engines)
        self._moment = run, [*epochs, epoch]
        return epoch, landmark

    def _keep(self) -> None:
        if self._checkpoint and not self._moment[0].diverged:
            self._checkpoint.save(*self._moment)


def _digest(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(to_host(array)).data)
    return digest.hexdigest()
