"""Named ways to train, and how a user's settings change them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import numpy as np

from gpunet.core.loss_choice import loss_name, named_loss, usual_loss
from gpunet.core.network import Network
from gpunet.errors import SettingError
from gpunet.io.model_file import describe
from gpunet.keywords import check_keywords, explained
from gpunet.layers import BatchNorm
from gpunet.layers.settings import LARGE, bound, look_up
from gpunet.losses import Distance, Loss, Map, SquaredError
from gpunet.optimizers import Adam, LevenbergMarquardt, Optimizer, Sgd
from gpunet.training import class_weights
from gpunet.training.augmentation import Distortion
from gpunet.training.class_weights import ClassWeights
from gpunet.training.schedules import SCHEDULES, Schedule, describe_function

MAX_EPOCHS = 100_000

FEWEST_TO_JUDGE = 30
"""On fewer validation samples, luck would choose the best epoch."""

_SHIFTS = Distortion(shift=0.1, scale=0, squeeze=0, shear=0)
_ELASTIC = Distortion(rotate=0.1, elastic=0.06)
_PHOTOGRAPHS = Distortion(shift=0.1, squeeze=0.05, shear=0, brightness=0.1, contrast=0.2)


@explained()
@dataclass(frozen=True)
class Recipe:
    """Everything that decides a run, apart from the network, the data and the seed."""

    epochs: int
    batch_size: int
    lr: float
    """The learning rate at the schedule's peak."""
    optimizer: Optimizer
    loss: Loss
    schedule: Schedule = "one-cycle"
    """A name, or a function from the share of the run that is done to a factor on `lr`."""
    distort: float = 0.0
    """The share of the samples that is distorted."""
    distortion: Distortion = field(default_factory=Distortion)
    reshuffle: bool = True
    """A new order for every epoch; otherwise one order for all."""
    class_weights: ClassWeights = ()
    """One of "auto", "balanced" and "none", or weights by the classes' names or in their order."""
    keep_best: float | Literal["auto"] = 0.0
    """The share of the samples that is set aside to choose the best epoch's weights by."""
    rehearsal: float = 0.0
    """Pseudo-samples for each sample, which keep what a trained model knew: see `rehearsal`."""
    frozen_statistics: bool = False
    """Batch normalisation keeps the statistics that a trained model has."""

    def __post_init__(self) -> None:
        bound(self, whole=True, epochs=(1, MAX_EPOCHS), batch_size=(1, LARGE))
        bound(self, lr=(0, LARGE), distort=(0, 1), rehearsal=(0, 100))
        kinds = {"optimizer": Optimizer, "loss": Loss, "distortion": Distortion, "reshuffle": bool}
        kinds["frozen_statistics"] = bool
        for name, kind in kinds.items():
            if not isinstance(value := getattr(self, name), kind):
                raise SettingError(f"{name} must be of the type {kind.__name__}, not {value!r}.")
        if not callable(self.schedule):
            look_up(SCHEDULES, self.schedule, "schedule")
        if self.keep_best != "auto":
            bound(self, keep_best=(0, 0.5))

    @property
    def warps(self) -> bool:
        return bool(self.distort) or self.distortion.flip

    def epoch_length(self, samples: int) -> int:
        return samples + round(self.rehearsal * samples)


@dataclass(frozen=True)
class Problem:
    """What a named recipe adapts itself to."""

    network: Network
    samples: int
    pictures: bool
    classes: bool
    strokes: bool = True
    """The pictures are pen strokes, whose size and slant say little about their class."""
    counts: Mapping[Any, int] = field(default_factory=dict)
    """Each class's samples, in the outputs' order."""
    validated: bool = False
    """There is a validation set, so choosing the best weights costs no training samples."""
    trained: bool = False
    unaligned: bool = False
    """They are signals, and where in one something happens says nothing about its class."""

    @property
    def warps_help(self) -> bool:
        convolutional = len(self.network.input_shape) == 3
        return self.pictures and self.strokes and self.classes and convolutional

    @property
    def photographs(self) -> bool:
        """Whether they are pictures to classify that are not pen strokes."""
        return self.pictures and self.classes and not self.strokes

    @property
    def table(self) -> bool:
        return len(self.network.input_shape) == 1 and not self.pictures

    @property
    def signals(self) -> bool:
        return len(self.network.input_shape) == 2

    @property
    def normalised(self) -> bool:
        """Whether it is for a convolutional network with batch normalisation."""
        convolutional = len(self.network.input_shape) > 1
        return convolutional and self.network.statistics > 0

    @property
    def roomy_mlp(self) -> bool:
        """Whether it is a table for a ReLU network that could learn it by heart."""
        network = self.network
        rectified = any(layer.activation == "relu" for layer in network.layers)
        return self.table and rectified and network.parameters > self.samples


