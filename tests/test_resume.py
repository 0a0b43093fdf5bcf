"""Runs repeat bit for bit, and survive interruption, a full disk and each other."""

import errno
import json
import os
import shlex
import signal
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from examples import bars, opened, refusal, rewrite, run, save_bars, spawn

from gpunet import Model, Recipe, networks
from gpunet.errors import ModelFileError, SettingError
from gpunet.io.destination import claim
from gpunet.layers import Dense
from gpunet.losses import CrossEntropy
from gpunet.optimizers import Sgd
from gpunet.training import recipes

TRAIN = (
    *("train", "--data", "my bars.npz", "--network", "mlp-6"),
    *("--epochs", 6, "--distort", 0.5),
)
OUT = ("--out", "m.safetensors")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_bars("my bars.npz")


@pytest.fixture
def unbroken():
    """The file that `TRAIN` ends in."""
    run(*TRAIN, *OUT)
    content = Path("m.safetensors").read_bytes()
    Path("m.safetensors").unlink()
    return content


def files():
    return {path.name for path in Path().iterdir()} - {"my bars.npz"}


def attempt(stop=None, name="mlp-6", seed=0, count=60, data=None, model=None, **settings):
    """Fit with a checkpoint, and press Ctrl-C at the `stop`-th report. Returns the saved bytes."""
    reports = []

    def progress(report):
        reports.append(report)
        if len(reports) == stop:
            raise KeyboardInterrupt

    model = model or Model(networks.named(name, (1, 8, 8), 3), seed=seed)
    try:
        model.fit(*data or bars(count), checkpoint="run", progress=progress, **settings)
    except KeyboardInterrupt:
        assert not model.history
        return None
    assert stop is None
    assert (reports[0].done > 0) == bool(settings.get("resume"))
    model.save("model")
    return Path("model").read_bytes()


def test_a_seed_gives_the_same_file_in_any_process_on_any_number_of_cores():
    np.savez("many.npz", x=bars(400)[0].repeat(3, 1).repeat(3, 2), y=bars(400)[1])
    command = ("train", "--data", "many.npz", "--epochs", 2, "--batch-size", 64, "--distort", 0.5)
    run(*command, "--out", "here")
    run(*command, "--out", "other", "--seed", 1)
    one_core = "import gpunet.backend.numpy.cpu as cpu; cpu.cores = lambda: 1"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    spawn(*command, "--out", "there", before=one_core, env=environment).communicate()
    assert Path("there").read_bytes() == Path("here").read_bytes() != Path("other").read_bytes()


@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_every_recipe_resumes_to_the_same_file(recipe):
    settings = {"recipe": recipe, "epochs": 4, "distort": 0.5, "held_out": bars(9, 1), "count": 24}
    wanted = attempt(**settings)
    attempt(2, **settings)
    attempt(3, resume=True, **settings)
    assert attempt(resume=True, **settings) == wanted
    assert attempt(resume=True, **settings) == wanted  # with nothing left to do


def test_a_run_resumes_in_the_middle_of_an_epoch():
    settings = {"epochs": 1, "batch_size": 1, "count": 6000, "name": "linear", "distort": 0.5}
    wanted = attempt(**settings)
    attempt(2, **settings)
    assert 0 < opened("run")[0]["position"] < 6000
    assert attempt(resume=True, **settings) == wanted


def test_a_checkpoint_outlives_a_release_that_tunes_the_recipe_and_the_weights(monkeypatch):
    wanted = attempt(epochs=3)
    attempt(2, epochs=3)
    fast, initial = recipes.RECIPES["fast"], Dense.initial
    tuned = {"lr": 0.5, "batch_size": 5, "optimizer": Sgd(), "distort": 0.1}
    monkeypatch.setitem(recipes.RECIPES, "fast", lambda problem: replace(fast(problem), **tuned))
    monkeypatch.setattr(Dense, "initial", lambda *given: {"weight": initial(*given)["weight"] / 2})
    assert attempt(resume=True, epochs=3) == wanted


def test_a_checkpoint_outlives_a_release_that_adds_settings():
    recipe = Recipe(3, 8, 0.1, Sgd(), CrossEntropy())
    wanted = attempt(recipe=recipe)
    attempt(2, recipe=recipe)
    metadata, tensors = opened("run")
    for described in (metadata["recipe"], metadata["asked"]):
        del described["reshuffle"], described["distortion"]["grid"]
    del metadata["run"]["network"]["layers"][-1]["settings"]["activation"]
    rewrite("run", metadata, tensors)
    assert attempt(resume=True, recipe=recipe) == wanted


