"""The fused engine computes what the array engine computes with NumPy."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from gpunet import networks
from gpunet.backend.cupy.gpu import GpuBackend
from gpunet.backend.geometry import volume
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Job, Steps
from gpunet.engines.fused import FusedEngine, fit
from gpunet.engines.fused.overlap import Overlap
from gpunet.errors import NetworkError
from gpunet.layers import (
    AvgPool,
    Conv,
    Dense,
    Dropout,
    GlobalAvgPool,
    Local,
    MaxPool,
    Rbf,
    Subsample,
)
from gpunet.losses import CrossEntropy, Distance, Loss, Map, SquaredError
from gpunet.optimizers import Adam, LevenbergMarquardt, Optimizer, Sgd
from gpunet.training.augmentation import Distortion

TOLERANCE = 1e-4
"""Relative to the norm of each named parameter's gradient or change."""
SAMPLES = 12
TANH = "scaled_tanh"
# Adam divides by the gradient's size, so a small epsilon would magnify rounding near zero.
ADAM = Adam(epsilon=1e-2, decay=0.5)


@dataclass(frozen=True)
class Case:
    """All that a set of kernels is compiled for."""

    network: Network
    loss: Loss
    optimizer: Optimizer
    stored_shape: tuple | None = None
    dtype: type = np.float32
    classes: bool = True
    distortion: Distortion | None = None

    @property
    def transform(self):
        scale = 1.275 / 255 if self.dtype == np.uint8 else 0.8
        return InputTransform(self.stored_shape or volume(self.network.input_shape), scale, -0.1)

    def job(self, batch_size):
        terms = self.distortion.terms if self.distortion else 0
        return Job(self.transform, self.loss, self.optimizer, batch_size, terms)

    def data(self, random, count=SAMPLES):
        shape, outputs = (count, math.prod(self.transform.shape)), self.network.outputs
        inputs = (
            random.integers(0, 256, shape) if self.dtype == np.uint8 else random.normal(size=shape)
        )
        if self.classes:
            return inputs.astype(self.dtype), random.integers(0, outputs, count, np.int32)
        return inputs.astype(self.dtype), random.random((count, outputs), np.float32)

    def state(self, random):
        """Parameters with no zeros or repeats to hide behind, and slots as in mid-run."""
        size = self.network.size
        parameters = self.network.initial(random) + random.normal(0, 0.03, size)
        slots = random.uniform(0.01, 0.1, (self.optimizer.slots, size))
        return np.vstack([parameters, slots]).astype(np.float32)

    def steps(self, random, count, batch_size):
        steps = np.arange(math.ceil(count / batch_size))
        coefficients = self.optimizer.coefficients(random.uniform(0.01, 0.02, len(steps)), steps)
        warps = None
        if self.distortion:
            uniform = random.random((count, self.distortion.draws))
            warps = self.distortion.warps(uniform, 0.8, self.transform.shape)
        samples = random.integers(0, SAMPLES, count, np.int32)
        keys = random.integers(-(2**31), 2**31, count, np.int32)
        return Steps(samples, coefficients.astype(np.float32), warps, keys)


