"""A text table as a grid of cells: its separator, its header and its rows.

The file is read twice, a line at a time, so that it is never in memory as text: once to count
the rows and keep a random few, from which the columns are judged, and once for the values.
"""

import csv
import random
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, dropwhile, islice
from pathlib import Path

from gpunet.data import numerals
from gpunet.data.limits import MAX_COLUMNS, MAX_LINE
from gpunet.errors import DataError, LimitError

SEPARATORS = ("\t", ";", "|", ",", None)  # None is any run of spaces
JOINT = "\x1f"  # ASCII's unit separator joins the cells of a row once their quotes are off
FILLED = re.compile(r"[^\s\x1f]")
HEAD = 40  # lines at the top, in which the title and the header are sought
SURVEYED = 200_000  # cells kept to judge the columns by
LABEL_NAMES = ("label", "labels", "class", "classes", "target")

Row = tuple[int, str]  # the line's number in the file, and its cells joined by JOINT


@dataclass(frozen=True)
class Grid:
    """A table whose rows all have `width` cells."""

    path: Path
    separator: str | None
    mark: str  # the decimal mark
    header: tuple[str, ...] | None
    start: int  # the number of the first line of data
    width: int
    count: int
    survey: dict[int, list[str]]  # the cells of some rows, by position among the rows, in order

    def rows(self) -> Iterator[Row]:
        """All rows of data."""
        return _body(self.path, self.separator, self.start, self.width)

    def title(self, column: int) -> str:
        """A column as messages name it."""
        name = self.header[column] if self.header else ""
        return f"column {column + 1}" + (f" ({name[:40]!r})" if name else "")


