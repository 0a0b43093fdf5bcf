"""Fine-tuning keeps what a model knew, and may add classes."""

from pathlib import Path

import numpy as np
import pytest
from examples import bars, blobs, digits, lenet, refusal, run

import gpunet
from gpunet import Model, Network, codes, networks
from gpunet.core.new_classes import with_classes_of
from gpunet.errors import DataError
from gpunet.layers import BatchNorm, Conv, Custom, Dense


def two_blobs():
    x, y = blobs(150)
    model = Model(networks.table_mlp(4, 2, 100), engine="array")
    model.fit(x[y < 2], np.array(["a", "b"])[y[y < 2]], epochs=10)
    return model, x[y == 2], ["c"] * 50


def test_fours_and_nines_do_not_cost_the_other_digits():
    train, test = digits().train, digits().test
    own = np.flatnonzero(np.isin(train.labels, (4, 9)))[-200:]
    rehearsing, forgetting = lenet(), lenet()
    settings = {"recipe": "fine-tune", "epochs": 5, "distort": 0}
    rehearsing.fit(train.inputs[own], train.labels[own], **settings)
    forgetting.fit(train.inputs[own], train.labels[own], rehearsal=0, **settings)
    before, kept, lost = (
        (model.predict(test.inputs) != test.labels).mean()
        for model in (lenet(), rehearsing, forgetting)
    )
    assert kept < before + 0.015 < lost - 0.03


def test_a_new_class_is_learnt_from_its_own_samples_alone(tmp_path):
    model, *new = two_blobs()
    model.fit(*new, recipe="fine-tune")
    model.save(tmp_path / "m")
    x, y = blobs(seed=1)
    assert gpunet.load(tmp_path / "m").predict(x).tolist() == ["abc"[label] for label in y]


def test_fine_tuning_resumes_exactly_and_an_unfinished_run_adds_no_class(tmp_path):
    def stop(report):
        if report.done:
            raise KeyboardInterrupt

    (whole, *new), (resumed, *_) = two_blobs(), two_blobs()
    settings = {"recipe": "fine-tune", "epochs": 3, "checkpoint": tmp_path / "run"}
    whole.fit(*new, **settings)
    with pytest.raises(KeyboardInterrupt):
        resumed.fit(*new, progress=stop, **settings)
    assert resumed.classes == ("a", "b")
    resumed.fit(*new, resume=True, **settings)
    assert (resumed.state.vector == whole.state.vector).all()


def test_a_new_character_gets_its_bitmap_and_the_old_outputs_stay():
    x, grown = digits().test.inputs[:8], Model(with_classes_of(lenet().state, np.array(["4", "x"])))
    assert grown.classes == tuple("0123456789x")
    assert (grown.parameters["OUTPUT.centres"][10] == codes.bitmaps("x").ravel()).all()
    assert grown.outputs(x)[:, :10] == pytest.approx(lenet().outputs(x), rel=1e-4)


def test_a_last_layer_that_cannot_grow_is_refused():
    model = Model(Network((1, 8, 8), [Conv(3, 8)]), engine="array")
    model.fit(*bars(), epochs=1)
    with pytest.raises(DataError, match="Dense or Rbf"):
        model.fit(bars()[0], bars()[1] + 1, recipe="fine-tune")


def test_batch_normalisation_keeps_its_statistics():
    model = Model(Network(4, [Dense(8), BatchNorm(), Dense(3)]), engine="array")
    model.fit(*blobs(), epochs=2)
    before, learnt = model.state.vector, model.network.parameters
    model.fit(*blobs(seed=1), recipe="fine-tune", epochs=1)
    assert (model.state.vector[learnt:] == before[learnt:]).all()
    assert (model.state.vector[:learnt] != before[:learnt]).any()


def test_a_regression_of_format_1_keeps_its_values_elsewhere():
    file = Path(__file__).parent / "fixtures" / "format-1" / "quantities.safetensors"
    old, rehearsing, forgetting = (gpunet.load(file, engine="array") for _ in range(3))
    own, random = old.state.scaling, np.random.default_rng(0)
    usual = random.normal(own.mean, own.deviation, (200, 4)).clip(own.low, own.high)
    corner = random.normal(own.high, np.divide(own.deviation, 10), (40, 4))
    wanted = old.predict(corner) + old.state.targets.scale
    rehearsing.fit(corner, wanted, recipe="fine-tune")
    forgetting.fit(corner, wanted, recipe="fine-tune", rehearsal=0)
    kept, lost = (
        abs(m.predict(usual) - old.predict(usual)).mean() for m in (rehearsing, forgetting)
    )
    assert kept < 0.6 * lost


def test_train_says_what_is_new_and_what_the_test_error_leaves_out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x, labels = two_blobs()
    model.save("m")
    np.savez("new.npz", x=x, y=labels)
    result = run("train", "--from", "m", "--data", "new.npz", "--holdout", 0.2, "--engine", "array")
    assert "New classes: c" in result.stderr
    assert "error on the new data: 0.00%, on only 1 of the model's 3 classes" in result.stdout


def test_numbers_are_places_among_words_or_else_all_new_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    two_blobs()[0].save("ab.safetensors")
    x, y = blobs(12)
    np.savez("two.npz", x=x[y < 2], y=y[y < 2])
    np.savez("three.npz", x=x, y=y)
    command = "train", "--from=ab.safetensors", "--epochs=1", "--engine=array", "--data"
    assert "model's classes: 0 is a, 1 is b" in run(*command, "two.npz").stderr
    told = run(*command, "three.npz").stderr
    assert "New classes: 0, 1, 2" in told
    assert "places" not in told


def test_a_class_is_added_behind_a_layer_whose_parameter_is_one_number():
    class Gain(Custom):
        def parameter_shapes(self, shape):
            return {"gain": ()}

        def initial(self, shape, random):
            return {"gain": random.random()}

        def forward(self, x, gain):
            return gain * x

        def backward(self, x, dy, gain):
            return gain * dy, {"gain": (x * dy).sum()}

    model = Model(Network(4, [Gain(name="G"), Dense(2)]), seed=1, classes=[0, 1])
    grown = Model(with_classes_of(model.state, np.array([2])))
    assert (grown.classes, grown.parameters["G.gain"]) == ((0, 1, 2), model.parameters["G.gain"])


def test_rehearsal_needs_a_model():
    assert "--from" in refusal("train", "--rehearsal", 2, status=2)
