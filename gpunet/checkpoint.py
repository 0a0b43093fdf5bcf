"""An unfinished run on disk."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpunet import storage
from gpunet.errors import SettingError
from gpunet.record import Epoch
from gpunet.training import Run

_SECONDS_APART = 2.0


class Checkpoint:
    """Keeps one run in one file. `identity` is all that must be the same to resume it."""

    def __init__(self, path: Path, identity: Mapping[str, Any]) -> None:
        self._path = path
        self._identity = json.loads(json.dumps(identity))
        self._next = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    def save(self, run: Run, epochs: Sequence[Epoch]) -> None:
        started = time.monotonic()
        facts = {
            "run": self._identity,
            "position": run.position,
            "loss": run.loss,
            "history": epochs,
        }
        storage.write(self._path, "checkpoint", {"state": run.state}, facts)
        now = time.monotonic()
        self._next = now + max(_SECONDS_APART, 50 * (now - started))  # at most 2% of the time

    def resume(self, fresh: Run) -> tuple[Run, list[Epoch]]:
        """`fresh` moved on to where the file left off; as it is, if no file was written yet."""
        if not self._path.exists():
            return fresh, []
        with storage.reading(self._path, "checkpoint") as (tensors, facts):
            state, position, theirs = tensors["state"], int(facts["position"]), facts["run"]
            differences = [
                _difference(name, theirs[name], ours)
                for name, ours in self._identity.items()
                if theirs[name] != ours
            ]
            if not differences and (state.shape != fresh.state.shape or position < 0):
                raise ValueError("its state does not match its settings")
            run = replace(fresh, state=state, position=position, loss=float(facts["loss"]))
            epochs = list(facts["history"])
        if differences:
            raise SettingError(
                f"{self._path} is from another run. It differs in: {'; '.join(differences)}. "
                "Use the same data and settings, or start afresh without resuming."
            )
        return run, epochs


def _difference(name: str, theirs: Any, ours: Any) -> str:
    brief = len(f"{theirs}{ours}") < 40
    return f"{name} ({theirs} there, {ours} here)" if brief else name
