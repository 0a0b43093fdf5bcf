"""A table's cells, column by column. Files and data frames both come to this."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpunet.backend.base import Array
from gpunet.errors import DataError
from gpunet.preprocessing.columns import cells

PANDAS = RLock()
"""Held while pandas works. It swaps the process's warning filters for a moment here and there, and
two threads that did so at once would leave them changed."""


class Words(NamedTuple):
    """A column as its different cells: row i holds `texts[codes[i]]`."""

    codes: Array
    texts: list[str]
    numbers: Array
    """Each text's value, or NaN."""
    ambiguous: list[int]
    """The texts whose value depends on a decimal mark that the table does not show."""

    @property
    def counts(self) -> Array:
        return np.bincount(self.codes, minlength=len(self.texts))

    @property
    def filled(self) -> Array:
        return np.array([not cells.is_gap(text) for text in self.texts], bool)


@dataclass(frozen=True, eq=False)
class Table:
    source: str
    names: tuple[str, ...]
    """Empty where a column has no name."""
    columns: list[Array]
    """Numbers with NaN for gaps, or objects."""
    rows: Array
    """The rows' numbers, as a spreadsheet shows them."""
    decimal: str | None = None
    plain_points: bool = True
    """Points do not group thousands, unless some cell shows that they do."""
    notes: tuple[str, ...] = ()
    _words: dict[int, Words] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, frame: Any, source: str = "The data frame", first_row: int = 1) -> "Table":
        """From a data frame of pandas, or of a library whose columns NumPy can take."""
        if not isinstance(frame, pd.DataFrame):
            frame = pd.DataFrame({name: np.asarray(frame[name]) for name in frame.columns})
        if not frame.size:
            raise DataError(f"{source} has no samples: its shape is {frame.shape}.")
        rows = np.arange(len(frame)) + first_row
        return cls(source, distinct(map(str, frame.columns)), columns_of(frame), rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def named(self) -> bool:
        """Whether it has a header that says more than 0, 1, 2..."""
        return are_names(self.names)

    @cached_property
    def used(self) -> list[int]:
        """The columns that have a name or a value."""
        return [c for c, name in enumerate(self.names) if name or not self.is_empty(c)]

    def is_empty(self, column: int) -> bool:
        if self.columns[column].dtype != object:
            return not np.isfinite(self.columns[column]).any()
        return not self.words(column).filled.any()

    def title(self, column: int) -> str:
        """A column as messages name it."""
        name = self.names[column]
        return f"column {column + 1}" + (f" ({name[:40]!r})" if name else "")

    def fault(self, column: int, rows: Array, problem: str) -> DataError:
        """An error about the first cell that the mask `rows` picks."""
        words, row = self.words(column), int(rows.argmax())
        text = words.texts[words.codes[row]]
        cell = f": {text[:40]!r}" if text else ""
        return DataError(
            f"{self.source}, row {self.rows[row]}, {self.title(column)}{cell} {problem}"
        )

    def take(self, rows: Array) -> "Table":
        return replace(self, columns=[each[rows] for each in self.columns], rows=self.rows[rows])

    def words(self, column: int) -> Words:
        if column not in self._words:
            self._words[column] = self._read(self.columns[column])
        return self._words[column]

    def numbers(self, column: int) -> Array:
        """NaN for what is no number. An ambiguous one is read with a decimal point."""
        if self.columns[column].dtype != object:
            return self.columns[column]
        words = self.words(column)
        return words.numbers[words.codes]

    def sure_numbers(self, column: int) -> Array:
        """The same, but an ambiguous number is an error."""
        if self.columns[column].dtype == object and (words := self.words(column)).ambiguous:
            raise self.fault(
                column,
                np.isin(words.codes, words.ambiguous),
                "could have a decimal mark or a thousands separator. Name the decimal mark with "
                "--decimal point or --decimal comma, or write it without a thousands separator.",
            )
        return self.numbers(column)

    def _read(self, column: Array) -> Words:
        try:
            codes, found = pd.factorize(column, use_na_sentinel=False)
        except TypeError:  # lists or records in the cells
            codes, found = pd.factorize(np.array(list(map(str, column)), object))
        values = found.tolist()
        texts = [
            "" if gap else text_of(each) for each, gap in zip(values, pd.isna(found), strict=True)
        ]
        numbers = np.array([each if _is_real(each) else np.nan for each in values], float)
        spelt = {i: texts[i] for i in np.flatnonzero(np.isnan(numbers)).tolist()}
        mark = self.decimal or cells.decimal_mark(spelt.values(), self.plain_points)
        numbers[list(spelt)] = [cells.number(text, mark or ".") for text in spelt.values()]
        unsure = [] if mark else [i for i, text in spelt.items() if cells.is_ambiguous(text)]
        return Words(codes, texts, numbers, unsure)


def columns_of(frame: pd.DataFrame) -> list[Array]:
    """Each column as bytes, as float64 or as objects. Pixels take an eighth of pandas's room."""

    def compact(column: "pd.Series[Any]") -> Array:
        if column.dtype.kind not in "iuf":
            return column.to_numpy(object)
        values = np.asarray(column.array)
        small = values.astype(np.uint8) if values.dtype.kind in "iu" else None
        return small if small is not None and (small == values).all() else values.astype(float)

    return [compact(column) for _, column in frame.items()]


def joined(parts: Sequence[Table]) -> Table:
    columns = [np.concatenate(each) for each in zip(*(p.columns for p in parts), strict=True)]
    return replace(parts[0], columns=columns, rows=np.concatenate([part.rows for part in parts]))


def text_of(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", str(value)).strip()


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """A repeated name is numbered as pandas does it: a, a.1, a.2."""
    seen: Counter[str] = Counter()
    result = []
    for name in (" ".join(text_of(name).split()) for name in names):
        result.append(f"{name}.{seen[name]}" if name and seen[name] else name)
        seen[name] += 1
    return tuple(result)


def are_names(names: Sequence[str]) -> bool:
    filled = [name for name in names if name]
    return filled != [str(number) for number in range(len(filled))]


def loosely(name: str) -> str:
    """Body mass (g) and body_mass_g are one name."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def _is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