def scan(path: Path) -> Grid:
    """Find out how a table is written, and check that all its rows are equally long."""
    separator = _separator(path)
    head = [(line, cells_of(row)) for line, row in _top(_rows(path, separator))]
    header, start, width = _heading(head, path)
    kept: list[tuple[int, str]] = []
    room, chance, count = max(SURVEYED // width, 20), random.Random(0), 0
    for count, (_, row) in enumerate(_body(path, separator, start, width), 1):
        if count <= room:
            kept.append((count - 1, row))
        elif (slot := chance.randrange(count)) < room:
            kept[slot] = count - 1, row
    survey = {position: cells_of(row) for position, row in sorted(kept)}
    mark = numerals.decimal_mark(chain.from_iterable(survey.values()), separator, path)
    return Grid(path, separator, mark, header, start, width, count, survey)


def cells_of(row: str) -> list[str]:
    """A row's cells, without the spaces around them."""
    return [cell.strip() for cell in row.split(JOINT)]


def _lines(path: Path) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if "\0" in line:
                    raise UnicodeError
                if len(line) > MAX_LINE:
                    raise LimitError(
                        f"{path}, row {number} is past the limit of {MAX_LINE:,} characters. "
                        "Write one sample on each line."
                    )
                yield number, line
        except UnicodeError as error:
            raise DataError(
                f"{path} is not UTF-8 text. If it is a table, save it as CSV in UTF-8."
            ) from error


def _rows(path: Path, separator: str | None) -> Iterator[Row]:
    """The rows that are not empty. Only those with quotes need the slower `csv` module."""
    lines = _lines(path)
    for number, line in lines:
        if '"' in line:
            # A quoted cell may hold line breaks, and then the reader takes further lines.
            record = chain([line if separator else line.strip()], _rest_of_quote(lines))
            reader = csv.reader(record, delimiter=separator or " ", skipinitialspace=True)
            try:
                row = JOINT.join(next(reader)).replace("\n", " ")
            except csv.Error as error:
                raise DataError(f"{path}, row {number}: a quote is never closed.") from error
        elif separator:
            row = line.rstrip("\n").replace(separator, JOINT)
        else:
            row = JOINT.join(line.split())
        if row.count(JOINT) >= MAX_COLUMNS:
            raise LimitError(
                f"{path}, row {number} is past the limit of {MAX_COLUMNS:,} columns. "
                "Write one sample on each line, or use an npz file."
            )
        if FILLED.search(row):
            yield number, row


def _rest_of_quote(lines: Iterator[Row]) -> Iterator[str]:
    for _, line in lines:
        yield line
    raise csv.Error


def _top(rows: Iterator[Row]) -> Iterator[Row]:
    """The first rows: fewer where they are long, but enough to get past a title."""
    size = 0
    for count, row in enumerate(islice(rows, HEAD)):
        size += len(row[1])
        if size > SURVEYED // 4 and count > 6:
            return
        yield row


def _body(path: Path, separator: str | None, start: int, width: int) -> Iterator[Row]:
    for number, row in dropwhile(lambda row: row[0] < start, _rows(path, separator)):
        if (found := row.count(JOINT) + 1) != width:
            cells = cells_of(row)
            if found < width or any(cells[width:]):
                raise DataError(
                    f"{path}, row {number}: the number of values is {found}, but the other rows "
                    f"have {width}. Correct or remove it."
                )
            row = JOINT.join(cells[:width])
        yield number, row


def _separator(path: Path) -> str | None:
    """The separator that cuts the most numbers out of the first lines."""
    lines = [line[:2000] for _, line in _top(row for row in _lines(path) if row[1].strip())]
    is_number = cache(numerals.is_number)

    def numbers(separator: str | None) -> int:
        cells = chain.from_iterable(line.split(separator) for line in lines)
        return sum(is_number(cell.strip().strip('"')) for cell in cells)

    def in_most_lines(separator: str | None) -> bool:
        return 2 * sum(len(line.strip().split(separator)) > 1 for line in lines) > len(lines)

    # Commas and spaces also occur inside cells, even inside numbers; the other marks hardly do.
    for separator in SEPARATORS[:3]:
        if in_most_lines(separator) and numbers(separator) > 0:
            return separator
    if any(re.search(r"\d,\d+ +[-+]?\d+,\d", line) and '"' not in line for line in lines):
        return None
    return max((",", *SEPARATORS), key=numbers)


def _heading(
    head: list[tuple[int, list[str]]], path: Path
) -> tuple[tuple[str, ...] | None, int, int]:
    """(header, first line of data, width), from the rows at the top of a file."""
    is_number = cache(numerals.is_number)
    numbers = {line: sum(map(is_number, cells)) for line, cells in head}
    if not any(numbers.values()):
        raise DataError(f"{path} has no rows of numbers. Write one sample on each line.")
    usual = statistics.median_high(count for count in numbers.values() if count)
    data = [(line, cells) for line, cells in head if 2 * numbers[line] >= usual]
    # A title is short, but a spreadsheet pads it with empty cells, and it may hold a year.
    length = Counter(_length(cells) for _, cells in reversed(data)).most_common(1)[0][0]
    data = list(dropwhile(lambda row: _is_title(row[1], length), data)) or data
    if len(data) > 1 and _names_columns(data[0][1], data[1][1]):
        start, header = data[1][0], data[0][1]
    else:
        start, header = data[0][0], None
        above = [row for row in head if row[0] < start and _filled(row[1]) >= _fewest(data)]
        if above:
            # The last row of different words is the header; full rows after it are faulty data.
            words = [r for r in above if not numbers[r[0]] and len(set(r[1])) >= _filled(r[1])]
            line, header = words[-1] if words else above[0]
            start = next(after for after, _ in head if after > line)
            if 2 * sum(cell.lower() in numerals.MISSING for cell in header if cell) >= length:
                start, header = line, None  # a first row with many gaps
    if header is None:
        return None, start, length
    header = [header[0].removeprefix("#").strip(), *header[1:]]
    if header[0] == "" and len(header) == length + 1 and len(data[-1][1]) == length:
        del header[0]  # numpy.savetxt writes "# " before the names
    if len(header) == length - 1:
        header.insert(0, "")  # R writes no name above its row names
    width = max(length, min(_length(header), len(data[-1][1])))
    if not length <= len(header) or _length(header) > width:
        raise DataError(
            f"{path}: the header has {_length(header)} names, but the rows have {width} values. "
            "Correct the header, and put quotes around cells that contain the separator."
        )
    return tuple(header[:width]), start, width


def _length(cells: list[str]) -> int:
    """The number of cells up to the last that is filled."""
    return len(list(dropwhile(lambda cell: not cell, reversed(cells))))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _fewest(data: list[tuple[int, list[str]]]) -> int:
    """The fewest names that a header can have: an index column may have none."""
    filled = statistics.median_low(_filled(cells) for _, cells in data)
    return max(filled - 1, min(filled, 2))


def _is_title(cells: list[str], length: int) -> bool:
    return _length(cells) < length - 1 and not numerals.is_number(next(filter(None, cells)))


def _names_columns(first: list[str], second: list[str]) -> bool:
    """Whether a row that is mostly numbers is a header all the same, as pandas writes them."""
    values = [cell for cell in first if numerals.is_number(cell)]
    counts_from = [k for k in (0, 1) if values == [str(k + i) for i in range(len(values))]]
    if counts_from and len(values) >= (16 if counts_from[0] else 4):
        return True
    return any(a.lower() in LABEL_NAMES and a != b for a, b in zip(first, second, strict=False))
