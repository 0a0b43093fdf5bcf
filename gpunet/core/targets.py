"""What a network's outputs stand for: classes, or quantities."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpunet.backend.base import Array, to_host
from gpunet.core.labels import MAX_CLASSES, MAX_LABEL, is_one_hot, is_whole, listed, natural_key
from gpunet.core.network import Network
from gpunet.errors import DataError, LimitError
from gpunet.layers.activations import ACTIVATIONS
from gpunet.layers.settings import LARGE, finite_row


@dataclass(frozen=True)
class Classes:
    """Output i stands for names[i]. The names are all whole numbers, or all text."""

    kind: ClassVar[str] = "classes"
    names: tuple[Any, ...]

    def __post_init__(self) -> None:
        _check_count(len(self.names))
        whole = all(type(name) is int and abs(name) < 2**63 for name in self.names)
        text = all(type(name) is str and len(name) <= MAX_LABEL for name in self.names)
        if not isinstance(self.names, tuple) or not (whole or text):
            raise DataError(
                f"Classes must all be whole numbers, or all text of at most {MAX_LABEL} characters."
            )
        if len(np.unique(self.names)) != len(self.names):
            raise DataError(f"The classes must all differ, but they are {_some(self.names)}.")

    @classmethod
    def of(cls, names: Iterable[Any], network: Network) -> "Classes":
        if not isinstance(names, Iterable) or isinstance(names, set | frozenset):
            raise DataError(f"The classes must be a list, in the outputs' order, not {names!r}.")
        plain = tuple(_flat(label_array(list(names))).tolist())
        if len(plain) != network.outputs:
            raise DataError(
                f"The network has {network.outputs} outputs, but there are {len(plain)} "
                f"classes: {_some(plain)}."
            )
        return cls(plain)

    def encode(self, labels: Array) -> Array:
        """Each label's position. Where the classes are words, positions may stand for them."""
        found, unknown = self._find(labels)
        if len(unknown):
            raise DataError(
                f"The label {unknown[0].item()!r} is not one of the model's classes: "
                f"{_some(self.names)}. Remove its samples, fine-tune the model on it, or train a "
                "new one (in Python, name its classes: Model(..., classes=[...]))."
            )
        return found.astype(np.int32)

    def lacking(self, labels: Array) -> list[Any]:
        """The labels that are no class, once each and in natural order."""
        unknown = self._find(labels)[1]
        if len(unknown) and isinstance(self.names[0], str):  # then no number is a position
            unknown = self._find(_flat(labels).astype(str))[1]
        return sorted(np.unique(unknown).tolist(), key=lambda name: natural_key(str(name)))

    def _find(self, labels: Array) -> tuple[Array, Array]:
        """The labels' positions, and those of the labels that have none."""
        names = np.array(self.names)
        if is_one_hot(labels) and labels.shape[1] == len(names):
            return labels.argmax(1), names[:0]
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
        return found, labels[names[found] != labels]


@dataclass(frozen=True)
class RegressionTargets:
    """Regression: quantity i = offset[i] + scale[i] * output i."""

    kind: ClassVar[str] = "quantities"
    offset: tuple[float, ...]
    scale: tuple[float, ...]

    def __post_init__(self) -> None:
        rows = (self.offset, self.scale)
        if not all(finite_row(row, len(self.scale)) for row in rows) or min(self.scale) <= 0:
            raise DataError("RegressionTargets need a finite offset and a positive scale each.")

    def encode(self, labels: Array) -> Array:
        return ((columns(labels, len(self.scale)) - self.offset) / self.scale).astype(np.float32)

    def decode(self, outputs: Array) -> Array:
        values = to_host(outputs) * np.array(self.scale) + self.offset
        return values[:, 0] if len(self.scale) == 1 else values


Targets = Classes | RegressionTargets
TARGETS: dict[str, type[Targets]] = {
    Classes.kind: Classes,
    RegressionTargets.kind: RegressionTargets,
}


