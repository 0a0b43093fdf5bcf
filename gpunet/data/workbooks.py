"""A workbook's sheets. Each is read as a full rectangle, so that is measured first."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from python_calamine import load_workbook

from gpunet.data.limits import check_cells, check_size

_FILLED = re.compile(rb'<(?:\w+:)?c [^<>]*?\br="([A-Z]{1,3})(\d{1,9})"[^<>]*(?<!/)>\s*<[^/]')


def sheets(path: Path) -> dict[str, pd.DataFrame]:
    """By their names, from A1, with "" for an empty cell."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(each.file_size for each in archive.infolist())
        check_size(path, size, path.stat().st_size)
    measure = _xlsx_extents if path.suffix.lower() in (".xlsx", ".xlsm") else _extents
    check_cells(path, list(measure(path)), path.stat().st_size)
    return pd.read_excel(
        path, sheet_name=None, header=None, dtype=object, engine="calamine", na_filter=False
    )


def _extents(path: Path) -> Iterator[tuple[int, int]]:
    with load_workbook(path) as book:
        for name in book.sheet_names:
            row, column = book.get_sheet_by_name(name, load_merged_cells=False).end or (0, 0)
            yield row + 1, column + 1


def _xlsx_extents(path: Path) -> Iterator[tuple[int, int]]:
    """Calamine would take gigabytes to tell, and the stated size counts empty, formatted cells."""
    with zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if "worksheets/" in name):
            rows, letters, rest = 0, {b"A"}, b""
            with archive.open(name) as file:
                while block := file.read(1 << 20):
                    found, rest = _FILLED.findall(rest + block), block[-200:]
                    rows = max([rows, *map(int, {row for _, row in found})])
                    letters.update(column for column, _ in found)
            last = max(letters, key=lambda each: (len(each), each))
            yield rows, sum((letter - 64) * 26**place for place, letter in enumerate(last[::-1]))
