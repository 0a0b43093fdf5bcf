"""Samples with their labels, and data sets made of two such halves."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpunet.errors import DataError, SettingError

Array = NDArray[Any]
Classes = tuple[int, ...] | tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Samples:
    """Inputs in their file's own units, with one label each.

    inputs: pictures (N, H, W) or (N, C, H, W), uint8 where the values allow and else float32;
        or plain features (N, F), float32.
    labels: (N,) the labels themselves, never positions in a list of classes: integers or text
        for classes, floats for a regression target.
    """

    inputs: Array
    labels: Array

    def __post_init__(self) -> None:
        if len(self.inputs) != len(self.labels):
            raise DataError(
                f"{len(self.inputs):,} samples have {len(self.labels):,} labels. "
                "Give one label for each sample."
            )

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True, eq=False)
class Dataset:
    """What a network is trained and tested on.

    classes: in natural order (2 before 10) or the data set's own; None for regression.
    columns: the names of the features, where a table has a header.
    notes: the decisions taken while loading, as sentences for the user.
    """

    train: Samples
    test: Samples
    classes: Classes | None
    columns: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()


def hold_out(samples: Samples, share: float, seed: int) -> tuple[Samples, Samples]:
    """Split samples at random into (kept, held out), each in its original order.

    Every class gives up `share` of its samples, to within one, and keeps at least one.
    Float labels are a regression target, and count as one class.
    """
    held = _choose(samples.labels, share, seed)
    inputs, labels = samples.inputs, samples.labels
    return Samples(inputs[~held], labels[~held]), Samples(inputs[held], labels[held])


def hold_out_in_place(samples: Samples, share: float, seed: int) -> tuple[Samples, Samples]:
    """The same split without a copy: the held-out samples swap places with the last ones."""
    held = _choose(samples.labels, share, seed)
    inputs, labels, kept = samples.inputs, samples.labels, np.count_nonzero(~held)
    front, back = np.flatnonzero(held[:kept]), kept + np.flatnonzero(~held[kept:])
    for start in range(0, len(front), 1024):
        a, b = front[start : start + 1024], back[start : start + 1024]
        for array in (inputs, labels):
            array[a], array[b] = array[b], array[a]
    return Samples(inputs[:kept], labels[:kept]), Samples(inputs[kept:], labels[kept:])


def _choose(labels: Array, share: float, seed: int) -> Array:
    """A mask of the samples to hold out."""
    if not 0 < share < 1:
        raise SettingError(f"The share to hold out must lie between 0 and 1, not {share}.")
    groups = np.zeros(len(labels), np.uint8) if labels.dtype.kind == "f" else labels
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[np.argsort(groups[order], kind="stable")]
    _, starts, counts = np.unique(groups[order], return_index=True, return_counts=True)
    # Rounding the running total, not each class, keeps the overall share when classes are small.
    spare = np.where(counts > 1, counts, 0)
    quotas = np.diff(np.ceil(np.round(share * np.cumsum(spare), 6)), prepend=0)
    rank = np.arange(len(labels)) - np.repeat(starts, counts)
    held = np.zeros(len(labels), bool)
    held[order] = rank < np.repeat(np.minimum(quotas, counts - 1), counts)
    if not held.any():
        raise DataError(
            f"None of the {len(labels):,} samples can be held out, since no class has two. "
            "Add samples, or name a test set with --test-data."
        )
    return held
