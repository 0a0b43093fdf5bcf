"""The columns that name or describe rows. A network would learn them by heart."""

import re

import numpy as np

from gpunet.backend.base import Array
from gpunet.core.labels import FEW, is_whole
from gpunet.core.samples import square_side
from gpunet.preprocessing.columns.encoding import kind_of
from gpunet.preprocessing.columns.table import Table

EMPTY, FREE_TEXT = "empty", "free text"
IDENTIFIER = "identifying rows"
REPEATED = "identifying groups of rows, which a split keeps together"

_SERIAL = "no|nr|num|number|code|key|name"
_WHO = "patient|subject|participant|person|customer|client|user|speaker|writer"
_PERSONAL = re.compile(rf"({_WHO}|student|employee|member|respondent|account) ?(id|{_SERIAL})")
_OWN = re.compile(rf"id|uuid|guid|unnamed 0.*|index|rownames|file ?(name|path)?|path|{_WHO}")
_SURE = re.compile(rf"{_PERSONAL.pattern}|{_OWN.pattern}|name|.* (id|uuid|guid)|id .*")
_LIKELY = re.compile(rf"(.* )?({_SERIAL}|index|idx|rows?)|.*id|")
_REMARKS = re.compile(r"notes|remarks?|comments?|description|(sur|first|last|full) ?name|e ?mail")
_AXES = re.compile(
    r"(.* )?(x|t|time|timestamp|step|year|month|week|day|hour|minute|second|age)s?( .*)?"
)
_FEWEST_GROUPS = 5


def reason(table: Table, column: int) -> str | None:
    """Why a column is no feature, if it is none."""
    if table.is_empty(column):
        return EMPTY
    kind = kind_of(table, column)
    name = _words(table.names[column])
    numbers = table.numbers(column)
    numbers = numbers[np.isfinite(numbers)]
    unnamed = not table.names[column]
    sure = _SURE.fullmatch(name) or (unnamed and any(table.names) and column == table.used[0])
    if kind == "category" or sure or (not unnamed and _LIKELY.fullmatch(name)):
        # An index may be a measurement, but a patient's number may look like anything.
        personal = _PERSONAL.fullmatch(name)
        if not (personal or kind == "category" or (kind == "number" and is_whole(numbers))):
            return None
        words = table.words(column)
        filled = words.filled
        count, total = filled.sum(), words.counts[filled].sum()
        if count == total and (sure or total >= 5):
            return IDENTIFIER
        # A status_id of a few values is a category, but a few patients are still patients.
        fewest = 2 if personal else _FEWEST_GROUPS if unnamed or _OWN.fullmatch(name) else FEW
        if sure and count >= fewest:
            return REPEATED
        if kind == "category":
            return FREE_TEXT if count > max(10, total / 2) or _REMARKS.fullmatch(name) else None
    if unnamed and len(table) <= 100 and square_side(len(table.used) - 1):
        return None  # one picture of each class has 0, 1, 2... beside its pixels
    counts = kind == "number" and len(numbers) == len(table) and not _AXES.fullmatch(name)
    return IDENTIFIER if counts and _is_running(numbers) else None


def only_counts(table: Table, column: int) -> bool:
    """Whether it is a running number whose name says nothing of the kind."""
    name = _words(table.names[column])
    named = _SURE.fullmatch(name) or (any(table.names) and _LIKELY.fullmatch(name))
    return kind_of(table, column) == "number" and not named


def may_identify(table: Table, column: int) -> bool:
    """Whether it comes first and holds whole numbers that seldom repeat, as a price may too."""
    if column != table.used[0] or len(table) < 20 or not is_whole(numbers := table.numbers(column)):
        return False
    return len(np.unique(numbers)) > 0.9 * len(table)


def is_prose(table: Table, column: int) -> bool:
    """Whether it is free text that is not headed as remarks, and so may be what the table is of."""
    return reason(table, column) == FREE_TEXT and not _REMARKS.fullmatch(
        table.names[column].lower()
    )


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).strip().lower()


def _is_running(numbers: Array) -> bool:
    """Different whole numbers that count the rows, in any order. Years and Unix times do not."""
    low, high, count = float(numbers.min()), float(numbers.max()), len(numbers)
    if count < 5 or not count <= high - low + 1 <= 2 * count:
        return False
    if 1700 <= low <= high <= 2200 or 1e9 < low <= high < 2.2e9 or not is_whole(numbers):
        return False
    in_step = bool((np.diff(numbers.astype(float)) == 1).all())
    return in_step or (count >= 20 and len(np.unique(numbers)) == count)
