"""The array engine computes on CuPy what it computes on NumPy."""

import math

import numpy as np
import pytest
import strategies
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunet import Distortion, Network, networks
from gpunet.backend.base import Plan, to_host
from gpunet.backend.cupy.gpu import GpuBackend
from gpunet.backend.geometry import volume
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.scaling import InputTransform
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Job, Steps
from gpunet.engines.self_check import Trial
from gpunet.layers import Conv, Custom, Dense, Local, MaxPool, Rbf, Subsample
from gpunet.losses import CrossEntropy, Map
from gpunet.optimizers import Adam, LevenbergMarquardt

pytestmark = pytest.mark.usefixtures("gpu")


class Gate(Custom):
    """y = x * tanh(gain * x)"""

    def parameter_shapes(self, shape):
        return {"gain": shape}

    def forward(self, x, gain):
        return x * np.tanh(gain * x)

    def backward(self, x, dy, gain):
        t = np.tanh(gain * x)
        inner = dy * x * (1 - t * t)
        return dy * t + inner * gain, {"gain": (inner * x).sum(0)}


EVERY_KIND = Network(
    (2, 13, 12),
    [
        Conv(3, 3, padding="same", activation="relu"),
        MaxPool(2),
        Conv(3, 2, table=[[0, 2], [1], [0, 1, 2]], activation="scaled_tanh"),
        Local(2, 2, padding=1, table=[[0], [1, 2]], activation="sigmoid"),
        Subsample(2),
        Local(2, 2),
        Dense(6),
        Rbf(4, "random", trainable=True),
    ],
)
CUSTOM = Network((2, 5, 6), [Conv(2, 3), Gate(), Dense(3)])


def engines(network, tile=None):
    """On the GPU, with room for `tile` samples at a time, and on the CPU."""
    device = GpuBackend()
    device.tile_units = tile * network.units if tile else device.tile_units
    return ArrayEngine(network, device), ArrayEngine(network, CpuBackend(threads=1))


def assert_close(network, actual, expected, rounding=0.0):
    """Each named part of two flat vectors, so that a large layer cannot hide a small one."""
    slack = 1e-6 * np.linalg.norm(expected) + 1e-7
    for name, part in network.views(expected).items():
        error = np.linalg.norm(network.views(actual)[name] - part)
        assert error <= 1e-4 * np.linalg.norm(part) + slack + rounding * part.size**0.5, name


def check_passes(case, tile=None, methods=("gradients", "curvature")):
    network, transform = case.network, InputTransform(volume(case.network.input_shape), 0.8, -0.1)
    pair = engines(network, tile)
    for engine in pair:
        engine.load(case.vector)
    layers = (map(to_host, engine.activations(transform, case.rows)) for engine in pair)
    for actual, expected in zip(*layers, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * (1 + abs(expected).max()))
    for method in methods:
        actual, expected = (
            getattr(engine, method)(transform, case.loss, case.rows, case.targets)
            for engine in pair
        )
        if method == "gradients":
            assert actual[0] == pytest.approx(expected[0], rel=1e-5, abs=1e-6)
            actual, expected = actual[1], expected[1]
        assert_close(network, actual, expected)


def check_steps(case, optimizer, batch_size, distortion=None, tile=None):
    """Eleven samples, which no batch size but 1 divides."""
    network, random = case.network, np.random.default_rng(case.seed)
    transform, numbers = (
        InputTransform(volume(network.input_shape)),
        np.arange(math.ceil(11 / batch_size)),
    )
    steps = Steps(
        random.integers(0, case.samples, 11, np.int32),
        optimizer.coefficients(np.full(len(numbers), 1e-3), numbers).astype(np.float32),
        distortion
        and distortion.warps(random.random((11, distortion.draws)), 0.8, transform.shape),
    )
    job = Job(transform, case.loss, optimizer, batch_size, distortion.terms if distortion else 0)
    slots = random.uniform(0.1, 1, (optimizer.slots, network.size))
    start, results = np.vstack([case.vector, slots]).astype(np.float32), []
    for engine in engines(network, tile):
        trainer = engine.trainer(job)
        trainer.set_data(case.rows, case.targets)
        trainer.set_state(0, start)
        results.append((trainer.run([steps]), trainer.state(0) - start))
    (loss, change), (expected_loss, expected_change) = results
    assert loss == pytest.approx(expected_loss, rel=1e-4, abs=1e-5)
    assert np.any(expected_change)
    for actual, expected in zip(change, expected_change, strict=True):
        assert_close(network, actual, expected, rounding=3e-7)


