"""The test error is one to believe: nothing leaks across the split, and `eval` finds it again."""

import json

import numpy as np
import pandas as pd
import pytest
from examples import refusal, run
from hypothesis import given
from hypothesis import strategies as st

import gpunet
from gpunet.data import Samples, hold_out, load
from gpunet.data.split import merged
from gpunet.inference import metrics

RANDOM = np.random.default_rng(0)
NOISE = pd.DataFrame(RANDOM.normal(size=(120, 6)).round(3), columns=[*"abcdef"])
NOISE["label"] = RANDOM.choice(["sick", "well"], 120)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    NOISE.to_csv("noise.csv", index=False)


def as_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def train(*options, out="m"):
    return as_json("train", "--data", "noise.csv", "--epochs", 4, "--out", out, *options)


def sides(data, keys):
    return (set(np.asarray(keys)[half.origins - 1]) for half in (data.train, data.test))


def test_identical_samples_stay_together_whatever_their_identifiers():
    thrice = pd.concat([NOISE] * 3).assign(id=range(360))
    kept, held = sides(data := load(thrice), thrice.index)
    assert (len(kept), len(held), len(data.test)) == (96, 24, 72)
    np.savez("a.npz", x=thrice[[*"abcdef"]], y=thrice["label"].to_numpy(str))
    data = load("a.npz")
    assert not set(data.train.origins % 120) & set(data.test.origins % 120)


@pytest.mark.parametrize(
    ("name", "group"), [("patient_id", None), ("Subject", None), ("ward", "ward")]
)
def test_rows_of_one_identifier_stay_together_in_the_sweeps_split_too(name, group):
    frame = NOISE.assign(**{name: np.arange(120) // 4})
    kept, held = sides(data := load(frame, group=group), frame[name])
    assert not kept & held
    assert 5 <= len(held) <= 7
    assert name not in data.columns
    inner = [set((half.origins - 1) // 4) for half in hold_out(data.train, 1 / 6, 0)]
    assert not inner[0] & inner[1]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=25))
def test_groups_are_the_connected_components(pairs):
    linked = np.any([np.equal.outer(key, key) for key in np.transpose(pairs)], 0)
    for _ in range(5):
        linked = linked @ linked
    groups = merged(list(np.transpose(pairs)))
    assert np.array_equal(np.equal.outer(groups, groups), linked)


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 3)), min_size=4), st.integers(0, 9))
def test_any_split_keeps_groups_whole_and_every_class_in_training(rows, seed):
    groups, labels = np.transpose([*rows, (20, 9), (21, 9), (22, 9), (23, 9), (24, 9)])
    kept, held = hold_out(Samples(np.arange(len(labels)), labels, groups=groups), 0.2, seed)
    assert not set(kept.groups) & set(held.groups)
    assert set(kept.labels) == set(labels)


def test_one_large_group_does_not_become_the_test_set():
    inputs = np.r_[np.zeros(500), np.arange(1, 501)]
    for seed in range(5):
        assert len(hold_out(Samples(inputs, np.ones(1000)), 0.2, seed)[1]) == 200


def test_eval_scores_the_part_that_train_held_out_however_the_rows_are_sorted():
    trained = train("--seed", 3, "--holdout", 0.25)
    NOISE.sort_values("a")[NOISE.columns[::-1]].to_csv(
        "sorted.csv", sep=";", decimal=",", index=False
    )
    for name in ("noise.csv", "sorted.csv"):
        scored = as_json("eval", "m", "--data", name)
        assert scored["samples"] == 30
        for key in ("test_error", "baseline_error", "classes", "per_class"):
            assert scored[key] == trained[key]


def test_mistakes_are_listed_by_their_rows_in_the_file():
    train()
    held = load("noise.csv").test.origins
    answers = gpunet.load("m").predict(NOISE)
    wrong = {f"row {n}": answers[n - 2] for n in held if answers[n - 2] != NOISE["label"][n - 2]}
    mistakes = as_json("eval", "m", "--data", "noise.csv")["mistakes"]
    assert {each["sample"]: each["answer"] for each in mistakes} == wrong != {}
    assert f"\n{mistakes[0]['sample']} " in run("eval", "m", "--data", "noise.csv").stdout


