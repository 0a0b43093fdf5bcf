"""A user's own optimizer, loss or layer means the same on every engine."""

from dataclasses import dataclass

import numpy as np
import pytest

import gpunet
from gpunet.backend.tensor import sqrt
from gpunet.errors import SettingError
from gpunet.layers import Custom
from gpunet.losses import SquaredError
from gpunet.optimizers import Optimizer

X, Y = np.array([[1.0], [1.0]]), np.array([[3.0], [3.0]])


@pytest.fixture(params=["cpu fused", "cpu array", "gpu auto"])
def model(request):
    """y = w * x + b, from zero. On X and Y both gradients are w + b - 3."""
    device, engine = request.param.split()
    if device == "gpu":
        request.getfixturevalue("gpu")
    model = gpunet.Model(gpunet.networks.linear(1, 1), device=device, engine=engine, scaling="none")
    model.set_parameters({"OUTPUT.weight": [[0]], "OUTPUT.bias": [0]})
    return model


def weight_after(model, optimizer, steps=1):
    model.fit(X, Y, epochs=steps, batch_size=2, lr=0.1, schedule="constant", optimizer=optimizer)
    return model.parameters["OUTPUT.weight"].item()


@dataclass
class Scaled(Optimizer):
    name, slots = "scaled", 0
    factor: float

    def update(self, w, g, state, c):
        return [w - self.factor * c[0] * g]


def test_an_optimizer_that_is_changed_between_runs_is_followed(model):
    optimizer = Scaled(1.0)
    assert weight_after(model, optimizer) == pytest.approx(0.3)
    optimizer.factor = 2.0
    assert weight_after(model, optimizer) == pytest.approx(0.3 + 0.2 * 2.4)


def test_the_state_may_keep_the_old_weights(model):
    class HeavyBall(Optimizer):
        name, slots = "heavy-ball", 1

        def update(self, w, g, state, c):
            return [w - c[0] * g + 0.5 * (w - state[0]), w]

    assert weight_after(model, HeavyBall(), 2) == pytest.approx(0.3 + 0.24 + 0.15)


def test_an_update_that_mixes_parameters_is_refused(model):
    class Normalised(Scaled):
        def update(self, w, g, state, c):
            return [w - g / sqrt((g * g).sum())]

    with pytest.raises(SettingError, match="each parameter on its own"):
        weight_after(model, Normalised(1.0))


@pytest.mark.parametrize("engine", ["fused", "array"])
def test_two_losses_that_compare_equal_are_told_apart(engine):
    class Weighted(SquaredError):
        def __init__(self, weight):
            object.__setattr__(self, "weight", weight)

        def value_and_gradient(self, y, t):
            return tuple(self.weight * x for x in super().value_and_gradient(y, t))

    model = gpunet.Model(gpunet.networks.linear(1, 1), engine=engine, scaling="none")
    once, twice = (model.gradients(X, Y, loss=Weighted(n))[0] for n in (1.0, 2.0))
    assert twice == pytest.approx(2 * once) and once > 0


@pytest.mark.parametrize("engine", ["fused", "array"])
def test_a_layer_cannot_write_to_its_parameters(engine):
    class Careless(Custom):
        def parameter_shapes(self, shape):
            return {"gain": shape}

        def forward(self, x, gain):
            gain *= 2
            return x

        def backward(self, x, dy, gain):
            return dy, {"gain": 0 * gain}

    with pytest.raises(ValueError, match="read-only"):
        gpunet.Model(gpunet.Network(1, [Careless()]), engine=engine).outputs(X)


@pytest.mark.parametrize("place", ["cpu fused", "cpu array", "gpu array"])
def test_a_loss_may_read_its_outputs_backwards(place, gpu):
    class Mirrored(SquaredError):
        def value_and_gradient(self, y, t):
            losses, dy = super().value_and_gradient(y[::-1], t)
            return losses, dy[::-1]

    (device, engine), wanted = place.split(), np.array([[1.0, 2, 4], [0, 3, 1]])
    model = gpunet.Model(gpunet.networks.linear(1, 3), device=device, engine=engine, scaling="none")
    _, ours = model.gradients(X, wanted, loss=Mirrored())
    _, expected = model.gradients(X, wanted[:, ::-1], loss=SquaredError())
    np.testing.assert_allclose(ours["OUTPUT.bias"], expected["OUTPUT.bias"], rtol=1e-5)
