"""A gpunet network as the operations, and the weight layouts, that suit a general framework."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from cases import ADAM, RATE

from gpunet import Network
from gpunet.backend.base import Array
from gpunet.backend.geometry import Geometry
from gpunet.core.network import Stage
from gpunet.layers import Conv, Local


def kind(stage: Stage) -> str:
    """The layer's class in lower case. A convolution that covers its input is "dense"."""
    layer = stage.layer
    if isinstance(layer, Conv) and not layer.table and layer.geometry(stage.input).covers_input:
        return "dense"
    return type(layer).__name__.lower()


def has_convolutions(network: Network) -> bool:
    return any(kind(stage) == "conv" for stage in network.stages)


@dataclass(frozen=True)
class Lowered:
    weights: dict[str, Array]
    """Trainable. conv: (maps, C, h, w), zero where a table has a gap. dense: (units, inputs).
    local: (positions, maps, window), and its bias (positions, maps, 1)."""
    constants: dict[str, Array]
    """A table's "mask", a local layer's "windows", and an RBF layer's "centres" and "norms"."""


def lower(network: Network, parameters: Mapping[str, Array], channels_last: bool) -> Lowered:
    """With `channels_last`, dense layers take their input flattened as (H, W, C)."""
    weights, constants = {}, {}
    for stage, following in zip_longest(network.stages, network.stages[1:]):
        name, operation = stage.name, kind(stage)
        own = {part: parameters[f"{name}.{part}"] for part in stage.parameter_shapes}
        for part in stage.layer.running_statistics:  # which the peers are spared
            del own[part]
        if following and kind(following) == "batchnorm":  # and so is a bias that it would undo
            del own["bias"]
        if operation == "rbf":
            centres = own.pop("centres")
            constants[f"{name}.centres"] = centres
            constants[f"{name}.norms"] = np.square(centres).sum(1)
        elif operation == "dense":
            weight = own["weight"].reshape(-1, *stage.input)
            weight = np.moveaxis(weight, 1, -1) if channels_last else weight
            own["weight"] = weight.reshape(len(weight), -1)
        elif isinstance(stage.layer, Conv) and stage.layer.table:
            geometry = stage.layer.geometry(stage.input)
            links = tuple(np.transpose(geometry.links))
            full = np.zeros((geometry.maps, stage.input[0], *geometry.size), np.float32)
            mask = np.zeros_like(full)
            full[links], mask[links] = own["weight"], 1
            own["weight"], constants[f"{name}.mask"] = full, mask
        elif isinstance(stage.layer, Local):
            maps, rows, columns = stage.output
            own["weight"] = own["weight"].reshape(rows * columns, maps, -1)
            own["bias"] = own["bias"].reshape(maps, -1).T[..., None]
            constants[f"{name}.windows"] = _windows(stage.layer.geometry(stage.input))
        weights |= {f"{name}.{part}": value.copy() for part, value in own.items()}
    return Lowered(weights, constants)


def adam(w: Any, g: Any, m: Any, v: Any, step: Any, sqrt: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The new (w, m, v), for a compiler to fuse. Steps count from 1."""
    m = ADAM.beta1 * m + (1 - ADAM.beta1) * g
    v = ADAM.beta2 * v + (1 - ADAM.beta2) * g * g
    first, second = 1 - ADAM.beta1**step, sqrt(1 - ADAM.beta2**step)
    change = (RATE * second / first) * m / (sqrt(v) + ADAM.epsilon * second)
    return (1 - RATE * ADAM.decay) * w - change, m, v


def _windows(geometry: Geometry) -> Array:
    """Every window's units, as positions in the (H, W, C) input. One past its end is padding."""
    maps, height, width = geometry.input
    units = np.arange(height * width * maps).reshape(height, width, maps)
    margins = [*zip(geometry.before, geometry.after, strict=True), (0, 0)]
    padded = np.pad(units, margins, constant_values=units.size)
    windows = np.lib.stride_tricks.sliding_window_view(padded, geometry.size, (0, 1))
    return windows[:: geometry.stride[0], :: geometry.stride[1]].flatten()