def test_spelling_out_a_default_is_the_same_run():
    wanted = attempt(epochs=3)
    attempt(2, epochs=3)
    assert attempt(resume=True, epochs=3, lr=opened("run")[0]["recipe"]["lr"]) == wanted


def retouched():
    pictures, labels = bars()
    pictures[59, 7, 7] ^= 1
    return pictures, labels


def reweighted():
    model = Model(networks.named("mlp-6", (1, 8, 8), 3))
    model.set_parameters(model.parameters | {"OUTPUT.bias": np.ones(3)})
    return model


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"epochs": 4}, r"epochs \(3 there, 4 here\)"),
        ({"lr": None}, r"lr \(0.0123 there"),
        ({"batch_size": 7}, r"batch_size \(\d+ there, 7 here\)"),
        ({"optimizer": "sgd"}, "optimizer"),
        ({"recipe": "best"}, r"recipe \(fast there, best here\)"),
        ({"seed": 1}, r"seed \(0 there, 1 here\)"),
        ({"name": "mlp-7"}, "network"),
        ({"count": 59}, r"number of samples \(60 there, 59 here\)"),
        ({"data": retouched()}, "data"),
        ({"data": (bars()[0], bars()[1][::-1])}, "data"),
        ({"held_out": bars(9, 1)}, "test data"),
        ({"input_range": (0, 300)}, "scaling"),
        ({"model": reweighted()}, "starting weights"),
    ],
)
def test_resuming_another_run_is_refused_naming_the_difference(change, difference):
    attempt(2, epochs=3, lr=0.0123)
    before = Path("run").read_bytes()
    with pytest.raises(SettingError, match=f"differs in: {difference}"):
        attempt(resume=True, **{"epochs": 3, "lr": 0.0123} | change)
    assert Path("run").read_bytes() == before


@pytest.mark.parametrize("position", [-60, 61, 120, 10**6, 60.0])
def test_a_checkpoint_whose_position_is_off_is_refused(position):
    attempt(2, epochs=3)
    metadata, tensors = opened("run")
    rewrite("run", metadata | {"position": position}, tensors)
    with pytest.raises(ModelFileError, match="position"):
        attempt(resume=True, epochs=3)


@dataclass
class Signal:
    """Code that makes a process signal itself, so many function calls after it begins its n-th
    renaming or removal of a file. The 0th is the start of `fit`."""

    number: int
    event: str
    count: int
    calls: int = 0

    def __str__(self):
        return f"""
import itertools, os, sys
import gpunet.training.checkpoint, gpunet.model
events, calls = itertools.count(1), itertools.count()
def on_call(*details):
    if next(calls) == {self.calls}:
        os.kill(os.getpid(), {int(self.number)})
def on_event(event, details):
    if event == {self.event!r} and next(events) == {self.count}:
        sys.setprofile(on_call) if {self.calls} else on_call()
def fit(*arguments, fit=gpunet.model.Model.fit, **keywords):
    sys.addaudithook(on_event) if {self.count} else sys.setprofile(on_call)
    return fit(*arguments, **keywords)
gpunet.model.Model.fit = fit
gpunet.training.checkpoint.Checkpoint.due = True
"""


@pytest.mark.parametrize(
    "blow",
    [
        Signal(signal.SIGKILL, "os.rename", 1),  # the first checkpoint is not yet in place
        Signal(signal.SIGKILL, "os.rename", 4),
        Signal(signal.SIGKILL, "os.rename", 9),  # the model is not yet in place
        Signal(signal.SIGKILL, "os.remove", 9),  # it is, and so is the checkpoint
        Signal(signal.SIGKILL, "os.rename", 3, 401),
        Signal(signal.SIGINT, "os.rename", 0, 5),
        Signal(signal.SIGINT, "os.rename", 2, 503),
        Signal(signal.SIGINT, "os.rename", 3),
        Signal(signal.SIGTERM, "os.rename", 4, 307),
    ],
    ids=lambda blow: f"{blow.number.name}-{blow.event}-{blow.count}-{blow.calls}",
)
def test_a_run_that_is_stopped_at_any_moment_resumes_to_the_same_file(unbroken, blow):
    Path("m.safetensors").write_bytes(b"old")
    process = spawn(*TRAIN, *OUT, before=str(blow))
    stdout, stderr = process.communicate()
    assert not stdout
    assert Path("m.safetensors").read_bytes() == (unbroken if blow.event == "os.remove" else b"old")
    again = ["gpunet", *map(str, TRAIN), *OUT, "--resume"]
    if blow.number == signal.SIGKILL:
        assert process.returncode == -signal.SIGKILL
    else:
        assert process.returncode == 128 + blow.number
        assert "Traceback" not in stderr
        assert stderr.splitlines()[-1] == f"Stopped. To continue: {shlex.join(again)}"
    result = run(*again[1:])
    assert ("Resuming at" in result.stderr) == (blow.count > 1)
    assert Path("m.safetensors").read_bytes() == unbroken
    assert files() == {"m.safetensors"}


