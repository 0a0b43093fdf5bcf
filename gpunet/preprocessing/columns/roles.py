"""Which column of a table is the label, which are features, and which are left out."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from gpunet.core.columns import Encoding
from gpunet.core.labels import FEW, is_whole, listed
from gpunet.core.samples import correlation, square_side
from gpunet.errors import DataError
from gpunet.preprocessing.columns import identifiers, matching
from gpunet.preprocessing.columns.encoding import kind_of
from gpunet.preprocessing.columns.heading import LABEL_NAMES
from gpunet.preprocessing.columns.table import Table

LIKELY_LABEL_NAMES = ("y", "digit", "letter", "category", "species", "variety", "outcome")
HINT = "Name it with --label: its name, its number counted from 1, first or last."


def find(table: Table, wanted: str | int, option: str) -> int:
    """The column that an option names."""
    text, width = str(wanted).strip(), len(table.names)
    if (column := matching.by_name(table, [text])[0]) is not None:
        return column
    if text.lower() in ("first", "last") and table.used:
        order = table.used if text.lower() == "first" else table.used[::-1]
        ids = (identifiers.IDENTIFIER, identifiers.REPEATED, identifiers.FREE_TEXT)
        named = (
            c for c in order if not any(table.names) or identifiers.reason(table, c) not in ids
        )
        return next(named, order[0]) if option == "--label" else order[0]
    if re.fullmatch(r"-?[0-9]{1,9}", text):
        column = int(text) - 1 if int(text) >= 0 else width + int(text)
        if column in table.used:
            return column
    names = listed([repr(name[:40]) for name in table.names]) if any(table.names) else "no header"
    raise DataError(
        f"{option} {text!r} fits none of the {width} columns of {table.source} ({names}). "
        "Give a column's name, its number counted from 1, first or last."
    )


def find_all(table: Table, wanted: Iterable[str], option: str) -> set[int]:
    """A text that is no column's name may list several, with commas."""
    texts = [wanted] if isinstance(wanted, str) else map(str, wanted)
    lists = ([text] if text in table.names else text.split(",") for text in texts)
    return {find(table, name, option) for names in lists for name in names}


def label_columns(table: Table, label: str | int | None, rest: list[int]) -> list[int]:
    """The label's column, or the one-hot columns at an end. `rest` are all that it could be."""
    chosen = _evident(table, rest) if label is None else find(table, label, "--label")
    for run in (_one_hot(table, rest[::-1])[::-1], _one_hot(table, rest)):
        # Beside anything but pixels, such columns may well be a category among the features.
        if chosen in run or (run and chosen is None and square_side(len(rest) - len(run))):
            return run
    if chosen is not None:
        return [chosen]
    if square_side(len(rest)):
        raise DataError(
            f"{table.source} seems to hold pictures of {len(rest)} pixels and no labels. "
            "Use it with `gpunet predict`, or name the label column with --label."
        )
    raise DataError(f"{table.source}: it is not clear which column is the label. {HINT}")


def feature_columns(table: Table, encoding: Encoding, label: str | int | None) -> list[int]:
    """Where a model's columns are, in a table that may or may not have labels."""
    if (named := matching.named_places(table, encoding.columns)) is not None:
        return named
    count, rest = len(encoding.columns), table.used
    if label is not None:
        rest = sorted(set(rest) - set(label_columns(table, label, rest)))
    elif (
        encoding.pictures
        and len(rest) == count + 1
        and len(ends := _beside_pixels(table, rest)) == 1
    ):
        rest = [column for column in rest if column not in ends]
    elif (same := matching.same_places(table, encoding)) is not None:
        return same
    elif len(table.names) == count and not table.named:
        return list(range(count))
    # With a feature missing, neither the label nor an identifier may stand in for it.
    if len(rest) > count or table.named:
        rest = [c for c in rest if identifiers.reason(table, c) in (None, identifiers.EMPTY)]
    if label is None and count < len(rest) <= count + max(len(_one_hot(table, rest[::-1])), 1):
        rest = sorted(set(rest) - set(label_columns(table, None, rest)))
    elif label is None:
        rest = sorted(set(rest) - set(called(table, rest, LABEL_NAMES)))
    if len(rest) != count:
        raise DataError(
            f"{table.source} has {len(rest)} features in a row, but the model takes {count}. "
            "Give it the columns it was trained on."
        )
    return rest


