"""A sweep's folder: a result for each finished run, and a model unless it diverged."""

import json
from pathlib import Path
from typing import Any

from gpunet import model_file, storage
from gpunet.destination import make_folder
from gpunet.sweeps.ranking import Result
from gpunet.sweeps.work import Outcome, Trial


class Shelf:
    def __init__(self, folder: Path) -> None:
        self._folder = make_folder(folder)

    def put(self, trial: Trial, settings: dict[str, Any], outcome: Outcome) -> Result:
        """The model first, so that a result on disk means a complete run."""
        facts = {
            "seed": trial.seed,
            "settings": settings,
            "recipe": model_file.describe(trial.recipe),
            "device": outcome.device,
            "validation_error": outcome.model and outcome.model.history[-1]["held_out_error"],
        }
        if outcome.model:
            model_file.write(self._path(trial, "safetensors"), outcome.model)
        storage.write_output(self._path(trial, "json"), json.dumps(facts, indent=2).encode())
        return self._result(trial, facts)

    def get(self, trial: Trial) -> Result | None:
        """None if the run has to be done: it never was, or a file of it is lost or damaged."""
        try:
            result = self._result(trial, json.loads(self._path(trial, "json").read_bytes()))
        except (OSError, ValueError, LookupError, TypeError):
            return None
        return result if not result.model_file or Path(result.model_file).is_file() else None

    def _result(self, trial: Trial, facts: dict[str, Any]) -> Result:
        if facts["validation_error"] is None:
            return Result(trial.seed, None, None, facts["device"])
        file = str(self._path(trial, "safetensors"))
        return Result(trial.seed, float(facts["validation_error"]), file, facts["device"])

    def _path(self, trial: Trial, suffix: str) -> Path:
        return self._folder / f"{trial.name}.{suffix}"
