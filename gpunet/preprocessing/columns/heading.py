"""How a table begins: its separator, any title, and the row that names its columns."""

import re
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from itertools import chain, pairwise
from typing import NamedTuple

from gpunet.core.labels import listed
from gpunet.preprocessing.columns import cells
from gpunet.preprocessing.columns.table import distinct, loosely

LABEL_NAMES = ("label", "labels", "class", "classes", "target")
_SEPARATORS = ("\t", ";", "|", ",", " ")
_TOP = 60  # rows in which the title and the header are sought


class Top(NamedTuple):
    names: tuple[str, ...]
    start: int
    """The index of the first row of data."""
    notes: tuple[str, ...]


def separator(lines: list[str]) -> str:
    """Of those that split most lines, the one that leaves the most text as numbers."""

    def unquoted(cell: re.Match[str]) -> str:
        return "0" if cells.is_number(cell[1]) else "x"

    lines = [re.sub(r'"([^"]*)"', unquoted, line[:2000]) for line in lines if line.strip()][:_TOP]

    numbers, even, is_number = {}, {}, cache(cells.is_number)
    for mark in _SEPARATORS:
        rows = [line.split(None if mark == " " else mark) for line in lines]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if 2 * widths.total() > len(rows):
            texts = (text.strip() for text in chain.from_iterable(rows))
            numbers[mark] = sum(len(t) for t in texts if is_number(t) and t[-1] != ",")
            even[mark] = max(widths.values())
    # Spaces also stand inside cells. Only commas, which stand inside numbers, yield to them easily.
    for mark in set(numbers) - {" "} if " " in numbers else ():
        if even[mark] > even[" "] or (even[mark] == even[" "] and mark != "," and numbers[mark]):
            numbers[" "] = -1
    return max(numbers, key=lambda mark: (numbers[mark], even[mark]), default=",")


