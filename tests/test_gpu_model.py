"""Models on the GPU, as a user meets them."""

import functools
import json
import subprocess

import numpy as np
import pytest

import gpunet
from gpunet import Model, Network
from gpunet.backend.cupy.gpu import GpuBackend
from gpunet.errors import SettingError
from gpunet.layers import AvgPool, BatchNorm, Conv, Dense, Dropout, GlobalAvgPool, Rbf, Subsample

pytestmark = pytest.mark.usefixtures("gpu")
both_engines = pytest.mark.parametrize("engine", ["array", "fused"])

TANH = "scaled_tanh"
SMALL = Network(
    (1, 10, 10),
    [
        Conv(2, 3, activation=TANH),
        Subsample(2, activation=TANH),
        Conv(3, 3, table=[[0], [1], [0, 1]], activation=TANH),
        Dense(8, activation=TANH),
        Rbf(10, "random"),
    ],
)
SHORT = {"epochs": 2, "batch_size": 8, "distort": 0.5}


@functools.cache
def digits():
    return gpunet.data.load("sample")


def small_digits(count=42):
    train = digits().train
    return train.inputs[:count, 4:24:2, 4:24:2], train.labels[:count]


def trained(device, engine="auto", seed=0, **settings):
    model = Model(SMALL, device=device, engine=engine, seed=seed)
    model.fit(*small_digits(), **SHORT | settings)
    return model


def distance(model, other):
    """Between two models' weights, as a share of how far training has moved the second."""
    start = Model(other.network, device="cpu", seed=other.seed).state.vector
    ours, theirs = model.state.vector, other.state.vector
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - start)


@both_engines
def test_cupy_in_gives_cupy_out_and_numpy_gives_numpy(gpu, engine):
    reference, (images, labels) = trained("cpu"), small_digits(6)
    model, wide = Model(reference.state, device="gpu", engine=engine), np.tile(images, 2)

    def answers(model, xp):
        x, y = xp.asarray(images), xp.asarray(labels)
        for predictor in (model, gpunet.Ensemble([model, model])):
            yield from (predictor.predict(x), predictor.probabilities(x), *predictor.classify(x))
        yield from (model.outputs(x), model.outputs(x[0]), model.scan(xp.asarray(wide)))
        yield from model.activations(x).values()
        yield from model.gradients(x, y)[1].values()

    expected = list(answers(reference, np))
    for each, xp in ((model, gpu), (model, np), (reference, gpu)):
        for actual, wanted in zip(answers(each, xp), expected, strict=True):
            assert isinstance(actual, xp.ndarray)
            np.testing.assert_allclose(gpu.asnumpy(actual), wanted, rtol=1e-4, atol=1e-5)
    scores = model.evaluate(gpu.asarray(images), gpu.asarray(labels))
    assert scores["confusion"] == reference.evaluate(images, labels)["confusion"]
    model.set_parameters({name: gpu.asarray(2 * w) for name, w in reference.parameters.items()})
    assert np.array_equal(model.state.vector, 2 * reference.state.vector)


@pytest.mark.parametrize(
    ("device", "spelling"),
    [("gpu", np.uint8), ("gpu", np.float64), ("gpu", np.int64), ("cpu", np.uint8)],
)
def test_fitting_cupy_pictures_gives_the_weights_that_numpy_pictures_give(gpu, device, spelling):
    images, labels = small_digits(16)
    models = [Model(SMALL, device=device, engine="array") for _ in range(2)]
    for model, xp in zip(models, (np, gpu), strict=True):
        data = xp.asarray(images.astype(spelling)), xp.asarray(labels)
        model.fit(*data, held_out=data, **SHORT)
    assert np.array_equal(models[0].state.vector, models[1].state.vector)
    assert models[0].history == models[1].history


@both_engines
def test_parameters_are_uploaded_again_only_once_they_change(emulated, engine):
    model, images = Model(SMALL, device="gpu", engine=engine), small_digits(4)[0]
    first, before = model.outputs(images), emulated.transfers
    assert np.array_equal(model.outputs(images), first)
    assert emulated.transfers - before == 2  # the pictures and the outputs
    model.set_parameters({name: 2 * w for name, w in model.parameters.items()})
    expected = Model(model.state, device="cpu").outputs(images)
    np.testing.assert_allclose(model.outputs(images), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("middle", "training", "inference"),
    [
        ([Dropout(0.3)], "fused", "fused"),
        ([BatchNorm(group=4, activation="relu"), Dropout(0.3)], "array", "fused"),
        ([AvgPool(2, activation="tanh"), BatchNorm(group=4)], "array", "array"),
    ],
    ids=["dropout", "folded", "not foldable"],
)
def test_only_batch_normalisation_needs_the_array_engine(emulated, middle, training, inference):
    network = Network((1, 10, 10), [Conv(3, 3), *middle, GlobalAvgPool(), Dense(10)])
    model, reference = (Model(network, device=device) for device in ("gpu", "cpu"))
    (images, labels), kernels = small_digits(20), emulated.kernels
    model.outputs(images)  # which checks the engine
    for each in (reference, model):
        kernels.clear()
        each.fit(images, labels, **SHORT)
    assert ("differentiate" in kernels) == (training == "fused")
    assert distance(model, reference) < 1e-3
    kernels.clear()
    np.testing.assert_allclose(model.outputs(images), reference.outputs(images), atol=1e-4)
    assert (kernels == {"infer": 1}) == (inference == "fused")
    if inference == "array":
        with pytest.raises(SettingError, match="once it is folded"):
            Model(network, device="gpu", engine="fused").outputs(images)


