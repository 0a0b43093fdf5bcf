"""Tables of samples, one to a row: pixels or plain features, and perhaps a label."""

import math
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from gpunet.data import emnist
from gpunet.data.arrays import fits_bytes, shaped
from gpunet.data.columns import Columns, Layout, are_pixel_names
from gpunet.data.grid import JOINT, Grid, Row, cells_of, scan
from gpunet.data.labels import FEW, from_text, settle
from gpunet.data.limits import check_count, check_size
from gpunet.data.numerals import MISSING, number
from gpunet.data.reading import Half, Part, Request
from gpunet.data.samples import Array, Samples
from gpunet.errors import DataError

BLOCK = 1 << 20  # characters parsed at a time
LARGEST = float(np.finfo(np.float32).max)
SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")


def read(path: Path, half: Half, request: Request) -> Part | None:
    """A table's samples. A table is never split, so it has no test half."""
    if half == "test":
        return None
    grid = scan(path)
    layout = _layout(grid, request)
    inputs = _features(grid, layout.features)
    inputs = shaped(inputs, path, are_pixel_names(layout.feature_names))
    labels = _labels(grid, layout.label, request.task, pictures=inputs.ndim > 2)
    notes = layout.notes
    if request.task is None and labels.dtype.kind == "f":
        notes += ("The label is a quantity, so this is regression.",)
    elif request.task is None and labels.dtype.kind == "i" and inputs.ndim == 2:
        notes += ("The labels are taken as classes. For a quantity, use --task regress.",)
    return emnist.upright(Part(Samples(inputs, labels), layout=layout, notes=notes), path)


def read_rows(
    path: Path, count: int, label: str | int | None, names: Sequence[str] | None
) -> Array:
    """The (N, count) features of a table, whether or not it has labels."""
    grid = scan(path)
    rows = _features(grid, Columns(grid).features(count, label, names))
    emnist.turn(rows, path)
    return rows


def _layout(grid: Grid, request: Request) -> Layout:
    """A test table follows its training table, by position unless the headers differ."""
    known = request.layout
    if known is None:
        return Columns(grid).layout(request.label, request.columns)
    alike = not known.header or not grid.header or known.header == grid.header
    if alike and known.width == grid.width:
        return known
    names = [name.lower() for name in grid.header or ()]
    name = known.header[known.label] if known.header else None
    label = name if name and name.lower() in names else None
    return Columns(grid).layout(label, known.feature_names)


def _blocks(grid: Grid) -> Iterator[list[Row]]:
    block, size = [], 0
    for row in grid.rows():
        block.append(row)
        size += len(row[1])
        if size >= BLOCK:
            yield block
            block, size = [], 0
    if block:
        yield block


def _features(grid: Grid, columns: Sequence[int]) -> Array:
    """(N, F) values: uint8 until one does not fit, and from then on float32."""
    check_count(grid.path, grid.count)
    check_size(grid.path, grid.count * len(columns))
    inputs: Array = np.empty((grid.count, len(columns)), np.uint8)
    done = 0
    for block in _blocks(grid):
        values = _parse(block, columns, grid)
        if inputs.dtype == np.uint8 and not fits_bytes(values):
            check_size(grid.path, 4 * inputs.size)
            inputs, narrow = np.empty(inputs.shape, np.float32), inputs
            inputs[:done] = narrow[:done]
        inputs[done : done + len(block)] = values
        done += len(block)
    if done != grid.count:
        raise DataError(f"{grid.path} changed while it was read. Try again.")
    return inputs


def _parse(block: list[Row], columns: Sequence[int], grid: Grid) -> Array:
    """A block's values. NumPy's reader takes plain numbers, whole ones four times as fast."""
    rows = [row for _, row in block]
    if grid.mark == ",":
        rows = [row.replace(".", "_").replace(",", ".") for row in rows]
    for dtype in (np.int32, np.float64):
        # NumPy before 2.3 only warns when it truncates a fraction.
        with suppress(ValueError, DeprecationWarning), warnings.catch_warnings(action="error"):
            values = np.loadtxt(rows, dtype, None, JOINT, usecols=columns, ndmin=2)
            if values.min() >= -LARGEST and values.max() <= LARGEST:
                return values
    return np.array([_parse_row(line, row, columns, grid) for line, row in block])


