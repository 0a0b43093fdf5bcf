"""Files of format versions 1 and 2, which every later release must open. Never write them anew.

Format 1's expected values come from the saved parameters, by the plain loops in `reference`.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from examples import refusal, run
from PIL import Image
from reference import distance

import gpunet
from gpunet import sources
from gpunet.io.destination import Destination

FOLDER = Path(__file__).parent / "fixtures" / "format-1"
SECOND = FOLDER.with_name("format-2")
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


def test_a_table_model_of_format_2_still_reads_its_columns_and_finds_its_held_out_rows():
    """The labels are those of the table, which the model had learnt without a mistake."""
    model, table = gpunet.load(SECOND / "table.safetensors"), SECOND / "table.csv"
    held = sources.for_testing(table, model.state)
    assert held.names == ["row 6", "row 9"]
    assert model.state.encoding.features == ("size", "size is missing", "site=north", "site=south")
    frame = pd.read_csv(table)
    assert model.predict(frame).tolist() == frame["label"].tolist()


def test_a_checkpoint_of_format_2_still_resumes_to_the_model_of_the_unbroken_run(tmp_path):
    finished, reports = gpunet.load(SECOND / "table.safetensors"), []
    model, train = gpunet.Model(finished.network), gpunet.data.load(SECOND / "table.csv").train
    checkpoint = shutil.copy(SECOND / "table.safetensors.checkpoint", tmp_path)
    settings = {"epochs": 30, "batch_size": 8, "lr": 0.05, "schedule": "constant"}
    model.fit(
        train.inputs,
        train.labels,
        **settings,
        checkpoint=checkpoint,
        resume=True,
        progress=reports.append,
    )
    assert reports[0].done == 25 * 8
    assert distance(model.parameters, finished.parameters) < 1e-5


def test_a_model_of_format_1_takes_its_columns_by_name():
    model = gpunet.load(FOLDER / "quantities.safetensors")
    frame = pd.DataFrame(EXPECTED["features"], columns=[*"wxyz"])
    assert model.predict(frame[[*"zyxw"]]) == pytest.approx(EXPECTED["values"], 1e-6)


def test_a_run_of_format_1_on_a_table_with_copies_keeps_its_split(tmp_path):
    shutil.copy(FOLDER / "copies.safetensors.checkpoint", tmp_path)
    out = tmp_path / "copies.safetensors"
    command = "train", "--data", FOLDER / "copies.csv", "--network", "mlp-3", "--out", out
    assert "epochs" in refusal(*command, "--resume", "--epochs", 7)
    assert "earlier split" in run(*command, "--resume", "--epochs", 6).stderr
    finished = gpunet.load(FOLDER / "copies.safetensors")
    assert distance(gpunet.load(out).parameters, finished.parameters) < 1e-5


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("mlp-64", ["waves.npz"]), ("linear", ["greys", "--network=linear", "--optimizer=sgd"])],
)
def test_a_run_of_format_1_resumes_with_the_defaults_that_it_had(
    name, arguments, tmp_path, monkeypatch
):
    """Today the waves would be signals for convnet, and the pictures would be larger."""
    monkeypatch.chdir(tmp_path)
    np.savez("waves.npz", x=np.arange(240.0).reshape(20, 1, 12) % 7, y=np.arange(20) % 2)
    for n in range(10):
        (folder := Path("greys", "ab"[n % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("L", (100, 70), 20 * n).save(folder / f"{n}.png")
    shutil.copy(FOLDER / f"{name}.safetensors.checkpoint", tmp_path)
    command = "train", "--data", *arguments, "--engine=array", "--resume", "--epochs"
    assert "differs in: epochs (3 there, 4 here)." in refusal(*command, 4)
    assert "Resuming at 33%" in run(*command, 3).stderr
    resumed, finished = (gpunet.load(at / f"{name}.safetensors") for at in (tmp_path, FOLDER))
    assert distance(resumed.parameters, finished.parameters) < 1e-5


def test_a_run_that_format_1_could_not_have_had_is_refused_by_what_differs(tmp_path, monkeypatch):
    """Its default network for these pictures, LeNet-5, cannot take the cross-entropy."""
    monkeypatch.chdir(tmp_path)
    np.savez("noise.npz", x=np.random.default_rng(0).random((10, 16, 16)), y=np.arange(10) % 2)
    command = "train", "--data=noise.npz", "--loss=cross-entropy", "--engine=array", "--out=m"
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "finish", lambda self, save: self.model)  # keeps the checkpoint
        run(*command, "--epochs=1")
    assert "differs in: epochs (1 there, 2 here)." in refusal(*command, "--epochs=2", "--resume")
