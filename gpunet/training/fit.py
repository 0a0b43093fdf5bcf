"""One call of `fit`: from the user's data and settings to a trained model."""

import hashlib
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gpunet.backend.base import Array, to_host
from gpunet.core import outliers, targets
from gpunet.core.samples import is_frame
from gpunet.core.scaling import Pixels, Range
from gpunet.core.state import Epoch, ModelState
from gpunet.core.targets import Classes, RegressionTargets, labels_for
from gpunet.engines.choice import Engines
from gpunet.errors import DataError, DivergenceError, SettingError
from gpunet.inference import metrics, prediction
from gpunet.inference.prediction import Inputs
from gpunet.io.model_file import describe, describe_network
from gpunet.preprocessing.preparation import decide, style_of
from gpunet.training import recipes
from gpunet.training.checkpoint import Checkpoint
from gpunet.training.loop import Run, train
from gpunet.training.progress import Callback, Progress
from gpunet.training.recipes import Problem, Recipe

_LANDMARKS = 12


class TrainingData:
    """Training data, checked and converted once for any number of runs of one model."""

    def __init__(
        self,
        state: ModelState,
        samples: Any,
        labels: Any,
        input_range: Range | None = None,
        squared_error: bool = False,
        one_batch: bool = False,
    ) -> None:
        if is_frame(samples) and not (state.scaling or state.encoding or state.columns):
            state = _with_encoding(state, samples)
        self.inputs = Inputs.of(state, samples, input_range, training=True)
        labels = labels_for(labels, len(self.inputs))
        goal = state.targets or targets.infer(
            labels, state.network, squared_error, rescale=state.scaling_kind != "none"
        )
        prepare = state.preparation or decide(self.inputs.samples, self.inputs.scaling)
        self.state = replace(state, scaling=self.inputs.scaling, targets=goal, preparation=prepare)
        self.stored, self.targets = self.inputs.stored(), goal.encode(labels)
        classes = isinstance(goal, Classes)
        first_run = not state.history and not one_batch
        if classes and first_run and len(labels) > 1 and np.ptp(self.targets) == 0:
            raise DataError("All samples have the same label. A classifier needs two classes.")
        if not state.network.parameters:
            raise SettingError("The network has no trainable parameters.")
        pictures = isinstance(self.inputs.scaling, Pixels) and len(self.inputs.scaling.shape) == 3
        strokes = style_of(prepare) is not None
        self.problem = Problem(state.network, len(labels), pictures, classes, strokes)

    def start(self, recipe: Recipe, seed: int, vector: Array) -> Run:
        state = np.zeros((1 + recipe.optimizer.slots, len(vector)), np.float32)
        state[0] = vector
        return Run(recipe, (seed, len(self.state.history)), state)

    def epoch(self, run: Run) -> Epoch | None:
        """The history's entry for the epoch that `run` has just ended, if it has."""
        number, rest = divmod(run.position, len(self.stored))
        if rest:
            return None
        return {"epoch": len(self.state.history) + number, "loss": run.loss / len(self.stored)}

    def finish(self, engines: Engines, run: Run, epochs: Sequence[Epoch]) -> ModelState:
        """The trained model."""
        if run.diverged:
            epoch = math.ceil(run.position / len(self.stored))
            raise DivergenceError(
                f"The loss stopped being finite in epoch {epoch}. "
                f"The likely cause is the learning rate, {run.recipe.lr:g}: try a tenth of it."
            )
        state = self.so_far(run, epochs)
        # The last step may have left weights that are finite, and yet overflow.
        few = replace(self.inputs, samples=self.inputs.samples[:8])
        next(prediction.outputs(state, engines, few))
        if not self.problem.classes:
            return state
        detector = outliers.learn(self.inputs.scaling, self.stored, state.detector)
        return replace(state, detector=detector)

    def so_far(self, run: Run, epochs: Sequence[Epoch]) -> ModelState:
        history = (*self.state.history, *epochs)
        return replace(
            self.state, vector=run.state[0].copy(), loss=run.recipe.loss, history=history
        )

    def identity(self, seed: int) -> dict[str, Any]:
        """What decides a run apart from its recipe, under the names that a user knows."""
        network, vector = self.state.network, self.state.vector
        drawn = np.array_equal(vector, network.initial(np.random.default_rng(seed)))
        return {
            "network": describe_network(network),
            "number of samples": len(self.stored),
            "data": _digest([self.stored, self.targets]),
            "classes": describe(self.state.targets),
            "scaling": describe(self.state.scaling),
            "seed": seed,
            # No digest of drawn weights: a later release may draw them in another way.
            "starting weights": "drawn from the seed" if drawn else _digest([vector]),
        }


