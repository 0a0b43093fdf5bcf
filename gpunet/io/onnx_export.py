"""A model as an ONNX graph: from samples in the training data's units to the answers."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpunet import extras
from gpunet.backend.base import Array
from gpunet.backend.geometry import Geometry, Shape, volume
from gpunet.core.folding import as_affine, folded
from gpunet.core.network import Network, Stage
from gpunet.core.scaling import Features, Pixels, Scaling
from gpunet.core.state import ModelState
from gpunet.core.targets import RegressionTargets
from gpunet.errors import NetworkError, SettingError, WriteError
from gpunet.inference import prediction
from gpunet.io import storage
from gpunet.layers import (
    AvgPool,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    GlobalAvgPool,
    Local,
    MaxPool,
    Rbf,
    Subsample,
)
from gpunet.layers.activations import ScaledTanh

if TYPE_CHECKING:
    from gpunet.model import Model

extras.require("onnx", "onnx", "Export")

import onnx  # noqa: E402
from onnx import helper, numpy_helper  # noqa: E402

OPSET, IR_VERSION = 17, 8
"""Those of ONNX 1.12, which runtimes since 2022 read."""

_Axes = tuple[int | str, ...]

_ACTIVATIONS = {
    "scaled_tanh": ("Tanh", ScaledTanh.STEEPNESS, ScaledTanh.AMPLITUDE),
    "sigmoid": ("Sigmoid", 1.0, 1.0),
    "tanh": ("Tanh", 1.0, 1.0),
    "relu": ("Relu", 1.0, 1.0),
    "leaky_relu": ("LeakyRelu", 1.0, 1.0),  # whose slope is ours unless it is told another
}
"""f(a) = amplitude * operator(steepness * a), as (operator, steepness, amplitude)."""


def export_onnx(model: "Model", path: str | PathLike[str], *, example: Any = None) -> None:
    """Write `model` as an ONNX file with a free batch size.

    A model that was never trained has no units yet, and takes them from the samples `example`.
    """
    path, state = Path(path), model.state
    _check_name(path)
    for stage in state.network.stages:
        if type(stage.layer) not in _LAYERS:
            raise NetworkError(
                f"Layer {stage.name} is the custom layer {type(stage.layer).__name__}, whose "
                "Python code has no ONNX form. Only built-in layers can be exported."
            )
    scaling = state.scaling if example is None else model.scaling_for(example)
    if not scaling:
        raise SettingError(
            "The model has not been trained, so its input's units are unknown. Train it, or "
            "show it samples: export_onnx(model, path, example=samples)."
        )
    storage.write_output(path, _convert(state, scaling).SerializeToString())


def export_sliding(
    network: Network, vector: Array, path: Path, reach: int, classes: list[str]
) -> None:
    """Write a line reader's network, which has windows only, with a free width as well.

    The input gets `reach` zeros on either side, and their own frames are dropped again.
    """
    _check_name(path)
    chain = _Chain(network.input_shape)
    stride = network.input_shape[2] // network.output_shape[2]
    chain.pad((0, reach), (0, reach + stride - 1))
    _stages(chain, network, vector)
    chain.add("Slice", [0, reach // stride], [len(classes), -reach // stride], [1, 3])
    chain.add("Squeeze", [2])
    chain.add("Softmax", axis=1, output="probabilities")
    taken: _Axes = (*network.input_shape[:2], "width")
    proto = _proto(chain, taken, (len(classes), "frames"), ["probabilities"], {"classes": classes})
    storage.write_output(path, proto.SerializeToString())


def _check_name(path: Path) -> None:
    if path.suffix.lower() != ".onnx":
        raise WriteError(f"Cannot write {path}: the name of an ONNX file must end in .onnx.")


class _Chain:
    """A graph whose every node takes the output of the one before.

    The network's own values are `gain` times those of the last node. Constant factors are carried
    along like that and folded into the next weights, so that a runtime sees a plain convolution
    or product followed by a plain activation, which it runs as one operation.
    """

    def __init__(self, shape: Shape) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.value, self.shape, self.gain = "input", shape, 1.0

    def add(self, operator: str, *operands: Any, output: str = "", **attributes: Any) -> None:
        """operator(the last value, *operands). The last value may be placed among them as `...`."""
        if not any(operand is ... for operand in operands):
            operands = (..., *operands)
        inputs = [self.value if each is ... else self._constant(each) for each in operands]
        self.value = output or f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [self.value], **attributes))

    def reshape(self, shape: Shape) -> None:
        if shape != self.shape:
            self.add("Reshape", [0, *shape])  # 0 keeps the batch size
            self.shape = shape

    def pad(self, before: tuple[int, int], after: tuple[int, int], value: float = 0.0) -> None:
        if any(before + after):
            self.add("Pad", [0, 0, *before, 0, 0, *after], value)

    def settle(self) -> None:
        """Apply the carried factor."""
        if self.gain != 1:
            self.add("Mul", self.gain)
            self.gain = 1.0

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name


def _convert(state: ModelState, scaling: Scaling) -> onnx.ModelProto:
    network, goal = folded(state.network), prediction.targets_of(state)
    chain = _Chain(scaling.shape)
    _inputs(chain, scaling, network.input_shape)
    _stages(chain, network, state.folded_vector)
    chain.reshape((network.outputs,))
    chain.settle()
    metadata: dict[str, Any] = {"columns": state.columns, "preparation": state.preparation}
    if state.encoding and not state.encoding.pictures:
        metadata["features"] = state.encoding.features
        metadata["encoding"] = [asdict(column) for column in state.encoding.columns]
    if isinstance(scaling, Pixels):
        metadata["input_range"] = scaling.low, scaling.high
    if isinstance(goal, RegressionTargets):
        results = ["values"]
        chain.add("Mul", np.array(goal.scale, float))
        chain.add("Add", np.array(goal.offset, float), output="values")
    else:
        results, metadata["classes"] = ["probabilities", "outputs", "scores"], goal.names
        chain.add("Identity", output="outputs")
        chain.add("Mul", float(prediction.loss_of(state).gain))
        chain.add("Softmax", axis=1, output="probabilities")
        # onnxruntime's users take the first output, and OpenCV's plain forward() gives the last.
        chain.add("Identity", output="scores")
    return _proto(chain, scaling.shape, (network.outputs,), results, metadata)


def _proto(
    chain: _Chain, taken: _Axes, given: _Axes, results: list[str], metadata: dict[str, Any]
) -> onnx.ModelProto:
    def batch(name: str, *shape: int | str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", *shape])

    outputs = [batch(name, *given) for name in results]
    graph = helper.make_graph(
        chain.nodes, "gpunet", [batch("input", *taken)], outputs, chain.constants
    )
    proto = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="gpunet",
        producer_version=version("gpunet"),
    )
    helper.set_model_props(
        proto, {name: json.dumps(value) for name, value in metadata.items() if value}
    )
    return proto


def _inputs(chain: _Chain, scaling: Scaling, shape: Shape) -> None:
    """The scaling and the margin; see `InputTransform`."""
    transform, margin = scaling.transform, 0.0
    if isinstance(scaling, Pixels):
        margin, chain.gain = transform.offset / transform.scale, transform.scale
        _subtract(chain, np.array(scaling.low - margin), transform.scale)
    elif isinstance(scaling, Features):
        column = (-1,) + (1,) * (len(scaling.shape) - 1)
        factor = 1 / np.reshape(scaling.deviation, column)
        _subtract(chain, np.reshape(scaling.mean, column).astype(float), factor)
        chain.add("Mul", factor)
    if len(shape) > 1:
        chain.reshape(transform.shape)
        down, across = (volume(shape)[axis] - transform.shape[axis] for axis in (1, 2))
        chain.pad((down // 2, across // 2), (down - down // 2, across - across // 2), margin)
        chain.shape = volume(shape)


def _subtract(chain: _Chain, origin: Array, factor: Array | float) -> None:
    """In two steps, if one float32 cannot hold the origin finely enough for the data's spread."""
    chain.add("Sub", origin)
    rest = origin - origin.astype(np.float32)
    if abs(rest * factor).max() > 1e-7:
        chain.add("Sub", rest)


