"""An unfinished run on disk.

The file holds both what the user asked for and the recipe that this came to. A run is resumed if
the request is the same, and it goes on with the stored recipe: so it outlives a release that
tunes the named recipes. A field that `Recipe` gains later must default to the old behaviour.
"""

import json
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpunet.core.loss_choice import named_loss
from gpunet.core.state import Epoch
from gpunet.errors import OtherRunError
from gpunet.io import storage
from gpunet.io.model_file import epochs_of, frozen, revive
from gpunet.losses import LOSSES
from gpunet.optimizers import OPTIMIZERS
from gpunet.training.class_weights import settled
from gpunet.training.loop import Moment, Run
from gpunet.training.recipes import Problem, Recipe, describe_setting

_SECONDS_APART = 2.0


class Checkpoint:
    """Keeps one run in one file.

    `identity` is all that decides the run apart from its recipe, under names that a user knows.
    `recipe` and `settings` are as the user gave them.
    """

    def __init__(
        self,
        path: Path,
        identity: Mapping[str, Any],
        recipe: str | Recipe,
        settings: Mapping[str, Any],
    ) -> None:
        asked = {"recipe": recipe} if isinstance(recipe, str) else describe_setting(recipe)
        asked |= {
            name: describe_setting(value) for name, value in settings.items() if value is not None
        }
        self._path, self._identity, self._asked = path, _plain(identity), _plain(asked)
        self._next = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    def save(self, moment: Moment) -> None:
        started, run = time.monotonic(), moment.run
        metadata = {
            "run": self._identity,
            "asked": self._asked,
            "recipe": describe_setting(run.recipe),
            "position": run.position,
            "loss": run.loss,
            "history": moment.epochs,
        }
        best = {} if moment.best is None else {"best": moment.best}
        storage.write(self._path, "checkpoint", {"state": run.state, **best}, metadata)
        now = time.monotonic()
        self._next = now + max(_SECONDS_APART, 50 * (now - started))  # at most 2% of the time

    def resume(self, recipe: Recipe, problem: Problem, start: Callable[[Recipe], Run]) -> Moment:
        """The run where the file left off. `recipe` is what the request comes to today."""
        with storage.reading(self._path, "checkpoint") as (metadata, fetch):
            custom = {
                name: part
                for name, part in metadata["recipe"].items()
                if isinstance(part, dict) and part.get("custom")
            }
            stored = _recipe(metadata["recipe"], custom, recipe)
            differences = self._differences(
                metadata, describe_setting(stored) | custom, describe_setting(recipe)
            )
            if not differences:
                stored = replace(
                    stored, class_weights=settled(stored.class_weights, problem.counts)
                )
                run, epochs = start(stored), epochs_of(metadata["history"])
                scored = any("validation_loss" in epoch for epoch in epochs)
                best = {"best": run.state.shape[1:]} if scored else {}
                tensors = fetch({"state": run.state.shape, **best})
                position, loss = metadata["position"], float(metadata["loss"])
                run = replace(run, state=tensors["state"], position=position, loss=loss)
                _check(run, epochs, problem)
                if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
                    raise ValueError("it holds values that are NaN or infinite")
                return Moment(run, tuple(epochs), tensors.get("best"))
        raise OtherRunError(
            f"{self._path} is from another run. It differs in: {'; '.join(differences)}. "
            "Use the same data and settings, or start afresh without resuming."
        )

    def _differences(
        self, metadata: Mapping[str, Any], stored: Mapping[str, Any], wanted: Mapping[str, Any]
    ) -> list[str]:
        asked = metadata["asked"]
        pairs = {
            name: (metadata["run"].get(name, ours), ours) for name, ours in self._identity.items()
        }
        if "recipe" in asked and "recipe" in self._asked:
            pairs["recipe"] = asked["recipe"], self._asked["recipe"]
        if asked.get("flip") != self._asked.get("flip"):
            pairs["flip"] = stored["distortion"]["flip"], wanted["distortion"]["flip"]
        for name in wanted:
            if not _agree(asked.get(name), self._asked.get(name)):  # asked for in other words
                pairs[name] = stored[name], wanted[name]
        return [
            name + (f" ({theirs} there, {ours} here)" if len(f"{theirs}{ours}") < 40 else "")
            for name, (theirs, ours) in pairs.items()
            if not _agree(theirs, ours)
        ]


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=np.generic.item))


def _agree(theirs: Any, ours: Any) -> bool:
    """Equality, apart from fields that are newer than the file."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return all(name in ours and _agree(theirs[name], ours[name]) for name in theirs)
    if isinstance(theirs, list) and isinstance(ours, list):
        return len(theirs) == len(ours) and all(map(_agree, theirs, ours))
    return bool(theirs == ours)


def _recipe(described: Mapping[str, Any], custom: Container[str], asked: Recipe) -> Recipe:
    """The stored recipe. A file holds no code, so the user's own parts come from `asked`."""
    parts = {
        name: getattr(asked, name) if name in custom else revive(described[name], kinds)
        for name, kinds in (("optimizer", OPTIMIZERS), ("loss", LOSSES))
    }
    if "schedule" in custom:
        parts["schedule"] = asked.schedule
    parts["distortion"] = type(asked.distortion)(**frozen(described["distortion"]))
    return Recipe(**frozen(described) | parts)


def _check(run: Run, epochs: Sequence[Epoch], problem: Problem) -> None:
    recipe, position = run.recipe, run.position
    named_loss(recipe.loss, problem.network, problem.classes)
    length = recipe.epoch_length(problem.samples)
    if recipe.batch_size > length or (recipe.warps and problem.table):
        raise ValueError("its recipe does not suit its data")
    if type(position) is not int or not 0 <= position <= recipe.epochs * length:
        raise ValueError("its position lies outside the run")
    if position % length % recipe.batch_size or position // length != len(epochs):
        raise ValueError("its position does not match its batches and its history")
