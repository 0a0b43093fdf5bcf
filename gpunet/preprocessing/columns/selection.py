"""The columns that a model learns from, and a note for each decision."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunet.backend.base import Array
from gpunet.core.columns import Column, Encoding
from gpunet.core.labels import listed
from gpunet.core.samples import look_like_pictures, square_side
from gpunet.errors import DataError
from gpunet.preprocessing.columns import identifiers, matching, roles
from gpunet.preprocessing.columns.encoding import (
    categories,
    describe,
    kind_of,
    learn,
    summary,
    values,
)
from gpunet.preprocessing.columns.heading import LABEL_NAMES
from gpunet.preprocessing.columns.table import PANDAS, Table


@dataclass(frozen=True)
class Selection:
    labels: list[int]
    features: list[int]
    left_out: dict[int, str]
    """With the reason for each."""

    @property
    def groups(self) -> list[int]:
        return [c for c, reason in self.left_out.items() if reason == identifiers.REPEATED]

    def notes(self, table: Table) -> list[str]:
        first, last = table.title(self.labels[0]), table.title(self.labels[-1])
        label = first if first == last else f"one-hot, from {first} to {last}"
        doubts = [
            f"Most rows differ in {table.title(column)}. If it only names them, --drop it."
            for column in self.features[:1]
            if identifiers.may_identify(table, column)
        ]
        return [f"The label is {label}.", *_notes(table, self.left_out), *doubts]


def choose(
    table: Table,
    label: str | int | None,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    group: str | None = None,
) -> Selection:
    """For a new model: every column is a feature, unless there is a reason against it."""
    spared = roles.find_all(table, keep, "--keep") | set(
        roles.called(table, table.used, LABEL_NAMES)
    )
    if label is not None:
        spared.add(roles.find(table, label, "--label"))
    left_out = _reasons(table, set(table.used) - spared)
    if group is not None:
        left_out = {
            c: why.replace(identifiers.REPEATED, identifiers.IDENTIFIER)
            for c, why in left_out.items()
        }
    left_out |= dict.fromkeys(roles.find_all(table, drop, "--drop") - set(left_out), "asked")
    left_out |= _group(table, group)
    rest = [column for column in table.used if column not in left_out]
    labels = roles.label_columns(table, label, rest)
    if not (features := [column for column in rest if column not in labels]):
        # With nothing else to learn from, a running number is what the label is a function of.
        features = [
            c
            for c in left_out
            if identifiers.only_counts(table, c) and left_out[c] == identifiers.IDENTIFIER
        ]
    if not features:
        notes = [f"{table.source} has labels but no features.", *_notes(table, left_out)]
        raise DataError(" ".join([*notes, "Add a column of them."]))
    return Selection(
        labels, features, {c: why for c, why in left_out.items() if c not in features + labels}
    )


def follow(table: Table, known: Encoding, label: str | int | None, group: str | None) -> Selection:
    """For a model, or a test table: the features that training had."""
    features = roles.feature_columns(table, known, label)
    spare = sorted(set(table.used) - set(features))
    if label is None:
        labels = roles.known_label_columns(table, known, spare)
    else:
        labels = roles.label_columns(table, label, table.used)
    if set(labels) & set(features):
        raise DataError(f"{table.source}: {table.title(labels[0])} is a feature, not the label.")
    unused = set(spare) - set(labels)
    left_out = dict.fromkeys(unused, "no feature of the model")
    return Selection(labels, features, left_out | (_group(table, group) or _reasons(table, unused)))


def beside_files(table: Table, files: int, label: str | int | None, group: str | None) -> Selection:
    """For a table whose column `files` names pictures, which are then the only features."""
    others = [column for column in table.used if column != files]
    left_out = _group(table, group) or _reasons(table, others)
    rest = [column for column in others if column not in left_out] or others
    lone = len(rest) == 1 and label is None
    labels = rest if lone else roles.label_columns(table, label, [files, *rest] if label else rest)
    return Selection(
        labels, [], {c: left_out.get(c, "no label") for c in others if c not in labels}
    )


def described(table: Table, features: list[int], labels: list[int]) -> tuple[Encoding, Array]:
    """An encoding that has learnt nothing yet, and the table's values under it.

    Rows are pictures if they are named as pixels, or if nameless values behave like them.
    """
    columns = tuple(describe(table, column) for column in features)
    read = values(table, features, columns)
    pictures = bool(square_side(len(columns))) and all(c.kind == "number" for c in columns)
    if pictures := pictures and not np.isnan(read).any():
        named = matching.are_pixel_names([column.name for column in columns])
        pictures = look_like_pictures(read) if named is None else named
    if pictures:
        columns = tuple(replace(column, fill=None) for column in columns)
    answers = tuple(Column(table.names[column], column) for column in labels)
    return Encoding(columns, answers, len(table.names), pictures), read


def learnt(frame: Any, input_shape: tuple[int, ...] | None) -> Encoding:
    """The encoding of a data frame that holds no label, for a network with this input, if any.

    A network that was sized for all of a frame of numbers gets them all.
    """
    with PANDAS:
        table = Table.of(frame)
        places = list(range(len(table.names)))
        sized = input_shape and (len(input_shape) > 1 or input_shape[0] == len(places))
        whole = sized and all(kind_of(table, column) in ("number", "yes/no") for column in places)
        left_out = {} if whole else _reasons(table, places)
        encoding, read = described(table, [c for c in places if c not in left_out] or places, [])
    encoding = learn(encoding, read)
    if (
        input_shape
        and len(input_shape) == 1
        and (count := len(encoding.features)) != input_shape[0]
    ):
        mismatch = f"The data frame gives {count} features, but the network takes {input_shape[0]}."
        decided = [*_notes(table, left_out), *summary(encoding)]
        raise DataError(" ".join([mismatch, *decided, f"Give the network {count} inputs."]))
    return encoding


def group_keys(table: Table, columns: Iterable[int]) -> list[Array]:
    """For each column, a number that equal cells share. A gap equals nothing."""
    keys = []
    for words in map(table.words, columns):
        names = np.unique(np.array(categories(words), object), return_inverse=True)[1]
        keys.append(np.where(words.filled[words.codes], names[words.codes], -1 - table.rows))
    return keys


def _group(table: Table, group: str | None) -> dict[int, str]:
    return {} if group is None else {roles.find(table, group, "--group"): identifiers.REPEATED}


def _reasons(table: Table, columns: Iterable[int]) -> dict[int, str]:
    return {column: reason for column in columns if (reason := identifiers.reason(table, column))}


def _notes(table: Table, reasons: dict[int, str]) -> list[str]:
    titles: dict[str, list[str]] = {}
    for column, reason in sorted(reasons.items()):
        titles.setdefault(reason, []).append(table.title(column))
    return [f"Left out: {listed(each)}, as {reason}." for reason, each in titles.items()]