class ValidationSet:
    """Samples that a model is scored on but never learns from."""

    def __init__(self, state: ModelState, samples: Any, labels: Any, stated: Range | None) -> None:
        self._inputs = Inputs.of(state, samples, stated)
        self._labels = labels_for(labels, len(self._inputs))
        self._encoded = prediction.targets_of(state).encode(self._labels)

    def digest(self) -> str:
        return _digest(chain((stored for _, stored in self._inputs), [self._encoded]))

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
        if held_out is not None and (not isinstance(held_out, tuple | list) or len(held_out) != 2):
            raise SettingError("held_out must be a pair: (samples, labels).")
        self._validation_set = (
            ValidationSet(training_data.state, *held_out, training_data.inputs.stated)
            if held_out
            else None
        )
        self._checkpoint: Checkpoint | None = None
        # The run and its finished epochs are assigned as one, so that Ctrl-C finds them in step.
        self._moment: tuple[Run, list[Epoch]] = self._start(self._recipe), []

    def keep_in(self, path: Path, resume: bool) -> None:
        """Write checkpoints to `path` and, with `resume`, go on from the one that is there."""
        identity = self._training_data.identity(self._seed)
        identity["test data"] = self._validation_set.digest() if self._validation_set else None
        self._checkpoint = Checkpoint(path, identity, *self._request)
        if resume and path.exists():
            self._moment = self._checkpoint.resume(
                self._recipe, self._training_data.problem, self._start
            )
            self._recipe = self._moment[0].recipe

    def complete(self, engines: Engines, progress: Callback) -> ModelState:
        """Train to the end, and return the trained model."""
        training_data, recipe, (run, _) = self._training_data, self._recipe, self._moment
        report = partial(
            Progress, recipe, engines.for_job(run.job(training_data.inputs.transform)).name
        )
        total, seconds = recipe.epochs * len(training_data.stored), 0.0
        chunks = train(
            engines,
            training_data.inputs.transform,
            training_data.stored,
            training_data.targets,
            [run],
        )
        self._keep()
        progress(report(run.position, total, seconds))
        try:
            clock = time.perf_counter()
            for (run,) in chunks:
                seconds += time.perf_counter() - clock
                epoch, landmark = self._advance(run, engines)
                if self._checkpoint and self._checkpoint.due:
                    self._keep()
                progress(report(run.position, total, seconds, epoch, landmark))
                clock = time.perf_counter()
        finally:
            self._keep()
        return training_data.finish(engines, *self._moment)

    def _start(self, recipe: Recipe) -> Run:
        return self._training_data.start(recipe, self._seed, self._training_data.state.vector)

    def _advance(self, run: Run, engines: Engines) -> tuple[Epoch | None, bool]:
        """Move on to `run`. Returns the epoch that it ends, if any, and if that is a landmark."""
        epochs, count = self._moment[1], self._recipe.epochs
        if run.diverged or not (epoch := self._training_data.epoch(run)):
            self._moment = run, epochs
            return None, False
        landmark = (count - len(epochs) - 1) % math.ceil(count / _LANDMARKS) == 0
        if landmark and self._validation_set:
            epoch["held_out_error"] = self._validation_set.error(
                self._training_data.so_far(run, ()), engines
            )
        self._moment = run, [*epochs, epoch]
        return epoch, landmark

    def _keep(self) -> None:
        if self._checkpoint and not self._moment[0].diverged:
            self._checkpoint.save(*self._moment)


def _with_encoding(state: ModelState, frame: Any) -> ModelState:
    from gpunet.preprocessing.columns.selection import learnt  # imports pandas

    encoding, kind = learnt(frame, state.network.input_shape), state.scaling_kind
    if kind == "auto" and len(state.network.input_shape) == 1:
        kind = "pictures" if encoding.pictures else "features"
    return replace(state, encoding=encoding, columns=encoding.names, scaling_kind=kind)


def _digest(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(to_host(array)).data)
    return digest.hexdigest()