def _stages(chain: _Chain, network: Network, vector: Array) -> None:
    views = network.views(vector)
    for stage in network.stages:
        _stage(chain, stage, {n: views[f"{stage.name}.{n}"] for n in stage.parameter_shapes})


def _stage(chain: _Chain, stage: Stage, parameters: dict[str, Array]) -> None:
    operator, steepness, amplitude = _ACTIVATIONS.get(stage.layer.activation or "", ("", 1.0, 1.0))
    if isinstance(stage.layer, BatchNorm):  # one that could not be folded
        parameters = dict(zip(("weight", "bias"), as_affine(parameters.values()), strict=True))
    if "weight" in parameters:
        weight, bias = parameters["weight"].astype(float), parameters["bias"].astype(float)
        parameters = {"weight": weight * chain.gain * steepness, "bias": bias * steepness}
        chain.gain, steepness = 1.0, 1.0
    _LAYERS[type(stage.layer)](chain, stage.layer, stage.input, **parameters)
    if operator:
        chain.gain *= steepness
        chain.settle()
        chain.add(operator)
        chain.gain = amplitude


def _dense(chain: _Chain, layer: Any, shape: Shape, weight: Array, bias: Array) -> None:
    chain.reshape((math.prod(shape),))
    chain.add("Gemm", weight.reshape(len(bias), -1), bias, transB=1)
    chain.shape = bias.shape


