"""A model as tensors and JSON. The file holds names and settings, never code."""

import base64
import inspect
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpunet.core.columns import Column, Encoding
from gpunet.core.loss_choice import named_loss
from gpunet.core.network import Network
from gpunet.core.outliers import OutlierDetector
from gpunet.core.samples import fits
from gpunet.core.scaling import KINDS, SCALINGS, Pixels
from gpunet.core.state import AbsentLoss, Epoch, ModelState
from gpunet.core.targets import TARGETS, RegressionTargets
from gpunet.errors import ModelFileError, NetworkError
from gpunet.io import storage
from gpunet.layers import BUILT_IN, Custom, Layer
from gpunet.losses import LOSSES, Loss
from gpunet.optimizers import Optimizer
from gpunet.preprocessing.preparation import style_of

_BUILT_IN = {kind.__name__: kind for kind in BUILT_IN}
_COMMON = tuple(field.name for field in fields(Layer))


def write(path: Path, state: ModelState) -> None:
    metadata = {
        "network": describe_network(state.network),
        "scaling": describe(state.scaling),
        "targets": describe(state.targets),
        "loss": describe(_storable(state.loss)),
        "screen": describe(state.detector),
        "history": state.history,
        "preparation": state.preparation,
        "columns": state.columns,
        "encoding": state.encoding and _describe_encoding(state.encoding),
        "held_out": state.held_out,
    }
    if not state.scaling:
        metadata["scaling_kind"] = state.scaling_kind
    storage.write(path, "model", state.network.views(state.vector), metadata)


def read(path: Path, layers: Iterable[type[Custom]] = ()) -> ModelState:
    own = {kind.__name__: kind for kind in map(_custom_class, layers)}
    with storage.reading(path, "model") as (metadata, fetch):
        described = metadata["network"]
        network = Network(
            described["input"], (_layer(path, each, own) for each in described["layers"])
        )
        network.check_size()
        state = ModelState(
            network,
            network.pack(fetch({name: slot.shape for name, slot in network.slots.items()})),
            revive(metadata["scaling"], SCALINGS),
            revive(metadata["targets"], TARGETS),
            revive(metadata["loss"], {**LOSSES, AbsentLoss.kind: AbsentLoss}),
            None if metadata["screen"] is None else OutlierDetector(**frozen(metadata["screen"])),
            tuple(epochs_of(metadata["history"])),
            metadata["preparation"],
            frozen(metadata["columns"]),
            metadata.get("scaling_kind", "auto"),
            _encoding(metadata["encoding"]) if metadata.get("encoding") else None,
            dict(metadata.get("held_out", {})),
        )
        _check(state)
        return state


def describe(value: Any) -> Any:
    """A dataclass as JSON values. One of several kinds says which it is.

    A user's own loss or optimizer is described well enough to be told from another, not revived.
    """
    if _is_custom(value):
        settings = {name: repr(setting) for name, setting in vars(value).items()}
        return {"kind": value.name, "custom": True, "settings": settings}
    if not is_dataclass(value):
        return value
    settings = {field.name: describe(getattr(value, field.name)) for field in fields(value)}
    kind = getattr(value, "kind", None) or getattr(value, "name", None)
    return {"kind": kind, **settings} if kind else settings


def revive(described: Mapping[str, Any] | None, kinds: Mapping[str, Any]) -> Any:
    """The inverse of `describe`. A field that is newer than the file takes its default."""
    if described is None:
        return None
    settings = frozen(described)
    return kinds[settings.pop("kind")](**settings)


def frozen(value: Any) -> Any:
    """JSON's lists as the tuples that they were."""
    if isinstance(value, dict):
        return {name: frozen(item) for name, item in value.items()}
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def epochs_of(history: Any) -> list[Epoch]:
    """A file's history, once it is known to be one."""
    for entry in history:
        numbers = all(type(value) in (int, float) for value in entry.values())
        if not numbers or not {"epoch", "loss"} <= entry.keys():
            raise ValueError("its history is not a list of epochs")
    return list(history)


def describe_network(network: Network) -> dict[str, Any]:
    return {"input": network.input_shape, "layers": list(map(_describe_layer, network.layers))}


def _describe_encoding(encoding: Encoding) -> dict[str, Any]:
    """Without the settings that have their defaults: a table may have 200,000 columns."""

    def brief(column: Column) -> dict[str, Any]:
        return {
            each.name: getattr(column, each.name)
            for each in fields(column)
            if getattr(column, each.name) != each.default
        }

    columns, labels = (list(map(brief, each)) for each in (encoding.columns, encoding.labels))
    return vars(encoding) | {"columns": columns, "labels": labels}


