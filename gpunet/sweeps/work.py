"""What a worker does, wherever it runs. It is given the data once, and touches no files."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpunet.core.network import Network
from gpunet.core.scaling import Range
from gpunet.core.state import ModelState
from gpunet.core.targets import RegressionTargets
from gpunet.data import Samples
from gpunet.engines.choice import Engines
from gpunet.errors import DivergenceError, WorkerError
from gpunet.training.loop import Moment, train
from gpunet.training.recipes import Recipe
from gpunet.training.training_data import TrainingData
from gpunet.training.validation import ValidationSet

_SIDE_BY_SIDE = 128
"""About one model for each multiprocessor of the largest GPUs."""

_STATE_COPIES = 8
"""Parameters, optimizer slots and partial sums, each about as large as the network."""


@dataclass(frozen=True)
class Shared:
    """What all runs of a sweep have in common."""

    train: Samples
    validation: Samples
    input_range: Range | None
    engine: str


@dataclass(frozen=True)
class Trial:
    """One run that is asked for."""

    name: str
    """Follows from all that decides the run."""
    model: ModelState
    """Untrained, with its scaling and targets settled. The seed replaces its weights."""
    recipe: Recipe
    seed: int

    @property
    def regression(self) -> bool:
        return isinstance(self.model.targets, RegressionTargets)


@dataclass(frozen=True)
class Outcome:
    name: str
    device: str
    model: ModelState | None = None
    """None if the run diverged."""


HELD: dict[str, tuple[Shared, str]] = {}
"""This process's data and device, by sweep. Taking an entry out stops that sweep's work here."""


def capacity(sweep: str, kind: tuple[Network, int]) -> int:
    """How many runs of a network and a batch size gain from training side by side here."""
    network, batch_size = kind
    engines = _engines(sweep, network)
    if engines.pick(batch_size).name != "fused" or engines.backend.name == "cpu":
        return 1
    with engines.backend.active():
        room = engines.backend.free_bytes() / 4
    each = 4 * (_STATE_COPIES * network.size + batch_size * network.units)
    return max(1, int(min(_SIDE_BY_SIDE, room / each)))


def run(sweep: str, trials: Sequence[Trial]) -> list[Outcome]:
    """Train and validate runs that share their network, their job and their number of epochs."""
    shared, network = _held(sweep)[0], trials[0].model.network
    engines, data, stated = _engines(sweep, network), shared.train, shared.input_range
    training_data = TrainingData(
        trials[0].model, data.inputs, data.labels, stated, groups=data.groups
    )
    validation_set = ValidationSet(
        training_data.state, shared.validation.inputs, shared.validation.labels, stated
    )
    starts = [
        training_data.start(
            trial.recipe, trial.seed, network.initial(np.random.default_rng(trial.seed))
        )
        for trial in trials
    ]
    moments = list(map(Moment, starts))
    for runs in train(
        engines, training_data.inputs.transform, training_data.stored, training_data.targets, starts
    ):
        _held(sweep)
        moments = [
            moment if moment.run.diverged else training_data.advance(moment, each, engines)
            for moment, each in zip(moments, runs, strict=True)
        ]

    def validated(moment: Moment) -> ModelState | None:
        try:
            state = training_data.finish(engines, moment)
            state.history[-1]["held_out_error"] = validation_set.error(state, engines)
        except DivergenceError:
            return None
        return state

    return [
        Outcome(trial.name, engines.backend.name, validated(moment))
        for trial, moment in zip(trials, moments, strict=True)
    ]


def _held(sweep: str) -> tuple[Shared, str]:
    if not (held := HELD.get(sweep)):
        raise WorkerError("The sweep has been stopped.")
    return held


def _engines(sweep: str, network: Network) -> Engines:
    shared, device = _held(sweep)
    engines = Engines(network, device, shared.engine)
    engines.backend.threads = 1  # the other cores have workers of their own
    return engines
