"""The API as someone who knows Keras, PyTorch or scikit-learn first tries it."""

import inspect
import pickle
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from examples import blobs

from gpunet import Ensemble, Model, Network, Recipe, load, networks
from gpunet.engines.choice import gpu_index
from gpunet.errors import NetworkError, SettingError
from gpunet.layers import Conv, Dense, MaxPool
from gpunet.losses import CrossEntropy, SquaredError
from gpunet.optimizers import Adam, LevenbergMarquardt, Sgd

X, Y = blobs()


def fresh(outputs=3, **options):
    return Model(networks.mlp(4, (5,), outputs), **options)


@pytest.mark.parametrize("kind", [Adam, Sgd, LevenbergMarquardt])
def test_an_optimizer_says_where_the_learning_rate_goes(kind):
    with pytest.raises(SettingError, match=r"only by name.*fit\(\.\.\., lr="):
        kind(1e-3)
    for keyword in ("lr", "learning_rate"):
        with pytest.raises(SettingError, match=r"Use fit\(lr="):
            kind(**{keyword: 1e-3})


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: Conv(6, kernel_size=5), "'kernel_size' for Conv. Use size="),
        (lambda: Conv(filters=6, size=5), "Use maps="),
        (lambda: MaxPool(pool_size=2), "for MaxPool. Use size="),
        (lambda: MaxPool(2, strides=2), "stride is always its size"),
        (lambda: Dense(3, input_shape=(4,)), r"Use Network\(input_shape="),
        (lambda: Dense(3, "relu"), "only by name: activation="),
        (lambda: Dense(3, colour=1), "Use one of: units, activation, name, gain"),
        (lambda: Adam(weight_decay=0.1), "Use decay="),
        (lambda: networks.mlp(hidden_layer_sizes=(5,)), "Use hidden="),
        (lambda: fresh(random_state=0), "Use seed="),
        (lambda: load("any", custom_objects={}), "Use layers="),
        (lambda: fresh().fit(X, Y, validation_data=(X, Y)), r"Use fit\(held_out="),
        (lambda: fresh().fit(X, Y, verbose=0), r"Use fit\(progress="),
        (lambda: fresh().fit(X, Y, learning_rate=0.1), "Use lr="),
        (lambda: fresh().fit(X, Y, seed=1), r"Use Model\(seed="),
        (lambda: fresh().fit(X, Y, progress="bar"), "True, False or a function"),
    ],
)
def test_another_frameworks_keyword_is_answered_with_ours(call, advice):
    with pytest.raises(SettingError, match=advice):
        call()


def test_checked_constructors_keep_their_signatures():
    assert list(inspect.signature(Conv).parameters)[:3] == ["maps", "size", "stride"]
    assert "device" in inspect.signature(Model).parameters


def test_the_usual_values_mean_ours():
    assert [gpu_index(name) for name in ("cuda", "cuda:1")] == [0, 1]
    assert Conv(6, 5, padding="valid") == Conv(6, 5)
    with pytest.raises(NetworkError, match="Use valid, same or a number"):
        Conv(6, 5, padding="causal")
    one_hot = np.eye(3)[Y]
    usual, ours = (fresh().fit(X, one_hot, epochs=2, loss=n) for n in ("mse", "squared-error"))
    assert usual == ours
    keras = fresh().fit(X, Y, epochs=1, loss="sparse_categorical_crossentropy")
    assert keras == fresh().fit(X, Y, epochs=1, loss=CrossEntropy())
    with pytest.raises(NetworkError, match="Leave the softmax out"):
        Dense(3, activation="softmax")


def test_evaluate_gives_the_accuracy_and_the_cross_entropy():
    model = fresh()
    model.fit(X, Y, epochs=2)
    scores = model.evaluate(X, Y)
    assert scores["accuracy"] == (model.predict(X) == Y).mean()
    right = model.probabilities(X)[np.arange(len(Y)), Y]
    assert scores["loss"] == pytest.approx(-np.log(right).mean())
    other = fresh(seed=1)
    other.fit(X, Y, epochs=1)
    mean = (scores["loss"] + other.evaluate(X, Y)["loss"]) / 2
    assert Ensemble([model, other]).evaluate(X, Y)["loss"] == pytest.approx(mean)


