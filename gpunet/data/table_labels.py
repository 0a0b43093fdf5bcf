"""The labels in a table's column."""

import re
import unicodedata

import numpy as np

from gpunet.core.labels import FEW
from gpunet.data.labels import from_text, settle
from gpunet.data.reading import Request
from gpunet.data.samples import Array
from gpunet.errors import DataError
from gpunet.preprocessing.columns.labelled_rows import with_labels
from gpunet.preprocessing.columns.table import Table


def labelled(table: Table, columns: list[int], request: Request) -> Table:
    """The rows that have a label."""
    classes = None if request.classes is None else set(map(str, request.classes))
    if not len(kept := with_labels(table, columns[0], request.task == "classify", classes)):
        raise DataError(f"{table.source}: {table.title(columns[0])} holds no labels. Name another.")
    return kept


def read(table: Table, columns: list[int], request: Request, *, pictures: bool) -> Array:
    """Classes as integers or text, or a regression target as floats."""
    column, task = columns[0], request.task
    where = f"{table.source}, {table.title(column)}"
    if len(columns) > 1:
        winners: Array = np.argmax([table.numbers(each) for each in columns], 0)
        own = [label.name for label in request.encoding.labels] if request.encoding else []
        names = own or [table.names[each] for each in columns]
        return from_text(names, where)[winners] if all(names) else winners
    words = table.words(column)
    texts, counts, strays = words.texts, words.counts, np.isnan(words.numbers)
    if not strays.any():
        # As codes, 1.1 and 1.10 are two classes, and so are 01 and 1.
        codes = [re.sub(r"\.0*$", "", text) for text in texts] if task == "classify" else []
        if request.classes is None:
            distinct = len(set(codes)) > len(set(words.numbers.tolist()))
        else:
            distinct = bool(codes) and set(codes) <= set(request.classes)
        if distinct:
            return np.asarray(np.array(codes)[words.codes])
        return settle(table.sure_numbers(column), task, where, pictures=pictures)
    slips = not task and counts[strays].max() == 1 and 2 * strays.sum() < len(table)
    if task == "regress" or slips:
        advice = "; if it is a class, add --task classify" if slips else ""
        raise table.fault(column, strays[words.codes], f"is not a number. Correct the row{advice}.")
    if task is None:
        _refuse_misspellings(table, column)
    if task is None and not pictures and len(texts) > max(FEW, len(table) / 2):
        raise DataError(
            f"{where}: labels such as {texts[strays.argmax()][:40]!r} are not numbers, and seldom "
            "repeat. Write plain numbers, name another column with --label, or add --task classify."
        )
    return from_text(texts, where)[words.codes]


def _refuse_misspellings(table: Table, column: int) -> None:
    """Setosa and setosa may be one class, or two as AA and Aa are. Single letters are two."""
    words = table.words(column)
    spellings: dict[str, str] = {}
    for code in np.argsort(-words.counts, kind="stable"):
        text = words.texts[code]
        plain = unicodedata.normalize("NFKC", text).casefold().removesuffix(".")
        if (
            (usual := spellings.setdefault(plain, text)) != text
            and len(text) > 1
            and not plain.isdigit()
        ):
            raise table.fault(
                column,
                words.codes == code,
                f"may be a slip for {usual[:40]!r}. Spell them alike; if they are two classes, add "
                "--task classify.",
            )
