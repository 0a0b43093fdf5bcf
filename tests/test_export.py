"""onnxruntime, which shares no code with gpunet, must give the model's own answers."""

import json
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from gpunet_cli.main import main

import gpunet
from gpunet import Network, networks
from gpunet.errors import NetworkError, SettingError, WriteError
from gpunet.layers import (
    BUILT_IN,
    AvgPool,
    BatchNorm,
    Conv,
    Custom,
    Dense,
    Dropout,
    GlobalAvgPool,
    Local,
    MaxPool,
    Rbf,
    Subsample,
)

TANH = {"activation": "scaled_tanh"}
TABLE = ((0,), (0, 2), (1, 2))

LAYERS = {
    "conv": ((3, 9, 8), [Conv(4, (3, 2), stride=(2, 1), padding=(1, 2), **TANH)]),
    "conv-same": ((3, 8, 7), [Conv(2, 4, stride=3, padding="same", activation="relu")]),
    "conv-table": ((3, 6, 6), [Conv(3, 3, table=TABLE, activation="sigmoid")]),
    "conv-whole": ((3, 4, 4), [Conv(3, 4, **TANH), Conv(2, 3, padding=1, **TANH)]),
    "conv-1d": ((3, 11), [Conv(3, 4, stride=2, padding="same", table=TABLE, **TANH)]),
    "local": ((3, 7, 6), [Local(2, (2, 3), stride=2, padding="same", **TANH), Conv(2, 2)]),
    "local-table": ((3, 5, 6), [Conv(3, 1, **TANH), Local(3, 3, padding=1, table=TABLE)]),
    "local-1d": ((3, 9), [Local(3, 3, stride=2, padding=1, table=TABLE, **TANH), MaxPool(2)]),
    "pooling": ((3, 9, 14), [Conv(2, 1, **TANH), MaxPool((2, 3)), Subsample((3, 2), **TANH)]),
    "pooling-first": ((3, 7, 7), [MaxPool(2), Subsample(2, activation="relu")]),
    "pooling-1d": ((3, 17), [Subsample(3, **TANH), MaxPool(2)]),
    "means": ((3, 7, 9), [AvgPool((2, 3), **TANH), GlobalAvgPool(activation="tanh")]),
    "means-1d": (
        (3, 9),
        [AvgPool(2, activation="leaky_relu"), Conv(2, 2, **TANH), GlobalAvgPool()],
    ),
    "folded": ((3, 5, 5), [Local(3, 2, table=TABLE), Dropout(), BatchNorm(**TANH), BatchNorm()]),
    "unfolded": ((3, 6), [BatchNorm(**TANH), MaxPool(2), BatchNorm(activation="leaky_relu")]),
    "dense": ((5,), [Dense(7, activation="sigmoid"), Dense(6, activation="relu")]),
}
HEADS = {
    "logits": Dense(4),
    "squashed": Dense(4, **TANH),
    "distances": Rbf(4, "random", trainable=True),
}


def shaken(model):
    """With biases that are not zero, and pooling weights that differ."""
    random = np.random.default_rng(1)
    model.set_parameters(
        {name: p + random.normal(0, 0.1, p.shape) for name, p in model.parameters.items()}
    )
    return model


def session_of(model, tmp_path, **options):
    gpunet.export_onnx(model, path := tmp_path / "model.onnx", **options)
    onnx.checker.check_model(path, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, settings)


def assert_agrees(session, x, expected):
    for count in (1, len(x)):
        answer = session.run(None, {"input": x[:count].astype(np.float32)})[0]
        np.testing.assert_allclose(answer, expected[:count], rtol=0, atol=1e-5)


def test_the_cases_hold_every_built_in_layer():
    used = [*HEADS.values(), *(layer for _, layers in LAYERS.values() for layer in layers)]
    assert set(map(type, used)) == set(BUILT_IN)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("case", LAYERS)
def test_every_layer_agrees(case, head, tmp_path):
    shape, layers = LAYERS[case]
    x = np.random.default_rng(0).uniform(0, 255, (24, *shape)).astype(np.float32)
    model = gpunet.Model(Network(shape, [*layers, HEADS[head]]))
    model.fit(x, np.arange(24) % 4, epochs=1, distort=0)
    session = session_of(shaken(model), tmp_path)
    assert_agrees(session, x, model.probabilities(x))
    outputs = session.run(["outputs"], {"input": x})[0]
    np.testing.assert_allclose(outputs, model.outputs(x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("network", "settings"),
    [
        ("lenet5", {}),
        ("lenet5", {"loss": "distance"}),
        ("lenet5-modern", {}),
        ("local", {}),
        ("mlp-30", {}),
    ],
)
def test_the_named_networks_take_pictures_in_their_own_units(network, settings, tmp_path):
    digits = gpunet.data.load_test("sample")
    model = gpunet.Model(networks.named(network))
    model.fit(digits.inputs[:1000], digits.labels[:1000], epochs=1, batch_size=16, **settings)
    session, x = session_of(model, tmp_path), digits.inputs[-300:, None]
    assert session.get_inputs()[0].shape == ["N", 1, 28, 28]
    assert session.get_outputs()[0].name == "probabilities"
    assert_agrees(session, x, model.probabilities(x))


@pytest.mark.parametrize("side", [9, 28])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 16), (-1, 1), (60_000.3, 60_003)])
def test_any_range_of_pixels_gets_its_margin(low, high, side, tmp_path):
    x = np.random.default_rng(0).uniform(low, high, (16, 3, side, side)).astype(np.float32)
    model = gpunet.Model(networks.named("lenet5-modern", x.shape[1:], 2))
    model.fit(x, np.arange(16) % 2, epochs=1, input_range=(low, high))
    assert_agrees(session_of(model, tmp_path), x, model.probabilities(x))


