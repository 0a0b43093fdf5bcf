"""Tables from text files, workbooks, Parquet files and data frames, a chunk at a time."""

import csv
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice, takewhile
from operator import not_
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pandas as pd

from gpunet import extras
from gpunet.data import workbooks
from gpunet.data.limits import MAX_COLUMNS, MAX_LINE, check_count, check_size
from gpunet.data.reading import WORKBOOKS, Request
from gpunet.errors import DataError, GpunetError, LimitError
from gpunet.preprocessing.columns import cells, heading
from gpunet.preprocessing.columns.table import PANDAS, Table, columns_of, loosely, text_of

CELLS, ROWS = 1_600_000, 50_000  # the most in one chunk
HEAD = 1000, 300_000  # the rows and the characters that show how a table is written
ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254"),
    *("cp932", "cp949", "gb18030", "big5"),
)  # those that Windows and spreadsheets save


def chunks(source: Any, request: Request, labels: Collection[str] = ()) -> Iterator[Table]:
    """With `labels`, columns so named and those at the ends stay text: 1.10 is not 1.1."""
    parts, count, size = _chunks(source, request, labels), 0, 0
    while True:
        with PANDAS:
            if (part := next(parts, None)) is None:
                break
        count, size = count + len(part), size + sum(column.nbytes for column in part.columns)
        if labels:  # these will all be held at once
            check_count(part.source, count)
            check_size(part.source, size)
        if len(part):
            yield replace(part, decimal=request.mark or part.decimal)
    if not count:
        raise DataError(f"{source} has no rows of data. Write one sample on each line.")


def _chunks(source: Any, request: Request, labels: Collection[str]) -> Iterator[Table]:
    if not isinstance(source, Path):
        yield Table.of(source)
    elif (suffix := source.suffix.lower()) not in (".parquet", *WORKBOOKS):
        yield from _Text(source, request).chunks(labels)
    else:
        try:
            yield from _parquet(source) if suffix == ".parquet" else _sheet(source, request)
        except (GpunetError, MemoryError, PermissionError):
            raise
        except Exception as error:  # each of these libraries has errors of its own
            raise DataError(f"{source} is damaged, or no {suffix} file. Save it again.") from error


def _parquet(path: Path) -> Iterator[Table]:
    extras.require("pyarrow", "parquet", "A Parquet file")
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        check_count(path, file.metadata.num_rows)
        done = 0
        for batch in file.iter_batches(_chunk_rows(file.metadata.num_columns)):
            yield Table.of(batch.to_pandas(), str(path), done + 1)
            done += len(batch)


def _sheet(path: Path, request: Request) -> Iterator[Table]:
    """A workbook's fullest sheet."""
    sheets = workbooks.sheets(path)
    name, sheet = max(sheets.items(), key=lambda item: (item[1] != "").to_numpy().sum())
    head = [list(map(text_of, row)) for row in sheet[: _chunk_rows(10 * sheet.shape[1])].to_numpy()]
    names, start, notes = _heading(head[: HEAD[0]], path, request)
    if len(sheets) > 1:
        notes += (f"The table is the fullest of {len(sheets)} sheets, {name!r}.",)
    body = sheet[start:].mask(sheet[start:] == "").dropna(how="all").infer_objects()
    rows = body.index.to_numpy() + 1
    yield Table(str(path), names, columns_of(body), rows, plain_points=False, notes=notes)


def encoding_of(path: Path) -> str | None:
    with path.open("rb") as file:
        lines = iter(partial(file.readline, 1 << 20), b"")
        telling = b"".join(islice((line for line in lines if not line.isascii()), 200))
    return chardet.detect(telling, include_encodings=ENCODINGS)["encoding"]


