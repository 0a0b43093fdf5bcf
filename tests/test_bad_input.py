"""Bad samples, labels and settings, divergence, and the limits."""

import math
import os
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from examples import bars, blobs, digits, lenet

from gpunet import Distortion, Ensemble, Model, Network, networks
from gpunet.errors import DataError, DivergenceError, LimitError, NetworkError, SettingError
from gpunet.layers import Conv, Dense, Local, Rbf
from gpunet.losses import Map
from gpunet.optimizers import Adam, LevenbergMarquardt, Sgd

pytestmark = pytest.mark.filterwarnings("error")

X, Y = bars(6)
MB = 1 << 20


def fresh(outputs=3, **keywords):
    return Model(networks.linear(64, outputs), **keywords)


def spoilt(array, value, kind=float):
    array = array.astype(kind)
    array.reshape(len(array), -1)[4, 0] = value
    return array


@contextmanager
def peak():
    """Yields a list that ends up holding the most bytes that were allocated at once."""
    tracemalloc.start()
    try:
        yield (most := [])
        most.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("samples", "labels", "cause"),
    [
        (X[:, :7], Y, r"shape \(6, 7, 8\)"),
        (X[:0], Y[:0], "no samples"),
        (None, Y, "no samples"),
        ("digits.png", Y, "must be numbers"),
        (X.astype(complex), Y, "must be numbers"),
        ([[1, 2], [3]], [0, 1], "same shape"),
        (spoilt(X, math.nan), Y, "index 4"),
        (spoilt(X, -math.inf), Y, "index 4"),
        (spoilt(X, 1e300), Y, "index 4"),
        (spoilt(X, None, object), Y, "index 4"),
        (X, Y[:5], "6 samples but 5 labels"),
        (X, None, "missing"),
        (X, Y * 1j, "numbers or text"),
        (X, Y + 1, "label 3 is not one of"),
        (X, Y - 1, "label -1 is not one of"),
        (X, Y * 0, "same label"),
        (X, Y / 2, "0.5 is no class"),
        (X, spoilt(Y, math.nan), "nan is no class"),
        (X, spoilt(Y, 1e30), r"1e\+30 is no class"),
        (X, spoilt(Y, None, object), "index 4 is missing"),
        (X, ["a", "b", "a", "b", math.nan, "a"], "index 4 is missing"),
        (X, ["a", "b"] * 3, "3 outputs, but there are 2"),
        (X, ["a", "b", "c" * 201] * 2, "200 characters"),
        (X, [[0], [1, 2]] * 3, "same shape"),
        (X, np.zeros((6, 2)), "one label per sample"),
        (X, np.zeros((6, 0)), "one label per sample"),
        (X, spoilt(np.ones((6, 3)), math.inf), "index 4"),
    ],
)
def test_bad_training_data_is_refused_and_the_model_stays_as_it_was(samples, labels, cause):
    model = fresh()
    with pytest.raises(DataError, match=cause):
        model.fit(samples, labels)
    assert model.state.scaling is None
    assert not model.history


@pytest.mark.parametrize(
    "convert",
    [lambda x: x / 255, lambda x: x > 99, lambda x: x * 257.0, lambda x: (x - 33.3) / 78.6],
    ids=["0 to 1", "booleans", "16 bits", "standardised"],
)
def test_pictures_in_other_units_than_the_training_datas_are_refused(convert):
    with pytest.raises(DataError, match=r"trained on 0\.\.255.*input_range"):
        lenet().predict(convert(digits().test.inputs[:5]))


def test_features_in_other_units_are_refused():
    model, (x, y) = Model(networks.linear(4, 3)), blobs()
    model.fit(x, y, epochs=1)
    with pytest.raises(DataError, match="Feature 2 is around"):
        model.predict(x / [1, 1000, 1, 1])


@pytest.mark.parametrize("labels", [["a"] * 6, np.zeros((6, 2)), [math.nan] * 6])
def test_a_regression_is_not_scored_against_labels_that_do_not_fit(labels):
    with pytest.raises(DataError):
        fresh(1).evaluate(X, labels)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("epochs", value) for value in (0, -1, 1.5, "3", True, 10**400)),
        *(("batch_size", value) for value in (0, 2.0)),
        *(("lr", value) for value in (-0.1, math.nan, math.inf, "fast", 10**400)),
        *(("distort", value) for value in (-0.1, 50, math.nan)),
        *(("loss", value) for value in ("hinge", "map", 3, Map)),
        *(("optimizer", value) for value in ("lion", Adam, 1)),
        *(("recipe", value) for value in ("quick", None, {"epochs": 1})),
        *(("input_range", value) for value in ((1, 0), (0, math.inf), 255, (0, 1, 2), "ab")),
        *(("schedule", value) for value in ("linear", [1])),
        ("distortion", 0.5),
        ("reshuffle", "no"),
        ("held_out", X),
        ("resume", True),
        ("learning_rate", 0.1),
    ],
)
def test_a_silly_setting_is_refused_by_name(name, value):
    with pytest.raises(SettingError, match=name.replace("_", "[_ ]")):
        fresh().fit(X, Y, **{name: value})


