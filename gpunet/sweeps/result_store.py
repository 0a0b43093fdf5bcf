"""A sweep's folder: a result for each finished run, and a model unless it diverged."""

import json
from pathlib import Path
from typing import Any

from gpunet.io import model_file, storage
from gpunet.io.destination import make_folder
from gpunet.sweeps.ranking import Result
from gpunet.sweeps.work import Outcome, Trial
from gpunet.training.recipes import describe_setting


class ResultStore:
    def __init__(self, folder: Path) -> None:
        self._folder = make_folder(folder)

    def put(self, trial: Trial, settings: dict[str, Any], outcome: Outcome) -> Result:
        """The model first, so that a result on disk means a complete run."""
        metadata = {
            "seed": trial.seed,
            "settings": settings,
            "recipe": describe_setting(trial.recipe),
            "device": outcome.device,
            "validation_error": outcome.model and outcome.model.history[-1]["held_out_error"],
        }
        if outcome.model:
            model_file.write(self._path(trial, "safetensors"), outcome.model)
        storage.write_output(self._path(trial, "json"), json.dumps(metadata, indent=2).encode())
        return self._result(trial, metadata)

    def get(self, trial: Trial) -> Result | None:
        """None if the run has to be done: it never was, or a file of it is lost or damaged."""
        try:
            result = self._result(trial, json.loads(self._path(trial, "json").read_bytes()))
        except (OSError, ValueError, LookupError, TypeError):
            return None
        return result if not result.model_file or Path(result.model_file).is_file() else None

    def _result(self, trial: Trial, metadata: dict[str, Any]) -> Result:
        if metadata["validation_error"] is None:
            return Result(trial.seed, None, None, metadata["device"])
        file = str(self._path(trial, "safetensors"))
        return Result(trial.seed, float(metadata["validation_error"]), file, metadata["device"])

    def _path(self, trial: Trial, suffix: str) -> Path:
        return self._folder / f"{trial.name}.{suffix}"
