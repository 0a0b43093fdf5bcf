"""What the readers of all formats share: the request they get and the part they return."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from gpunet.core.columns import Encoding
from gpunet.data.samples import Array, Classes, Samples
from gpunet.errors import SettingError

if TYPE_CHECKING:
    from PIL.Image import Image

Half = Literal["train", "validation", "test"]
Shape = tuple[int, int, int]
Size = int | tuple[int, int] | Literal["auto"]
"""The longer side, or (width, height)."""
Prepare = Callable[["Image", Shape], Array]
Report = Callable[[str], object]

HALVES: dict[Half, str] = {
    "train": "train(ing)?",
    "validation": "val(id(ation)?)?",
    "test": "test(ing)?",
}
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
TABLES = (".csv", ".tsv", ".txt", ".data", ".dat", ".tra", ".tes", ".parquet", *WORKBOOKS)


@dataclass(frozen=True)
class Request:
    """How to read a source. `gpunet.data.load` describes the first fields."""

    label: str | int | None = None
    task: str | None = None
    shape: tuple[int, ...] | None = None
    prepare: Prepare | None = None
    columns: Sequence[str] | None = None
    report: Report | None = None
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    group: str | None = None
    decimal: str | None = None
    encoding: Encoding | None = None  # of the model or the training table, for a table to follow
    classes: Sequence[int | str] | None = None  # the same
    survey: Callable[[list[tuple[str, Path]]], Shape | None] | None = None  # of (class, file)
    preview: Callable[[Shape, list[Any]], object] | None = None  # of a new shape, and the labels
    grouped: bool = True  # False, for a run begun in format 1: no groups, and no validation part
    size: Size | None = None  # of picture files; with None, as `gpunet.data.load` has them
    signal: bool | None = None  # the samples are signals, and so no pictures; None is to be judged

    def __post_init__(self) -> None:
        if self.task not in (None, "classify", "regress"):
            raise SettingError(f"--task is classify or regress, not {self.task!r}.")
        if self.decimal not in (None, "point", "comma"):
            raise SettingError(f"--decimal is point or comma, not {self.decimal!r}.")

    @property
    def mark(self) -> str | None:
        return {"point": ".", "comma": ",", None: None}[self.decimal]


@dataclass(frozen=True)
class Part:
    """One half of a source, with what was learnt while reading it."""

    samples: Samples  # of a table: `gpunet.preprocessing.columns.encoding.values`, not yet encoded
    classes: Classes | None = None  # only where the source has its own order
    encoding: Encoding | None = None
    notes: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # why each unreadable picture was left out
    whole: bool = False  # it stands in for a test half that the source lacks


class Entry(NamedTuple):
    """A picture file. Those of one group stay on one side of a split."""

    path: Path
    label: str | int | float
    half: Half
    group: int


class Listing(NamedTuple):
    entries: list[Entry]
    notes: Sequence[str] = ()
    tables: Sequence[Path] = ()  # that gave the labels


def half_of(name: str) -> Half | None:
    """seg_train, TrainingSet and test1 are halves, but not trainers or contest."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W\d_]+", " ", name).lower()
    found = [half for half, word in HALVES.items() if re.search(rf"\b{word}(set|data)?\b", words)]
    return found[0] if len(found) == 1 else None


def halves_of(root: Path, pictures: list[Path]) -> tuple[dict[Path, Half], dict[Path, list[str]]]:
    """The half of each folder of pictures that has one, and the rest of its path."""
    parts = {folder: folder.relative_to(root).parts for folder in {p.parent: 0 for p in pictures}}
    # A train is a vehicle too, so innermost folders are halves only if they all are, or pair up.
    parents = {parent for folder in parts for parent in folder.parents}
    last = [half_of(each[-1]) if each else None for f, each in parts.items() if f not in parents]
    if None in last:
        innermost = {"train", "test"} <= set(last) and last.count(None) == 1
    else:
        innermost = len(last) == 1 or len(set(last)) > 1
    found, paths = {}, {}
    for folder, names in parts.items():
        marks = list(map(half_of, names))
        if not innermost and folder not in parents:
            marks[-1:] = [None] * bool(names)
        found[folder] = next(filter(None, reversed(marks)), None)
        paths[folder] = [name for name, mark in zip(names, marks, strict=True) if not mark]
    complete = "train" in found.values()
    halves = {folder: half or "train" for folder, half in found.items() if half or not complete}
    return halves, {folder: paths[folder] for folder in halves}
