"""Tables of samples, one to a row: pixels or features, and perhaps a label."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpunet.core.columns import Encoding
from gpunet.core.samples import narrowed, square_side
from gpunet.data import emnist, table_files, table_labels
from gpunet.data.limits import check_size
from gpunet.data.reading import Part, Request
from gpunet.data.samples import Array, Samples
from gpunet.data.split import merged
from gpunet.preprocessing.columns import roles, selection
from gpunet.preprocessing.columns.encoding import encode, surprises, values
from gpunet.preprocessing.columns.heading import LABEL_NAMES
from gpunet.preprocessing.columns.labelled_rows import without_totals
from gpunet.preprocessing.columns.table import PANDAS, Table, joined, loosely


def whole(source: Any, request: Request) -> Table:
    """All rows of a file or a data frame, but for totals."""
    known = [label.name for label in request.encoding.labels] if request.encoding else []
    names = {loosely(str(name)) for name in (request.label, *known, *LABEL_NAMES) if name}
    with PANDAS:
        return without_totals(joined(list(table_files.chunks(source, request, names))))


def read(table: Table, request: Request) -> Part:
    """A table's samples, as `values` gives them."""
    known, label, group = request.encoding, request.label, request.group
    with PANDAS:
        if wanted := known or (request.columns and Encoding.plain(request.columns, 0, False)):
            chosen = selection.follow(table, wanted, label, group)
        else:
            chosen = selection.choose(table, label, request.drop, request.keep, group)
        table = table_labels.labelled(table, chosen.labels, request)
        if known:
            encoding, inputs = known, values(table, chosen.features, known.columns)
        else:
            encoding, inputs = selection.described(table, chosen.features, chosen.labels)
            encoding = replace(encoding, pictures=encoding.pictures and not request.signal)
        notes = [*table.notes, *chosen.notes(table)]
        if encoding.pictures and (side := square_side(inputs.shape[1])):
            inputs = inputs.reshape(-1, side, side)
            inputs = inputs if inputs.dtype == np.uint8 else inputs.astype(np.float32)
            notes.append(f"The rows are pictures of {side}x{side} pixels.")
        labels = table_labels.read(table, chosen.labels, request, pictures=inputs.ndim > 2)
        groups = _groups(table, chosen.groups, notes) if chosen.groups else None
    if request.task is None and labels.dtype.kind == "f":
        notes.append("The label is a quantity, so this is regression.")
    elif request.task is None and labels.dtype.kind == "i" and inputs.ndim == 2:
        notes.append("The labels are taken as classes. For a quantity, use --task regress.")
    samples = Samples(inputs, labels, table.rows, "row", groups)
    return emnist.upright(Part(samples, encoding=encoding, notes=tuple(notes)), Path(table.source))


def encoded(samples: Samples, encoding: Encoding) -> Samples:
    """The features of the rows that `read` gave."""
    check_size("The table", 4 * len(samples) * len(encoding.features))
    return replace(samples, inputs=narrowed(encode(encoding, samples.inputs)))


def rows(source: Any, encoding: Encoding, request: Request) -> Iterator[Array]:
    """The features of a table that may or may not have labels, a chunk at a time."""
    places: list[int] = []
    notes: tuple[str, ...] = ()
    unusual: Counter[str] = Counter()
    for table in table_files.chunks(source, replace(request, encoding=encoding)):
        with PANDAS:
            places = places or roles.feature_columns(table, encoding, request.label)
            cells, notes = values(table, places, encoding.columns), table.notes
        unusual.update(surprises(encoding, cells) if request.report else {})
        emnist.turn(features := encode(encoding, cells), Path(table.source))
        yield features
    if request.report:
        for note in (*notes, *(f"{n:,} row(s) have {what}." for what, n in unusual.items())):
            request.report(f"{source}: {note}")


def _groups(table: Table, columns: list[int], notes: list[str]) -> Array:
    keys = selection.group_keys(table, columns)
    if len(keys) == 1 or 2 * np.bincount(merged(keys)).max() <= len(table):
        return merged(keys)
    finest = int(np.argmax([len(np.unique(key)) for key in keys]))
    title = table.title(columns[finest])
    notes.append(f"Together they link most rows, so only {title} counts. --group names another.")
    return merged([keys[finest]])