LENET5 = Case(networks.lenet5(), Map(0.1), ADAM, (1, 28, 28), np.uint8, distortion=Distortion())
CASES = {
    "lenet5": LENET5,
    "strides, ragged pooling, an elastic warp and a tone": Case(
        Network(
            (2, 23, 41),
            [
                Conv(3, (2, 3), padding=(1, 2), activation="relu"),
                MaxPool((3, 2)),
                Conv(3, (3, 4), (2, 3), "same", [[0, 2], [2], [0]], activation="sigmoid"),
                Subsample((1, 3), activation=TANH),
                Dense(37),
            ],
        ),
        CrossEntropy(),
        Sgd(momentum=0.9),
        stored_shape=(2, 20, 38),
        distortion=Distortion(shift=0.2, rotate=0.3, elastic=0.1, grid=3, contrast=0.4),
    ),
    "dropout, averages and a tone": Case(
        Network(
            (2, 12, 15),
            [
                Dropout(0.1),
                Conv(5, 3, activation="leaky_relu"),
                Dropout(0.3),
                AvgPool((3, 2), activation="tanh"),
                Conv(7, 2, activation="tanh"),
                GlobalAvgPool(),
                Dropout(0.0),
                Dense(9, activation="leaky_relu"),
                Dropout(0.5),
                Dense(4),
            ],
        ),
        CrossEntropy(),
        ADAM,
        (2, 10, 13),
        np.uint8,
        distortion=Distortion(brightness=0.3, contrast=0.5, flip=True),
    ),
    "local layers and trained centres": Case(
        Network(
            (2, 7, 6),
            [
                Local(3, (3, 2), (2, 1), "same", activation=TANH),
                Local(2, 3, 1, 1, [[0, 2], [1]], activation="sigmoid"),
                Rbf(5, "random", trainable=True),
            ],
        ),
        Distance(0.05),
        ADAM,
    ),
    "regression on a signal with wide kernels": Case(
        Network((2, 151), [Subsample(2), Conv(2, 26, activation=TANH), Conv(2, 13, 2, 5)]),
        SquaredError(),
        LevenbergMarquardt(),
        classes=False,
    ),
    "pictures into a flat input": Case(
        networks.mlp(60, (7,), 3, activation="relu", output_activation=TANH),
        SquaredError(low=-1.0),
        Sgd(),
        (2, 5, 6),
        np.uint8,
        distortion=Distortion(),
    ),
}
LARGE_TABLE = Case(
    Network((40, 3), [Conv(20, 2, table=[sorted({*range(40)} - {n}) for n in range(20)])]),
    CrossEntropy(),
    Sgd(),
)


def engines(network):
    return FusedEngine(network, GpuBackend()), ArrayEngine(network, CpuBackend(threads=1))


def assert_close(network, actual, expected, rounding=0.0):
    """Each named part of two flat vectors, so that a large layer cannot hide a small one."""
    floor = 1e-2 * np.sqrt(np.mean(np.square(expected))) if len(expected) else 0
    for name, part in network.views(expected).items():
        error = np.linalg.norm(network.views(actual)[name] - part)
        slack = (TOLERANCE * floor + rounding) * math.sqrt(part.size)
        assert error <= TOLERANCE * np.linalg.norm(part) + slack, name


def train(engine, case, batch_size, data, states, *chunks):
    """The models' last states, and their losses in each chunk."""
    trainer = engine.trainer(case.job(batch_size), len(states))
    trainer.set_data(*data)
    for model, state in enumerate(states):
        trainer.set_state(model, state)
    losses = [trainer.run(steps) for steps in chunks]
    return np.array([trainer.state(model) for model in range(len(states))]), np.array(losses)


def check_outputs(case, pair, random, count):
    parameters, (inputs, _) = case.state(random)[0], case.data(random, count)
    for engine in pair:
        engine.load(parameters)
    actual, expected = (engine.outputs(case.transform, inputs) for engine in pair)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual.get() - expected) <= 1e-5 * np.linalg.norm(expected)


def check_gradients(case, pair, random, count):
    parameters, data = case.state(random)[0], case.data(random, count)
    for engine in pair:
        engine.load(parameters)
    (loss, gradient), expected = (
        engine.gradients(case.transform, case.loss, *data) for engine in pair
    )
    assert loss == pytest.approx(expected[0], rel=1e-5, abs=1e-6)
    assert gradient.shape == expected[1].shape
    assert_close(case.network, gradient, expected[1])


def check_steps(case, pair, random, count, batch_size):
    data, start, steps = (
        case.data(random),
        case.state(random),
        case.steps(random, count, batch_size),
    )
    ((actual,), losses), ((expected,), expected_losses) = (
        train(engine, case, batch_size, data, [start], [steps]) for engine in pair
    )
    np.testing.assert_allclose(losses, expected_losses, rtol=TOLERANCE, atol=1e-6)
    for before, ours, theirs in zip(start, actual, expected, strict=True):
        # A small change to a float32 weight is rounded to the weight's last place.
        assert_close(case.network, ours - before, theirs - before, rounding=1e-7)


seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
@settings(max_examples=4)
@given(random=seeds, count=st.integers(1, 21))
def test_outputs_and_gradients_equal_numpys(gpu, case, random, count):
    pair = engines(case.network)
    check_outputs(case, pair, random, count)
    check_gradients(case, pair, random, count)


@each_case
@pytest.mark.parametrize(("count", "batch_size"), [(4, 1), (8, 3), (41, 20)])
@settings(max_examples=2)
@given(random=seeds)
def test_steps_equal_numpys(gpu, case, count, batch_size, random):
    check_steps(case, engines(case.network), random, count, batch_size)


def draw_layer(random, shape):
    def per_axis(least, most):
        return tuple(random.integers(least, most + 1, len(shape) - 1).tolist())

    activation = random.choice([None, TANH, "tanh", "sigmoid", "relu", "leaky_relu"])
    kind = random.choice([Conv, Conv, Conv, Conv, Local, MaxPool, Subsample, AvgPool, Dropout])
    if kind is Dropout:
        return Dropout(random.uniform(0, 0.6))
    if kind in (MaxPool, Subsample, AvgPool):
        return kind(per_axis(1, 3), activation=None if kind is MaxPool else activation)
    maps, table = random.integers(1, 6), None
    if random.random() < 0.5:
        table = [random.permutation(shape[0])[: random.integers(shape[0]) + 1] for _ in range(maps)]
    padding = "same" if random.random() < 0.3 else per_axis(0, 2)
    return kind(maps, per_axis(1, 5), per_axis(1, 3), padding, table, activation=activation)


def draw_case(random):
    """Hypothesis would begin with the smallest shapes, and each draw costs a compilation."""
    shape = (random.integers(1, 4), *random.integers(6, 30, random.choice([1, 2, 2])))
    layers = [draw_layer(random, shape)]
    while len(layers) < 3:
        layers.append(draw_layer(random, Network(shape, layers).output_shape))
    layers += [GlobalAvgPool()] * (random.random() < 0.3)
    units = random.integers(2, 20)
    last, loss = [
        (Dense(units), CrossEntropy()),
        (Rbf(units, "random", trainable=bool(random.integers(2))), Map(0.01)),
    ][random.integers(2)]
    optimizer = random.choice([ADAM, Sgd(), Sgd(momentum=0.9), LevenbergMarquardt()])
    return Case(Network(shape, [*layers, last]), loss, optimizer)


