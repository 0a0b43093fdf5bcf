"""Layers that users write: training, checking, saving and opening them."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import strategies
from examples import bars, blobs, opened, refusal, run, save_bars
from hypothesis import given
from hypothesis import strategies as st
from reference import distance

import gpunet
from gpunet import Model, Network, check_gradients
from gpunet.errors import ModelFileError, NetworkError, SettingError
from gpunet.layers import Conv, Custom, Dense, Rbf


class Leaky(Custom):
    def __init__(self, slope=0.1):
        self.slope = slope

    def forward(self, x):
        return np.where(x > 0, x, self.slope * x)

    def backward(self, x, dy):
        return np.where(x > 0, dy, self.slope * dy)


@dataclass(frozen=True)
class Linear(Custom):
    units: int

    def output_shape(self, shape):
        return (self.units,)

    def parameter_shapes(self, shape):
        return {"weight": (self.units, int(np.prod(shape))), "bias": (self.units,)}

    def initial(self, shape, random):
        return {"weight": random.normal(0, 0.3, self.parameter_shapes(shape)["weight"])}

    def forward(self, x, weight, bias):
        return x.reshape(len(x), -1) @ weight.T + bias

    def backward(self, x, dy, weight, bias):
        gradients = {"weight": dy.T @ x.reshape(len(x), -1), "bias": dy.sum(0)}
        return (dy @ weight).reshape(x.shape), gradients


class Named(Leaky):
    def __init__(self, slope):
        Custom.__init__(self, name="mine", activation="sigmoid")
        self.slope = slope


class Gain(Custom):
    def parameter_shapes(self, shape):
        return {"gain": ()}

    def initial(self, shape, random):
        return {"gain": 1}

    def forward(self, x, gain):
        return gain * x

    def backward(self, x, dy, gain):
        return gain * dy, {"gain": (x * dy).sum()}


def variant(base, **methods):
    return type(base.__name__, (base,), methods)


def test_a_custom_layer_trains_like_the_built_in_one_that_it_copies():
    def trained(kind):
        layers = [Conv(2, 3), kind(5, activation="sigmoid", name="L"), Dense(3)]
        return Model(Network((1, 8, 8), layers))

    own, built_in = trained(Linear), trained(Dense)
    own.set_parameters(built_in.parameters)
    for model in (own, built_in):
        model.fit(*bars(), epochs=2, batch_size=7, optimizer="momentum")
    assert distance(own.parameters, built_in.parameters) < 1e-5


@pytest.mark.parametrize(
    "layer",
    [Leaky(np.float32(0.25)), Linear(6, activation="relu"), Named(0.5), Gain(name="G")],
    ids=lambda layer: type(layer).__name__,
)
def test_a_custom_layer_is_checked_trained_saved_and_opened(layer, tmp_path):
    assert max(check_gradients(layer, (2, 3, 4)).values()) < 1e-5
    (x, y), path, name = blobs(), tmp_path / "own.safetensors", type(layer).__name__
    model = Model(Network(4, [Dense(8), layer, Dense(3)]))
    model.fit(x, y, epochs=10, lr=0.05)
    assert (model.predict(x) == y).all()
    model.save(path)
    assert opened(path)[0]["network"]["layers"][1]["kind"] == name
    assert b"test_custom" not in path.read_bytes()
    again = gpunet.load(path, layers=[type(layer)])
    assert again.network == model.network
    assert (again.outputs(x) == model.outputs(x)).all()
    with pytest.raises(ModelFileError, match=rf"layers=\[{name}\]"):
        gpunet.load(path)


def test_layers_with_different_settings_are_not_equal():
    assert Leaky(0.1) == Leaky(0.1) != Leaky(0.2)


@pytest.mark.parametrize(
    "construct",
    [
        lambda self, slope: vars(self).update(slope=2 * slope),
        lambda self, slope: vars(self).update(slope=slope, cache=None),
        lambda self, slope: vars(self).update(slope=np.full(2, slope)),
    ],
    ids=["changed", "extra", "array"],
)
def test_a_layer_that_would_open_as_another_is_not_saved(construct, tmp_path):
    model = Model(Network(2, [variant(Leaky, __init__=construct)(0.1)]))
    with pytest.raises(NetworkError, match="Leaky cannot be saved"):
        model.save(tmp_path / "own.safetensors")
    assert not list(tmp_path.iterdir())


def test_opening_with_a_class_that_has_changed_says_so(tmp_path):
    Model(Network(2, [Leaky()])).save(path := tmp_path / "own.safetensors")
    with pytest.raises(ModelFileError, match="another version of the class Leaky"):
        gpunet.load(path, layers=[variant(Leaky, __init__=lambda self, alpha: None)])
    with pytest.raises(NetworkError, match="subclasses"):
        gpunet.load(path, layers=[Leaky()])


@pytest.mark.parametrize(
    ("layer", "wrong"),
    [
        (variant(Leaky, backward=lambda self, x, dy: dy)(), "input"),
        (variant(Leaky, backward=lambda *args: 1.001 * Leaky.backward(*args))(), "input"),
        (variant(Leaky, backward=lambda self, x, dy: dy * np.nan)(), "input"),
        (
            variant(Gain, backward=lambda _, x, dy, gain: (gain * dy, {"gain": (x * dy).mean()}))(),
            "gain",
        ),
    ],
)
def test_the_gradient_check_names_the_gradient_that_is_wrong(layer, wrong):
    with pytest.raises(NetworkError, match=rf"for: {wrong} \(by [^,]*$"):
        check_gradients(layer, (6, 10, 10))


@given(st.data(), strategies.shapes(axes=(0, 1, 2)))
def test_the_gradient_check_passes_the_built_in_layers(data, shape):
    layer = data.draw(strategies.layers(shape) | st.just(Rbf(2, trainable=True)))
    assert check_gradients(layer, shape).keys() == {"input", *layer.parameter_shapes(shape)}


@pytest.mark.parametrize("samples", [14, 15, 30, 100])
def test_a_layer_never_sees_a_blank_sample_that_pads_a_tile(samples):
    class Log(Custom):
        def forward(self, x):
            return np.log(x)

        def backward(self, x, dy):
            return dy / x

    model = Model(Network(3, [Log(), Dense(2, name="D")]), scaling="none")
    x, labels = np.full((samples, 3), np.e), np.arange(samples) % 2
    gradients = model.gradients(x, labels)[1]
    # Every input of the dense layer is log(e) = 1, like a bias's.
    assert abs(gradients["D.weight"].T - gradients["D.bias"]).max() < 1e-6
    model.fit(x, labels, epochs=1, batch_size=samples)


def test_the_gradient_check_is_not_fooled_by_a_kink():
    first = np.random.default_rng(0).standard_normal()  # the check's first input, under seed 0

    class Bent(Custom):
        def forward(self, x):
            return abs(x - first - 2e-7)

        def backward(self, x, dy):
            return dy * np.sign(x - first - 2e-7)

    assert check_gradients(Bent(), (4,))["input"] < 1e-5


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (
            variant(Leaky, forward=lambda self, x: x.T)(),
            r"return .* \((\d+), 5\), not .* \(5, \1\)",
        ),
        (variant(Leaky, backward=lambda self, x, dy: None)(), "backward must .* not NoneType"),
        (variant(Gain, backward=lambda self, x, dy, gain: dy)(), "for gain"),
        (variant(Gain, backward=lambda self, x, dy, gain: (dy, dy))(), "name: gradient"),
        (variant(Gain, initial=lambda self, shape, random: {"gian": 1})(), "'gian'"),
        (variant(Leaky, output_shape=lambda self, shape: 5)(), "output_shape is 5"),
    ],
)
def test_a_custom_layers_mistakes_are_named(layer, cause):
    with pytest.raises(NetworkError, match=cause):
        Model(Network(4, [Dense(5), layer, Dense(3)])).fit(*blobs(6), batch_size=6)


def test_a_layer_that_is_undefined_at_zero_never_sees_padding():
    class Log(Custom):
        def forward(self, x):
            return np.log(x)

        def backward(self, x, dy):
            return dy / x

    x = np.random.default_rng(0).uniform(1, 2, (33, 1000))
    model = Model(Network(1000, [Log(), Dense(300), Dense(2)]), scaling="none")
    assert len(model.fit(x, np.arange(33) % 2, epochs=2, batch_size=33)) == 2


def test_levenberg_marquardt_says_that_it_cannot_use_a_custom_layer():
    with pytest.raises(SettingError, match="Leaky"):
        Model(Network(4, [Leaky(), Dense(3)])).fit(*blobs(), recipe="paper")


OWN_NETWORK = """
from dataclasses import dataclass
import numpy as np
from gpunet import Network
from gpunet.layers import Custom, Dense

