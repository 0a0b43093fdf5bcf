"""From a table's columns to features.

`describe` finds each column's kind, and `values` reads the cells as one number each. Those numbers
do not depend on any other row, so the rows can be compared and split before `learn` sees the
training rows alone. `encode` then applies what was learnt.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpunet.backend.base import Array
from gpunet.core.columns import Column, Encoding
from gpunet.core.labels import FEW, listed
from gpunet.core.samples import fits_bytes, narrowed
from gpunet.errors import DataError
from gpunet.layers.settings import LARGE
from gpunet.preprocessing.columns import cells
from gpunet.preprocessing.columns.table import Table, Words, text_of

MAX_CATEGORIES = 100


def kind_of(table: Table, column: int) -> str:
    """One of `gpunet.core.columns.KINDS`."""
    if table.columns[column].dtype != object:
        return "number"
    words = table.words(column)
    filled = words.filled
    texts, strays = _texts(words, filled), words.counts[filled & np.isnan(words.numbers)]
    if not len(strays):
        return "number"
    if all(text.lower() in cells.YES_NO for text in texts):
        return "yes/no"
    if cells.date_formats(texts):
        return "date"
    if len(texts) > FEW and all(map(cells.is_number, texts)):
        return "number"  # some have the other decimal mark, which `values` names
    # A few words among numbers are slips, which `values` names. But 1, 2 and 3+ are categories,
    # and so are 4, 6 and rotary.
    total = words.counts[filled].sum()
    few = strays.sum() <= max(1, total / 10) and 2 * strays.sum() < total
    worded = not any(map(str.isdigit, "".join(_texts(words, filled & np.isnan(words.numbers)))))
    levels = len(texts) <= FEW and (strays.max() > 1 or (worded and 5 * len(texts) <= total))
    return "number" if few and not levels else "category"


def describe(table: Table, column: int) -> Column:
    """A column's kind, with all its categories, and nothing learnt yet."""
    described = Column(table.names[column], column, kind_of(table, column), fill=0.0)
    if described.kind == "category":
        return replace(described, categories=tuple(sorted(set(categories(table.words(column))))))
    if described.kind == "date":
        return replace(described, date_format=_date_format(table, column, None))
    return described


def values(table: Table, places: Sequence[int], columns: Sequence[Column]) -> Array:
    """(rows, columns) as bytes or float64. A gap is NaN, and a category is its name's hash."""
    read = [_values(table, place, column) for place, column in zip(places, columns, strict=True)]
    small = all(each.dtype == np.uint8 or fits_bytes(each) for each in read)
    return np.stack(read, 1, dtype=np.uint8 if small else float, casting="unsafe")


def learn(encoding: Encoding, training: Array) -> Encoding:
    """Gaps get the median. Categories are the commonest of those that occur twice or more."""
    if encoding.pictures:
        return encoding
    columns = []
    for column, seen in zip(encoding.columns, training.T, strict=True):
        if column.kind == "category":
            names = {_hash(name): name for name in column.categories}
            found, counts = np.unique(seen, return_counts=True)
            order = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
            common = found[order[counts[order] >= min(2, counts.max())]]
            columns.append(
                replace(column, categories=tuple(sorted(map(names.__getitem__, common))))
            )
        else:
            known = seen[~np.isnan(seen)]
            fill = float(np.median(known)) if len(known) else 0.0
            columns.append(replace(column, fill=fill, marked=len(known) < len(seen)))
    return replace(encoding, columns=tuple(columns))


def encode(encoding: Encoding, read: Array) -> Array:
    """(rows, features), from what `values` gave. A category that was not learnt is all zeros."""
    columns = encoding.columns
    if all(c.kind != "category" and not c.marked for c in columns) and not np.isnan(read).any():
        return read if read.dtype == np.uint8 else narrowed(read)
    features = []
    for column, seen in zip(columns, read.T, strict=True):
        if column.kind == "category":
            features += [seen == _hash(name) for name in column.categories]
        else:
            gaps = np.isnan(seen)
            filled = narrowed(np.where(gaps, column.fill or 0.0, seen)[:, None])[:, 0]
            features += [filled, *[gaps] * column.marked]
    return np.stack(features, 1, dtype=np.result_type(np.float32, *{f.dtype for f in features}))