def test_a_regressions_loss_is_in_the_units_of_its_history():
    model, prices = fresh(1), 1000 + 50 * X[:, 0]
    (epoch,) = model.fit(X, prices, epochs=1, lr=0)
    scores = model.evaluate(X, prices)
    assert scores["loss"] == pytest.approx(epoch["loss"])
    assert scores["loss"] == pytest.approx((scores["test_error"] / prices.std()) ** 2 / 2)
    assert "accuracy" not in scores


def test_a_models_summary_is_printed_in_a_script_and_returned_at_the_prompt(capsys, monkeypatch):
    table = fresh().summary()
    assert capsys.readouterr().out.splitlines() == [
        "layer   kind   activation   output  parameters  connections",
        "input                       4",
        "H1      Dense  scaled_tanh  5               25           25",
        "OUTPUT  Dense               3               18           18",
        "total                                       43           43",
    ]
    assert table[0]["weights"] == 20
    assert pickle.loads(pickle.dumps(table)) == table
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert repr(fresh().summary()) == str(table)
    assert not capsys.readouterr().out


def test_networks_and_models_print_briefly_and_names_stay_text_in_html():
    assert repr(networks.lenet5()) == "<Network: 1 x 32 x 32 -> 10, 7 layers, 60,000 parameters>"
    model = Model(Network(4, [Dense(3, name="<b>")]))
    assert repr(model) == "<Model: 4 -> 3, 15 parameters, untrained, on cpu>"
    model.fit(X, Y, epochs=2)
    assert "trained for 2 epochs" in model._repr_html_()
    assert ">&lt;b&gt;</td>" in model._repr_html_()


def test_progress_in_a_pipe_is_plain_lines_and_changes_no_result(capsys):
    quiet = fresh().fit(X, Y, epochs=2, held_out=(X, Y))
    assert capsys.readouterr() == ("", "")
    assert fresh().fit(X, Y, epochs=2, held_out=(X, Y), progress=True) == quiet
    out, err = capsys.readouterr()
    assert not out
    assert err.splitlines()[-1].startswith(f"epoch 2/2  loss {quiet[1]['loss']:.4f}  held-out")


class Sharper(CrossEntropy):
    """No dataclass of its own, and a setting that its base class lacks."""

    def __init__(self, factor):
        vars(self)["factor"] = factor

    @property
    def gain(self):
        return self.factor


@dataclass(frozen=True)
class Gentle(Sgd):
    share: float = 0.5

    def coefficients(self, rates, steps):
        return super().coefficients(self.share * rates, steps)


def test_a_model_trained_by_a_users_own_loss_opens_and_answers_alike(tmp_path):
    model = fresh()
    model.fit(X, Y, epochs=2, loss=Sharper(3.0), optimizer=Gentle())
    model.save(tmp_path / "first")
    load(tmp_path / "first").save(tmp_path / "second")
    opened = load(tmp_path / "second")
    assert (opened.probabilities(X) == model.probabilities(X)).all()
    assert opened.evaluate(X, Y) == model.evaluate(X, Y) | {"loss": None}
    assert opened.gradients(X, Y, loss=Sharper(3.0))[0] == model.gradients(X, Y)[0]
    with pytest.raises(SettingError, match=r"no code for Sharper\. Pass it as loss="):
        opened.gradients(X, Y)


def test_a_subclass_of_the_squared_error_does_regression(tmp_path):
    class Mine(SquaredError):
        pass

    model = fresh(1)
    assert model.fit(X, X[:, 0], epochs=2, loss=Mine()) == fresh(1).fit(X, X[:, 0], epochs=2)
    model.save(tmp_path / "model")
    assert (load(tmp_path / "model").predict(X) == model.predict(X)).all()


def test_a_run_with_a_users_own_rules_resumes_only_with_the_same_rules(tmp_path):
    def train(factor=3.0, optimizer=None, **options):
        recipe = Recipe(3, 8, 0.1, optimizer or Gentle(momentum=0.5), Sharper(factor))
        return fresh().fit(X, Y, recipe=recipe, **options)

    def stop(progress):
        if progress.finished:
            raise KeyboardInterrupt

    kept = {"checkpoint": tmp_path / "run", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        train(progress=stop, **kept)
    with pytest.raises(SettingError, match="differs in: loss"):
        train(2.0, **kept)
    with pytest.raises(SettingError, match="differs in: optimizer"):
        train(optimizer=Sgd(momentum=0.5), **kept)
    reports = []
    assert train(progress=reports.append, **kept) == train()
    assert reports[0].done == len(X)
