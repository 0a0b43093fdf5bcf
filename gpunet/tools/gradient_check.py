"""Does a layer's backward pass belong to its forward pass?"""

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.geometry import Shape
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.network import Network
from gpunet.errors import NetworkError
from gpunet.layers.base import Layer, LayerContext

_SAMPLES = 3
_DIRECTIONS = 8
_NUDGES = (1e-6, 1e-8)
"""The second is tried if the first fails, which may have stepped across a kink."""


def check_gradients(
    layer: Layer, input_shape: Shape, *, tolerance: float = 1e-5, seed: int = 0
) -> dict[str, float]:
    """Hold a layer's gradients against central differences in float64, along random directions.

    Returns the relative error for "input" and for each parameter. Raises `NetworkError`, naming
    the gradients that are wrong, if one is above `tolerance`.
    """
    network, random = Network(input_shape, [layer]), np.random.default_rng(seed)
    network.check_size()
    stage = network.stages[0]
    forward, backward = (CpuBackend(dtype=np.float64).plan() for _ in range(2))
    start = network.views(network.initial(random))
    parameters = {
        name: np.asarray(start[f"{stage.name}.{name}"] + 0.3 * random.standard_normal(shape))
        for name, shape in stage.parameter_shapes.items()
    }
    gradients = {name: np.zeros_like(value) for name, value in parameters.items() if layer.learns}
    context = LayerContext(stage.input, parameters, gradients, first=False)
    x = random.standard_normal(forward.maps(stage.input, _SAMPLES).shape)
    y, saved = layer.plan_forward(forward, context, x)
    dy = random.standard_normal(y.shape)
    dx = layer.plan_backward(backward, context, saved, dy.copy())
    forward.run()
    backward.run()
    noise = 1e-4 * abs(y * dy).sum() + 1e-300  # slopes below this drown in rounding

    def error(value: Array, gradient: Array, nudge: float) -> float:
        origin, slopes = value.copy(), []
        for _ in range(_DIRECTIONS):
            direction, ends = random.standard_normal(value.shape), []
            for step in (nudge, -nudge):
                value[...] = origin + step * direction
                forward.run()
                ends.append((y * dy).sum())
            slopes.append(((ends[0] - ends[1]) / (2 * nudge), (gradient * direction).sum()))
        value[...] = origin
        measured, claimed = np.transpose(slopes)
        return float(abs(measured - claimed).max() / max(np.abs(slopes).max(), noise))

    errors = {}
    for name, value, gradient in [
        ("input", x, dx),
        *((name, parameters[name], gradient) for name, gradient in gradients.items()),
    ]:
        for nudge in _NUDGES:
            errors[name] = error(value, gradient, nudge)
            if errors[name] <= tolerance:
                break
    if wrong := [f"{name} (by {off:.2g})" for name, off in errors.items() if not off <= tolerance]:
        raise NetworkError(
            f"{type(layer).__name__}'s gradient differs from finite differences for: "
            f"{', '.join(wrong)}."
        )
    return errors
