"""A network as inference needs it: no dropout, and batch normalisation in the layer before it."""

import copy
from collections.abc import Iterable

import numpy as np

from gpunet.backend.base import Array
from gpunet.core.network import Network, Stage
from gpunet.layers import BatchNorm, Conv, Dense, Dropout, Layer, Local, Subsample
from gpunet.layers.normalisation import EPSILON

_AFFINE = Conv, Dense, Local, Subsample, BatchNorm


def folded(network: Network) -> Network:
    """The network itself, if there is nothing to fold. Layers keep their names."""
    runs = _runs(network)
    if len(runs) in (0, len(network.stages)):
        return network
    return Network(network.input_shape, map(_joined, runs))


def fold(network: Network, vector: Array) -> Array:
    """The parameters of `folded(network)`."""
    if (target := folded(network)) is network:
        return vector
    own, result = network.views(vector), np.empty(target.size, vector.dtype)
    values = {name: own[name].astype(np.float64) for name in target.slots}
    for first, *rest in _runs(network):
        for stage in rest:
            factor, shift = as_affine(own[f"{stage.name}.{n}"] for n in stage.parameter_shapes)
            weight, bias = values[f"{first.name}.weight"], values[f"{first.name}.bias"]
            weight *= _along_weight(first, factor)
            bias.T[...] = bias.T * factor + shift
    for name, view in target.views(result).items():
        view[...] = values[name]
    return result


def as_affine(parameters: Iterable[Array]) -> tuple[Array, Array]:
    """A batch normalisation in inference as y = factor * x + shift, in float64."""
    weight, bias, mean, variance = (values.astype(np.float64) for values in parameters)
    factor = weight / np.sqrt(variance + EPSILON)
    return factor, bias - factor * mean


def _runs(network: Network) -> list[list[Stage]]:
    """Each layer that stays, followed by the batch normalisations that go into it."""
    runs: list[list[Stage]] = []
    for stage in network.stages:
        open_end = runs and type(runs[-1][0].layer) in _AFFINE and not runs[-1][-1].layer.activation
        if type(stage.layer) is BatchNorm and open_end:
            runs[-1].append(stage)
        elif type(stage.layer) is not Dropout:
            runs.append([stage])
    return runs


def _joined(run: list[Stage]) -> Layer:
    layer = copy.copy(run[0].layer)  # `replace` cannot build a user's layer
    vars(layer).update(activation=run[-1].layer.activation, name=run[0].name)
    return layer


def _along_weight(stage: Stage, factor: Array) -> Array:
    """One factor for each output map, to broadcast against the layer's weight."""
    layer, shape = stage.layer, stage.parameter_shapes["weight"]
    if isinstance(layer, Conv | Local) and layer.table:
        factor = factor[layer.geometry(stage.input).links[:, 0]]
    positions = len(stage.output) - 1 if isinstance(layer, Local) else 0
    return factor.reshape(-1, *[1] * (len(shape) - positions - 1))
