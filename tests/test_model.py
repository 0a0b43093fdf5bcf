"""The model's methods, the spellings of samples and labels, regression and ensembles."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from examples import bars, blobs, digits, lenet

from gpunet import Ensemble, Model, Network, load, networks
from gpunet.errors import SettingError
from gpunet.inference import metrics
from gpunet.layers import Conv, Dense

PICTURES = {
    "flat": lambda x: x.reshape(len(x), -1),
    "channel first": lambda x: x[:, None],
    "channel last": lambda x: x[..., None],
    "float32": np.float32,
    "float64": np.float64,
    "float16": np.float16,
    "int64": np.int64,
    "big-endian": lambda x: x.astype(">i2"),
    "objects": lambda x: x.astype(object),
    "lists": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda x: x.repeat(2, 2)[..., ::2],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
}

LABELS = {
    "list": np.ndarray.tolist,
    "uint8": np.uint8,
    "float": np.float32,
    "column": lambda y: y[:, None],
    "one-hot": lambda y: np.eye(3)[y],
    "text": lambda y: y.astype(str),
    "bytes": lambda y: y.astype("S"),
    "objects": lambda y: y.astype(object),
}


def fitted(pictures, labels, name="lenet5", **settings):
    model = Model(networks.named(name, (1, 8, 8), 3))
    model.fit(pictures, labels, epochs=1, batch_size=30, **settings)
    return model


def flat(model):
    return np.concatenate([value.ravel() for value in model.parameters.values()])


def test_a_trained_lenet5_answers_every_question_alike():
    model, x, y = lenet(), digits().test.inputs[:300], digits().test.labels[:300]
    answers, probabilities, outputs = model.predict(x), model.probabilities(x), model.outputs(x)
    layers, result = model.activations(x), model.evaluate(x, y)
    assert (answers == y).mean() > 0.7
    assert (probabilities.argmax(1) == answers).all()
    assert (model.classify(x).labels == answers).all()
    assert probabilities.sum(1) == pytest.approx(1, abs=1e-5)
    distances = ((layers["F6"][:, None] - model.parameters["OUTPUT.centres"]) ** 2).sum(2)
    assert outputs == pytest.approx(distances, 1e-4)
    assert list(layers) == ["C1", "S2", "C3", "S4", "C5", "F6", "OUTPUT"]
    assert (result["samples"], result["test_error"]) == (300, (answers != y).mean())
    assert result["confusion"] == [
        [((y == true) & (answers == said)).sum() for said in range(10)] for true in range(10)
    ]
    loss, gradients = model.gradients(x, y, loss="distance")
    assert loss == pytest.approx(outputs[np.arange(300), y].mean(), 1e-5)
    assert gradients.keys() == model.parameters.keys() - {"OUTPUT.centres"}


def test_pictures_are_padded_and_brought_to_the_papers_levels():
    model = Model(Network((1, 32, 32), [Conv(1, 1, name="C")]))
    model.set_parameters({"C.weight": [[[[1]]]], "C.bias": [0]})
    picture = np.zeros((1, 28, 28), np.uint8)
    picture[0, 0, 1] = 255
    wanted = np.full((1, 1, 32, 32), -0.1)
    wanted[0, 0, 2, 3] = 1.175
    assert model.outputs(picture) == pytest.approx(wanted)


@pytest.mark.parametrize("spell", PICTURES.values(), ids=PICTURES)
def test_every_spelling_of_pictures_gives_the_same_model_and_outputs(spell):
    x, y = bars()
    plain = fitted(x, y, "mlp-5", distort=0.5)
    assert (flat(fitted(spell(x), y, "mlp-5", distort=0.5)) == flat(plain)).all()
    pictures = digits().test.inputs[:3]
    for model in (lenet(), Model(networks.lenet5())):
        assert (model.outputs(spell(pictures)) == model.outputs(pictures)).all()


@pytest.mark.parametrize("spell", LABELS.values(), ids=LABELS)
def test_every_spelling_of_labels_gives_the_same_model_and_score(spell):
    x, y = bars()
    plain, spelt = fitted(x, y, "linear"), fitted(x, spell(y), "linear")
    assert (flat(spelt) == flat(plain)).all()
    assert plain.evaluate(x, spell(y)) == plain.evaluate(x, y)


def test_one_sample_alone_is_a_batch_of_one():
    model, picture = lenet(), digits().test.inputs[0]
    for spelling in (picture, picture.ravel(), picture[..., None]):
        assert (model.outputs(spelling) == model.outputs(picture[None])).all()


def test_colour_may_come_first_or_last():
    x, y = np.random.default_rng(0).integers(0, 256, (6, 3, 8, 10), np.uint8), [0, 1] * 3
    first, last = (Model(networks.named("lenet5", (3, 8, 10), 2)) for _ in range(2))
    first.fit(x, y, epochs=1)
    last.fit(x.transpose(0, 2, 3, 1), y, epochs=1)
    assert (first.outputs(x.transpose(0, 2, 3, 1)) == last.outputs(x)).all()


def test_training_on_0_to_1_is_training_on_0_to_255():
    x, y = bars()
    bright, unit = fitted(x, y, optimizer="sgd"), fitted(x / 255, y, optimizer="sgd")
    assert unit.outputs(x / 255) == pytest.approx(bright.outputs(x), 1e-3)
    assert bright.outputs(x / 255, input_range=(0, 1)) == pytest.approx(bright.outputs(x), 1e-5)
    stated = np.array([0, 255])
    assert unit.outputs(x, input_range=stated) == pytest.approx(unit.outputs(x / 255), 1e-5)


def test_an_untrained_models_answer_does_not_depend_on_the_rest_of_the_batch():
    model, random = Model(networks.lenet5()), np.random.default_rng(0)
    dark = np.stack([np.eye(28, dtype=np.uint8) * 9, digits().test.inputs[0]])
    for x in (dark, random.normal(0, [[[1]], [[5]]], (2, 28, 28))):
        assert model.outputs(x[:1]) == pytest.approx(model.outputs(x)[:1], 1e-5)


def test_features_in_any_units_and_text_labels_need_no_preparing():
    x, y = blobs()
    names, model = np.array(["kind 10", "kind 2", "=1+1"]), Model(networks.mlp(4, (8,), 3))
    model.fit(x, names[y], epochs=30)
    assert model.classes == ("=1+1", "kind 2", "kind 10")
    assert (model.predict(blobs(seed=1)[0]) == names[y]).all()


def test_classes_may_be_any_whole_numbers():
    x, y = blobs()
    names, model = np.array([7, -1, 300]), Model(networks.linear(4, 3), classes=[7, -1, 300])
    model.fit(x, names[y], epochs=20, lr=0.05)
    assert (model.probabilities(x).argmax(1) == y).all()
    assert (model.predict(x) == names[y]).all()


def test_a_second_fit_continues_the_first():
    model = fitted(*bars(), "linear")
    first = model.history
    second = model.fit(*bars(), epochs=2)
    assert [epoch["epoch"] for epoch in model.history] == [1, 2, 3]
    assert model.history == first + second
    assert second[-1]["loss"] < first[0]["loss"]


def test_parameters_are_copies_and_set_parameters_is_their_inverse():
    model, other, x = lenet(), Model(networks.lenet5(), seed=5), digits().test.inputs[:2]
    wanted, parameters = model.outputs(x), model.parameters
    assert (other.outputs(x) != wanted).any()
    other.set_parameters(parameters)
    parameters["C1.weight"][...] = 0
    assert (other.outputs(x) == wanted).all()
    assert (model.outputs(x) == wanted).all()


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_answers_and_trains_as_the_model_does_and_leaves_it_alone(twin):
    x, y = bars()
    model = Model(networks.linear(64, 3), seed=5, classes="abc")
    model.fit(x, y, epochs=1)
    before, other = model.outputs(x), twin(model)
    assert (other.outputs(x) == before).all()
    assert (twin(Ensemble([model])).predict(x) == model.predict(x)).all()
    other.fit(x, y, epochs=1)
    assert (model.outputs(x) == before).all()
    model.fit(x, y, epochs=1)
    assert (flat(model) == flat(other)).all()


def test_editing_the_history_that_fit_returns_leaves_the_models_own():
    model = Model(networks.linear(64, 3))
    model.fit(*bars(), epochs=1)[0]["epoch"] = "mine"
    assert model.history[0]["epoch"] == 1


def test_weights_from_elsewhere_still_get_unscaled_values_after_saving(tmp_path):
    model = Model(Network((1, 1, 2), [Dense(1, name="D")]), scaling="none")
    model.set_parameters({"D.weight": [[1, 10]], "D.bias": [0]})
    model.save(tmp_path / "m")
    assert load(tmp_path / "m").outputs(np.uint8([[[3, 20]]])).tolist() == [[203]]


def test_only_strokes_are_distorted_by_default():
    def share(x, y):
        seen = []
        Model(networks.lenet5()).fit(x, y, epochs=1, progress=seen.append)
        return seen[0].recipe.distort

    x, y = digits().train.inputs[:64], digits().train.labels[:64]
    assert share(x, y) > 0
    assert share(np.random.default_rng(0).integers(0, 256, x.shape, np.uint8), y) == 0


def test_an_ensembles_strokes_may_differ_a_little_but_not_in_kind():
    def prepared(*preparations):
        return Ensemble(Model(replace(lenet().state, preparation=p)) for p in preparations)

    x, light = digits().test.inputs[:9], "strokes (light, size 0.90, pen 0.15)"
    both = prepared(light, "strokes (light, size 0.90, pen 0.16)")
    assert (both.predict(x) == lenet().predict(x)).all()
    for other in ("plain", "strokes (dark, size 0.90, pen 0.15)"):
        with pytest.raises(SettingError, match="preparation"):
            prepared(light, other)


def test_threads_may_share_a_model():
    model, batches = lenet(), digits().test.inputs[:320].reshape(8, 40, 28, 28)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(model.outputs, batches))
    assert np.array_equal(together, [model.outputs(batch) for batch in batches])


@pytest.mark.parametrize("activation", [None, "sigmoid", "scaled_tanh"])
@pytest.mark.parametrize("outputs", [1, 2])
def test_regression_answers_in_the_targets_own_units(outputs, activation):
    x = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    y = np.squeeze(np.c_[5000 + 300 * x[:, 0], 0.01 * x.sum(1)][:, :outputs])
    model = Model(networks.mlp(2, (16,), outputs, output_activation=activation))
    model.fit(x, y, epochs=40, lr=0.01)
    answers, result = model.predict(x), model.evaluate(x, y)
    assert (model.classes, answers.shape) == (None, y.shape)
    assert ((answers - y).std(0) < 0.15 * y.std(0)).all()
    assert result["test_error"] == pytest.approx(np.sqrt(((answers - y) ** 2).mean()))
    assert result["r_squared"] > 0.97


def test_the_error_of_the_rest_leaves_out_the_least_sure():
    truth, answers, confidence = np.zeros(200, int), np.zeros(200, int), np.linspace(0, 1, 200)
    answers[[0, 3, 199]] = 1
    result = metrics.classification((0, 1), truth, answers, confidence, confidence < 0.01)
    curve = {row["rejected"]: row["error"] for row in result["rejection"]}
    assert (curve[0], curve[0.01], curve[0.02]) == pytest.approx((3 / 200, 2 / 198, 1 / 196))
    assert (result["rejected"], result["accepted_error"]) == pytest.approx((0.01, 2 / 198))


def test_an_ensemble_averages_the_probabilities_of_different_networks():
    x, y = bars()
    models = [fitted(x, y, name) for name in ("lenet5", "linear", "mlp-5")]
    ensemble, mean = Ensemble(models), np.mean([model.probabilities(x) for model in models], 0)
    assert ensemble.probabilities(x) == pytest.approx(mean, abs=1e-6)
    assert (ensemble.predict(x) == mean.argmax(1)).all()
    assert ensemble.evaluate(x, y)["test_error"] == (mean.argmax(1) != y).mean()


def test_an_ensemble_averages_quantities():
    x, models = blobs()[0], [Model(Network(4, [Dense(1)]), seed=seed) for seed in range(2)]
    for model in models:
        model.fit(x, x[:, 0], epochs=1)
    wanted = (models[0].predict(x) + models[1].predict(x)) / 2
    assert Ensemble(models).predict(x) == pytest.approx(wanted)
