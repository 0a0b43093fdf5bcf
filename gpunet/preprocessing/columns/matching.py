"""Find a model's columns in another table: by name wherever there are names."""

import re
from collections.abc import Sequence

from gpunet.core.columns import Column, Encoding
from gpunet.core.samples import square_side
from gpunet.errors import DataError
from gpunet.preprocessing.columns.table import Table, are_names, loosely


def by_name(table: Table, names: Sequence[str]) -> list[int | None]:
    """Each name's column: spelt exactly so, or else the only one that is spelt about so."""
    exact = {name: column for column, name in enumerate(table.names)}
    about: dict[str, int | None] = {}
    for column, key in enumerate(map(loosely, table.names)):
        about[key] = None if key in about else column
    taken = {exact[name] for name in names if name in exact}
    loose = (about.get(loosely(name)) for name in names)
    return [
        exact.get(name, None if column in taken else column) if name else None
        for name, column in zip(names, loose, strict=True)
    ]


def named_places(table: Table, columns: Sequence[Column]) -> list[int] | None:
    """Where the columns are. None if one side has no names, so that positions must serve."""
    names = [column.name for column in columns]
    if not any(names) or not any(table.names) or len(set(names) - {""}) < sum(map(bool, names)):
        return None
    places = by_name(table, names)
    for index, column in enumerate(columns):
        if not column.name and table.names[column.position : column.position + 1] == ("",):
            places[index] = column.position
    if None not in places:
        return [place for place in places if place is not None]
    # pixel0 in one file is pixel1 in another. 0, 1, 2... are names if the table has some of them.
    foreign = set(places) == {None} or square_side(len(names))
    if not table.named or (foreign and not are_names(names)) or are_pixel_names(names):
        return None
    raise DataError(
        f"{table.source} has no column {names[places.index(None)]!r}, which is one of the training "
        "features. Add it, or correct the header."
    )


def same_places(table: Table, encoding: Encoding) -> list[int] | None:
    """Where the columns are, if a table without names is laid out as the training table was."""
    labels, width = [label.position for label in encoding.labels], len(table.names)
    if table.named or not encoding.width:
        return None
    if width == encoding.width - len(labels):
        return [c.position - sum(label < c.position for label in labels) for c in encoding.columns]
    places = [column.position for column in encoding.columns]
    if width == encoding.width and (len(table.used) != len(places) or table.used == places):
        return places
    return None


def stem(name: str) -> str:
    """A name with its numbers masked: pixel7 and pixel783 have one stem."""
    return re.sub(r"[0-9]+", "#", name)


def is_series(names: Sequence[str]) -> bool:
    return len(names) > 1 and len(set(map(stem, names))) == 1 and "#" in stem(names[0])


def are_pixel_names(names: Sequence[str]) -> bool | None:
    """True for pixel0, pixel1..., False for names of their own, None where names do not tell."""
    if not any(names):
        return None
    if not is_series(names):
        return False
    return True if stem(names[0]).lower().startswith(("pix", "px", "#x#")) else None