def labels_for(labels: Any, samples: int) -> Array:
    """`labels` as a host array with one entry per sample."""
    array = label_array(labels)
    if len(array) != samples:
        raise DataError(f"There are {samples:,} samples but {len(array):,} labels.")
    return array


def presumed(network: Network) -> Targets:
    """What an untrained model's outputs are taken for."""
    if network.outputs == 1:
        return RegressionTargets((0.0,), (1.0,))
    last: Any = network.layers[-1]
    if network.gives_distances and last.characters:
        digits = last.characters.isdecimal()
        return Classes(tuple(map(int if digits else str, last.characters)))
    _check_count(network.outputs)
    return Classes(tuple(range(network.outputs)))


def infer(labels: Array, network: Network, squared_error: bool, rescale: bool) -> Targets:
    """One label per sample means classes; one value per output means regression."""
    per_output = labels[0].size == network.outputs and labels.dtype.kind != "U"
    if per_output and (squared_error or not is_one_hot(labels)):
        return _regression_targets(columns(labels, network.outputs), network, rescale)
    targets = presumed(network)
    if labels.dtype.kind == "U":
        names = np.unique(_flat(labels)).tolist()
        if isinstance(targets, RegressionTargets) or not set(names) <= set(map(str, targets.names)):
            return Classes.of(sorted(names, key=natural_key), network)
    return targets


def _regression_targets(values: Array, network: Network, rescale: bool) -> RegressionTargets:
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
    return RegressionTargets(
        tuple(offset.tolist()), tuple(np.where(scale > 0, scale, 1.0).tolist())
    )


def columns(labels: Array, outputs: int) -> Array:
    """Regression targets as (samples, outputs) floats."""
    if labels.dtype.kind not in "biuf" or labels[0].size != outputs:
        raise DataError(
            f"The model predicts {outputs} number(s) per sample, but the labels are "
            f"{labels.dtype} of shape {labels.shape}."
        )
    values = labels.reshape(len(labels), outputs).astype(float)
    if not (sound := (abs(values) <= LARGE).all(1)).all():
        raise DataError(
            f"The target at index {sound.argmin()} is NaN, infinite or beyond {LARGE:g}. "
            "Correct or remove it."
        )
    return values


def label_array(labels: Any) -> Array:
    """Labels as a host array of numbers or of text."""
    try:
        array = np.atleast_1d(to_host(labels))
        if array.dtype.kind in "OT":
            labels = array.tolist()
            array = np.array(labels)
        array = np.char.decode(array) if array.dtype.kind == "S" else array
    except ValueError:
        raise DataError("The labels are not all of the same shape, or not valid text.") from None
    if isinstance(labels, list | tuple) and array.dtype.kind in "OU" and array.ndim == 1:
        for index, label in enumerate(labels):
            if label is None or (isinstance(label, float) and math.isnan(label)):
                raise DataError(f"The label at index {index} is missing. Remove that sample.")
    if array.dtype.kind not in "biufU":
        raise DataError(f"Labels must be numbers or text, but these are of type {array.dtype}.")
    return array


def _flat(labels: Array) -> Array:
    """Class labels as a row of whole numbers or of text."""
    if labels.size != len(labels):
        raise DataError(f"The labels have the shape {labels.shape}. Give one label per sample.")
    labels = labels.ravel()
    if labels.dtype.kind == "U":
        return labels
    if labels.dtype.kind == "f" and not is_whole(labels):
        odd = next(label for label in labels if not is_whole(label))
        raise DataError(
            f"The label {odd:g} is no class. For regression, give the network one "
            "output per target value."
        )
    return labels.astype(np.int64)


def _check_count(classes: int) -> None:
    if classes > MAX_CLASSES:
        raise LimitError(f"{classes:,} classes are past the limit of {MAX_CLASSES:,}. Use fewer.")


def _some(names: tuple[Any, ...]) -> str:
    return listed(list(map(repr, names)), 12)
