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
from gpunet.losses import SquaredError
from gpunet.model_file import describe, describe_network
from gpunet.pictures.preparation import decide
from gpunet.predictor import joined
from gpunet.recipes import Problem, Recipe
from gpunet.record import Epoch, Record
from gpunet.scaling import Pixels, Range
from gpunet.targets import Classes, Quantities, labels_for
from gpunet.training import Run, train

_HELD_OUT_LOOKS = 12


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


class Lesson:
    """Training data, checked and converted once for any number of runs of one model."""

    def __init__(
        self,
        record: Record,
        samples: Any,
        labels: Any,
        scaling: str = "auto",
        input_range: Range | None = None,
        squared_error: bool = False,
    ) -> None:
        self.intake = Intake.of(record, samples, scaling, input_range, training=True)
        labels = labels_for(labels, len(self.intake))
        goal = record.targets or targets.infer(
            labels, record.network, squared_error, scaling != "none"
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
        self.problem = Problem(record.network, len(labels), pictures, classes)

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
        next(
            inference.outputs(
                record, engines, replace(self.intake, samples=self.intake.samples[:8])
            )
        )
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


def fit(
    record: Record,
    engines: Engines,
    samples: Any,
    labels: Any,
    *,
    seed: int,
    scaling: str,
    recipe: str | Recipe,
    settings: Mapping[str, Any],
    input_range: Range | None,
    held_out: tuple[Any, Any] | None,
    checkpoint: Path | None,
    resume: bool,
    progress: Callable[[Progress], None],
) -> Record:
    """See `Model.fit`."""
    lesson = Lesson(record, samples, labels, scaling, input_range, _squared(recipe, settings))
    request, recipe = recipe, recipes.resolve(recipe, lesson.problem, settings)
    if held_out is not None and (not isinstance(held_out, tuple | list) or len(held_out) != 2):
        raise SettingError("held_out must be a pair: (samples, labels).")
    exam = Exam(lesson.record, *held_out, input_range) if held_out else None
    start, keeper = partial(lesson.start, seed=seed, vector=record.vector), None
    if checkpoint:
        identity = lesson.identity(seed) | {"test data": exam.digest() if exam else None}
        keeper = Checkpoint(checkpoint, identity, request, settings)
    elif resume:
        raise SettingError("resume=True needs checkpoint=, the file to resume from.")
    run, epochs = (
        keeper.resume(recipe, lesson.problem, start) if keeper and resume else (start(recipe), [])
    )
    recipe = run.recipe  # a checkpoint brings its own

    def report(finished: Epoch | None = None) -> None:
        name, total = engines.pick(recipe.batch_size).name, recipe.epochs * len(lesson.inputs)
        progress(Progress(recipe, name, run.position, total, seconds, finished))

    def keep(moment: tuple[Run, list[Epoch]]) -> None:
        if keeper and not moment[0].diverged:
            keeper.save(*moment)

    moment, seconds = (run, epochs), 0.0
    keep(moment)
    report()
    try:
        clock = time.perf_counter()
        for (run,) in train(engines, lesson.intake.feed, lesson.inputs, lesson.targets, moment[:1]):
            seconds += time.perf_counter() - clock
            epoch = None if run.diverged else lesson.epoch(run)
            if (
                epoch
                and exam
                and (recipe.epochs - len(epochs) - 1) % math.ceil(recipe.epochs / _HELD_OUT_LOOKS)
                == 0
            ):
                epoch["held_out_error"] = exam.error(lesson.so_far(run, ()), engines)
            epochs = [*epochs, epoch] if epoch else epochs
            moment = run, epochs  # one assignment, so that Ctrl-C finds the two in step
            if keeper and keeper.due:
                keep(moment)
            report(epoch)
            clock = time.perf_counter()
    finally:
        keep(moment)
    return lesson.finish(engines, run, epochs)


class Exam:
    """Samples that a model is scored on but never learns from."""

    def __init__(self, record: Record, samples: Any, labels: Any, stated: Range | None) -> None:
        self._intake = Intake.of(record, samples, "auto", stated)
        self._labels = labels_for(labels, len(self._intake))
        self._encoded = inference.targets_of(record).encode(self._labels)

    def digest(self) -> str:
        return _digest(chain((stored for _, stored in self._intake), [self._encoded]))

    def error(self, record: Record, engines: Engines) -> float:
        goal = record.targets
        read = goal.decode if isinstance(goal, Quantities) else partial(inference.winners, record)
        parts = inference.outputs(record, engines, self._intake)
        answers = joined(len(self._intake), ((part, read(y)) for part, _, y in parts))
        if isinstance(goal, Quantities):
            return float(evaluation.regression(self._labels, answers)["test_error"])
        return float((answers != self._encoded).mean())


def _squared(recipe: str | Recipe, settings: Mapping[str, Any]) -> bool:
    """Whether the squared error was asked for, which makes a row of 0s and a 1 wanted values."""
    loss = settings.get("loss") or getattr(recipe, "loss", None)
    return recipe == "backprop" if loss is None else is_squared_error(loss)


def is_squared_error(loss: object) -> bool:
    return isinstance(loss, SquaredError) or loss in ("squared-error", "squared_error")


def _digest(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(to_host(array)).data)
    return digest.hexdigest()