def known_label_columns(table: Table, encoding: Encoding, spare: list[int]) -> list[int]:
    """The label of a test table: where the training table had it, or in the one `spare` column."""
    named = [
        c for c in matching.by_name(table, [each.name for each in encoding.labels]) if c in spare
    ]
    if named and len(named) == len(encoding.labels):
        return [column for column in named if column is not None]
    places = [each.position for each in encoding.labels]
    if places and not table.named and len(table.names) == encoding.width and {*places} <= {*spare}:
        return places
    spare = [column for column in spare if not table.named or not identifiers.reason(table, column)]
    names = LABEL_NAMES if encoding.labels else LABEL_NAMES + LIKELY_LABEL_NAMES
    # Where the label had a name, a column that was left out must not stand in for it.
    whole_table = not encoding.width or len(table.used) >= encoding.width or not table.named
    if found := spare if len(spare) == 1 and whole_table else called(table, spare, names)[:1]:
        return found
    raise DataError(
        f"{table.source} has no labels, or it is not clear which column they are. {HINT}"
    )


def called(table: Table, columns: Iterable[int], names: Sequence[str]) -> list[int]:
    return [column for column in columns if table.names[column].lower() in names]


def _one_hot(table: Table, inwards: list[int]) -> list[int]:
    """The first three or more of these columns, if each row has a single 1 among their 0s."""
    total = np.zeros(len(table))
    for count, column in enumerate(inwards[:-1], 1):
        values = table.numbers(column)
        total += values
        if not np.isin(values, (0, 1)).all() or total.max() > 1:
            break
        if total.min() == 1:
            return inwards[:count] if 3 <= count <= len(table) / 2 else []
    return []


def _evident(table: Table, columns: list[int]) -> int | None:
    """The label column, if the table itself shows which it is. The strongest sign counts."""
    if len(columns) < 2:
        return next(iter(called(table, columns, LABEL_NAMES)), None)
    ends, names = [columns[0], columns[-1]], [table.names[column] for column in columns]
    texts = [column for column in columns if kind_of(table, column) in ("category", "yes/no")]
    odd = [
        c for c, rest in zip(ends, (names[1:], names[:-1]), strict=True) if matching.is_series(rest)
    ]
    pixels = square_side(len(columns) - 1)
    # Text that comes first, or among other text, may well be a feature.
    places = ends if pixels else ends[1:]
    coordinates = called(table, columns, ["x", "y"]) if len(columns) > 2 else []
    named_ends = [end for end in ends if len(coordinates) < 2 or end not in coordinates]
    prose = [c for c in table.used if c > columns[-1] and identifiers.is_prose(table, c)]
    signs = (
        called(table, columns, LABEL_NAMES),
        called(table, texts, LIKELY_LABEL_NAMES),
        [] if set(texts) - set(places) or prose else texts,
        called(table, named_ends, LIKELY_LABEL_NAMES),
        [] if matching.is_series(names) else odd,
        _beside_pixels(table, columns) if pixels and not _one_hot(table, columns[::-1]) else [],
        [] if texts else _only_classes(table, columns),
    )
    found = next(filter(None, signs), [])
    return found[0] if len(found) == 1 else None


def _beside_pixels(table: Table, columns: list[int]) -> list[int]:
    """The ends of a row unlike corner pixels, which hardly vary or follow a neighbour."""
    values = {at: np.nan_to_num(table.numbers(columns[at]).astype(float)) for at in (0, 1, -2, -1)}
    return [
        columns[end]
        for end, neighbour in ((0, 1), (-1, -2))
        if is_whole(values[end])
        and np.mean(values[end] == np.median(values[end])) < 0.9
        and correlation(values[end], values[neighbour]) < 0.7
        and len(np.unique(values[end])) <= 100
    ]


def _only_classes(table: Table, columns: list[int]) -> list[int]:
    """The only column of few whole numbers, if it is at an end and something else agrees."""
    ends = {columns[0], columns[-1]}
    numbers = {c: table.numbers(c)[: None if c in ends else 1000].astype(float) for c in columns}
    values = {c: each[np.isfinite(each)] for c, each in numbers.items()}
    counts = {c: len(np.unique(v)) for c, v in values.items() if is_whole(v)}
    few = [c for c, count in counts.items() if 1 < count <= min(FEW, len(values[c]) / 2)]
    if len(few) != 1 or few[0] not in ends:
        return []
    column = few[0]
    sorted_by_it = np.count_nonzero(np.diff(values[column])) == counts[column] - 1
    unbroken = values[column].min() in (0, 1) and np.ptp(values[column]) == counts[column] - 1
    among_measurements = unbroken and len(counts) == 1 and len(columns) > 2
    last = column == columns[-1]
    if table.named:  # a header could have named it, so more is asked
        return few if last and (sorted_by_it or among_measurements) else []
    return few if last or (unbroken and sorted_by_it) or among_measurements else []
