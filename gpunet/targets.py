"""What a network's outputs stand for: classes, or quantities."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpunet.backend.base import Array, to_host
from gpunet.errors import DataError
from gpunet.layers.activations import ACTIVATIONS
from gpunet.network import Network


@dataclass(frozen=True)
class Classes:
    """Output i stands for names[i]. The names are all whole numbers, or all text."""

    kind: ClassVar[str] = "classes"
    names: tuple[Any, ...]

    @classmethod
    def of(cls, names: Iterable[Any], network: Network) -> "Classes":
        plain = tuple(_flat(np.array(list(names))).tolist())
        if len(set(plain)) != len(plain) or len(plain) != network.outputs:
            raise DataError(
                f"The network has {network.outputs} outputs, but there are {len(set(plain))} "
                f"different classes: {_some(plain)}."
            )
        return cls(plain)

    def encode(self, labels: Array) -> Array:
        """Each label's position. Where the classes are words, positions may stand for them."""
        names = np.array(self.names)
        if _is_one_hot(labels) and labels.shape[1] == len(names):
            return labels.argmax(1).astype(np.int32)
        labels = _flat(labels)
        if labels.dtype.kind == "U":
            names = names.astype(str)
        elif names.dtype.kind == "U":
            if any(name.isdecimal() for name in self.names):
                labels = labels.astype(str)
            else:
                names = np.arange(len(names))
        order = np.argsort(names)
        found = order[np.searchsorted(names[order], labels).clip(max=len(names) - 1)]
        if (unknown := names[found] != labels).any():
            raise DataError(
                f"The label {labels[unknown][0].item()!r} is not one of the model's classes: "
                f"{_some(self.names)}. A new model takes others as Model(..., classes=[...])."
            )
        return found.astype(np.int32)


@dataclass(frozen=True)
class Quantities:
    """Regression: quantity i = offset[i] + scale[i] * output i."""

    kind: ClassVar[str] = "quantities"
    offset: tuple[float, ...]
    scale: tuple[float, ...]

    def encode(self, labels: Array) -> Array:
        return ((_columns(labels, len(self.scale)) - self.offset) / self.scale).astype(np.float32)

    def decode(self, outputs: Array) -> Array:
        values = to_host(outputs) * np.array(self.scale) + self.offset
        return values[:, 0] if len(self.scale) == 1 else values


Targets = Classes | Quantities
TARGETS: dict[str, type[Targets]] = {Classes.kind: Classes, Quantities.kind: Quantities}


def labels_for(labels: Any, samples: int) -> Array:
    """`labels` as a host array with one entry per sample."""
    array = np.atleast_1d(to_host(labels))
    if len(array) != samples:
        raise DataError(f"There are {samples:,} samples but {len(array):,} labels.")
    return np.array(array.tolist()) if array.dtype == object else array


def presumed(network: Network) -> Targets:
    """What an untrained model's outputs are taken for."""
    if network.outputs == 1:
        return Quantities((0.0,), (1.0,))
    last: Any = network.layers[-1]
    if network.gives_distances and last.characters:
        digits = last.characters.isdecimal()
        return Classes(tuple(map(int if digits else str, last.characters)))
    return Classes(tuple(range(network.outputs)))


def infer(labels: Array, network: Network, squared_error: bool, rescale: bool) -> Targets:
    """One label per sample means classes; one value per output means regression."""
    per_output = labels[0].size == network.outputs and labels.dtype.kind != "U"
    if per_output and (squared_error or not _is_one_hot(labels)):
        return _quantities(_columns(labels, network.outputs), network, rescale)
    targets = presumed(network)
    if labels.dtype.kind in "US":
        names = np.unique(_flat(labels)).tolist()
        if isinstance(targets, Quantities) or not set(names) <= set(map(str, targets.names)):
            return Classes.of(sorted(names, key=natural_order), network)
    return targets


def natural_order(name: str) -> list[Any]:
    """A sort key under which 10 comes after 2."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]


def _quantities(values: Array, network: Network, rescale: bool) -> Quantities:
    """Standardised for a linear output; for any other, brought into its reach if they are not."""
    offset, scale = np.zeros(network.outputs), np.ones(network.outputs)
    activation = network.layers[-1].activation
    if rescale and not activation:
        offset, scale = values.mean(0), values.std(0)
    elif rescale and activation:
        low, high = ACTIVATIONS[activation].targets
        if values.min() < low or values.max() > high:
            scale = np.ptp(values, axis=0) / (0.8 * (high - low))
            offset = (values.min(0) + values.max(0) - scale * (low + high)) / 2
    return Quantities(tuple(offset.tolist()), tuple(np.where(scale > 0, scale, 1.0).tolist()))


def _columns(labels: Array, outputs: int) -> Array:
    if labels.dtype.kind not in "biuf" or labels[0].size != outputs:
        raise DataError(
            f"The model predicts {outputs} number(s) per sample, but the labels are "
            f"{labels.dtype} of shape {labels.shape}."
        )
    if not np.isfinite(labels).all():
        raise DataError("The target values hold NaN or an infinite value.")
    return labels.reshape(len(labels), outputs).astype(float)


def _flat(labels: Array) -> Array:
    """Class labels as a row of whole numbers or of text."""
    if labels.size != len(labels):
        raise DataError(f"The labels have the shape {labels.shape}. Give one label per sample.")
    labels = labels.ravel()
    if labels.dtype.kind not in "biuf":
        return labels.astype(str)
    if (
        labels.dtype.kind == "f"
        and (odd := ~np.isfinite(labels) | (labels != labels.round())).any()
    ):
        raise DataError(
            f"The label {labels[odd][0]:g} is no class. For regression, give the network one "
            "output per target value."
        )
    return labels.astype(np.int64)


def _is_one_hot(labels: Array) -> bool:
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def _some(names: tuple[Any, ...]) -> str:
    shown = list(map(repr, names))
    return ", ".join(shown if len(shown) <= 12 else [*shown[:10], "...", shown[-1]])
