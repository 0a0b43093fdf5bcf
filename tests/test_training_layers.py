"""Dropout and batch normalisation, which do one thing in training and another in inference."""

import numpy as np
import pytest
from reference import distance

import gpunet
from gpunet import Model, Network
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.folding import folded
from gpunet.core.scaling import InputTransform
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Job, Steps
from gpunet.engines.warp import toned, warp
from gpunet.errors import GpunetError, LimitError, SettingError
from gpunet.layers import AvgPool, BatchNorm, Conv, Custom, Dense, Dropout, GlobalAvgPool, MaxPool
from gpunet.losses import CrossEntropy
from gpunet.optimizers import Sgd
from gpunet.training.augmentation import Distortion

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.standard_normal((24, 2, 8, 8), np.float32), RANDOM.integers(0, 3, 24)
ENGINES = pytest.mark.parametrize("engine", ["array", "fused"])


def network(group=None, rate=0.0):
    return Network(
        (2, 8, 8),
        [
            Conv(4, 3, padding="same", name="0"),
            BatchNorm(group=group, activation="leaky_relu", name="1"),
            AvgPool(2),
            Conv(5, 2, activation="tanh", name="4"),
            BatchNorm(group=group, name="6"),
            GlobalAvgPool(),
            Dropout(rate),
            Dense(3, name="9"),
        ],
    )


def pytorch_twin(model):
    nn = pytest.importorskip("torch").nn
    twin = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.LeakyReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(4, 5, 2), nn.Tanh(), nn.BatchNorm2d(5), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(5, 3)),
    )
    for name, values in model.parameters.items():
        twin.state_dict()[name].numpy()[...] = values
    return twin


@ENGINES
def test_steps_running_statistics_and_outputs_are_pytorchs(engine):
    torch = pytest.importorskip("torch")
    model = Model(network(), device="cpu", engine=engine, scaling="none")
    twin, x = pytorch_twin(model), torch.from_numpy(X)
    optimizer = torch.optim.SGD(twin.parameters(), 0.3)
    for _ in range(5):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(x), torch.from_numpy(LABELS)).backward()
        optimizer.step()
    model.fit(X, LABELS, recipe="backprop", loss="cross-entropy", epochs=5, batch_size=24, lr=0.3)
    for name, values in model.parameters.items():
        assert values == pytest.approx(twin.state_dict()[name].numpy(), abs=2e-5), name
    assert model.outputs(X) == pytest.approx(twin.eval()(x).detach().numpy(), abs=2e-5)


@ENGINES
def test_each_group_is_a_batch_of_its_own_whatever_the_micro_batch(engine):
    grouped, whole = (Model(network(n), engine=engine, scaling="none") for n in (10, None))
    parts = [slice(0, 10), slice(10, 20), slice(20, 24)]
    each = [whole.gradients(X[part], LABELS[part])[1] for part in parts]
    wanted = {k: np.average([g[k] for g in each], 0, [10, 10, 4]) for k in each[0]}
    assert distance(grouped.gradients(X, LABELS)[1], wanted) < 2e-5


def test_inference_folds_batch_normalisation_and_leaves_dropout_out():
    kinds = [type(layer) for layer in folded(network(rate=0.5)).layers]
    assert kinds == [Conv, AvgPool, Conv, BatchNorm, GlobalAvgPool, Dense]
    model = Model(network(rate=0.5), scaling="none")
    model.fit(X, LABELS, epochs=3, batch_size=8)
    assert distance(model.outputs(X), model.activations(X)["9"]) < 2e-5
    assert model.outputs(X[:1]) == pytest.approx(model.outputs(X)[:1], abs=1e-5)


def test_a_bias_that_batch_normalisation_undoes_stays_at_zero():
    layers = [Conv(3, 3, name="a"), MaxPool(), BatchNorm(activation="relu", name="b"), BatchNorm()]
    model = Model(Network((2, 8, 8), [*layers, Dense(3)]), scaling="none")
    model.fit(X, LABELS, epochs=2)
    assert not model.parameters["a.bias"].any()
    assert model.parameters["b.bias"].all()


def test_frozen_statistics_are_used_and_stay():
    net, labels = network(), LABELS.astype(np.int32)
    start, engine = net.initial(RANDOM)[None], ArrayEngine(net, CpuBackend())
    transform = InputTransform((2, 8, 8))
    trainer = engine.trainer(Job(transform, CrossEntropy(), Sgd(), 24, frozen_statistics=True))
    trainer.set_data(X.reshape(24, -1), labels)
    trainer.set_state(0, start)
    (loss,) = trainer.run([Steps(np.arange(24, dtype=np.int32), np.ones((1, 1), np.float32))])
    engine.load(start[0])
    y = engine.outputs(transform, X.reshape(24, -1))
    assert loss == pytest.approx((np.log(np.exp(y).sum(1)) - y[np.arange(24), labels]).sum(), 1e-5)
    changed = trainer.state(0)[0] != start[0]
    assert changed[: net.parameters].all()
    assert not changed[net.parameters :].any()


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_its_share_of_the_units_each_on_its_own(rate):
    model = Model(
        Network(300, [Dropout(rate, name="a"), Dense(300), Dropout(rate, name="b")]), scaling="none"
    )
    trace = model.backpropagate(np.ones((400, 300), np.float32), np.arange(400) % 300).layers
    assert np.unique(trace["a"].output) == pytest.approx([0, 1 / (1 - rate)])
    a, b = (trace[name].output == 0 for name in "ab")
    assert a.mean() == pytest.approx(rate, abs=0.005)
    for both in (a & b, a[1:] & a[:-1], a[:, 1:] & a[:, :-1]):
        assert both.mean() == pytest.approx(rate**2, abs=0.005)


