"""A trained network, slid along a wider picture in one pass.

Neighbouring windows share most of their feature maps, so the convolutions and poolings at the
front run once on the whole picture. The layers after them run on each window of those maps.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpunet.backend.base import Array, to_host
from gpunet.backend.geometry import Shape, volume
from gpunet.core.folding import folded
from gpunet.core.network import Network, Stage
from gpunet.core.samples import chunks, fits, numeric
from gpunet.core.scaling import InputTransform, Range, infer, valid_range
from gpunet.core.state import ModelState
from gpunet.engines.choice import Engines
from gpunet.errors import DataError, NetworkError
from gpunet.inference.prediction import Inputs
from gpunet.layers import Conv
from gpunet.layers.pooling import SizedPooling


def step(network: Network) -> int:
    """How many pixels apart the windows of a scan lie."""
    return int(np.prod([_stride(stage) for stage in _front(folded(network))]))


def scan(state: ModelState, engines: Engines, pictures: Any, stated: Range | None) -> Array:
    """(samples, windows, outputs). Window k sees the padded picture from column k * step on."""
    network, pictures = folded(state.network), numeric(pictures)
    state = replace(state, network=network, vector=state.folded_vector)
    if len(network.input_shape) != 3 or not (front := _front(network)):
        raise NetworkError("Only a network that starts with unpadded 2-D convolutions can scan.")
    maps, height, width = network.input_shape
    pictures = _arranged(pictures, maps, state.scaling.shape[1] if state.scaling else None)
    across = pictures.shape[3]
    if state.scaling:
        own = state.scaling
    else:
        margin = height - pictures.shape[2]
        if not fits(window := (maps, height - margin, width - margin), network.input_shape):
            raise DataError(f"The pictures are {window[1]} high, but the network takes {height}.")
        kind = state.scaling_kind
        own = infer(pictures, pictures.shape[1:], kind, valid_range(stated), training=False)
        own = replace(own, shape=window)
    if across < own.shape[2]:
        raise DataError(f"The pictures are {across} wide, but a window is {own.shape[2]}.")
    wider = replace(own, shape=(*own.shape[:2], across))
    inputs = Inputs.of(replace(state, scaling=wider), pictures, stated)

    extra, shared, back = across - own.shape[2], front[-1].output, network.stages[len(front) :]
    count = extra // step(network) + 1
    results = np.empty((len(inputs), count, network.outputs), np.float32)
    with engines.array.backend.active():
        run_front = _part(
            state, engines, len(inputs), (maps, height, width + extra), front, inputs.transform
        )
        run_back = (
            _part(state, engines, len(inputs) * count, shared, back, InputTransform(volume(shared)))
            if back
            else None
        )
        for part in chunks(pictures, count * math.prod(shared)):
            windows = sliding_window_view(run_front(inputs.stored(part)), shared[2], axis=3)
            rows = windows.transpose(0, 3, 1, 2, 4)[:, :count].reshape(-1, math.prod(shared))
            results[part] = (run_back(rows) if run_back else rows).reshape(-1, *results.shape[1:])
    return results


def _arranged(pictures: Array, maps: int, height: int | None) -> Array:
    """(N, maps, height, width), from channels first, last or left out, or one grey picture."""
    given = pictures.shape
    if maps == 1 and pictures.ndim in (2, 3):
        pictures = pictures.reshape(-1, 1, *given[-2:])
    elif pictures.ndim == 4 and given[1] != maps == given[3]:
        pictures = pictures.transpose(0, 3, 1, 2)
    if pictures.ndim != 4 or pictures.shape[1] != maps or height not in (None, pictures.shape[2]):
        raise DataError(
            f"The pictures have the shape {given}, but must be "
            f"(N, {maps}, {height or 'height'}, any width)."
        )
    return pictures


def _part(
    state: ModelState,
    engines: Engines,
    samples: int,
    shape: Shape,
    stages: tuple[Stage, ...],
    transform: InputTransform,
) -> Callable[[Array], Array]:
    """Some of the model's layers as a network of their own: from stored rows to its outputs."""
    part = Network(shape, [stage.layer for stage in stages])
    part.check_size()
    trained = state.network.views(state.vector)
    parameters = {
        f"{new.name}.{name}": trained[f"{old.name}.{name}"]
        for old, new in zip(stages, part.stages, strict=True)
        for name in old.parameter_shapes
    }
    engine = engines.for_part(part, samples)
    engine.load(part.pack(parameters))
    return lambda rows: to_host(engine.outputs(transform, engine.backend.put(rows))).reshape(
        -1, *part.output_shape
    )


def _front(network: Network) -> tuple[Stage, ...]:
    """The leading layers that treat every position alike. Padding would not: it marks the edge."""
    return tuple(takewhile(_stride, network.stages))


def _stride(stage: Stage) -> int:
    """The layer's step across its input, or 0 if it cannot slide."""
    if isinstance(stage.layer, SizedPooling):
        return stage.layer.window(stage.input)[1]
    if isinstance(stage.layer, Conv):
        geometry = stage.layer.geometry(stage.input)
        same = stage.layer.padding == "same" and geometry.size[1] > 1  # it varies with the width
        return 0 if same or geometry.padded[1] > geometry.input[2] else geometry.stride[1]
    return 0
