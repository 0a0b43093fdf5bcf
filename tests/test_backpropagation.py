"""`Model.backpropagate`, against the textbook's formulas and against the step that `fit` takes."""

import numpy as np
import pytest
from examples import bars, blobs, digits

from gpunet import Model, Network, networks
from gpunet.layers import Conv, Dense, MaxPool
from gpunet.optimizers import Sgd

XOR = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
POOLED = Network((1, 8, 8), [Conv(2, 3, activation="relu"), MaxPool(2), Dense(3)])
CASES = {
    "xor": lambda: (networks.three_layer(2, 4, 1), XOR, {"recipe": "backprop"}),
    "features in odd units": lambda: (networks.mlp(4, (5,), 3), blobs(12), {}),
    "prices": lambda: (networks.mlp(2, (3,), 1), ([[1, 7], [2, 3], [9, 4]], [900, 1500, 700]), {}),
    "one-hot values": lambda: (
        networks.linear(2, 2),
        (XOR[0], np.eye(2)[[0, 1, 1, 1]]),
        {"loss": "mse"},
    ),
    "max pooling": lambda: (POOLED, bars(6), {}),
    "lenet5": lambda: (networks.lenet5(), (digits().test.inputs[:5], digits().test.labels[:5]), {}),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_gradients_are_those_of_the_first_step_of_fit_and_of_a_later_one(case):
    network, batch, options = case()
    model, plain = Model(network), {"optimizer": Sgd(), "schedule": "constant", "distort": 0}
    for _ in range(2):
        state, before = model.state, model.parameters
        step = model.backpropagate(*batch, **options)
        assert model.state is state
        (epoch,) = model.fit(*batch, epochs=1, batch_size=99, lr=0.125, **plain, **options)
        assert step.loss == pytest.approx(epoch["loss"])
        for name, gradient in step.gradients.items():
            assert gradient.any()
            np.testing.assert_allclose(
                model.parameters[name], before[name] - 0.125 * gradient, rtol=0, atol=1e-6
            )


def test_every_value_follows_from_the_textbooks_formulas():
    model = Model(networks.three_layer(2, 4, 1))
    step, w = model.backpropagate(*XOR, recipe="backprop"), model.parameters
    x, t = 2.0 * np.array(XOR[0]) - 1, np.array(XOR[1])[:, None]  # mean 0 and variance 1
    a1 = x @ w["H1.weight"].T + w["H1.bias"]
    y1 = 1 / (1 + np.exp(-a1))
    a2 = y1 @ w["OUTPUT.weight"].T + w["OUTPUT.bias"]
    y2 = 1 / (1 + np.exp(-a2))
    delta2 = (y2 - t) * y2 * (1 - y2) / 4
    delta1 = delta2 @ w["OUTPUT.weight"] * y1 * (1 - y1)
    assert (step.inputs == x).all() and (step.targets == t).all()
    np.testing.assert_allclose(step.layers["H1"], (a1, y1, delta1), atol=1e-6)
    np.testing.assert_allclose(step.layers["OUTPUT"], (a2, y2, delta2), atol=1e-6)
    np.testing.assert_allclose(step.gradients["H1.weight"], delta1.T @ x, atol=1e-6)


def test_the_inputs_are_scaled_and_padded_and_a_batch_may_hold_one_class():
    pictures, model = digits().test.inputs[:2], Model(networks.lenet5())
    step = model.backpropagate(pictures, [7, 7])
    padded = np.pad(pictures.reshape(2, 1, 28, 28), [(0, 0), (0, 0), (2, 2), (2, 2)])
    np.testing.assert_allclose(step.inputs, padded / 255 * 1.275 - 0.1, atol=1e-6)
    for name, output in model.activations(pictures).items():
        assert step.layers[name].delta.shape == output.shape
        np.testing.assert_allclose(step.layers[name].output, output, rtol=1e-5, atol=1e-5)


def test_a_gpu_gives_cupy_arrays_with_the_cpus_values(gpu):
    pictures, labels = bars(3)
    ours = Model(POOLED, device="cuda", engine="array").backpropagate(gpu.asarray(pictures), labels)
    wanted = Model(POOLED, device="cpu").backpropagate(pictures, labels)
    for name, trace in ours.layers.items():
        np.testing.assert_allclose([part.get() for part in trace], wanted.layers[name], atol=1e-5)