@pytest.mark.parametrize(
    ("call", "name"),
    [
        *((lambda seed=seed: fresh(seed=seed), "seed") for seed in (-1, 0.5, None, "1", 10**99)),
        (lambda: fresh(device="tpu"), "device"),
        (lambda: fresh(engine="turbo"), "engine"),
        (lambda: fresh(scaling="log"), "scaling"),
        (lambda: Adam(beta2=1), "beta2"),
        (lambda: Adam(epsilon=0), "epsilon"),
        (lambda: Sgd(momentum=-1), "momentum"),
        (lambda: LevenbergMarquardt(samples=0), "samples"),
        (lambda: Map(scale=-1), "scale"),
        (lambda: Distortion(shift=math.nan), "shift"),
        (lambda: Distortion(elastic=0.1, grid=10**6), "grid"),
        (lambda: fresh().classify(X, reject_below=math.nan), "reject_below"),
        (lambda: fresh(1).probabilities(X), "quantities"),
        (lambda: Ensemble([fresh(1)]).probabilities(X), "quantities"),
        (lambda: Ensemble([]), "one or more models"),
        (lambda: Ensemble(["a.safetensors"]), "one or more models"),
        (lambda: Ensemble([fresh(), fresh(classes="abc")]), "differ in their classes"),
        (lambda: Model(networks.linear(4, 3)).fit(*blobs(), distort=0.5), "Only pictures"),
    ],
)
def test_a_silly_argument_is_refused_by_name(call, name):
    with pytest.raises(SettingError, match=name):
        call()


@pytest.mark.parametrize("classes", [3, "ab", "aab", {"a", "b", "c"}, [0.5, 1, 2], [None, 1, 2]])
def test_classes_must_name_each_output_once(classes):
    with pytest.raises(DataError):
        fresh(classes=classes)


def test_settings_may_be_numpys_numbers(tmp_path):
    settings = {
        "epochs": np.int64(2),
        "lr": np.float32(0.5),
        "optimizer": Sgd(momentum=np.float32(0.5)),
    }
    model = fresh(seed=np.uint8(1))
    assert len(model.fit(X, Y, checkpoint=tmp_path / "run", **settings)) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda p: p.pop("OUTPUT.bias"), "Missing parameters: OUTPUT.bias"),
        (lambda p: p.update(extra=1), "Unknown parameters: extra"),
        (lambda p: p.update({"OUTPUT.weight": p["OUTPUT.weight"].T}), r"needs \(3, 64\)"),
        (lambda p: p.update({"OUTPUT.bias": [0, 1e300, 0]}), "infinite"),
        (lambda p: p.update({"OUTPUT.bias": list("abc")}), "numbers"),
    ],
)
def test_set_parameters_is_strict(change, cause):
    model = fresh()
    change(parameters := model.parameters)
    with pytest.raises(NetworkError, match=cause):
        model.set_parameters(parameters)


@pytest.mark.parametrize(
    ("hidden", "settings"),
    [
        ((8,), {"lr": 1e6, "epochs": 50}),
        ((8,), {"lr": 1e6, "epochs": 50, "held_out": blobs()}),
        ((8,), {"lr": 1e30, "epochs": 1, "batch_size": 90}),
    ],
    ids=["on the way", "with test data", "in the last step"],
)
def test_divergence_stops_the_run_and_leaves_the_model_alone(hidden, settings):
    model = Model(networks.mlp(4, hidden, 3, activation=None))
    before = model.parameters
    with pytest.raises(DivergenceError, match="learning rate"):
        model.fit(*blobs(), optimizer="sgd", loss="squared-error", **settings)
    assert all((model.parameters[name] == value).all() for name, value in before.items())


def test_outputs_that_overflow_are_an_error_and_not_class_zero():
    model = Model(Network(1, [Rbf(2)]), scaling="none")
    with pytest.raises(DivergenceError, match="index 1"):
        model.predict([1.0, 1e25])


@pytest.mark.parametrize(
    ("shape", "layer", "what"),
    [
        ((1, 1000, 1000), Dense(10**6), "parameters"),
        ((1, 1000, 1000), Local(2, 10), "parameters"),
        ((1, 1000, 1000), Conv(1000, 1), "units"),
        ((1, 4000, 4000), Conv(1, 2000), "window values"),
        ((1, 4, 4), Conv(1, 1, stride=10**6, padding=10**6), "window values"),
        ((50_000, 1, 1), Conv(50_000, 1, table=[[0]] * 50_000), "window values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_network_too_large_to_run_is_refused_before_it_is_allocated(shape, layer, what):
    with peak() as most, pytest.raises(LimitError, match=what):
        Model(Network(shape, [layer]))
    assert most[0] < 20 * MB


def test_a_network_too_large_for_this_machine_is_refused(monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 500_000, "SC_PAGE_SIZE": 4000}.get)
    with pytest.raises(LimitError, match=r"this machine has 2\.0 GB"):
        Model(networks.mlp(784, [100_000]))


def test_a_batch_larger_than_the_data_is_the_whole_data():
    huge, whole = fresh(), fresh()
    assert huge.fit(X, Y, epochs=2, batch_size=10**15) == whole.fit(X, Y, epochs=2, batch_size=6)


def test_too_many_classes_are_refused():
    with pytest.raises(LimitError, match="65,536"):
        Model(networks.linear(1, 70_000)).predict([1.0])


def test_many_classes_are_scored_in_little_memory():
    model, x = Model(networks.linear(2, 10_000)), np.random.default_rng(0).normal(size=(1500, 2))
    with peak() as most:
        result = model.evaluate(x, model.predict(x))
    assert result["test_error"] < 0.01
    assert result["confusion"] is None
    assert most[0] < 50 * MB


@pytest.mark.parametrize("kind", [np.uint8, np.float64])
def test_inference_memory_does_not_grow_with_the_samples(kind):
    model, picture, peaks = Model(networks.linear()), digits().test.inputs[0].astype(kind), []
    model.predict(picture)
    for count in (10_000, 40_000):
        with peak() as most:
            model.classify(np.broadcast_to(picture, (count, 28, 28)))
        peaks += most
    assert peaks[1] - peaks[0] < 30_000 * 50  # the answers themselves; a sample is 784 bytes
