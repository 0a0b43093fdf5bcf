"""A model as tensors and JSON. The file holds names and settings, never code."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpunet import storage
from gpunet.errors import ModelFileError, NetworkError
from gpunet.layers import BUILT_IN, Custom, Layer
from gpunet.losses import LOSSES
from gpunet.network import Network
from gpunet.record import Record
from gpunet.rejection import Screen
from gpunet.samples import fits
from gpunet.scaling import SCALINGS
from gpunet.targets import TARGETS


def write(path: Path, record: Record) -> None:
    facts = {
        "network": describe_network(record.network),
        "scaling": describe(record.scaling),
        "targets": describe(record.targets),
        "loss": describe(record.loss),
        "screen": describe(record.screen),
        "history": record.history,
        "preparation": record.preparation,
        "columns": record.columns,
    }
    storage.write(path, "model", record.network.views(record.vector), facts)


def read(path: Path, layers: Iterable[type[Custom]] = ()) -> Record:
    own = {kind.__name__: kind for kind in layers}
    with storage.reading(path, "model") as (tensors, facts):
        described = facts["network"]
        network = Network(
            described["input"], [_layer(path, each, own) for each in described["layers"]]
        )
        network.check_size()
        record = Record(
            network,
            network.pack(tensors),
            _revive(facts["scaling"], SCALINGS),
            _revive(facts["targets"], TARGETS),
            _revive(facts["loss"], LOSSES),
            facts["screen"] and Screen(**_frozen(facts["screen"])),
            tuple(facts["history"]),
            facts["preparation"],
            _frozen(facts["columns"]),
        )
        _check(record)
        return record


def describe(value: Any) -> Any:
    """A dataclass as JSON values. One of several kinds says which it is."""
    if not is_dataclass(value):
        return value
    settings = {field.name: describe(getattr(value, field.name)) for field in fields(value)}
    kind = getattr(value, "kind", None) or getattr(value, "name", None)
    return {"kind": kind, **settings} if kind else settings


def describe_network(network: Network) -> dict[str, Any]:
    return {"input": network.input_shape, "layers": list(map(_describe_layer, network.layers))}


def _describe_layer(layer: Layer) -> dict[str, Any]:
    kind = type(layer)
    if kind in BUILT_IN:
        return {"kind": kind.__name__, "settings": asdict(layer)}
    try:
        settings = json.loads(json.dumps(vars(layer), allow_nan=False))
        kind(**_frozen(settings))
    except (TypeError, ValueError) as error:
        raise NetworkError(
            f"{kind.__name__} cannot be saved: its attributes must be its constructor's "
            f"arguments, and plain numbers, text or tuples ({error})."
        ) from error
    return {"kind": kind.__name__, "custom": True, "settings": settings}


def _layer(path: Path, described: Mapping[str, Any], own: Mapping[str, type[Layer]]) -> Layer:
    name = described["kind"]
    if described.get("custom") and name not in own:
        raise ModelFileError(
            f"{path} uses the custom layer {name}, and a model file holds no code. Pass the "
            f"class: gpunet.load(path, layers=[{name}]), or --layers FILE.py."
        )
    kinds = own if described.get("custom") else {kind.__name__: kind for kind in BUILT_IN}
    return kinds[name](**_frozen(described["settings"]))


def _revive(described: Mapping[str, Any] | None, kinds: Mapping[str, Any]) -> Any:
    if described is None:
        return None
    settings = _frozen(described)
    return kinds[settings.pop("kind")](**settings)


def _frozen(value: Any) -> Any:
    """JSON's lists as the tuples that they were."""
    if isinstance(value, dict):
        return {name: _frozen(item) for name, item in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _check(record: Record) -> None:
    """Refuse parts that do not belong together, now rather than at the first prediction."""
    network, scaling = record.network, record.scaling
    if scaling:
        if not fits(scaling.shape, network.input_shape):
            raise ValueError("its samples' shape does not suit its network")
        with np.errstate(all="ignore"):
            probe = scaling.store(np.zeros((1, *scaling.shape)), None) * scaling.feed.scale
        if not np.isfinite(probe).all():
            raise ValueError("its scaling is not finite")
    if record.targets and {len(part) for part in vars(record.targets).values()} != {
        network.outputs
    }:
        raise ValueError("its classes or targets do not match its outputs")
    if record.loss and (record.loss.gain < 0) != network.gives_distances:
        raise ValueError("its loss does not suit its network")