def test_features_far_from_zero_keep_their_digits_and_text_classes_are_carried(tmp_path):
    x = (np.random.default_rng(0).normal(size=(60, 3)) * (1e-4, 1, 1e4) + (0, 1e6, 5)).astype("f4")
    model = gpunet.Model(networks.mlp(3, (8,), 3))
    model.fit(x, np.array(["=1+1", "é, ü", 'a"b'] * 20), epochs=2)
    session = session_of(model, tmp_path)
    assert_agrees(session, x, model.probabilities(x))
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == ["=1+1", 'a"b', "é, ü"]


@pytest.mark.parametrize("scaling", ["features", "none"])
@pytest.mark.parametrize("outputs", [1, 2])
def test_regression_answers_in_the_targets_own_units(outputs, scaling, tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    model = gpunet.Model(networks.mlp(3, (8,), outputs), scaling=scaling)
    model.fit(x, 3 * x[:, :outputs] + 7, epochs=2)
    assert_agrees(session_of(model, tmp_path), x, model.predict(x).reshape(40, outputs))


def test_an_untrained_model_takes_its_units_from_an_example(tmp_path):
    model, x = gpunet.Model(networks.lenet5()), gpunet.data.load_test("sample").inputs[:4, None]
    with pytest.raises(SettingError, match="not been trained"):
        gpunet.export_onnx(model, tmp_path / "model.onnx")
    assert_agrees(session_of(model, tmp_path, example=x), x, model.probabilities(x))


def test_a_custom_layer_is_refused_by_name(tmp_path):
    class Twice(Custom):
        def forward(self, x):
            return 2 * x

        def backward(self, x, dy):
            return 2 * dy

    with pytest.raises(NetworkError, match="custom layer Twice"):
        gpunet.export_onnx(gpunet.Model(Network(3, [Twice(), Dense(2)])), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = gpunet.Model(networks.mlp(2, (), 2))
    model.fit([[0, 1], [1, 0]], [0, 1], epochs=1)
    model.save("m.safetensors")
    return model


def test_the_command_replaces_only_a_file_that_it_is_given(saved, tmp_path):
    (earlier := tmp_path / "m.onnx").write_text("mine")
    assert CliRunner().invoke(main, ["export", "m.safetensors"]).stdout == "Saved m-2.onnx\n"
    assert earlier.read_text() == "mine"
    assert CliRunner().invoke(main, ["export", "m.safetensors", "m.onnx"]).exit_code == 0
    assert earlier.read_bytes() == (tmp_path / "m-2.onnx").read_bytes()


def test_a_model_is_never_written_over(saved, tmp_path):
    saved.save("odd.onnx")
    before = (tmp_path / "odd.onnx").read_bytes()
    for names in (["m.safetensors"] * 2, ["odd.onnx"] * 2, ["odd.onnx", "m.safetensors"]):
        result = CliRunner().invoke(main, ["export", *names])
        assert result.exit_code == 1 and result.stderr.startswith("Error: Cannot write")
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {before}
    with pytest.raises(WriteError, match="no folder"):
        gpunet.export_onnx(saved, "nowhere/m.onnx")


@pytest.mark.parametrize(
    ("arguments", "library", "module", "extra"),
    [
        ("export m.safetensors", "onnx", "io.onnx_export", "onnx"),
        ("plot m.safetensors", "matplotlib", "plots", "plot"),
        ("sweep --network linear --scheduler 127.0.0.1:1", "distributed", "sweeps.cluster", "dask"),
    ],
)
def test_a_missing_extra_is_one_line_with_its_command(
    arguments, library, module, extra, saved, monkeypatch
):
    package, _, name = f"gpunet.{module}".rpartition(".")
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"gpunet.{module}", raising=False)
    monkeypatch.delitem(vars(__import__(package, fromlist=["_"])), name, raising=False)
    result = CliRunner().invoke(main, arguments.split())
    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1].endswith(f'not installed. Run: pip install ".[{extra}]"')


@pytest.mark.parametrize("network", ["lenet5", "lenet5-modern", "mlp-30"])
def test_opencvs_plain_forward_gives_the_probabilities(network, tmp_path):
    x = gpunet.data.load_test("sample").inputs[:4, None]
    model = shaken(gpunet.Model(networks.named(network)))
    gpunet.export_onnx(model, tmp_path / "model.onnx", example=x)
    net = cv2.dnn.readNetFromONNX(str(tmp_path / "model.onnx"))
    net.setInput(x.astype(np.float32))
    np.testing.assert_allclose(net.forward(), model.probabilities(x), rtol=0, atol=1e-5)
