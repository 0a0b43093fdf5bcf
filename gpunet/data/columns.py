"""Which column of a table is the label, which are features, and which only number the rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from gpunet.core.labels import is_whole
from gpunet.data.arrays import correlation, square_side
from gpunet.data.grid import LABEL_NAMES, Grid
from gpunet.data.labels import FEW
from gpunet.data.numerals import MISSING, number
from gpunet.errors import DataError

LIKELY_LABEL_NAMES = ("y", "digit", "letter", "category", "species", "variety", "outcome")
ID_NAME = re.compile(
    r"(?i:|#|id|idx|index|no\.?|nr\.?|rows?|rownames|unnamed: 0.*|file(name)?|path|.*[ _.-]id)"
    r"|.*[a-z]I[dD]"
)
REMARK_NAMES = ("notes", "remark", "remarks", "comment", "comments", "description")
HINT = "Name it with --label: its name, its number counted from 1, first or last."


@dataclass(frozen=True)
class Layout:
    """The roles of a table's columns, by position."""

    header: tuple[str, ...] | None
    width: int
    label: int
    features: tuple[int, ...]
    notes: tuple[str, ...] = ()

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return tuple(self.header[column] for column in self.features) if self.header else None


class Columns:
    """What the surveyed rows of a table show about each of its columns."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        rows = list(grid.survey.values())
        values = {cell: number(cell, grid.mark) for cell in set(chain.from_iterable(rows))}
        self.cells = list(zip(*rows, strict=True))
        self.values = np.array([[values[cell] for cell in column] for column in self.cells])
        self.names = grid.header or ("",) * grid.width
        self.used = [c for c in range(grid.width) if self.names[c] or any(self.cells[c])]

    def layout(self, label: str | int | None, wanted: Sequence[str] | None) -> Layout:
        """The layout of a table with labels. `wanted` names the features, if they are known."""
        chosen = None if label is None else self.find(label)
        features = self._named(wanted)
        ids = self._ids(chosen) - set(features)
        rest = [column for column in self.used if column not in ids]
        if chosen is None:
            spare = list(set(rest) - set(features)) if features else []
            chosen = spare[0] if len(spare) == 1 else self._evident_label(rest)
        if chosen is None or chosen in features:
            raise self._no_label(rest)
        features = features or [column for column in rest if column != chosen]
        if not features:
            raise DataError(f"{self.grid.path} has labels but no features. Add a column of them.")
        notes = [f"The label is {self.grid.title(chosen)}."]
        notes += [
            f"Left out: {self.grid.title(c)}, which names or describes rows." for c in sorted(ids)
        ]
        if features[0] == self.used[0] and self.grid.count >= 20 and self._is_unique(features[0]):
            notes.append(
                f"Every row differs in {self.grid.title(features[0])}, which is used as a "
                "feature. If it only names the rows, head it 'id' or delete it."
            )
        return Layout(self.grid.header, self.grid.width, chosen, tuple(features), tuple(notes))

    def features(
        self, count: int, label: str | int | None, wanted: Sequence[str] | None
    ) -> list[int]:
        """The `count` feature columns of a table that may or may not have labels."""
        if named := self._named(wanted):
            return named
        chosen = None if label is None else self.find(label)
        rest = [column for column in self.used if column != chosen]
        ids = self._ids(chosen) if len(rest) > count else self._named_ids(chosen)
        rest = [column for column in rest if column not in ids]
        if chosen is None and len(rest) == count and (labels := self._called(rest, LABEL_NAMES)):
            rest.remove(labels[0])  # a feature is missing, and the label must not stand in for it
        if chosen is None and len(rest) == count + 1:
            if (chosen := self._evident_label(rest)) is None:
                raise DataError(
                    f"{self.grid.path} has {len(rest)} columns for the model's {count} features, "
                    f"and it is not clear which is the label. {HINT}"
                )
            rest.remove(chosen)
        if len(rest) != count:
            raise DataError(
                f"{self.grid.path} has {len(rest)} features in a row, but the model takes {count}. "
                "Give it the columns it was trained on."
            )
        return rest

    def find(self, label: str | int) -> int:
        """The column that --label names."""
        text = str(label).strip()
        exact = [column for column in self.used if text and self.names[column] == text]
        if len(found := exact or self._called(self.used, [text.lower()])) == 1:
            return found[0]
        if not found and text.lower() in ("first", "last"):
            ids = self._named_ids(None)
            rest = [column for column in self.used if column not in ids] or self.used
            return rest[0 if text.lower() == "first" else -1]
        if not found and re.fullmatch(r"-?[0-9]{1,9}", text):
            column = int(text) - 1 if int(text) >= 0 else self.grid.width + int(text)
            if column in self.used:
                return column
        names = [name[:40] for name in self.grid.header or ()]
        shown = [*names[:4], "...", *names[-4:]] if len(names) > 9 else names
        raise DataError(
            f"--label {text!r} fits {len(found) or 'none'} of the {self.grid.width} columns of "
            f"{self.grid.path} ({', '.join(map(repr, shown)) or 'it has no header'}). "
            "Give a column's name, its number counted from 1, first or last."
        )

    def _named(self, wanted: Sequence[str] | None) -> list[int]:
        """The columns with the wanted names, in that order; none if positions must serve."""
        if not wanted or not self.grid.header or len(set(wanted)) < len(wanted):
            return []
        for spell in (str, lambda name: re.sub(r"[\W_]", "", name.lower())):
            places = {spell(name): column for column, name in enumerate(self.names)}
            found = [places.get(spell(name)) for name in wanted]
            if None not in found and len(set(found)) == len(wanted):
                return [column for column in found if column is not None]
        # Numbered names say no more than positions do: pixel0 in one file is pixel1 in another.
        if len(set(map(_stem, wanted))) == 1 < len(wanted):
            return []
        absent = [name for name, column in zip(wanted, found, strict=True) if column is None]
        raise DataError(
            f"{self.grid.path} has no column {(absent or wanted)[0]!r}, which is one of the "
            "training features. Add it, or correct the header."
        )

    def _called(self, columns: list[int], names: Sequence[str]) -> list[int]:
        return [column for column in columns if self.names[column].lower() in names]

    def _named_ids(self, label: int | None) -> set[int]:
        """The columns that the header shows to name or describe the rows."""
        return {c for c in self.used if c != label and self.grid.header and self._is_named_id(c)}

    def _ids(self, label: int | None) -> set[int]:
        """Those, and a first column of different words or of row numbers."""
        ids = self._named_ids(label)
        first, rows = self.used[0], len(self.grid.survey)
        if first == label or first in ids or len(self.used) < 3 or rows < 5:
            return ids
        if self._called([first], LABEL_NAMES + LIKELY_LABEL_NAMES):
            return ids
        # One picture of each class, in order, also has 0, 1, 2... in its first column.
        if square_side(len(self.used) - 1) and self.grid.count <= 100:
            return ids
        values = self.values[first]
        offsets = set((values - list(self.grid.survey)).tolist())
        # Under a name of its own, a count from elsewhere is a feature, such as a year.
        in_step = len(offsets) == 1 and (offsets <= {0, 1} or not self.grid.header)
        shuffled = rows >= 20 and values.min() >= 0 and values.max() <= self.grid.count
        if self._is_unique(first) and (self._is_text(first) or in_step or shuffled):
            return ids | {first}
        return ids

    def _is_named_id(self, column: int) -> bool:
        name, cells = self.names[column], self.cells[column]
        if name.lower() in REMARK_NAMES and len(self.used) > 2:
            return self._is_text(column) or not any(cells)
        if name.lower() in ("id", "index", "unnamed: 0") or (not name and column == self.used[0]):
            return self._is_text(column) or is_whole(self.values[column])
        return bool(ID_NAME.fullmatch(name)) and self._is_unique(column) and all(cells)

    def _is_unique(self, column: int) -> bool:
        cells = self.cells[column]
        whole_or_text = self._is_text(column) or is_whole(self.values[column])
        return whole_or_text and len(set(cells)) == len(cells)

    def _is_text(self, column: int) -> bool:
        """Words, not numbers with some faulty cells or a unit."""
        if not np.isnan(self.values[column]).any():
            return False
        cells = [cell for cell in self.cells[column] if cell.lower() not in MISSING]
        words = sum(bool(re.match(r"[^-+.,$€£0-9]", cell)) for cell in cells)
        return 4 * words > len(cells)

    def _evident_label(self, columns: list[int]) -> int | None:
        """The label column, if the table itself shows which it is. The strongest sign counts."""
        if len(columns) < 2:
            return None
        ends = [columns[0], columns[-1]]
        texts = [column for column in columns if self._is_text(column)]
        stems = [_stem(self.names[column]) for column in columns]
        odd = [c for c, others in zip(ends, (stems[1:], stems[:-1]), strict=True) if _run(others)]
        pixels = square_side(len(columns) - 1)
        # Text that comes first, under a name that does not suggest a label, may be a feature.
        places = ends[1:] if self.grid.header and not pixels else ends
        coordinates = self._called(columns, ["x", "y"]) if len(columns) > 2 else []
        named_ends = [end for end in ends if len(coordinates) < 2 or end not in coordinates]
        signs = (
            self._called(columns, LABEL_NAMES),
            self._called(texts, LIKELY_LABEL_NAMES),
            [] if set(texts) - set(places) else texts,
            self._called(named_ends, LIKELY_LABEL_NAMES),
            [] if _run(stems) else odd,
            self._beside_pixels(columns) if pixels else [],
            self._only_classes(columns),
        )
        found = next(filter(None, signs), [])
        return found[0] if len(found) == 1 else None

    def _beside_pixels(self, columns: list[int]) -> list[int]:
        """The ends of a row unlike corner pixels, which hardly vary or follow a neighbour."""
        table = np.nan_to_num(self.values[columns])
        return [
            columns[end]
            for end, neighbour in ((0, 1), (-1, -2))
            if is_whole(table[end])
            and np.mean(table[end] == np.median(table[end])) < 0.9
            and correlation(table[end], table[neighbour]) < 0.7
            and len(np.unique(table[end])) <= 100
        ]

    def _only_classes(self, columns: list[int]) -> list[int]:
        """The only column of few whole numbers, if it is at an end and something else agrees."""
        values = {c: self.values[c][np.isfinite(self.values[c])] for c in columns}
        counts = {c: len(np.unique(v)) for c, v in values.items() if is_whole(v)}
        few = [c for c, count in counts.items() if 1 < count <= min(FEW, len(values[c]) / 2)]
        if len(few) != 1 or few[0] not in (columns[0], columns[-1]):
            return []
        column = few[0]
        sorted_by_it = np.count_nonzero(np.diff(values[column])) == counts[column] - 1
        unbroken = values[column].min() in (0, 1) and np.ptp(values[column]) == counts[column] - 1
        among_measurements = unbroken and len(counts) == 1 and len(columns) > 2
        last = column == columns[-1]
        if self.grid.header:  # a header could have named it, so more is asked
            return few if last and (sorted_by_it or among_measurements) else []
        return few if last or (unbroken and sorted_by_it) or among_measurements else []

    def _no_label(self, columns: list[int]) -> DataError:
        if square_side(len(columns)):
            return DataError(
                f"{self.grid.path} seems to hold pictures of {len(columns)} pixels and no labels. "
                "Use it with `gpunet predict`, or name the label column with --label."
            )
        return DataError(f"{self.grid.path}: it is not clear which column is the label. {HINT}")


def _stem(name: str) -> str:
    """A name with its numbers masked: pixel7 and pixel783 have one stem."""
    return re.sub(r"[0-9]+", "#", name)


def _run(stems: list[str]) -> bool:
    """Whether names are one numbered series."""
    return len(stems) > 1 and len(set(stems)) == 1 and "#" in stems[0]


def are_pixel_names(names: Sequence[str] | None) -> bool | None:
    """True for pixel0, pixel1..., False for names of their own, None where names do not tell."""
    if not names:
        return None
    if not _run([_stem(name) for name in names]):
        return False
    return True if names[0].lower().startswith(("pix", "px")) else None