def _conv(chain: _Chain, layer: Conv, shape: Shape, weight: Array, bias: Array) -> None:
    geometry = layer.geometry(shape)
    if geometry.covers_input:
        return _dense(chain, layer, shape, weight, bias)
    chain.reshape(geometry.input)
    kernels, pads = layer.full_kernels(shape, weight)[0], geometry.before + geometry.after
    chain.add("Conv", kernels, bias, kernel_shape=geometry.size, strides=geometry.stride, pads=pads)
    chain.shape = geometry.output


def _local(chain: _Chain, layer: Local, shape: Shape, weight: Array, bias: Array) -> None:
    """One matrix product per position, with the samples as its columns."""
    geometry = layer.geometry(shape)
    windows = _windows(geometry)
    chain.reshape(geometry.input)
    chain.pad(geometry.before, geometry.after)
    chain.add("Flatten")
    chain.add("Transpose", perm=(1, 0))
    chain.add("Gather", windows)
    matrices = layer.full_kernels(shape, weight).reshape(len(windows), layer.maps, -1)
    chain.add("MatMul", matrices, ...)
    chain.add("Transpose", perm=(2, 1, 0))
    chain.add("Add", bias.reshape(layer.maps, -1))
    chain.shape = layer.maps, len(windows)


def _windows(geometry: Geometry) -> Array:
    """(positions, window): where each window's units lie in the flattened, padded input."""
    maps, (down, across) = geometry.input[0], geometry.stride
    units = np.arange(maps * math.prod(geometry.padded)).reshape(maps, *geometry.padded)
    windows = sliding_window_view(units, (maps, *geometry.size))[0, ::down, ::across]
    return windows.reshape(math.prod(geometry.output[1:]), -1)


def _subsample(chain: _Chain, layer: Subsample, shape: Shape, weight: Array, bias: Array) -> None:
    _pool(chain, layer, shape, "AveragePool")
    chain.add("Mul", weight[:, None, None] * math.prod(layer.window(shape)))
    chain.add("Add", bias[:, None, None])


def _batch_norm(chain: _Chain, layer: BatchNorm, shape: Shape, weight: Array, bias: Array) -> None:
    chain.reshape(shape)
    column = (-1,) + (1,) * (len(shape) - 1)
    chain.add("Mul", weight.reshape(column))
    chain.add("Add", bias.reshape(column))


def _global_pool(chain: _Chain, layer: GlobalAvgPool, shape: Shape) -> None:
    chain.reshape(volume(shape))
    chain.add("GlobalAveragePool")
    chain.shape = shape[0], 1, 1


def _pool(chain: _Chain, layer: Any, shape: Shape, operator: str = "MaxPool") -> None:
    """The carried factor is positive, so it passes through."""
    chain.reshape(volume(shape))
    chain.add(operator, kernel_shape=layer.window(shape), strides=layer.window(shape))
    chain.shape = volume(layer.output_shape(shape))


def _rbf(chain: _Chain, layer: Rbf, shape: Shape, centres: Array) -> None:
    chain.settle()
    chain.reshape((1, math.prod(shape)))
    chain.add("Sub", centres)
    chain.add("ReduceSumSquare", axes=[2], keepdims=0)
    chain.shape = (layer.units,)


_LAYERS: dict[type, Callable[..., None]] = {
    AvgPool: partial(_pool, operator="AveragePool"),
    BatchNorm: _batch_norm,
    Conv: _conv,
    Dense: _dense,
    Dropout: lambda *_: None,
    GlobalAvgPool: _global_pool,
    Local: _local,
    MaxPool: _pool,
    Rbf: _rbf,
    Subsample: _subsample,
}