def surprises(encoding: Encoding, read: Array) -> dict[str, int]:
    """How many rows have what training never showed: a new category, or a gap."""
    counts = {}
    for column, seen in zip(encoding.columns, read.T, strict=True):
        if column.kind == "category":
            new = ~np.isin(seen, [_hash(name) for name in column.categories])
            counts[f"a rare or new category in {_name(column)}, which counts as none"] = new.sum()
        elif not column.marked and column.fill is not None:
            counts[f"a gap in {_name(column)}, which is filled in"] = np.isnan(seen).sum()
    return {what: int(count) for what, count in counts.items() if count}


def summary(encoding: Encoding) -> list[str]:
    """What was decided, for the user."""
    kinds = {
        "Categories": [
            f"{_name(c)} ({len(c.categories)})" for c in encoding.columns if c.categories
        ],
        "Yes or no, as 1 or 0": [_name(c) for c in encoding.columns if c.kind == "yes/no"],
        "Dates, as days": [
            f"{_name(c)} ({c.date_format})" for c in encoding.columns if c.date_format
        ],
        "Gaps are filled with the median, and marked": [
            _name(c) for c in encoding.columns if c.marked
        ],
    }
    lines = [f"{kind}: {listed(names)}." for kind, names in kinds.items() if names]
    total = f"{len(encoding.columns):,} columns give {len(encoding.features):,} features."
    return [*lines, total] if lines else []


def _values(table: Table, place: int, column: Column) -> Array:
    if column.kind == "category":
        words = table.words(place)
        return np.array([_hash(name) for name in categories(words)], float)[words.codes]
    if column.kind == "yes/no":
        words = table.words(place)
        return np.array([cells.YES_NO.get(text.lower(), np.nan) for text in words.texts])[
            words.codes
        ]
    if column.kind == "date":
        words = table.words(place)
        return cells.days(words.texts, _date_format(table, place, column.date_format))[words.codes]
    read = table.sure_numbers(place)
    if read.dtype == np.uint8:
        return read
    if table.columns[place].dtype == object:
        words = table.words(place)
        flags = np.array([cells.YES_NO.get(text.lower(), np.nan) for text in words.texts])
        read = np.where(np.isnan(read), flags[words.codes], read)
        if (strays := np.isnan(read) & words.filled[words.codes]).any():
            spelt = cells.is_number(words.texts[words.codes[strays.argmax()]])
            problem = "has another decimal mark than the table" if spelt else "is not a number"
            raise table.fault(
                place, strays, f"{problem}. Correct it, or train without the column (--drop)."
            )
    gaps = ~np.isfinite(read)
    if column.fill is None and gaps.any():
        raise table.fault(place, gaps, "has no value. Fill it in, or remove the row.")
    if (large := ~gaps & (abs(read) > LARGE)).any():
        raise table.fault(place, large, "is too large. Use a larger unit.")
    return np.where(
        gaps, np.nan, read + 0.0
    )  # one NaN and one zero, so equal rows have equal bytes


def _date_format(table: Table, column: int, learnt: str | None) -> str:
    """The format of the training table if it fits, or else the only one that does."""
    words = table.words(column)
    texts = _texts(words, words.filled)
    if learnt and (known := np.isfinite(cells.days(words.texts, learnt)) | ~words.filled).all():
        return learnt
    formats = cells.date_formats(texts)
    if len(formats) == 1:
        return formats[0]
    if learnt and not formats:
        raise table.fault(column, ~known[words.codes], "is not a date. Write it as 2024-12-31.")
    raise DataError(
        f"{table.source}, {table.title(column)}: dates such as {texts[0][:40]!r} could have the "
        "day or the month first. Write them as 2024-12-31, or train without the column (--drop)."
    )


def _texts(words: Words, chosen: Array) -> list[str]:
    return [words.texts[index] for index in np.flatnonzero(chosen)]


def categories(words: Words) -> list[str]:
    """Each word's category. All gaps are one, which has no name."""
    return [
        "" if cells.is_gap(text) else cells.folded(text) if np.isnan(value) else text_of(value)
        for text, value in zip(words.texts, words.numbers.tolist(), strict=True)
    ]


def _hash(category: str) -> int:
    return zlib.crc32(category.encode(errors="replace"))


def _name(column: Column) -> str:
    return repr(column.name[:40]) if column.name else f"column {column.position + 1}"