def top(head: list[list[str]], expected: Collection[str] | None) -> Top:
    """From the first rows as stripped text. See `_Heading.find` for `expected`."""
    filled, widest = list(filter(any, head)), max(map(len, head))
    header, start = _Heading([row + [""] * (widest - len(row)) for row in head]).find(expected)
    body = filled[len(filled) // 2 :]
    width = Counter(map(len, body)).most_common(1)[0][0]
    names = [""] * width if header is None else list(head[header])
    names[0] = names[0].removeprefix("#").strip() or names[0]
    if names[0] == "#" and len(names) == width + 1:
        del names[0]  # numpy.savetxt writes "# " before the names
    row_names = len({row[0] for row in body}) == len(body) and any(row[-1] for row in body)
    if len(names) == width - 1 and row_names:
        names.insert(0, "")  # R writes no name above its row names
    skipped = [index + 1 for index, row in enumerate(head[:start]) if any(row) and index != header]
    notes = (f"Left out: row {listed(skipped)}, as a title or units.",) if skipped else ()
    return Top(distinct(names), start, notes)


class _Heading:
    """Judges the first rows of a table, which are given as equally long lists of stripped text."""

    def __init__(self, rows: Sequence[Sequence[str]]) -> None:
        self._rows = {index: row for index, row in enumerate(rows) if any(row)}
        self._order = list(self._rows)
        self._is_figure = cache(cells.is_figure)
        self._columns = [Counter(column) for column in zip(*self._rows.values(), strict=True)]
        self._body = list(self._rows.values())[len(self._rows) // 2 :][:_TOP]
        self._usual = statistics.median_low(map(_filled, self._body))
        self._numeric = [
            column
            for column, texts in enumerate(zip(*self._body, strict=True))
            if 2 * sum(map(self._is_figure, texts)) > len(texts) - sum(map(cells.is_gap, texts))
        ]

    def find(self, expected: Collection[str] | None) -> tuple[int | None, int]:
        """The header's index, if any, and that of the first row of data.

        `expected` holds the names of a model's columns. With None there is no model yet.
        """
        top, wanted = self._order[:_TOP], set(map(loosely, expected or ())) - {""}
        wanted = {name for name in wanted if not name.isdigit()}
        named = (i for i in top if 2 * len(wanted & set(map(loosely, self._rows[i]))) > len(wanted))
        header = next(named, None) if wanted else None
        if header is None and (expected is None or len(top) > 1):
            header = self._header(top)
        if header is None:
            return None, next((i for i in top if not self._is_title(self._rows[i])), top[0])
        below = [index for index in self._order if index > header]
        units = len(below) > 1 and self._numeric and self._is_wordy(self._rows[below[0]])
        skip = units and not self._figures(self._rows[below[0]])
        return header, below[0] + 1 if skip else header + 1

    def _header(self, top: list[int]) -> int | None:
        wordy = [self._is_wordy(self._rows[index]) for index in top]
        full = [2 * _filled(self._rows[index]) > self._usual for index in top]
        runs = (k for k in range(len(top)) if full[k] and not any(wordy[k : k + 4]))
        first = next(runs, len(top))
        fewest = max(self._usual - 1, min(self._usual, 2))
        above = [top[k] for k in range(first) if wordy[k] and _filled(self._rows[top[k]]) >= fewest]
        if not above:
            numbered = first + 1 < len(top) and self._names_columns(*top[first : first + 2])
            return top[first] if numbered else None
        # An empty row sets a title off. Of group names, names and units, the names differ most.
        block = [i for i in above if all(j in self._rows for j in range(i, above[-1]))]
        return max(block, key=lambda index: len(set(self._rows[index]) - {""}))

    def _figures(self, row: Sequence[str]) -> int:
        return sum(self._is_figure(row[column]) for column in self._numeric)

    def _is_wordy(self, row: Sequence[str]) -> bool:
        """Words stand where the others have numbers, and no category is among them."""
        if not self._numeric:
            return not any(
                text and seen[text] > 1 for text, seen in zip(row, self._columns, strict=True)
            )
        figures = self._figures(row)
        words = sum(not cells.is_gap(row[column]) for column in self._numeric) - figures
        return words >= max(figures, 1) and not self._has_category(row)

    def _has_category(self, row: Sequence[str]) -> bool:
        numeric = set(self._numeric)
        return any(
            text and column not in numeric and self._columns[column][text] > 2
            for column, text in enumerate(row)
        )

    def _is_title(self, row: Sequence[str]) -> bool:
        short = _filled(row) < self._usual
        return (
            short
            and not self._has_category(row)
            and (self._is_wordy(row) or not self._figures(row))
        )

    def _names_columns(self, index: int, following: int) -> bool:
        """Whether a row of mostly numbers is a header: of years, wavelengths, or 0, 1, 2."""
        row, second = self._rows[index], self._rows[following]
        if any(a.lower() in LABEL_NAMES and a != b for a, b in zip(row, second, strict=True)):
            return True
        numbers = {
            c: cells.number(text, ".") for c, text in enumerate(row) if cells.is_number(text)
        }
        steps = {round(b - a, 6) for a, b in pairwise(numbers.values())}
        if not steps or not (min(steps) > 0 or max(steps) < 0):
            return False
        if steps == {1} and len(numbers) >= (4 if min(numbers.values()) == 0 else 16):
            return True
        others = [each for i, each in self._rows.items() if i > index][:_TOP]
        outside = 0
        for column, value in numbers.items():
            seen = [cells.number(each[column], ".") for each in others]
            spread = max(seen) - min(seen)
            outside += not min(seen) - spread <= value <= max(seen) + spread
        lone_word = any(
            text
            and column not in numbers
            and self._columns[column][text] == 1
            and (column in self._numeric or 2 * len(self._columns[column]) < len(self._rows))
            for column, text in enumerate(row)
        )
        signs = (
            lone_word,
            len(steps) == 1 and len(numbers) > 2,
            len(others) > 4 and 2 * outside > len(numbers),
        )
        return sum(signs) >= 2


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))