def test_an_ensemble_is_scored_on_what_none_of_its_models_saw():
    for seed in "01":
        train("--seed", seed, "--holdout", 0.5, out=seed)
    first, second = (set(load("noise.csv", seed=s, holdout=0.5).test.origins) for s in (0, 1))
    assert as_json("eval", "0", "--with", "1", "--data", "noise.csv")["samples"] == len(
        first & second
    )


def test_fine_tuning_on_the_same_data_holds_the_same_part_out():
    train()
    train("--from", "m", "--seed", 5, out="tuned")
    assert gpunet.load("tuned").state.held_out == gpunet.load("m").state.held_out


def test_holdout_0_trains_on_everything_and_eval_says_so():
    result = run("train", "--data", "noise.csv", "--epochs", 1, "--holdout", 0, "--out", "m")
    assert "120 samples to train on and 0 to test" in result.stderr
    assert "Test error" not in result.stdout
    assert "no test error" in run("eval", "m", "--data", "noise.csv").stderr
    assert "--holdout" in refusal("train", "--holdout", 20, status=2)


def test_a_model_that_misses_a_rare_class_is_shown_to():
    truth, answers = np.r_[[0] * 95, [1] * 5], np.r_[[0] * 99, 1]
    scores = metrics.classification(("ok", "defect"), truth, answers, np.ones(100), truth < 0)
    assert (scores["test_error"], scores["baseline_error"]) == pytest.approx((0.04, 0.05))
    assert scores["per_class"][1] == {
        "class": "defect",
        "samples": 5,
        "recall": 0.2,
        "precision": 1,
    }
    NOISE.assign(label=["ok"] * 110 + ["defect"] * 10).to_csv("noise.csv", index=False)
    printed = run("train", "--data", "noise.csv", "--epochs", 30).stdout
    assert "Always answering ok: 8.33% error\nLowest recall: defect 0.0% of 2, ok" in printed


def test_the_baseline_of_a_regression_is_the_error_of_the_mean():
    assert metrics.regression(np.array([1.0, 5]), np.array([1.0, 5]))["baseline_error"] == 2


def test_identifiers_that_link_all_rows_leave_the_finest_to_split_by():
    frame = NOISE.assign(user_id=np.arange(120) % 7, film_id=np.arange(120) // 4, shop_id=0)
    kept, held = sides(data := load(frame), frame["film_id"])
    assert held and not kept & held
    assert "only column 9 ('film_id') counts" in " ".join(data.notes)
    assert data.columns[-1] == "shop_id"


def test_the_same_doses_for_every_patient_do_not_link_the_patients():
    frame = pd.DataFrame({"patient": np.arange(120) // 4, "dose": [1, 2, 4, 8] * 30})
    kept, held = sides(load(frame.assign(target=NOISE["a"] + NOISE["b"] / 999)), frame["patient"])
    assert (len(kept), len(held)) == (24, 6)


def test_eval_tells_equal_inputs_apart_by_their_labels_in_sorted_data():
    doses = pd.DataFrame({"dose": np.arange(120) % 5 * 1.5, "target": NOISE["a"]})
    doses.to_csv("noise.csv", index=False)
    doses.sort_values("target").to_csv("sorted.csv", index=False)
    error = train()["test_error"]
    assert as_json("eval", "m", "--data", "sorted.csv")["test_error"] == pytest.approx(error, 1e-6)


@pytest.mark.parametrize(
    ("name", "spelling", "count"),
    [
        ("name", "P{}", 30),
        ("student_no", "10{}", 30),
        ("patient_id", "{}.5", 30),
        ("patient_id", "2020-1{}", 3),
        ("patient_id", "P{}", 4),
    ],
)
def test_people_stay_on_one_side_however_few_and_however_numbered(name, spelling, count):
    frame = NOISE.assign(**{name: [spelling.format(n % count) for n in range(120)]})
    kept, held = sides(data := load(frame), frame[name])
    assert held
    assert not kept & held
    assert name not in data.columns