def test_regression_on_cupy_features(gpu):
    features = np.random.default_rng(0).normal(5, 2, (24, 3))
    answers = []
    for device, xp in (("gpu", gpu), ("cpu", np)):
        model = Model(gpunet.networks.mlp(3, (4,), 1), device=device, engine="array")
        model.fit(xp.asarray(features), xp.asarray(features.sum(1)), epochs=2)
        answers.append(model.predict(xp.asarray(features)))
    np.testing.assert_allclose(answers[0].get(), answers[1], rtol=1e-4)


@both_engines
def test_one_seed_gives_one_file_even_when_the_data_is_streamed(engine, monkeypatch, tmp_path):
    def content(seed=0):
        trained("gpu", engine, seed).save(tmp_path / "model")
        return (tmp_path / "model").read_bytes()

    first = content()
    assert content() == first != content(seed=1)
    uploads, put = [], GpuBackend.put
    monkeypatch.setattr(GpuBackend, "put", lambda self, a: uploads.append(a.shape) or put(self, a))
    monkeypatch.setattr(GpuBackend, "free_bytes", lambda self: 1000)
    monkeypatch.setattr("gpunet.training.loop._CHUNK_BYTES", 5000)
    trained_in_parts = trained("gpu", engine).state.vector
    assert (42, 100) not in uploads and (16, 100) in uploads
    (tmp_path / "model").write_bytes(first)
    assert np.array_equal(trained_in_parts, gpunet.load(tmp_path / "model").state.vector)


@both_engines
@pytest.mark.parametrize(
    "settings", [{}, {"recipe": "paper", "batch_size": 1, "distort": 0}], ids=["fast", "paper"]
)
def test_a_short_run_ends_within_a_thousandth_of_the_cpus(engine, settings):
    model, reference = trained("gpu", engine, **settings), trained("cpu", **settings)
    assert distance(model, reference) < 1e-3
    losses = ([epoch["loss"] for epoch in each.history] for each in (model, reference))
    assert next(losses) == pytest.approx(next(losses), rel=1e-4)


@both_engines
def test_a_checkpoint_from_the_gpu_resumes_on_the_cpu(engine, tmp_path):
    def interrupt(progress):
        if progress.finished:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained("gpu", engine, checkpoint=tmp_path / "run", progress=interrupt)
    seen = []
    resumed = trained("cpu", checkpoint=tmp_path / "run", resume=True, progress=seen.append)
    assert seen[0].done == 42
    assert distance(resumed, trained("cpu")) < 1e-3


@both_engines
def test_divergence_stops_the_run(engine):
    model = Model(gpunet.networks.mlp(100, (4,), activation="relu"), device="gpu", engine=engine)
    with pytest.raises(gpunet.errors.DivergenceError):
        model.fit(*small_digits(), optimizer="sgd", lr=1e30, epochs=2)


def test_the_train_command_teaches_lenet5_on_the_gpu_as_on_the_cpu(gpu_command, tmp_path):
    train, test = digits().train, digits().test
    halves = {"x_train": train.inputs[:320], "y_train": train.labels[:320]}
    np.savez(tmp_path / "few.npz", **halves, x_test=test.inputs[:100], y_test=test.labels[:100])

    def run(device):
        words = f"train --data few.npz --device {device} --epochs 3 --batch-size 16 --json"
        command = [*gpu_command, *words.split(), "--out", device]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert f"Device: {device}" in done.stderr
        return json.loads(done.stdout), gpunet.load(tmp_path / device, device="cpu")

    (result, model), (expected, reference) = run("gpu"), run("cpu")
    assert (result["device"], result["engine"]) == ("gpu:0", "fused")
    assert result["test_error"] < 0.35
    assert result["test_error"] == pytest.approx(expected["test_error"], abs=0.011)
    assert distance(model, reference) < 1e-3
