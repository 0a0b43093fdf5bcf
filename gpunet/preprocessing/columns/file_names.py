"""A column that names picture files."""

import re
from pathlib import Path

import numpy as np

from gpunet.preprocessing.columns import identifiers
from gpunet.preprocessing.columns.table import Table
from gpunet.preprocessing.image_files import is_picture

_WIDEST = 100


def only_names_files(table: Table) -> bool:
    """Whether it names pictures, and has no numbers but perhaps a label."""
    texts = (column[0] for column in table.columns if column.dtype == object)
    if not any(is_picture(Path(str(text).strip())) for text in texts):
        return False
    numbers = [column for column in table.used if np.isfinite(table.numbers(column)).any()]
    return sum(not identifiers.reason(table, column) for column in numbers) < 2


def pictures(table: Table, files: list[Path]) -> tuple[int, list[Path | None]] | None:
    """The column that names most of the rows' pictures, if there is one, and each row's file.

    A cell may give any end of a path, or a name without its suffix, as long as one file fits it.
    """
    files, home = list(filter(is_picture, files)), Path(table.source)
    # Of train/1.png and test/1.png, train.csv means the first.
    near = [file for file in files if file.parent in (home.parent, home.with_suffix(""))]
    index = _index(files) | {key: file for key, file in _index(near).items() if file}

    def found(column: int) -> list[Path | None]:
        words = table.words(column)
        paths = [re.split(r"[\\/]", text) for text in words.texts]
        each = [
            next(filter(None, (index.get("/".join(p[n:])) for n in range(len(p)))), None)
            for p in paths
        ]
        return [each[code] for code in words.codes]

    counts = {column: len(set(found(column)) - {None}) for column in table.used[:_WIDEST]}
    column = max(counts, key=counts.__getitem__)
    return (
        (column, found(column))
        if len(table.used) > 1 and 2 * counts[column] >= min(len(table), len(files)) > 0
        else None
    )


def _index(files: list[Path]) -> dict[str, Path | None]:
    """None for what several files share."""
    index: dict[str, Path | None] = {}
    for file in files:
        for key in {file.stem, *("/".join(file.parts[n:]) for n in range(len(file.parts)))}:
            index[key] = None if key in index else file
    return index