@dataclass(frozen=True)
class Sine(Custom):
    rate: float = 1.0

    def forward(self, x):
        return np.sin(self.rate * x)

    def backward(self, x, dy):
        return dy * self.rate * np.cos(self.rate * x)

def network(input_shape, outputs):
    return Network(input_shape, [Dense(9), Sine(0.5), Dense(outputs)])
"""


def test_the_command_trains_a_network_from_a_python_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN_NETWORK)
    data = ("--data", save_bars("bars.npz"))
    run("train", "--network", "own.py", *data, "--epochs", 20, "--lr", 0.02, "--distort", 0)
    assert "--layers FILE.py" in refusal("eval", "own.safetensors", *data)
    result = run("eval", "own.safetensors", *data, "--layers", "own.py", "--json")
    assert json.loads(result.stdout)["test_error"] == 0
    assert "Sine" in run("summary", "own.py").stdout
    (tmp_path / "empty.py").touch()
    assert "must define network(" in refusal("summary", "empty.py")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (
            "def network(shape, outputs):\n    return Dnese(3)",
            "slip.py, line 2: NameError: name 'Dn",
        ),
        ("def network(shape):\n    pass", "slip.py: TypeError: network() takes 1 positional"),
        ("def network(:", "slip.py: SyntaxError: invalid syntax (slip.py, line 1)"),
    ],
)
def test_a_slip_in_a_networks_file_is_one_line_that_finds_it(code, cause, tmp_path):
    (tmp_path / "slip.py").write_text(code)
    assert cause in refusal("summary", tmp_path / "slip.py")
