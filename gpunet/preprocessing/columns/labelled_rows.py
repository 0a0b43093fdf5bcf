"""The rows of a table that are no samples: totals, and those without a label."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gpunet.backend.base import Array
from gpunet.core.labels import listed
from gpunet.preprocessing.columns import cells
from gpunet.preprocessing.columns.encoding import kind_of
from gpunet.preprocessing.columns.table import Table

_SUMMARIES = frozenset({"total", "totals", "grand total", "sum", "mean", "average"})


def without_totals(table: Table) -> Table:
    """One of the last rows is a total if it is called so, or if most of its numbers are sums."""
    totals = np.zeros(len(table), bool)
    for column in (c for c, values in enumerate(table.columns) if values.dtype == object):
        words = table.words(column)
        counts = words.counts
        for row in range(max(len(table) - 3, 2), len(table)):
            code = words.codes[row]
            totals[row] |= counts[code] == 1 and words.texts[code].lower().rstrip(":") in _SUMMARIES
    last = [(table.numbers(c)[-1], c) for c in range(len(table.names)) if len(table) > 5]
    sums = [
        np.isclose(np.nansum(values := table.numbers(column)[:-1]), value, 1e-4, 0)
        and np.count_nonzero(values) > 3
        for value, column in last
        if abs(value) > 0
    ]
    totals[-1] |= len(sums) > 1 and 2 * sum(sums) > len(sums)
    return _without(table, totals, "as a total")


def with_labels(
    table: Table, column: int, classify: bool, classes: Collection[str] | None
) -> Table:
    """A word such as NA is a class only if it is a model's, or if `classify` insists on classes."""
    words, numbers = table.words(column), kind_of(table, column) == "number"
    if classify and classes is None:
        gaps = cells.SURE_GAPS if numbers else frozenset({""})
    else:
        gaps = cells.GAPS if numbers else cells.SURE_GAPS
    missing = [text.lower() in gaps and text not in (classes or ()) for text in words.texts]
    return _without(table, np.array(missing)[words.codes], "for want of a label")


def _without(table: Table, rows: Array, why: str) -> Table:
    if not rows.any():
        return table
    numbers = table.rows[rows].tolist()
    which = (
        f"row {numbers[0]}" if len(numbers) == 1 else f"{len(numbers):,} rows ({listed(numbers)})"
    )
    return replace(table.take(~rows), notes=(*table.notes, f"Left out: {which}, {why}."))
