"""Does a layer's backward pass belong to its forward pass?"""

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.cpu import CpuBackend
from gpunet.backend.geometry import Shape
from gpunet.errors import NetworkError
from gpunet.layers.base import Layer, Site
from gpunet.network import Network

_SAMPLES = 3
_DIRECTIONS = 8
_NUDGE = 1e-6


def check_gradients(
    layer: Layer, input_shape: Shape, *, tolerance: float = 1e-5, seed: int = 0
) -> dict[str, float]:
    """Hold a layer's gradients against central differences in float64, along random directions.

    Returns the relative error for "input" and for each parameter. Raises `NetworkError`, naming
    the gradients that are wrong, if one is above `tolerance`.
    """
    stage, random = Network(input_shape, [layer]).stages[0], np.random.default_rng(seed)
    forward, backward = (CpuBackend(dtype=np.float64).plan() for _ in range(2))
    start = layer.initial(stage.input, random)
    parameters = {
        name: np.asarray(start.get(name, 0) + 0.3 * random.standard_normal(shape))
        for name, shape in stage.parameter_shapes.items()
    }
    gradients = {name: np.zeros_like(value) for name, value in parameters.items() if layer.learns}
    site = Site(stage.input, parameters, gradients, first=False)
    x = random.standard_normal(forward.maps(stage.input, _SAMPLES).shape)
    y, saved = layer.plan_forward(forward, site, x)
    dy = random.standard_normal(y.shape)
    dx = layer.plan_backward(backward, site, saved, dy.copy())
    forward.run()
    backward.run()

    def error(value: Array, gradient: Array) -> float:
        origin, slopes = value.copy(), []
        for _ in range(_DIRECTIONS):
            direction, ends = random.standard_normal(value.shape), []
            for nudge in (_NUDGE, -_NUDGE):
                value[...] = origin + nudge * direction
                forward.run()
                ends.append((y * dy).sum())
            slopes.append(((ends[0] - ends[1]) / (2 * _NUDGE), (gradient * direction).sum()))
        value[...] = origin
        measured, claimed = np.transpose(slopes)
        return float(abs(measured - claimed).max() / max(np.abs(slopes).max(), 1e-12))

    errors = {"input": error(x, dx)}
    errors |= {name: error(parameters[name], gradient) for name, gradient in gradients.items()}
    if wrong := [f"{name} (by {off:.2g})" for name, off in errors.items() if not off <= tolerance]:
        raise NetworkError(
            f"{type(layer).__name__}'s gradient differs from finite differences for: {', '.join(wrong)}."
        )
    return errors
