"""The data of a run, and what becomes of a run on it: its epochs, and the trained model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpunet.backend.base import Array, to_host
from gpunet.core import outliers, targets
from gpunet.core.labels import listed
from gpunet.core.samples import are_aligned, is_frame
from gpunet.core.scaling import Pixels, Range
from gpunet.core.state import Epoch, ModelState
from gpunet.core.targets import Classes, labels_for
from gpunet.data import Samples, split
from gpunet.engines.choice import Engines
from gpunet.errors import DataError, DivergenceError, SettingError
from gpunet.inference import prediction
from gpunet.inference.prediction import Inputs
from gpunet.io.model_file import describe, describe_network
from gpunet.preprocessing.preparation import decide, style_of
from gpunet.training import rehearsal
from gpunet.training.loop import Moment, Run
from gpunet.training.recipes import Problem, Recipe
from gpunet.training.validation import ValidationSet, digest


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
        validation: Any = None,
        groups: Any = None,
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
        self._labels = labels
        self._groups = None if groups is None else _checked_groups(groups, len(labels))
        self._own_validation = self.scored_on("validation", validation)
        self._parts: dict[Any, ValidationSet | None] = {}
        names = goal.names if isinstance(goal, Classes) else ()
        sizes = np.bincount(self.targets, minlength=len(names)).tolist() if classes else []
        signals = classes and len(self.inputs.scaling.shape) == 2
        self.problem = Problem(
            state.network,
            len(labels),
            pictures,
            classes,
            strokes,
            counts=dict(zip(names, sizes, strict=True)),
            validated=validation is not None,
            trained=bool(state.history),
            unaligned=signals and not are_aligned(self.inputs.samples, self.targets),
        )

    def scored_on(self, keyword: str, pair: Any) -> ValidationSet | None:
        if pair is None:
            return None
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise SettingError(f"{keyword} must be a pair: (samples, labels).")
        return ValidationSet(self.state, pair[0], pair[1], self.inputs.stated)

    def start(self, recipe: Recipe, seed: int, vector: Array) -> Run:
        state = np.zeros((1 + recipe.optimizer.slots, len(vector)), np.float32)
        state[0] = vector
        run = Run(recipe, (seed, len(self.state.history)), state)
        by_class, aside = self._class_weights(run), self._aside(run)
        if not by_class and not aside.any() and not recipe.rehearsal:
            return run
        weights = ~aside * (np.take(by_class, self.targets) if by_class else 1.0)
        if not recipe.rehearsal:
            return replace(run, weights=weights)
        pool = rehearsal.pool_size(self.stored)
        pseudo = np.full(pool, recipe.rehearsal * weights.sum() / pool)
        return replace(run, weights=np.r_[weights, pseudo], samples=len(self.stored))

    def arrays(self, run: Run, engines: Engines) -> tuple[Array, Array]:
        """The inputs and the targets that the run draws from."""
        if not run.recipe.rehearsal:
            return self.stored, self.targets
        own = to_host(self.stored), self.targets
        return rehearsal.rehearsed(self.state, engines, run.recipe.loss, *own, run.seed)

    def validation_set(self, run: Run) -> ValidationSet | None:
        """What the run's best weights are chosen by, if they are."""
        if self._own_validation or not run.recipe.keep_best:
            return self._own_validation if run.recipe.keep_best else None
        if (key := (run.recipe.keep_best, run.seed)) not in self._parts:
            rows, inputs = np.flatnonzero(self._aside(run)), self.inputs
            part = inputs.samples[rows], self._labels[rows], inputs.stated
            self._parts[key] = ValidationSet(self.state, *part) if len(rows) else None
        return self._parts[key]

    def advance(self, moment: Moment, run: Run, engines: Engines) -> Moment:
        """Move on to `run`, and note the epoch that it has just ended, if it has."""
        length = run.recipe.epoch_length(len(self.stored))
        number, rest = divmod(run.position, length)
        if rest or run.diverged:
            return replace(moment, run=run)
        epoch = Epoch(epoch=len(self.state.history) + number, loss=run.loss / length)
        best = moment.best
        if judge := self.validation_set(run):
            state = self.so_far(run, ())
            try:
                losses = judge.losses(state, engines, self._class_weights(run))
            except DivergenceError:
                return replace(moment, run=replace(run, loss=math.nan))
            epoch["validation_loss"] = float(losses.mean())
            best = state.vector if _best([*moment.epochs, epoch]) is epoch else best
        return Moment(run, (*moment.epochs, epoch), best)

    def finish(self, engines: Engines, moment: Moment) -> ModelState:
        """The trained model."""
        if (run := moment.run).diverged:
            epoch = math.ceil(run.position / run.recipe.epoch_length(len(self.stored)))
            raise DivergenceError(
                f"The loss stopped being finite in epoch {epoch}. "
                f"The likely cause is the learning rate, {run.recipe.lr:g}: try a tenth of it."
            )
        state = self.so_far(run, moment.epochs)
        if moment.best is not None and _best(moment.epochs) is not moment.epochs[-1]:
            last = state.history[-1].copy()
            last["kept_epoch"] = _best(moment.epochs)["epoch"]
            state = replace(state, vector=moment.best, history=(*state.history[:-1], last))
        # The last step may have left weights that are finite, and yet overflow.
        few = replace(self.inputs, samples=self.inputs.samples[:8])
        next(prediction.outputs(state, engines, few))
        if not self.problem.classes:
            return state
        detector = outliers.learn(self.inputs.scaling, self.stored, state.detector)
        return replace(state, detector=detector)

    def notes(self, run: Run) -> tuple[str, ...]:
        """The choices that the user would not otherwise see."""
        notes = []
        if weights := self._class_weights(run):
            pairs = zip(self.problem.counts, weights, strict=True)
            shown = listed([f"{name} x{weight:.3g}" for name, weight in pairs if weight != 1])
            notes.append(f"Class weights: {shown} (--class-weights none counts all samples alike)")
        if judge := self.validation_set(run):
            origin = "" if self._own_validation else ", set aside from the training data"
            notes.append(
                f"Best weights: judged on {len(judge):,} validation samples{origin} "
                "(--keep-best 0 ends with the last)"
            )
        if run.recipe.rehearsal:
            notes.append(
                f"Rehearsal: {run.recipe.rehearsal:g} scrambled samples for each new one keep the "
                "model's earlier answers (--rehearsal 0 lets it forget them)"
            )
        return tuple(notes)

    def _class_weights(self, run: Run) -> tuple[float, ...]:
        assert isinstance(run.recipe.class_weights, tuple), "`recipes.resolve` settles them"
        return run.recipe.class_weights

    def _aside(self, run: Run) -> Array:
        """A mask of the samples that validate the run."""
        if self._own_validation or not (share := float(run.recipe.keep_best)):
            return np.zeros(len(self.stored), bool)
        labels = self.targets if self.problem.classes else self.targets[:, 0]
        samples = Samples(to_host(self.stored), labels, unit="row", groups=self._groups)
        return split.held_out_mask(samples, share, run.seed[0])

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
            "data": digest([self.stored, self.targets]),
            "classes": describe(self.state.targets),
            "scaling": describe(self.state.scaling),
            "seed": seed,
            # No digest of drawn weights: a later release may draw them in another way.
            "starting weights": "drawn from the seed" if drawn else digest([vector]),
        }

    def validation_identity(self) -> dict[str, Any]:
        groups = None if self._groups is None else digest([self._groups])
        own = self._own_validation.digest() if self._own_validation else None
        return {"groups": groups, "validation data": own}


def _with_encoding(state: ModelState, frame: Any) -> ModelState:
    from gpunet.preprocessing.columns.selection import learnt  # imports pandas

    encoding, kind = learnt(frame, state.network.input_shape), state.scaling_kind
    if kind == "auto" and len(state.network.input_shape) == 1:
        kind = "pictures" if encoding.pictures else "features"
    return replace(state, encoding=encoding, columns=encoding.names, scaling_kind=kind)


def _checked_groups(groups: Any, samples: int) -> Array:
    if (array := np.asarray(to_host(groups))).shape != (samples,):
        raise DataError(f"groups has the shape {array.shape}. Give one for each sample.")
    return np.unique(array.astype(str), return_inverse=True)[1]


def _best(epochs: Sequence[Epoch]) -> Epoch:
    return min(reversed(epochs), key=lambda epoch: epoch.get("validation_loss", math.inf))
