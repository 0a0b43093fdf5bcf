"""Composes the CUDA headers into one network's kernels: only constants and types are generated."""

import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from gpunet.backend.cupy.kernels import paste_includes
from gpunet.backend.geometry import Geometry
from gpunet.core.scaling import InputTransform
from gpunet.engines import warp
from gpunet.engines.fused import tiling
from gpunet.engines.fused.layout import Family, Layout, Maps, Place
from gpunet.engines.fused.overlap import Overlap, Pass
from gpunet.errors import SettingError
from gpunet.layers import (
    AvgPool,
    Conv,
    Dense,
    Dropout,
    GlobalAvgPool,
    Layer,
    Local,
    MaxPool,
    Rbf,
    Subsample,
)
from gpunet.layers.pooling import Pooling
from gpunet.losses import LOSSES, Loss
from gpunet.optimizers import Adam, LevenbergMarquardt, Optimizer, Sgd

SHOW_SOURCE = "GPUNET_SHOW_SOURCE"
"""With this environment variable set to 1, each generated source is printed to stderr."""

ACTIVATIONS = {
    None: "Identity",
    "scaled_tanh": "ScaledTanh",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "relu": "Relu",
    "leaky_relu": "LeakyRelu",
}
RULES: tuple[type, ...] = (*LOSSES.values(), Sgd, Adam, LevenbergMarquardt)
HEADERS = ["network", "inputs", "losses", "overlap"]
HEADERS += [
    f"layers/{family}" for family in ("convolution", "dense", "dropout", "local", "pooling")
]
CONSTANT_INTS = 2048
"""Of one table. Constant memory has a cache of its own, but only 64 KB for all tables."""

Instance = tuple[Any, ...]
"""A layer's template in cuda/layers, and its arguments after the input and the output."""


def kernel_source(layout: Layout, kernel: str, *definitions: str) -> str:
    """The source of cuda/kernels/`kernel`.cu for a network, given the types that it asks for."""
    overlap = Overlap(layout)
    constants = {
        "THREADS": layout.threads,
        "SIZE": layout.size,
        "SUMMED": layout.summed,
        "RESIDENT": layout.resident,
        "PRELOADED": overlap.preloaded,
        "GRADIENT_AT": layout.gradient_at,
        "WEIGHTS_AT": layout.weights_at,
        "RECORD": layout.record,
        "UPDATE_TILES": layout.update_tiles,
    }
    lines = [f"[[maybe_unused]] constexpr int {name} = {n};" for name, n in constants.items()]
    lines += [f'#include "{header}.cuh"' for header in HEADERS]
    lines += [*_network(layout, overlap), *definitions, f'#include "kernels/{kernel}.cu"']
    source = paste_includes("\n".join(lines))
    if os.environ.get(SHOW_SOURCE) == "1":
        print(source, file=sys.stderr)
    return source


def input_transform(
    layout: Layout, transform: InputTransform, stored: Any, warp_terms: int = 0
) -> str:
    """Defines `Inputs`. A flat input takes the sample in its stored shape, without gaps."""
    _, height, width = transform.shape
    flat = len(layout.network.input_shape) == 1
    maps = _maps(Maps(0, transform.shape, width, height * width), None) if flat else "Maps0"
    kind = {"uint8": "unsigned char", "float32": "float"}[np.dtype(stored).name]
    composed = _template(
        "InputTransform", maps, kind, height, width, warp_terms, *warp.parts(warp_terms)
    )
    return f"using Inputs = {composed};"


def loss(layout: Layout, rule: Loss, classes: bool) -> str:
    """Defines `Loss` and `Wanted`."""
    target = _template("Target", layout.network.outputs, classes)
    return f"{_rule('Loss', rule)}\nusing Wanted = {target};"


def optimizer(rule: Optimizer | None) -> str:
    """Defines `Optimizer`. None collects the gradient in its one slot."""
    return "using Optimizer = Collect;" if rule is None else _rule("Optimizer", rule)


def _rule(role: str, rule: Any) -> str:
    name = type(rule).__name__
    if type(rule) not in RULES:
        raise SettingError(f"The fused engine has no kernel for {name}. Use the array engine.")
    settings = "".join(
        f"    static constexpr float {key} = {value:.8e}f;\n" for key, value in asdict(rule).items()
    )
    return f"struct {role}Settings {{\n{settings}}};\nusing {role} = {name}<{role}Settings>;"


def _template(name: str, *arguments: object) -> str:
    words = (str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)
    return f"{name}<{', '.join(words)}>"


def _maps(maps: Maps, activation: str | None) -> str:
    return _template("Maps", maps.at, *maps.shape, maps.pitch, maps.plane, ACTIVATIONS[activation])