def fast(problem: Problem) -> Recipe:
    """Adam for one cycle. Larger data sets get more steps, but fewer epochs."""
    convolutional = len(problem.network.input_shape) > 1
    recipe = Recipe(
        epochs=min(max(round(4000 / math.sqrt(problem.samples)), 3), 200),
        batch_size=min(64, max(8, problem.samples // 16)),
        lr=0.007 if problem.network.gives_distances else 0.004 if convolutional else 0.002,
        optimizer=Adam(decay=0.02),
        loss=usual_loss(problem.network, problem.classes),
        distort=0.8 if problem.warps_help else 0.0,
        distortion=Distortion(shift=0.05, rotate=0.1),
        class_weights="auto",
        keep_best="auto",
    )
    if problem.signals:
        recipe = replace(recipe, distort=0.8 * problem.unaligned, distortion=_SHIFTS)
    if problem.normalised:
        return _with_batch_normalisation(recipe, problem)
    if problem.roomy_mlp:  # the fewer the rows, the more the weights decay
        decay = min(max(300 / problem.samples, 0.02), 1.5)
        return replace(
            recipe, epochs=min(recipe.epochs, 100), lr=0.003, optimizer=Adam(decay=decay)
        )
    return recipe


def _with_batch_normalisation(recipe: Recipe, problem: Problem) -> Recipe:
    """A network such as `convnet` takes a higher rate, and gains from distorted photographs:
    the more, the more often it sees each one."""
    epochs = min(max(round(2000 / math.sqrt(problem.samples)), 3), 100)
    if problem.photographs:
        recipe = replace(recipe, distort=min(round(epochs / 24, 2), 1.0), distortion=_PHOTOGRAPHS)
    return replace(
        recipe,
        epochs=epochs,
        batch_size=16 * min(max(problem.samples // 256, 1), 4),
        lr=0.01,
        optimizer=Adam(decay=0.05),
    )


def best(problem: Problem) -> Recipe:
    """`fast`, for much longer and with elastic distortions."""
    quick = fast(problem)
    if problem.normalised:
        longer = replace(quick, epochs=3 * quick.epochs)
        if problem.photographs:  # A warp also blurs, so some are to stay sharp.
            return replace(longer, distort=0.7, optimizer=Adam(decay=0.02))
        return replace(longer, distortion=_ELASTIC) if problem.warps_help else longer
    return replace(
        quick,
        epochs=11 * quick.epochs,
        batch_size=2 * quick.batch_size,
        optimizer=quick.optimizer if problem.roomy_mlp else Adam(decay=0.01),
        distort=0.9 if problem.pictures and problem.classes else quick.distort,
        distortion=_SHIFTS if problem.signals else _ELASTIC,
    )


def paper(problem: Problem) -> Recipe:
    """The 1998 paper's: stochastic diagonal Levenberg-Marquardt, one sample a step, 20 passes."""
    network = problem.network
    return Recipe(
        epochs=20,
        batch_size=1,
        lr=0.4 * 5e-4,
        optimizer=LevenbergMarquardt(),
        loss=Map(scale=0.5, j=4.0)
        if network.gives_distances
        else usual_loss(network, problem.classes),
        schedule="paper",
        reshuffle=False,
    )


def backprop(problem: Problem) -> Recipe:
    """The textbook's: plain gradient descent on the squared error, one sample a step."""
    network = problem.network
    return Recipe(
        epochs=min(max(20_000 // problem.samples, 3), 5000),
        batch_size=1,
        lr=0.5 if network.layers[-1].activation == "sigmoid" else 0.002,
        optimizer=Sgd(),
        loss=named_loss(
            "distance" if network.gives_distances else "squared-error", network, problem.classes
        ),
        schedule="constant",
    )


def fine_tune(problem: Problem) -> Recipe:
    """A short, gentle `fast`, which rehearses what the model knew."""
    quick = fast(problem)
    return replace(
        quick,
        epochs=min(quick.epochs, 30),
        lr=quick.lr if problem.table else quick.lr / 7,
        optimizer=Adam(),
        keep_best=0.0,
        rehearsal=3.0,
        frozen_statistics=True,
    )


RECIPES = {"fast": fast, "best": best, "paper": paper, "backprop": backprop, "fine-tune": fine_tune}

_OPTIMIZERS: dict[str, tuple[Optimizer, float]] = {
    "adam": (Adam(), 0.003),
    "sgd": (Sgd(), 0.1),
    "momentum": (Sgd(momentum=0.9), 0.03),
}
"""Each with the learning rate that it gets unless one is given."""


def resolve(recipe: str | Recipe, problem: Problem, settings: Mapping[str, Any]) -> Recipe:
    """The recipe with `settings` in place of its own; a setting of None is left alone."""
    base = recipe if isinstance(recipe, Recipe) else look_up(RECIPES, recipe, "recipe")(problem)
    changes = {name: value for name, value in settings.items() if value is not None}
    check_keywords("training", changes, [known.name for known in fields(Recipe)] + ["flip"])
    flip = changes.pop("flip", None)
    if isinstance(optimizer := changes.get("optimizer"), str):
        changes["optimizer"], rate = look_up(_OPTIMIZERS, optimizer, "optimizer")
        if type(changes["optimizer"]) is not type(base.optimizer):
            changes.setdefault("lr", rate)
    changes["loss"] = named_loss(changes.get("loss", base.loss), problem.network, problem.classes)
    result = replace(base, **changes)
    if flip is not None:
        result = replace(result, distortion=replace(result.distortion, flip=flip))
    if flip and problem.pictures and problem.strokes:
        raise SettingError(
            "The pictures are pen strokes, and a mirrored character is another one, or none. "
            "Leave out --flip or, for drawings, add --prepare plain."
        )
    if result.warps and not (problem.pictures or problem.signals):
        raise SettingError(
            "Only pictures can be distorted, and signals for a convolutional network. "
            "Leave out --distort and --flip."
        )
    if type(result.loss) is Distance and problem.network.layers[-1].learns:
        raise SettingError("Trainable centres collapse under the distance loss. Use the map loss.")
    if not problem.trained:  # it has nothing to keep
        result = replace(result, rehearsal=0.0, frozen_statistics=False)
    batch_size = min(result.batch_size, result.epoch_length(problem.samples))
    if batch_size == 1 and not result.frozen_statistics:
        _check_single_samples(problem.network)
    return replace(
        result,
        batch_size=batch_size,
        class_weights=class_weights.settled(result.class_weights, problem.counts),
        keep_best=_kept_aside(result, problem),
    )


def _check_single_samples(network: Network) -> None:
    for stage in network.stages:
        if isinstance(stage.layer, BatchNorm) and math.prod(stage.input[1:]) == 1:
            raise SettingError(
                f"{stage.name} cannot normalise a batch of one sample: it would have one value of "
                "each feature, and pass nothing on. Use a larger batch, or leave the layer out."
            )


def _kept_aside(recipe: Recipe, problem: Problem) -> float:
    """Only a run that sees the same samples many times gives some up, and only if it has enough."""
    if recipe.keep_best != "auto":
        return recipe.keep_best
    may_overfit = not recipe.distort and recipe.epochs >= 20
    enough = problem.samples >= 10 * FEWEST_TO_JUDGE
    return 0.1 if problem.validated or (may_overfit and enough) else 0.0


def describe_setting(value: Any) -> Any:
    """A recipe, or one of its settings, as JSON values."""
    if isinstance(value, Recipe):
        return {name: describe_setting(setting) for name, setting in vars(value).items()}
    if isinstance(value, Mapping):
        return sorted([str(name), weight] for name, weight in value.items())
    if isinstance(value, np.ndarray):
        return value.tolist()
    is_function = callable(value) and not isinstance(value, Loss | Optimizer)
    return describe_function(value) if is_function else describe(value)


def asks_squared_error(loss: object, recipe: object = None) -> bool:
    """Whether a request means that loss, which makes a row of 0s and a 1 wanted values."""
    if not (loss := loss or getattr(recipe, "loss", None)):
        return recipe == "backprop"
    return isinstance(loss, SquaredError) or loss_name(loss) == SquaredError.name