@settings(max_examples=settings().max_examples // 5, phases=[Phase.generate])
@given(random=seeds, batch_size=st.integers(2, 9))
def test_random_architectures_equal_numpy(gpu, random, batch_size):
    try:
        case = draw_case(random)
    except NetworkError:
        assume(False)
    assume(fit(case.network, GpuBackend()).fits)
    pair = engines(case.network)
    check_outputs(case, pair, random, batch_size)
    check_steps(case, pair, random, 2 * batch_size + 1, batch_size)
    check_steps(case, pair, random, 3, 1)


def test_lenet5_runs_in_48_kb_on_few_multiprocessors(emulated):
    emulated.reset(shared_memory=48 * 1024, multiprocessors=3)
    case, random = replace(LENET5, optimizer=LevenbergMarquardt()), np.random.default_rng(0)
    pair = engines(case.network)
    check_outputs(case, pair, random, 8)
    check_steps(case, pair, random, 15, 8)
    check_steps(case, pair, random, 3, 1)


def test_prefetches_and_deferred_updates_that_cross_the_end_of_shared_memory(emulated):
    """The larger of two matrices is partly resident, and has late rows on both sides."""
    layers = [Conv(4, 5, activation=TANH), Conv(2, 5, activation=TANH), Local(1, 3, 2)]
    network = Network((1, 24, 24), [*layers, Dense(150, activation=TANH), Dense(3)])
    emulated.shared_memory = fit(network, GpuBackend()).needed + 30_000
    case, pair = Case(network, CrossEntropy(), ADAM), engines(network)
    layout, random = pair[0].layout, np.random.default_rng(7)
    overlap = Overlap(layout)
    assert overlap.preloaded < layout.resident
    assert (
        layout.size - overlap.deferred_rows * overlap.matrix.pitch < layout.resident < layout.size
    )
    check_outputs(case, pair, random, 3)
    check_steps(case, pair, random, 5, 2)
    check_steps(case, pair, random, 3, 1)


def test_a_table_too_large_for_constant_memory(gpu):
    check_outputs(LARGE_TABLE, engines(LARGE_TABLE.network), np.random.default_rng(0), 2)


def test_more_samples_than_one_launch_takes(emulated):
    emulated.reset(multiprocessors=2)
    case, random = CASES["pictures into a flat input"], np.random.default_rng(1)
    pair = engines(case.network)
    pair[0].samples_per_block = 3
    check_outputs(case, pair, random, 13)
    check_steps(case, pair, random, 7, 1)
    check_gradients(case, pair, random, 1030)
    assert emulated.kernels == {"infer": 3, "descend": 3, "differentiate": 2, "update": 2}


def test_max_pooling_breaks_ties_as_numpy_does(gpu):
    network = Network((1, 4, 4), [Local(1, 1), MaxPool(2)])
    inputs = np.random.default_rng(2).integers(0, 2, (20, 16)).astype(np.float32)
    wanted, gradients = np.full((20, 4), 3, np.float32), []
    for engine in engines(network):
        engine.load(
            network.pack(
                {"Local1.weight": np.ones((4, 4, 1, 1, 1, 1)), "Local1.bias": np.zeros((1, 4, 4))}
            )
        )
        gradients.append(
            engine.gradients(InputTransform((1, 4, 4)), SquaredError(), inputs, wanted)[1]
        )
    assert_close(network, *gradients)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", list(CASES)[:4])
def test_models_side_by_side_end_bit_for_bit_as_alone(gpu, name, batch_size):
    case, random = CASES[name], np.random.default_rng(3)
    engine, data = engines(case.network)[0], case.data(random)
    states = [case.state(random) for _ in range(3)]
    states[1][0, 0] = np.nan
    steps = [case.steps(random, 7, batch_size) for _ in states]
    together, (losses,) = train(engine, case, batch_size, data, states, steps)
    assert not np.isfinite(losses[1])
    for model in (0, 2):
        (alone,), loss = train(engine, case, batch_size, data, [states[model]], [steps[model]])
        assert np.array_equal(together[model], alone) and loss == losses[model]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_cutting_a_run_changes_no_bit(gpu, batch_size):
    case, random = LENET5, np.random.default_rng(4)
    engine, data, states = engines(case.network)[0], case.data(random), [case.state(random)]
    whole, cut = case.steps(random, 8, batch_size), 3 // batch_size
    head = Steps(whole.samples[:3], whole.coefficients[:cut], whole.warps[:3])
    tail = Steps(whole.samples[3:], whole.coefficients[cut:], whole.warps[3:])
    at_once = train(engine, case, batch_size, data, states, [whole])[0]
    assert np.array_equal(at_once, train(engine, case, batch_size, data, states, [head], [tail])[0])


@pytest.mark.parametrize(("batch_size", "steps", "launches"), [(2, 1, 2), (2, 9, 18), (1, 9, 1)])
def test_steps_launch_at_most_twice_and_never_transfer_or_wait(
    emulated, batch_size, steps, launches
):
    case, random = LENET5, np.random.default_rng(5)
    trainer = engines(case.network)[0].trainer(case.job(batch_size), models=2)
    trainer.set_data(*case.data(random))
    emulated.reset()
    trainer.run([case.steps(random, steps * batch_size, batch_size)] * 2)
    # For the whole run: samples, warps and coefficients go up, and the losses come down.
    assert (emulated.launches, emulated.transfers, emulated.synchronisations) == (launches, 4, 1)


@each_case
def test_the_code_that_nvrtc_makes_equals_numpy(emulated, case):
    emulated.interpret = True
    pair, random = engines(case.network), np.random.default_rng(6)
    check_outputs(case, pair, random, 1)
    check_steps(case, pair, random, 2, 2)
    check_steps(case, pair, random, 2, 1)
    assert len(emulated.traces) == 4