def _network(layout: Layout, overlap: Overlap) -> list[str]:
    lines, layers = [f"using Maps0 = {_maps(layout.places[0].input, None)};"], []
    for number, place in enumerate(layout.places, 1):
        layer = place.stage.layer
        if not has_kernel(layer):
            raise SettingError(
                f"The fused engine has no kernel for layer {place.stage.name}. "
                "Use the array engine."
            )
        lines.append(f"using Maps{number} = {_maps(place.output, layer.activation)};")
        if isinstance(layer, Conv | Local) and place.family is not Family.MATRIX:
            lines += _links(number, layer.geometry(place.stage.input))
        kind, *settings = _LAYERS[type(layer)](layer, place, layout, overlap)
        definition = _template(kind, f"Maps{number - 1}", f"Maps{number}", *settings)
        layers.append(f"using Layer{number} = {definition};")
    count = len(layout.places)
    names = (f"Layer{number}" for number in range(1, count + 1))
    # Last to first, since a deferred update names a later layer.
    return [*lines, *layers[::-1], f"using Net = {_template('Network', f'Maps{count}', *names)};"]


def _convolution(layer: Conv, place: Place, layout: Layout, overlap: Overlap) -> Instance:
    if place.family is Family.MATRIX:
        return _matrix("Product", layer, place, layout, overlap)
    forward, *backward = overlap.passes[place]
    matrix = overlap.matrix and f"Layer{layout.number(overlap.matrix)}"
    tilings = _pass(forward, "Prefetch"), *(_pass(p, "DeferredUpdate", matrix) for p in backward)
    axes = _axes(layer.geometry(place.stage.input))
    return "Convolution", f"Links{layout.number(place)}", *axes, layout.starts[place], *tilings


def _local(layer: Local, place: Place, layout: Layout, overlap: Overlap) -> Instance:
    start, axes = layout.starts[place], _axes(layer.geometry(place.stage.input))
    places = start, start + place.floats, layout.record_at(place), layout.spare_at
    return "Local", f"Links{layout.number(place)}", *axes, *places


def _matrix(unit: str, layer: Layer, place: Place, layout: Layout, overlap: Overlap) -> Instance:
    places = layout.starts[place], place.pitch, layout.record_at(place)
    lanes = tiling.matrix(place.rows, place.quads, layout.threads)
    deferred_rows = overlap.deferred_rows if place is overlap.matrix else 0
    return "Dense", unit, layer.learns, *places, *lanes, deferred_rows


def _pool(kind: str, layer: Pooling, place: Place, layout: Layout, overlap: Overlap) -> Instance:
    window = layer.window(place.stage.input)
    return kind, *window, tiling.pooling(place.output.shape, window, layout.threads)[0]


def _subsample(layer: Subsample, place: Place, layout: Layout, overlap: Overlap) -> Instance:
    window = layer.window(place.stage.input)
    run, parts = tiling.pooling(place.output.shape, window, layout.threads)
    return "Subsample", *window, run, layout.starts[place], parts


def _dropout(layer: Dropout, place: Place, layout: Layout, overlap: Overlap) -> Instance:
    return "Dropout", layout.places.index(place), layer.threshold


_LAYERS: dict[type[Layer], Callable[[Any, Place, Layout, Overlap], Instance]] = {
    AvgPool: partial(_pool, "AvgPool"),
    Conv: _convolution,
    Dense: partial(_matrix, "Product"),
    Dropout: _dropout,
    GlobalAvgPool: partial(_pool, "AvgPool"),
    Local: _local,
    MaxPool: partial(_pool, "MaxPool"),
    Rbf: partial(_matrix, "SquaredDistance"),
    Subsample: _subsample,
}
"""By exact type: a subclass may compute something else than its base class's kernel."""


def has_kernel(layer: Layer) -> bool:
    return type(layer) in _LAYERS and layer.activation in ACTIVATIONS


def _pass(own: Pass, kind: str, *arguments: object) -> str:
    run, parts, sums, busy, _ = own.tiling
    overlapped = _template(kind, busy, own.start, own.stop, *arguments)
    return _template("Tiling", run, parts, sums, overlapped if own.start < own.stop else "Idle")


def _axes(geometry: Geometry) -> list[str]:
    sizes = geometry.input[1:], geometry.output[1:], geometry.size, geometry.stride, geometry.before
    return [_template("Axis", *axis) for axis in zip(*sizes, strict=True)]


def _links(number: int, geometry: Geometry) -> list[str]:
    """Defines `Links<number>`, as in cuda/layers/window.cuh."""
    name, inputs = f"Links{number}", geometry.input[0]
    if geometry.table is None:
        return [f"using {name} = {_template('AllLinks', inputs, geometry.maps)};"]
    targets, sources = geometry.links.T
    first, (first_reader, readers) = geometry.first_links, geometry.readers
    lists = np.concatenate([sources, targets, readers, first, first_reader])
    memory = "__constant__" if len(lists) <= CONSTANT_INTS else "__device__"
    return [
        f"{memory} const int lists{number}[] = {{{', '.join(map(str, lists))}}};",
        f"using {name} = {_template('Table', geometry.maps, len(targets), f'lists{number}')};",
    ]