def test_without_out_each_interrupted_run_keeps_a_file_of_its_own(unbroken):
    blow, printed = str(Signal(signal.SIGINT, "os.rename", 3)), []
    for seed in (0, 1):
        stderr = spawn(*TRAIN, "--seed", seed, before=blow).communicate()[1]
        printed.append(shlex.split(stderr.partition("To continue: gpunet")[2]))
    assert "Resuming at" in run(*printed[0]).stderr
    assert "Resuming at" in run(*TRAIN, "--seed", 1, "--resume").stderr
    assert files() == {"mlp-6.safetensors", "mlp-6-2.safetensors"}
    assert Path("mlp-6.safetensors").read_bytes() == unbroken


@pytest.mark.parametrize("write", [1, 2, -1], ids=["first", "second", "the model's"])
def test_a_full_disk_loses_neither_the_old_model_nor_the_run(unbroken, monkeypatch, write):
    rename, names = os.replace, []

    def filling(source, target):
        names.append(Path(target).name)
        if len(names) >= write > 0 or names[-1] == "m.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(source, target)

    Path("m.safetensors").write_bytes(b"old")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", filling)
        result = run(*TRAIN, *OUT, status=1)
    assert result.stderr.endswith("No space left on device.\n")
    assert ("To continue" in result.stderr) == (write != 1)
    assert Path("m.safetensors").read_bytes() == b"old"
    assert ("Resuming at 100%" in run(*TRAIN, *OUT, "--resume").stderr) == (write == -1)
    assert Path("m.safetensors").read_bytes() == unbroken
    assert files() == {"m.safetensors"}


@pytest.mark.parametrize(
    "out", ["missing/m", "my bars.npz/m", ".", "m" * 250, "m" * 300, "read-only", "loop"]
)
def test_an_unwritable_path_is_found_before_training(monkeypatch, out):
    Path("read-only").touch(0o444)
    Path("loop").symlink_to("missing/loop")
    monkeypatch.setattr(
        os, "access", lambda path, mode: Path(path).stat().st_mode & 0o200
    )  # as root too
    monkeypatch.setattr(Model, "fit", lambda *arguments, **keywords: pytest.fail("It trained."))
    assert out in refusal(*TRAIN, "--out", out)
    assert files() == {"read-only", "loop"}


def test_the_data_is_never_replaced_by_the_model():
    assert "would replace" in refusal(*TRAIN, "--out", "./my bars.npz", status=2)


def test_a_second_run_keeps_clear_of_the_firsts_files():
    Path("link").symlink_to("m.safetensors")
    with claim(Path("m.safetensors"), "", False), claim(None, "mlp-6", False) as first:
        for out in ("m.safetensors", "link"):
            assert "Another run" in refusal(*TRAIN, "--out", out)
        second = json.loads(run(*TRAIN, "--json").stdout)["model_file"]
    assert (str(first.model), second) == ("mlp-6.safetensors", "mlp-6-2.safetensors")
    assert files() == {"link", second}


def test_runs_started_together_each_keep_their_result(unbroken):
    for process in [spawn(*TRAIN) for _ in range(3)]:
        process.communicate()
    assert [Path(name).read_bytes() for name in files()] == [unbroken] * 3


def test_a_name_that_another_program_takes_meanwhile_is_not_overwritten():
    with claim(None, "m", False) as destination:
        destination.model.write_text("theirs")
        ours = destination.finish(lambda path: path.write_text("ours"))
    assert (destination.model.read_text(), ours.read_text()) == ("theirs", "ours")


def test_starting_afresh_keeps_an_unfinished_runs_checkpoint():
    Path("m.safetensors.checkpoint").write_text("hours of work")
    assert "cut short" in refusal(*TRAIN, *OUT, "--resume")
    assert "m.safetensors.checkpoint.1" in run(*TRAIN, *OUT).stderr
    assert Path("m.safetensors.checkpoint.1").read_text() == "hours of work"


def test_a_run_that_diverges_saves_nothing():
    Path("m.safetensors").write_bytes(b"old")
    settings = ("--optimizer", "sgd", "--loss", "squared-error", "--lr", 1e9)
    assert "learning rate" in refusal(*TRAIN, *OUT, *settings)
    assert files() == {"m.safetensors"}
    assert Path("m.safetensors").read_bytes() == b"old"
