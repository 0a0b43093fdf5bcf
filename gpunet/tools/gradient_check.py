"""Does a layer's backward pass belong to its forward pass?"""

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.geometry import Shape, volume
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.backend.tensor import Tensor, constant
from gpunet.core.network import Kind, Network
from gpunet.errors import NetworkError
from gpunet.layers.base import Layer, LayerContext, Training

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
    parameters = {
        name: np.asarray(start[f"{stage.name}.{name}"] + 0.3 * random.standard_normal(shape))
        for name, shape in stage.parameter_shapes.items()
    }
    x, dy = (random.standard_normal((*volume(s), _SAMPLES)) for s in (stage.input, stage.output))
    trained = [(name, x) for name, x in parameters.items() if stage.kind(name) is Kind.TRAINED]
    checked = [("input", x), *trained]
    training = Training(constant(np.ones(_SAMPLES)), constant(np.arange(_SAMPLES), "int32"))

    def passes(x: Tensor, dy: Tensor, *values: Tensor) -> list[Tensor]:
        """y * dy, and the gradients of its sum."""
        context = LayerContext(stage.input, dict(zip(parameters, values, strict=True)), training)
        y, saved = layer.record_forward(context, x)
        dx, by_name = layer.record_backward(context, saved, dy)
        return [y * dy, dx, *(by_name[name] for name, _ in checked[1:])]

    backend, arrays = CpuBackend(1, np.float64), (x, dy, *parameters.values())
    products, *gradients = backend.evaluate(passes, *arrays)
    noise = 1e-4 * abs(products).sum() + 1e-300  # derivatives below this drown in rounding

    def error(value: Array, gradient: Array, nudge: float) -> float:
        origin, derivatives = value.copy(), []
        for _ in range(_DIRECTIONS):
            direction, ends = random.standard_normal(value.shape), []
            for step in (nudge, -nudge):
                value[...] = origin + step * direction
                ends.append(backend.evaluate(lambda *each: passes(*each)[:1], *arrays)[0].sum())
            derivatives.append(((ends[0] - ends[1]) / (2 * nudge), np.vdot(gradient, direction)))
        value[...] = origin
        measured, claimed = np.transpose(derivatives)
        return float(abs(measured - claimed).max() / max(np.abs(derivatives).max(), noise))

    errors = {}
    for (name, value), gradient in zip(checked, gradients, strict=True):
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
