"""Samples with their labels, and data sets made of two such halves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpunet.core.columns import Encoding
from gpunet.errors import DataError

Array = NDArray[Any]
Classes = tuple[int, ...] | tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Samples:
    """Inputs in their file's own units, with one label each.

    inputs: pictures (N, H, W) or (N, C, H, W), uint8 where the values allow and else float32;
        or plain features (N, F), float32 unless that would blur them, as it does Unix times.
    labels: (N,) the labels themselves, never positions in a list of classes: integers or text
        for classes, floats for a regression target.
    origins: each sample's "file", its "row" in a table or its "index" in an array, as `unit` says.
    groups: samples with the same number belong together, such as the rows of one patient.
    """

    inputs: Array
    labels: Array
    origins: Array | None = None
    unit: str = "index"
    groups: Array | None = None

    def __post_init__(self) -> None:
        if len(self.inputs) != len(self.labels):
            raise DataError(
                f"{len(self.inputs):,} samples have {len(self.labels):,} labels. "
                "Give one label for each sample."
            )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> list[str]:
        """Where each sample is to be found: a file's path, "row 12" or "#11"."""
        prefix = {"file": "", "row": "row ", "index": "#"}[self.unit]
        origins = range(len(self)) if self.origins is None else self.origins.tolist()
        return [f"{prefix}{origin}" for origin in origins]

    def take(self, which: Array | slice) -> "Samples":
        origins = np.arange(len(self)) if self.origins is None else self.origins
        groups = None if self.groups is None else self.groups[which]
        return Samples(self.inputs[which], self.labels[which], origins[which], self.unit, groups)


@dataclass(frozen=True, eq=False)
class Dataset:
    """What a network is trained and tested on.

    classes: in natural order (2 before 10) or the data set's own; None for regression.
    columns: the names of the columns that are used, where a table has a header.
    notes: the decisions taken while loading, as sentences for the user.
    validation: a third part, where the source has one beside its test half.
    encoding: how a table's columns became the features.
    held_out: see `gpunet.data.split.HeldOut`.
    """

    train: Samples
    test: Samples
    classes: Classes | None
    columns: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    validation: Samples | None = None
    encoding: Encoding | None = None
    held_out: Mapping[str, str] = field(default_factory=dict)
