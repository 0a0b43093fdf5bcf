"""Files of format version 1, which every later release must open. Never write them anew.

The expected values were computed from the saved parameters by the plain loops in `reference`.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from reference import distance

import gpunet

FOLDER = Path(__file__).parent / "fixtures" / "format-1"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))


def test_a_classifier_of_every_kind_of_layer_still_gives_its_outputs():
    model = gpunet.load(FOLDER / "pictures.safetensors")
    assert (model.classes, len(model.history)) == (("a", "b", "c"), 30)
    assert model.outputs(EXPECTED["pictures"]) == pytest.approx(EXPECTED["outputs"], 1e-5)
    winners = np.array(model.classes)[EXPECTED["outputs"].argmin(1)]
    assert (model.classify(EXPECTED["pictures"]).labels == winners).all()


def test_a_regression_still_gives_its_values():
    model = gpunet.load(FOLDER / "quantities.safetensors")
    assert model.predict(EXPECTED["features"]) == pytest.approx(EXPECTED["values"], 1e-6)
    assert model.state.columns == ("w", "x", "y", "z")


def test_a_checkpoint_still_resumes_to_the_model_of_the_unbroken_run(tmp_path):
    finished, reports = gpunet.load(FOLDER / "pictures.safetensors"), []
    model = gpunet.Model(finished.network)
    model.fit(
        EXPECTED["pictures"],
        EXPECTED["labels"],
        **{"epochs": 30, "batch_size": 12, "distort": 0, "schedule": "constant"},
        checkpoint=shutil.copy(FOLDER / "pictures.safetensors.checkpoint", tmp_path),
        resume=True,
        progress=reports.append,
    )
    assert reports[0].done == 25 * 12
    assert distance(model.parameters, finished.parameters) < 1e-5