cases = strategies.cases(samples=st.sampled_from([1, 3, 4, 7]))
tiles = st.sampled_from([None, 2, 4])


@settings(max_examples=20)
@given(cases, tiles)
def test_outputs_gradients_and_curvature_of_random_networks(case, tile):
    check_passes(case, tile)


@settings(max_examples=15)
@given(
    cases,
    strategies.optimizers | st.just(LevenbergMarquardt()),
    st.sampled_from([1, 3, 4, 8]),
    st.sampled_from([None, Distortion(), Distortion(rotate=0.3, elastic=0.1, grid=3)]),
    tiles,
)
def test_optimizer_steps_of_random_networks(case, optimizer, batch_size, distortion, tile):
    pictures = len(case.network.input_shape) == 3
    check_steps(case, optimizer, batch_size, distortion if pictures else None, tile)


@pytest.mark.parametrize(
    ("samples", "distortion"), [(3, Distortion()), (4, Distortion(elastic=0.1))]
)
def test_every_kind_of_layer_in_one_network(samples, distortion):
    case = strategies.Case(EVERY_KIND, Map(0.1), samples, False, 0)
    check_passes(case)
    check_steps(case, Adam(decay=0.1), samples, distortion)


def test_a_users_layer_written_with_numpy_functions():
    case = strategies.Case(CUSTOM, CrossEntropy(), 5, False, 0)
    check_passes(case, methods=["gradients"])
    check_steps(case, Adam(), 4)


def test_built_in_layers_leave_no_element_wise_work_to_cupy(monkeypatch):
    monkeypatch.delattr(Plan, "apply")
    monkeypatch.delattr(Plan, "copy")
    case = strategies.Case(EVERY_KIND, Map(0.1), 4, False, 0)
    engine, transform = engines(EVERY_KIND)[0], InputTransform(EVERY_KIND.input_shape)
    engine.load(case.vector)
    assert engine.gradients(transform, case.loss, case.rows, case.targets)[1].any()


def test_a_second_curvature_replays_the_first_plan_on_new_weights_and_data(monkeypatch):
    first, second = (strategies.Case(EVERY_KIND, Map(0.1), 7, False, seed) for seed in (0, 1))

    def curvature(engine, case):
        engine.load(case.vector)
        return engine.curvature(
            InputTransform(EVERY_KIND.input_shape), case.loss, case.rows, case.targets
        )

    used, fresh = engines(EVERY_KIND, tile=4), engines(EVERY_KIND, tile=4)
    expected = [curvature(engine, second) for engine in fresh]
    earlier = [curvature(engine, first) for engine in used]
    monkeypatch.delattr(Plan, "record")
    for engine, before, wanted in zip(used, earlier, expected, strict=True):
        assert np.array_equal(curvature(engine, second), wanted)
        assert not np.array_equal(before, wanted)


def test_a_step_of_lenet5_only_launches(emulated):
    trial = Trial(networks.lenet5())
    trainer = trial.trainer(ArrayEngine(trial.network, GpuBackend()), 1)

    def cost(steps):
        emulated.reset()
        trainer.run([trial.steps(steps, 1, 1e-3)])
        return np.array([emulated.transfers, emulated.synchronisations, emulated.launches])

    cost(1)
    transfers, synchronisations, launches = cost(2) - cost(1)
    assert transfers == synchronisations == 0
    assert launches <= 100