def _parse_row(line: int, row: str, columns: Sequence[int], grid: Grid) -> list[float]:
    cells = cells_of(row)
    values = [number(cells[column], grid.mark) for column in columns]
    for column, value in zip(columns, values, strict=True):
        if not abs(value) <= LARGEST:
            raise _bad_cell(grid, line, column, cells[column])
    return values


def _bad_cell(grid: Grid, line: int, column: int, cell: str) -> DataError:
    where = f"{grid.path}, row {line}, {grid.title(column)}"
    if not cell:
        return DataError(f"{where} is empty. Fill it in, or remove the row.")
    if not math.isnan(number(cell, grid.mark)):
        return DataError(f"{where}: {cell[:40]!r} is too large for float32. Use a larger unit.")
    return DataError(
        f"{where}: {cell[:40]!r} is not a number like 12{grid.mark}5. "
        "Correct it, or remove the row or the column."
    )


def _cells(grid: Grid, column: int) -> Iterator[tuple[int, str]]:
    """A column's cells with their line numbers. Each row is split from the nearer end."""
    after = grid.width - column
    for line, row in grid.rows():
        if column < after:
            yield line, row.split(JOINT, column + 1)[column].strip()
        else:
            yield line, row.rsplit(JOINT, after)[-after].strip()


def _labels(grid: Grid, column: int, task: str | None, *, pictures: bool) -> Array:
    cells = [cell for _, cell in _cells(grid, column)]
    counts = Counter(cells)
    values = {cell: number(cell, grid.mark) for cell in counts}
    words = {cell for cell, value in values.items() if math.isnan(value)}
    where = f"{grid.path}, {grid.title(column)}"
    if not words:
        return settle(np.array([values[cell] for cell in cells]), task, where, pictures=pictures)
    if faults := words if task == "regress" else _faulty(words, counts, task):
        line, cell = next(found for found in _cells(grid, column) if found[1] in faults)
        if cell and task != "regress":
            raise DataError(
                f"{grid.path}, row {line}, {grid.title(column)}: {cell[:40]!r} does not look like "
                "a label. Correct or remove the row; if it is a class, add --task classify."
            )
        raise _bad_cell(grid, line, column, cell)
    if task is None:
        _refuse_misspellings(counts, grid, column)
    if task is None and not pictures and len(counts) > max(FEW, len(cells) / 2):
        raise DataError(
            f"{where}: labels such as {min(words)[:40]!r} are not numbers, and seldom repeat. "
            "Write plain numbers, name another column with --label, or add --task classify."
        )
    return from_text(cells, where)


def _refuse_misspellings(counts: Counter[str], grid: Grid, column: int) -> None:
    """Setosa and setosa may be one class, or two as AA and Aa are. Single letters are two."""
    spellings: dict[str, str] = {}
    for cell, _ in counts.most_common():
        plain = unicodedata.normalize("NFKC", cell).casefold().removesuffix(".")
        usual = spellings.setdefault(plain, cell)
        differs = unicodedata.normalize("NFC", usual) != unicodedata.normalize("NFC", cell)
        if differs and len(cell) > 1 and not plain.isdigit():
            line = next(line for line, found in _cells(grid, column) if found == cell)
            raise DataError(
                f"{grid.path}, row {line}, {grid.title(column)}: {cell[:40]!r} may be a slip for "
                f"{usual[:40]!r}. Spell them alike; if they are two classes, add --task classify."
            )


def _faulty(words: set[str], counts: Counter[str], task: str | None) -> set[str]:
    """The texts in a label column that stand for a gap, a slip or a sum, not for a class."""
    if "" in words or task == "classify":
        return words & {""}
    strays = sum(counts[word] for word in words)
    if len(words) < len(counts) and all(word.lower() in MISSING for word in words):
        return words
    if strays == len(words) and 2 * strays < counts.total():  # single words among numbers
        return words
    gaps = {word for word in words if word.lower() in ("nan", "n/a", "#n/a", "null")}
    return gaps | {word for word in words if counts[word] == 1 and word.lower() in SUMMARIES}
