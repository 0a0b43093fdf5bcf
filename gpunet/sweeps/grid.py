"""From lists of settings to the runs that they stand for, each under a name of its own."""

import hashlib
import inspect
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product
from types import CodeType
from typing import Any

import numpy as np

from gpunet.core.network import Network
from gpunet.core.state import ModelState
from gpunet.errors import LimitError, SettingError
from gpunet.io.model_file import describe
from gpunet.layers import BUILT_IN, Custom, Layer
from gpunet.layers.settings import number
from gpunet.sources import Material
from gpunet.sweeps.work import Shared, Trial
from gpunet.training import recipes
from gpunet.training.training_data import TrainingData
from gpunet.training.validation import ValidationSet

MAX_RUNS = 100_000


@dataclass(frozen=True)
class Cell:
    """One combination of settings, as it is shown, and a run for each seed."""

    settings: dict[str, Any]
    trials: tuple[Trial, ...]


def cells(material: Material, shared: Shared, seeds: Any, choices: Mapping[str, Any]) -> list[Cell]:
    """Every combination, checked before any is trained. Those that come to the same count once."""
    lists = {name: _listed(name, value) for name, value in choices.items() if value is not None}
    seeds = _listed("seeds", seeds)
    if len(seeds) * math.prod(map(len, lists.values())) > MAX_RUNS:
        raise LimitError(f"A sweep can have {MAX_RUNS:,} runs. Use fewer seeds or settings.")
    seeds = dict.fromkeys(number("seed", seed, 0, whole=True) for seed in seeds)
    found: dict[str, Cell] = {}
    for place, network in enumerate(lists.pop("network", [material.suited_network]), 1):
        if not isinstance(network, str | Network):
            raise SettingError(f"A network must be a name or a gpunet.Network, not {network!r}.")
        training_data, identity = _training_data(material.untrained(network, 0), shared)
        for values in product(*lists.values()):
            chosen = dict(zip(lists, values, strict=True))
            shown = {"network": network if isinstance(network, str) else f"network {place}"}
            shown |= {name: _shown(value) for name, value in chosen.items()}
            recipe = recipes.resolve(chosen.pop("recipe", "fast"), training_data.problem, chosen)
            key = _digest([identity, recipes.describe_setting(recipe)])[:20]
            trials = (
                Trial(f"{key}-seed{seed}", training_data.state, recipe, seed) for seed in seeds
            )
            found.setdefault(key, Cell(shown, tuple(trials)))
    return list(found.values())


def _listed(name: str, value: Any) -> list[Any]:
    several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    values = list(islice(value, MAX_RUNS + 1)) if several else [value]
    if not values:
        raise SettingError(f"The list for {name} is empty. Give at least one value.")
    return [each.item() if isinstance(each, np.generic) else each for each in values]


def _shown(value: Any) -> Any:
    if inspect.isfunction(value):
        return value.__name__
    return value if isinstance(value, str | int | float) else repr(value)


def _training_data(untrained: ModelState, shared: Shared) -> tuple[TrainingData, str]:
    """A network's training data, and a digest of all that decides a run but recipe and seed."""
    train, check, stated = shared.train, shared.validation, shared.input_range
    training_data = TrainingData(untrained, train.inputs, train.labels, stated, groups=train.groups)
    state = training_data.state
    validation_set = ValidationSet(state, check.inputs, check.labels, stated)
    code = [list(_code(layer)) for layer in state.network.layers if type(layer) not in BUILT_IN]
    reading = describe(state.preparation), state.columns
    return training_data, _digest(
        [training_data.identity(0), validation_set.digest(), reading, code]
    )


def _code(layer: Layer) -> Iterator[str]:
    """What a custom layer's methods do, so that an edited layer is trained again."""

    def text(value: Any) -> str:
        if isinstance(value, CodeType):
            return repr([value.co_code, value.co_names, list(map(text, value.co_consts))])
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    for name, method in inspect.getmembers(type(layer), inspect.isfunction):
        if method is not getattr(Custom, name, None):
            yield text(method.__code__)


def _digest(metadata: Any) -> str:
    return hashlib.sha256(json.dumps(metadata, sort_keys=True).encode()).hexdigest()
