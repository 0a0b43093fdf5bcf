"""Numbers as tables spell them, with a decimal point or a decimal comma."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from gpunet.errors import DataError

MISSING = frozenset({"", "?", "-", "--", "na", "n/a", "#n/a", "nan", "null", "none", "inf"})
MINUS = "\N{MINUS SIGN}"
SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{other}{SPACES}][0-9]{{3}})+"
    return re.compile(
        f"[-+{MINUS}]?(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        "(?:[eE][-+]?[0-9]+)?"
    )


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
TO_PYTHON = {
    ".": str.maketrans(MINUS, "-", "," + SPACES),
    ",": str.maketrans(MINUS + ",", "-.", "." + SPACES),
}


def is_number(cell: str) -> bool:
    """Whether a cell is a number with one of the decimal marks."""
    return any(pattern.fullmatch(cell) for pattern in PATTERNS.values())


def number(cell: str, mark: str) -> float:
    """A cell's value with the given decimal mark, or NaN. Thousands may be grouped."""
    return float(cell.translate(TO_PYTHON[mark])) if PATTERNS[mark].fullmatch(cell) else math.nan


def decimal_mark(cells: Iterable[str], separator: str | None, path: Path) -> str:
    """The mark that more cells need. Cells such as 1,234 fit both, and have no say."""
    cells = set(cells)
    points, commas = ({cell for cell in cells if PATTERNS[mark].fullmatch(cell)} for mark in ".,")
    if points != commas:
        return "," if len(commas) > len(points) else "."
    if not (unsure := sorted(cell for cell in commas if "," in cell)):
        return "."
    if separator == ";":  # spreadsheets use semicolons because the comma is their decimal mark
        return ","
    raise DataError(
        f"{path}: {unsure[0]!r} could have a decimal comma or a thousands separator. "
        "Save the table with decimal points and without thousands separators."
    )
