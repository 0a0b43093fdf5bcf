"""Holds an engine against the NumPy path."""

import math

import numpy as np
import pytest
from hypothesis import assume, currently_in_test_context

from gpunet import Network
from gpunet.backend.base import to_host
from gpunet.backend.geometry import volume
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.scaling import InputTransform
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Job, Steps
from gpunet.layers import Conv, Custom, Dense, Local, MaxPool, Rbf, Subsample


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


def assert_close(network, actual, expected, rounding=0.0):
    """Each named part of two flat vectors, so that a large layer cannot hide a small one."""
    slack = 1e-6 * np.linalg.norm(expected) + 1e-7
    for name, part in network.views(expected).items():
        error = np.linalg.norm(network.views(actual)[name] - part)
        assert error <= 1e-4 * np.linalg.norm(part) + slack + rounding * part.size**0.5, name


def check_passes(engine, case, methods=("gradients", "curvature")):
    network, transform = case.network, InputTransform(volume(case.network.input_shape), 0.8, -0.1)
    pair = engine, ArrayEngine(network, CpuBackend())
    for each in pair:
        each.load(case.vector)
    if isinstance(engine, ArrayEngine):
        layers = [map(to_host, each.activations(transform, case.rows)) for each in pair]
    else:
        layers = [[each.outputs(transform, case.rows)] for each in pair]
    for actual, expected in zip(*layers, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * (1 + abs(expected).max()))
    for method in methods:
        actual, expected = (
            getattr(each, method)(transform, case.loss, case.rows, case.targets) for each in pair
        )
        if method == "gradients":
            assert actual[0] == pytest.approx(expected[0], rel=1e-5, abs=1e-6)
            actual, expected = actual[1], expected[1]
        assert_close(network, actual, expected)


def check_steps(engine, case, optimizer, batch_size, distortion=None, count=11, stored=np.float32):
    """By default eleven samples, which no batch size but 1 divides."""
    network, random = case.network, np.random.default_rng(case.seed)
    transform, numbers = (
        InputTransform(volume(network.input_shape), *(1 / 64, -1.0) * (stored == np.uint8)),
        np.arange(math.ceil(count / batch_size)),
    )
    steps = Steps(
        random.integers(0, case.samples, count, np.int32),
        optimizer.coefficients(np.full(len(numbers), 1e-3), numbers).astype(np.float32),
        distortion
        and distortion.warps(random.random((count, distortion.draws)), 0.8, transform.shape),
    )
    job = Job(transform, case.loss, optimizer, batch_size, distortion.terms if distortion else 0)
    rows = case.rows if stored == np.float32 else (64 * case.rows + 64).clip(0, 255).astype(stored)
    slots = random.uniform(0.1, 1, (optimizer.slots, network.size))
    start, results = np.vstack([case.vector, slots]).astype(np.float32), []
    for each in engine, ArrayEngine(network, CpuBackend()):
        trainer = each.trainer(job)
        trainer.set_data(rows, case.targets)
        trainer.set_state(0, start)
        results.append((trainer.run([steps]), trainer.state(0) - start))
    (loss, change), (expected_loss, expected_change) = results
    assert loss == pytest.approx(expected_loss, rel=1e-4, abs=1e-5)
    if currently_in_test_context():  # all units of a random network may be dead
        assume(np.any(expected_change))
    assert np.any(expected_change)
    for actual, expected in zip(change, expected_change, strict=True):
        assert_close(network, actual, expected, rounding=3e-7)
