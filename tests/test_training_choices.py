"""Schedules, class weights, and keeping the best weights of a run that overfits."""

import json
from pathlib import Path

import numpy as np
import pytest
from examples import bars, blobs, refusal, run
from PIL import Image

from gpunet import Model, Network, load, networks, sweep
from gpunet.data import Samples, hold_out
from gpunet.errors import DataError, OtherRunError, SettingError
from gpunet.layers import Dense, Dropout
from gpunet.training import class_weights, recipes
from gpunet.training.recipes import Problem

OVERFITTING = {"epochs": 30, "batch_size": 64, "lr": 0.02, "schedule": "constant"}


def small(network=None):
    return Model(network or networks.linear(4, 3), engine="array")


def roomy():
    return small(networks.mlp(20, (64,), 2))


def noisy(count=300, seed=0):
    """One feature of twenty tells the class, for four samples in five."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 20))
    return x, ((x[:, 0] > 0) ^ (random.random(count) < 0.2)).astype(int)


def interrupted(model, *data, **settings):
    def stop(report):
        if report.done >= 0.8 * report.total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.fit(*data, progress=stop, **settings)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("step", [1, 1, 0.1, 0.01]), (lambda done: 1 if done < 0.2 else done, [1, 0.25, 0.5, 0.75])],
)
def test_a_schedule_scales_each_steps_rate(schedule, factors):
    """A bias that is pulled towards 1 keeps (1 - rate) of its distance in every step."""
    model = Model(Network(1, [Dense(1)]), engine="array", scaling="none")
    model.fit([[0.0]], [1.0], epochs=4, lr=0.5, optimizer="sgd", schedule=schedule)
    assert model.parameters["Dense1.bias"] == pytest.approx(1 - np.prod(1 - 0.5 * np.r_[factors]))


@pytest.mark.parametrize("value", [-1, float("nan"), None, "fast"])
def test_a_schedule_must_give_a_factor(value):
    with pytest.raises(SettingError, match=r"schedule\(0\) must be"):
        small().fit(*blobs(), schedule=lambda done: value)


def test_a_run_resumes_with_the_same_function_and_no_other(tmp_path):
    whole, resumed = small(), small()
    settings = {"epochs": 5, "checkpoint": tmp_path / "run", "class_weights": {1: 3}}
    whole.fit(*blobs(), schedule=lambda done: 1 - done, **settings)
    interrupted(resumed, *blobs(), schedule=lambda done: 1 - done, **settings)
    with pytest.raises(OtherRunError, match="schedule"):
        resumed.fit(*blobs(), schedule=lambda done: 1 - done / 2, resume=True, **settings)
    resumed.fit(*blobs(), schedule=lambda x: 1 - x, resume=True, **settings)
    assert (resumed.state.vector == whole.state.vector).all()


@pytest.mark.parametrize(
    ("wanted", "weights"),
    [
        ("auto", (1, 1, 20, 10, 1)),
        ("balanced", (1, 10, 20, 200, 1)),
        ("none", ()),
        ({"b": 2}, (1, 2, 1, 1, 1)),
        ([3, 3, 3, 3, 0], ()),
    ],
)
def test_class_weights_follow_the_counts(wanted, weights):
    assert class_weights.settled(wanted, {"a": 200, "b": 20, "c": 10, "d": 1, "e": 0}) == weights


@pytest.mark.parametrize("wanted", ["heavy", {"z": 1}, {0: -1}, [1, 2], [0, 0, 0], 3])
def test_unusable_class_weights_are_refused(wanted):
    with pytest.raises(SettingError, match="weight"):
        small().fit(*blobs(), class_weights=wanted)


def test_with_nothing_to_go_by_the_probabilities_are_the_weighted_shares():
    model, x = small(), np.zeros((100, 4))
    labels = np.repeat([0, 1, 2], [60, 30, 10])
    model.fit(x, labels, epochs=100, batch_size=100, lr=0.05, class_weights={0: 0.5, 2: 4})
    assert model.probabilities(x[:1])[0] == pytest.approx([0.3, 0.3, 0.4], abs=0.01)


def test_train_weights_a_rare_class_up_and_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = (np.arange(2000) % 33 == 0).astype(int)
    np.savez("rare.npz", x=np.random.default_rng(0).normal(1.5 * labels)[:, None], y=labels)
    command = "train", "--data", "rare.npz", "--epochs", 5, "--engine", "array", "--json"
    weighted, plain = run(*command), run(*command, "--class-weights", "none")
    assert "0 (1,551), 1 (49)" in weighted.stderr
    assert f"Class weights: 1 x{1551 / 49:.1f} " in weighted.stderr
    assert "Class weights" not in plain.stderr
    recalls = [json.loads(each.stdout)["per_class"][1]["recall"] for each in (weighted, plain)]
    assert recalls[0] > 0.6 > 0.3 > recalls[1]
    assert "Class weights: 1 x5 " in run(*command, "--class-weights", "1=5").stderr
    assert "such as" in refusal(*command, "--class-weights", "1=many", status=2)


def test_a_run_that_overfits_ends_with_its_best_weights_whatever_the_test_set():
    kept, watched, last = roomy(), roomy(), roomy()
    history = kept.fit(*noisy(800), **OVERFITTING)
    watched.fit(*noisy(800), held_out=noisy(seed=2), **OVERFITTING)
    last.fit(*noisy(800), keep_best=0, **OVERFITTING)
    best = min(history, key=lambda epoch: epoch["validation_loss"])["epoch"]
    assert history[-1]["kept_epoch"] == best < 20
    assert (kept.state.vector == watched.state.vector).all()
    errors = [model.evaluate(*noisy(3000, 1))["test_error"] for model in (kept, last)]
    assert errors[0] < errors[1] - 0.03


def test_a_validation_set_chooses_the_epoch_and_costs_no_samples():
    kept, short, (x, y) = roomy(), roomy(), noisy(seed=1)
    history = kept.fit(*noisy(), validation=(x, y), **OVERFITTING)
    epochs = history[-1]["kept_epoch"]
    short.fit(*noisy(), keep_best=0, **OVERFITTING | {"epochs": epochs})
    assert (kept.state.vector == short.state.vector).all()
    brier = np.square(kept.probabilities(x) - np.eye(2)[y]).sum(1).mean()
    assert history[epochs - 1]["validation_loss"] == pytest.approx(brier, 1e-5)


@pytest.mark.parametrize("copies", [True, False])
def test_the_validation_part_is_not_learnt_from_even_through_copies_or_groups(copies):
    """Each group has a feature of its own and a random label, so only a leak could beat chance."""
    groups, random = np.arange(300) // 3, np.random.default_rng(0)
    x = np.eye(100)[groups] + (0 if copies else random.normal(0, 0.001, (300, 100)))
    model, y = Model(networks.linear(100, 2), engine="array", scaling="none"), groups % 2
    history = model.fit(x, y, groups=None if copies else groups, **OVERFITTING | {"lr": 0.1})
    assert history[-1]["loss"] < 0.05
    assert min(epoch["validation_loss"] for epoch in history) > 0.35
    with pytest.raises(DataError, match="groups"):
        model.fit(x, y, groups=groups[1:])


def test_a_run_that_is_resumed_after_its_best_epoch_still_ends_with_it(tmp_path):
    whole, resumed, file = roomy(), roomy(), tmp_path / "run"
    whole.fit(*noisy(), **OVERFITTING)
    interrupted(resumed, *noisy(), checkpoint=file, **OVERFITTING)
    resumed.fit(*noisy(), checkpoint=file, resume=True, **OVERFITTING)
    assert resumed.history == whole.history
    assert (resumed.state.vector == whole.state.vector).all()


def test_a_sweeps_run_keeps_the_weights_that_fit_keeps(tmp_path):
    x, y = noisy(400)
    settings = OVERFITTING | {"class_weights": {1: 2}}
    ranking = sweep(
        (x, y), network="mlp-64", seeds=[0], workers=1, engine="array", out=tmp_path, **settings
    )
    alone, rest = roomy(), hold_out(Samples(x, y), 1 / 6, 0)[0]
    assert "kept_epoch" in alone.fit(rest.inputs, rest.labels, **settings)[-1]
    assert (load(ranking.winner.model_file).state.vector == alone.state.vector).all()


@pytest.mark.parametrize(
    ("recipe", "network", "samples", "share"),
    [
        *(("fast", "lenet5", 10_000, 0), ("best", "lenet5", 60_000, 0)),
        *(("paper", "lenet5", 60_000, 0), ("fast", "mlp-300", 60_000, 0)),
        *(("backprop", "mlp-300", 500, 0), ("fast", "mlp-300", 299, 0)),
        ("fast", "mlp-300", 300, 0.1),
    ],
)
def test_only_long_undistorted_runs_on_enough_data_give_samples_up(recipe, network, samples, share):
    problem = Problem(networks.named(network), samples, pictures=True, classes=True)
    assert recipes.resolve(recipe, problem, {}).keep_best == share


@pytest.mark.parametrize(("rows", "units"), [(10, 64), (1000, 64), (4000, 128), (10**6, 256)])
def test_a_tables_mlp_grows_with_its_rows(rows, units):
    stages = networks.named("mlp", (16,), 26, rows).stages
    assert [stage.output for stage in stages if stage.parameters] == [(units,), (units,), (26,)]
    assert any(isinstance(stage.layer, Dropout) for stage in stages) == (rows < 2000)


def test_weighted_samples_take_turns_even_without_reshuffling():
    """Each sample has a feature of its own, whose weights move only if it is drawn."""
    model = Model(networks.linear(20, 2), engine="array", scaling="none")
    before = model.parameters["OUTPUT.weight"]
    settings = {"recipe": "backprop", "class_weights": "balanced", "reshuffle": False}
    model.fit(np.eye(20), (np.arange(20) < 2).astype(int), epochs=20, **settings)
    assert (model.parameters["OUTPUT.weight"] != before).all()


def test_a_handful_of_validation_samples_chooses_no_epoch_unasked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "train", "--data=data", "--network=linear", "--epochs=1", "--engine=array"

    def add(part, count):
        for n, (picture, label) in enumerate(zip(*bars(count, len(part)), strict=True)):
            (folder := Path("data", part, str(label))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(folder / f"{n}.png")

    for part in ("train", "val", "test"):
        add(part, 6)
    assert "Best weights" not in run(*command).stderr
    assert "judged on 6 validation" in run(*command, "--keep-best=0.1").stderr
    add("val", 30)
    assert "judged on 30 validation" in run(*command).stderr