def test_masks_follow_the_seed_and_the_position_on_every_engine():
    def losses(engine, seed):
        model = Model(network(4, 0.5), engine=engine, device="cpu", scaling="none", seed=seed)
        model.set_parameters(Model(network()).parameters)
        history = model.fit(X, LABELS, epochs=3, lr=0, batch_size=24, reshuffle=False)
        return [epoch["loss"] for epoch in history]

    first = losses("array", 0)
    assert len({round(loss, 4) for loss in [*first, *losses("array", 1)]}) == 6
    assert losses("fused", 0) == pytest.approx(first, 1e-5)


def test_an_interrupted_run_resumes_to_the_same_bits_and_its_file_holds_them(tmp_path):
    def stop(progress):
        if progress.done >= 48:
            raise KeyboardInterrupt

    whole, resumed = (Model(network(4, 0.3), scaling="none") for _ in range(2))
    settings = {"epochs": 4, "batch_size": 10, "checkpoint": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        resumed.fit(X, LABELS, progress=stop, **settings)
    resumed.fit(X, LABELS, resume=True, **settings)
    whole.fit(X, LABELS, epochs=4, batch_size=10)
    resumed.save(tmp_path / "model.safetensors")
    opened = gpunet.load(tmp_path / "model.safetensors")
    assert opened.network == whole.network
    assert (opened.state.vector == whole.state.vector).all()


class Doubling(Custom):
    def forward(self, x, training):
        return 2 * x if training else x

    def backward(self, x, dy):
        return 2 * dy


def test_a_users_layer_can_tell_training_from_inference():
    model, x = Model(Network(2, [Doubling(name="own"), Dense(2)]), scaling="none"), X[:, 0, 0, :2]
    assert (model.activations(x)["own"] == x).all()
    assert (model.backpropagate(x, LABELS % 2).layers["own"].output == 2 * x).all()


@pytest.mark.parametrize("layer", [BatchNorm(), BatchNorm(group=2), Dropout(0.4), GlobalAvgPool()])
def test_the_gradient_check_takes_them(layer):
    assert max(gpunet.check_gradients(layer, (3, 4, 5)).values()) < 1e-5


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Dropout(1), "rate"),
        (lambda: Dropout(p=0.5), "Use rate="),
        (lambda: Dropout(activation="relu"), "no activation"),
        (lambda: BatchNorm(group=1), "at least 2"),
        (lambda: BatchNorm(num_features=8), "from its input"),
        (lambda: Network(5, [GlobalAvgPool()]), "window needs"),
    ],
)
def test_wrong_settings_are_explained(build, cause):
    with pytest.raises(GpunetError, match=cause):
        build()


def test_a_batch_too_large_to_normalise_is_refused():
    large = Network((1, 1000, 1000), [Conv(8, 1), BatchNorm(), MaxPool(1000)])
    with pytest.raises(LimitError, match="smaller samples"):
        large.whole_groups(1, 1024)


def test_a_flip_mirrors_half_and_a_tone_turns_about_mid_grey():
    still = dict.fromkeys(("shift", "scale", "squeeze", "shear"), 0)
    distortion = Distortion(**still, contrast=0.5, flip=True)
    uniform = RANDOM.random((24, distortion.draws))
    warps = distortion.warps(uniform, 1.0, (2, 8, 8))
    (got,) = CpuBackend().evaluate(
        lambda x, warps: [toned(warp(x, warps, (2, 8, 8)), warps)], X.reshape(24, -1), warps
    )
    mirrored = np.where(uniform[:, -1, None, None, None] > 0.5, X[..., ::-1], X)
    gain = 1 + (uniform[:, -3, None, None, None] - 0.5)
    assert got.transpose(3, 0, 1, 2) == pytest.approx(0.5375 + gain * (mirrored - 0.5375), abs=1e-5)


def normalised_rows():
    return Model(Network(3, [BatchNorm(name="N"), Dense(3)]), engine="array", scaling="none")


@pytest.mark.parametrize("settings", [{"batch_size": 1}, {"recipe": "backprop"}])
def test_features_cannot_be_normalised_one_sample_at_a_time(settings):
    model, rows = normalised_rows(), X[:, 0, 0, :3]
    with pytest.raises(SettingError, match="N cannot normalise a batch of one"):
        model.fit(rows, LABELS, **settings)
    assert model.backpropagate(rows, LABELS, recipe="backprop").gradients["N.weight"].any()
    model.fit(rows, LABELS, epochs=1)
    model.fit(rows, LABELS, recipe="fine-tune", epochs=1, batch_size=1, rehearsal=0)


def test_a_last_batch_of_one_row_leaves_the_running_statistics():
    model = normalised_rows()
    model.fit(np.full((9, 3), 5.0), LABELS[:9], epochs=1, batch_size=8)
    assert model.parameters["N.running_mean"] == pytest.approx([0.1 * 5] * 3)


def test_a_scan_slides_through_normalisation_and_dropout():
    layers = [Conv(3, 3), BatchNorm(activation="relu"), Dropout(), MaxPool(2), Dense(3)]
    model = Model(Network((2, 8, 8), layers), engine="array")
    model.fit(X, LABELS, epochs=2, distort=0)
    wide = np.concatenate(X[:2], 2)
    windows = np.stack([wide[:, :, left : left + 8] for left in range(0, 9, 2)])
    assert distance(model.scan(wide[None])[0], model.outputs(windows)) < 1e-5
