"""Does a layer's backward pass belong to its forward pass?"""

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.geometry import Shape, volume
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.backend.tensor import Tensor, argument
from gpunet.core.network import Network
from gpunet.errors import NetworkError
from gpunet.layers.base import Layer, LayerContext

_X, _DY, _RESULT = "<x>", "<dy>", "<result>"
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
    start = network.views(network.initial(random))
    arrays = {
        name: np.asarray(start[f"{stage.name}.{name}"] + 0.3 * random.standard_normal(shape))
        for name, shape in stage.parameter_shapes.items()
    }
    context = LayerContext(
        stage.input, {n: argument(n, value.shape) for n, value in arrays.items()}
    )
    x, dy = (
        argument(n, (*volume(s), _SAMPLES)) for n, s in ((_X, stage.input), (_DY, stage.output))
    )
    arrays |= {_X: random.standard_normal(x.shape), _DY: random.standard_normal(dy.shape)}
    y, saved = layer.record_forward(context, x)
    dx, gradients = layer.record_backward(context, saved, dy)

    def evaluate(value: Tensor) -> Array:
        result = np.empty(value.shape)
        assignment = argument(_RESULT, value.shape), value
        CpuBackend(1, np.float64).plan([assignment], arrays | {_RESULT: result})()
        return result

    noise = 1e-4 * abs(evaluate(y * dy)).sum() + 1e-300  # derivatives below this drown in rounding

    def error(value: Array, gradient: Array, nudge: float) -> float:
        origin, derivatives = value.copy(), []
        for _ in range(_DIRECTIONS):
            direction, ends = random.standard_normal(value.shape), []
            for step in (nudge, -nudge):
                value[...] = origin + step * direction
                ends.append(evaluate(y * dy).sum())
            derivatives.append(((ends[0] - ends[1]) / (2 * nudge), (gradient * direction).sum()))
        value[...] = origin
        measured, claimed = np.transpose(derivatives)
        return float(abs(measured - claimed).max() / max(np.abs(derivatives).max(), noise))

    errors = {}
    for key, by_key in ({_X: dx} | (gradients if layer.learns else {})).items():
        name, value = "input" if key == _X else key, arrays[key]
        gradient = evaluate(by_key).reshape(value.shape)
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
