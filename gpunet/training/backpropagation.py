"""One step of back-propagation, laid open so that it can be followed by hand."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpunet.backend.base import Array, to_host
from gpunet.backend.geometry import Shape, volume
from gpunet.core.scaling import InputTransform, Range
from gpunet.core.state import ModelState
from gpunet.engines.choice import Engines
from gpunet.inference.predictor import beside
from gpunet.losses import Loss
from gpunet.training import recipes
from gpunet.training.recipes import Recipe
from gpunet.training.training_data import TrainingData


class LayerTrace(NamedTuple):
    """What passes through one layer. Each array is (samples, *the layer's output shape)."""

    pre_activation: Array
    output: Array
    """The activation function of `pre_activation`."""
    delta: Array
    """The derivative of the batch's mean loss by `pre_activation`."""


@dataclass(frozen=True, eq=False, repr=False)
class Backpropagation:
    """A batch's forward and backward pass."""

    inputs: Array
    """(samples, *input shape): the samples as the first layer gets them, scaled and padded."""
    targets: Array
    """What the loss gets: (samples,) class positions, or (samples, outputs) scaled values."""
    layers: dict[str, LayerTrace]
    loss: float
    """The mean over the samples."""
    gradients: dict[str, Array]
    """Of `loss`, by each trainable parameter."""

    def __repr__(self) -> str:
        layers = ", ".join(self.layers)
        return f"<Backpropagation: batch of {len(self.inputs)}, loss {self.loss:.6g}, {layers}>"


def backpropagate(
    state: ModelState,
    engines: Engines,
    samples: Any,
    labels: Any,
    recipe: str | Recipe,
    loss: str | Loss | None,
    input_range: Range | None,
) -> Backpropagation:
    """The scaling, the targets and the loss are settled by the code that settles them for `fit`."""
    squared_error = recipes.asks_squared_error(loss, recipe)
    data = TrainingData(state, samples, labels, input_range, squared_error, one_batch=True)
    settings = {"loss": loss, "batch_size": len(data.stored)}
    loss = recipes.resolve(recipe, data.problem, settings).loss
    network, transform, engine = state.network, data.inputs.transform, engines.array
    with engine.backend.active():
        engine.load(state.vector)
        mean, gradient, passes = engine.backpropagate(transform, loss, data.stored, data.targets)
    return Backpropagation(
        beside(samples, _network_inputs(to_host(data.stored), transform, network.input_shape)),
        beside(samples, data.targets),
        {
            stage.name: LayerTrace(*(beside(samples, array) for array in arrays))
            for stage, arrays in zip(network.stages, passes, strict=True)
        },
        mean,
        network.views(beside(samples, gradient)),
    )


def _network_inputs(stored: Array, transform: InputTransform, shape: Shape) -> Array:
    x = stored.reshape(-1, *transform.shape).astype(np.float32)
    if len(shape) > 1:
        spare = np.subtract(volume(shape), transform.shape)
        x = np.pad(x, [(0, 0), *zip(spare // 2, spare - spare // 2, strict=True)])
    return (transform.scale * x + transform.offset).reshape(-1, *shape)
