"""A trained network, slid along a wider picture in one pass.

Neighbouring windows share most of their feature maps, so the convolutions and poolings at the
front run once on the whole picture. The layers after them run on each window of those maps.
"""

from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpunet.backend.base import Array, Backend, to_host
from gpunet.backend.geometry import volume
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Feed
from gpunet.errors import DataError, NetworkError
from gpunet.inference import Intake
from gpunet.layers import Conv
from gpunet.layers.pooling import Pooling
from gpunet.network import Network, Stage
from gpunet.record import Record
from gpunet.samples import numeric
from gpunet.scaling import Pixels, Range


def step(network: Network) -> int:
    """How many pixels apart the windows of a scan lie."""
    return int(np.prod([_stride(stage) for stage in _front(network)]))


def scan(record: Record, backend: Backend, pictures: Any, stated: Range | None) -> Array:
    """(samples, windows, outputs). Window k sees the padded picture from column k * step on."""
    network, pictures = record.network, numeric(pictures)
    if len(network.input_shape) != 3 or not (front := _front(network)):
        raise NetworkError("Only a network that starts with unpadded 2-D convolutions can scan.")
    maps, height, width = network.input_shape
    scaling = record.scaling or Pixels((maps, height - 4, width - 4))
    if pictures.ndim == 2:
        pictures = pictures[None]
    across = pictures.shape[2 if pictures.shape[1] == scaling.shape[1] else -1]
    if across < scaling.shape[2]:
        raise DataError(f"The pictures are {across} wide, but a window is {scaling.shape[2]}.")
    wider = replace(scaling, shape=(*scaling.shape[:2], across))
    intake = Intake.of(replace(record, scaling=wider), pictures, "auto", stated)

    shape = (maps, height, width + across - scaling.shape[2])
    features = _run(record, backend, shape, front, intake.feed, intake.stored())
    windows = sliding_window_view(features, front[-1].output[2], axis=3).transpose(0, 3, 1, 2, 4)
    count = (across - scaling.shape[2]) // step(network) + 1
    rows = np.ascontiguousarray(windows[:, :count]).reshape(len(features) * count, -1)
    if back := network.stages[len(front) :]:
        rows = _run(record, backend, front[-1].output, back, Feed(volume(front[-1].output)), rows)
    return rows.reshape(len(features), count, -1)


def _run(
    record: Record,
    backend: Backend,
    shape: tuple[int, ...],
    stages: tuple[Stage, ...],
    feed: Feed,
    rows: Array,
) -> Array:
    """Some of the model's layers as a network of their own."""
    part = Network(shape, [stage.layer for stage in stages])
    part.check_size()
    trained = record.network.views(record.vector)
    parameters = {
        f"{new.name}.{name}": trained[f"{old.name}.{name}"]
        for old, new in zip(stages, part.stages, strict=True)
        for name in old.parameter_shapes
    }
    with backend.active():
        engine = ArrayEngine(part, backend)
        engine.load(part.pack(parameters))
        return to_host(engine.outputs(feed, rows)).reshape(len(rows), *part.output_shape)


def _front(network: Network) -> tuple[Stage, ...]:
    """The leading layers that treat every position alike. Padding would not: it marks the edge."""
    return tuple(takewhile(_stride, network.stages))


def _stride(stage: Stage) -> int:
    """The layer's step across its input, or 0 if it cannot slide."""
    if isinstance(stage.layer, Pooling):
        return stage.layer.window(stage.input)[1]
    if isinstance(stage.layer, Conv):
        geometry = stage.layer.geometry(stage.input)
        return geometry.stride[1] if geometry.padded[1] == geometry.input[2] else 0
    return 0
