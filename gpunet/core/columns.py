"""How a table's columns become features. A model learns this once, and keeps it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpunet.errors import DataError

KINDS = ("number", "yes/no", "date", "category")


@dataclass(frozen=True)
class Column:
    """A category gives one feature for each of its `categories`, which is 1 or 0.

    Any other column gives its value, a date in days since 1970. A gap gives `fill`, and if the
    column is `marked`, a second feature is 1 there.
    """

    name: str
    """Empty in a table without a header."""
    position: int
    """In the training table, counted from 0."""
    kind: str = "number"
    categories: tuple[str, ...] = ()
    fill: float | None = None
    """With None, a gap is an error."""
    marked: bool = False
    date_format: str | None = None

    def __post_init__(self) -> None:
        texts = (self.name, self.date_format or "", *self.categories)
        if not (
            self.kind in KINDS
            and all(type(text) is str for text in texts)
            and type(self.position) is int
            and type(self.marked) is bool
            and math.isfinite(self.fill or 0)
        ):
            raise DataError("A column's encoding is not valid.")

    @property
    def features(self) -> tuple[str, ...]:
        name = self.name or f"column {self.position + 1}"
        if self.kind == "category":
            return tuple(f"{name}={category}" for category in self.categories)
        return (name, f"{name} is missing") if self.marked else (name,)


@dataclass(frozen=True)
class Encoding:
    """The columns that a model takes, in order, and what else its training table had."""

    columns: tuple[Column, ...]
    labels: tuple[Column, ...] = ()
    """The label's column, or several one-hot columns."""
    width: int = 0
    """Of the training table, with the columns that were left out; 0 if it is not known."""
    pictures: bool = False
    """Each row is a square picture."""

    def __post_init__(self) -> None:
        places = [column.position for column in (*self.columns, *self.labels)]
        if type(self.width) is not int or not 0 <= min(places) <= max(places) < (
            self.width or len(places)
        ):
            raise DataError("An encoding's columns lie outside its table.")

    @classmethod
    def plain(cls, names: Sequence[str] | None, count: int, pictures: bool) -> "Encoding":
        """For a model that learnt from `count` numbers, and knows at most their names."""
        columns = (Column(name, place) for place, name in enumerate(names or ("",) * count))
        return cls(tuple(columns), pictures=pictures)

    @property
    def names(self) -> tuple[str, ...] | None:
        names = tuple(column.name for column in self.columns)
        return names if any(names) else None

    @property
    def features(self) -> tuple[str, ...]:
        """A name for each of the network's inputs."""
        return tuple(name for column in self.columns for name in column.features)