def _encoding(described: Mapping[str, Any]) -> Encoding:
    parts = {
        key: tuple(Column(**each) for each in frozen(described[key]))
        for key in ("columns", "labels")
    }
    return Encoding(**{**described, **parts})


def _is_custom(rule: Any) -> bool:
    return isinstance(rule, Loss | Optimizer) and not type(rule).__module__.startswith("gpunet.")


def _storable(loss: Any) -> Any:
    return AbsentLoss(loss.name, loss.gain) if _is_custom(loss) else loss


def _describe_layer(layer: Layer) -> dict[str, Any]:
    kind = type(layer)
    if kind in BUILT_IN:
        return {"kind": kind.__name__, "settings": vars(layer)}
    try:
        settings = json.loads(json.dumps(vars(layer), allow_nan=False, default=np.generic.item))
        same = frozen(vars(_build(_custom_class(kind), settings))) == frozen(vars(layer))
    except (TypeError, ValueError):
        same = False
    if not same:
        raise NetworkError(
            f"{kind.__name__} cannot be saved. It must subclass Custom, and its attributes must be "
            "its constructor's arguments, unchanged: numbers, text, or tuples of them."
        )
    return {"kind": kind.__name__, "custom": True, "settings": settings}


def _layer(path: Path, described: Mapping[str, Any], own: Mapping[str, type[Layer]]) -> Layer:
    name, settings = described["kind"], described["settings"]
    if not described.get("custom"):
        return _BUILT_IN[name](**frozen(settings))
    if not name.isidentifier():
        raise ValueError("a custom layer has no name")
    if name not in own:
        raise ModelFileError(
            f"{path} uses the custom layer {name}, and a model file holds no code. Pass the "
            f"class: gpunet.load(path, layers=[{name}]), or --layers FILE.py."
        )
    try:
        return _build(own[name], settings)
    except TypeError as error:
        raise ModelFileError(
            f"{path} was saved with another version of the class {name}: {error}."
        ) from error


def _build(kind: type[Layer], settings: Mapping[str, Any]) -> Layer:
    """A custom layer. Its constructor need not take the settings that all layers have."""
    arguments, taken = frozen(settings), inspect.signature(kind).parameters
    common = {name: arguments[name] for name in _COMMON if name in arguments}
    layer = kind(**{k: v for k, v in arguments.items() if k in taken or k not in common})
    vars(layer).update(common)
    Layer.__post_init__(layer)
    return layer


def _custom_class(kind: Any) -> type[Custom]:
    if not isinstance(kind, type) or not issubclass(kind, Custom):
        raise NetworkError(f"layers= takes subclasses of gpunet.layers.Custom, not {kind!r}.")
    return kind


def _check(state: ModelState) -> None:
    """Refuse parts that do not belong together, now rather than at the first prediction."""
    network, scaling = state.network, state.scaling
    targets, columns = state.targets, state.columns
    if scaling and not fits(scaling.shape, network.input_shape):
        raise ValueError("its samples' shape does not suit its network")
    if state.scaling_kind not in KINDS:
        raise ValueError("its kind of scaling is unknown")
    if targets and any(len(part) != network.outputs for part in vars(targets).values()):
        raise ValueError("its classes or targets do not match its outputs")
    if isinstance(state.loss, Loss):
        named_loss(state.loss, network, not isinstance(targets, RegressionTargets))
    if state.detector:
        if not isinstance(scaling, Pixels) or len(scaling.shape) != 3:
            raise ValueError("it has an outlier detector for pictures, but takes no pictures")
        with np.errstate(all="raise", under="ignore"):
            likeness = state.detector.likeness(Pixels((1, 2, 2)), np.eye(1, 4, dtype=np.uint8))
        if likeness.shape != (1,) or not 0 <= likeness[0] <= 1:
            raise ValueError("its outlier detector gives no finite scores")
    if columns is not None and {type(columns), *map(type, columns)} != {tuple, str}:
        raise ValueError("its columns are not a list of names")
    if state.encoding and scaling and len(state.encoding.features) != math.prod(scaling.shape):
        raise ValueError("its columns do not match its inputs")
    for bits in state.held_out.values():
        base64.b64decode(bits, validate=True)
    style_of(state.preparation)