class _Text:
    """pandas reads the rows, once the first few have shown how they are written."""

    def __init__(self, path: Path, request: Request) -> None:
        self.path, self.encoding = path, encoding_of(path)
        top, size = [], 0
        for line in islice(self._lines(), HEAD[0]):
            top.append(line)
            if (size := size + len(line)) > HEAD[1] and len(top) > 12:
                break
        self.separator = heading.separator(top)
        head = [[text.strip() for text in row] for row in self._records(iter(top))]
        self.widest = max(map(len, head), default=0)
        if self.widest > MAX_COLUMNS:
            raise LimitError(f"{path} is past the limit of {MAX_COLUMNS:,} columns. Use npz files.")
        self.names, self.start, self.notes = _heading(head, path, request)
        body = head[self.start :]
        # Spreadsheets that write decimal commas do not separate by commas.
        self.plain_points = self.separator in ", "
        found = cells.decimal_mark(set(chain.from_iterable(body)), self.plain_points)
        self.decimal = request.mark or found
        self.needed = min(max(map(_length, [self.names, *body])), len(self.names))
        if self.decimal == ",":
            self.notes += ("Numbers have a decimal comma.",)
        if not str(self.encoding).lower().startswith("utf"):
            self.notes += (f"The text is read as {self.encoding}. If it is not, save it as UTF-8.",)

    def chunks(self, labels: Collection[str]) -> Iterator[Table]:
        width, check = len(self.names), cache(self._check_rows)
        keys = [{loosely(name), str(c + 1)} for c, name in enumerate(self.names)]
        ends = {0, 1, self.needed - 1} if labels else set()
        spelt = ends | {c for c in range(width) if not keys[c].isdisjoint(labels)}
        with self.path.open(encoding=self.encoding) as file:
            try:
                for frame in pd.read_csv(
                    file,
                    sep=r"\s+" if self.separator == " " else self.separator,
                    names=range(max(self.widest, width) + 1),  # a spare one catches long rows
                    skiprows=self.start,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                    converters=dict.fromkeys(spelt, _as_spelt),  # dtype= would double the time
                    decimal=self.decimal or "\1",  # while it is unknown, fractions stay text
                    keep_default_na=False,
                    na_values=["", "nan", "NaN"],
                    chunksize=_chunk_rows(width),
                    low_memory=False,
                ):
                    columns = columns_of(frame)
                    gaps = np.array(list(map(pd.isna, columns)))
                    if not (kept := ~gaps.all(0)).all():
                        columns = [column[kept] for column in columns]
                    del columns[width:]
                    # pandas pads a short row, and lets a stray quote swallow the next rows.
                    short, long = gaps[self.needed - 1, kept].any(), not gaps[width:].all()
                    texts = chain.from_iterable(set(c) for c in columns if c.dtype == object)
                    if short or long or any(isinstance(t, str) and "\n" in t for t in texts):
                        check()
                    rows = frame.index.to_numpy()[kept] + self.start + 1
                    how = self.decimal, self.plain_points, self.notes
                    yield Table(str(self.path), self.names, columns, rows, *how)
            except (pd.errors.ParserError, UnicodeError) as error:
                check()
                cause = "a quote is never closed" if "EOF" in str(error) else str(error).strip()
                raise DataError(f"{self.path} cannot be read: {cause}.") from error

    def _lines(self) -> Iterator[str]:
        foreign = DataError(f"{self.path} is not text in one encoding. Save it as CSV in UTF-8.")
        if not self.encoding:
            raise foreign
        with self.path.open(encoding=self.encoding) as file:
            try:
                for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
                    if number == 1 and line.count("\0") > 2:  # UTF-16 without its mark
                        raise foreign
                    if len(line) > MAX_LINE:
                        raise LimitError(
                            f"{self.path}, row {number} is past the limit of {MAX_LINE:,} "
                            "characters. Write one sample on each line."
                        )
                    yield line
            except UnicodeError as error:
                raise foreign from error

    def _records(self, lines: Iterator[str]) -> Iterator[list[str]]:
        if self.separator == " ":
            lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        try:
            yield from csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        except csv.Error as error:
            raise DataError(f"{self.path} has an unclosed quote, or too long a cell.") from error

    def _check_rows(self) -> None:
        width, records = len(self.names), enumerate(self._records(self._lines()), 1)
        for number, row in islice(records, self.start, None):
            where = f"{self.path}, row {number}"
            for text in (text for text in row if "\n" in text):
                if 1 < text.count(self.separator) == text.count("\n") * (self.needed - 1):
                    raise DataError(f"{where}: a stray quote swallows the next rows. Remove it.")
            if "".join(row).strip() and (len(row) < self.needed or "".join(row[width:]).strip()):
                raise DataError(
                    f"{where}: the number of values is {len(row)}, but the table has {width} "
                    "columns. Correct it, and put quotes around cells that contain the separator."
                )


def _length(row: Sequence[str]) -> int:
    """The number of cells up to the last that is filled."""
    return len(row) - sum(1 for _ in takewhile(not_, reversed(row)))


def _as_spelt(text: str) -> str | None:
    return sys.intern(text) or None


def _chunk_rows(width: int) -> int:
    return min(ROWS, max(CELLS // max(width, 1), 20))


def _heading(head: list[list[str]], path: Path, request: Request) -> heading.Top:
    if not any(map(any, head)):
        raise DataError(f"{path} has no rows of data. Write one sample on each line.")
    known = request.encoding
    return heading.top(head, [column.name for column in known.columns] if known else None)
