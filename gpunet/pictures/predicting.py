"""A model's answers for picture files, folders of them, and tables."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpunet import data
from gpunet.backend.base import Array
from gpunet.core.labels import natural_key
from gpunet.core.scaling import Range
from gpunet.data.folders import NOT_DATA
from gpunet.ensemble import Ensemble
from gpunet.errors import DataError, GpunetError, LimitError
from gpunet.inference.rejection import REJECT_BELOW
from gpunet.layers.settings import number
from gpunet.model import Model
from gpunet.preprocessing import preparation
from gpunet.preprocessing.cleanup import look
from gpunet.preprocessing.image_files import SUFFIXES, open_picture

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

TABLES = frozenset({".csv", ".tsv", ".txt", ".data", ".dat", ".tra", ".tes"})


@dataclass(frozen=True, eq=False)
class Answer:
    """For one picture, one row of a table, or one file that cannot be used."""

    file: str
    label: Any = None
    """The likeliest class, even if rejected; for regression, the value."""
    confidence: float | None = None
    rejected: bool = False
    reason: str | None = None
    """Of a rejection: "unsure", "blank", "scribble" or "several characters"."""
    row: int | None = None
    """Among a table's samples, counted from 1."""
    error: GpunetError | None = None
    seen: Array | None = None
    """What the network saw of a picture: (C, H, W) uint8."""


def predict(
    model: Model | Ensemble,
    paths: Paths,
    *,
    prepare: str = "auto",
    label: str | None = None,
    input_range: Range | None = None,
    reject_below: float = REJECT_BELOW,
) -> Iterator[Answer]:
    """An answer for each picture and each table row, in order. A bad file stops no other.

    `prepare` overrides the model's own preparation. `label` names a table's column to leave out,
    and `input_range` says what a table's values span.
    """
    state = first(model).state
    style = preparation.style_of(preparation.overridden(state.preparation, prepare))
    reject_below = number("reject_below", reject_below, 0, 1)

    def answers(path: Path, samples: Array, stated: Range | None = None) -> list[Answer]:
        try:
            if model.classes is None:
                values = model.predict(samples, input_range=stated)
                return [Answer(str(path), value) for value in values.tolist()]
            results = model.classify(samples, input_range=stated, reject_below=reject_below)
        except DataError as error:
            raise DataError(f"{path}: {error}") from error
        return [
            Answer(str(path), name, confidence, rejected, "unsure" if rejected else None)
            for name, confidence, rejected in zip(*(each.tolist() for each in results), strict=True)
        ]

    def of_picture(path: Path) -> Answer:
        sight = look(open_picture(path), preparation.picture_shape(state), style)
        (answer,) = answers(path, preparation.in_units(sight.sample[None], state.scaling))
        if sight.components is not None and model.classes is not None and reject_below:
            from gpunet.pictures.objections import objection  # imports SciPy

            if reason := objection(sight, model, answer.label):
                answer = replace(answer, confidence=0.0, rejected=True, reason=reason)
        return replace(answer, seen=sight.sample)

    def of_table(path: Path) -> list[Answer]:
        features = math.prod(state.scaling.shape if state.scaling else state.network.input_shape)
        rows = data.load_rows(path, features=features, label=label, columns=state.columns)
        found = answers(path, rows, input_range)
        return [replace(answer, row=row) for row, answer in enumerate(found, 1)]

    takes_pictures = state.scaling is not None and len(state.scaling.shape) == 3
    for path, named in files_in(paths):
        suffix = path.suffix.lower()
        table = named and (suffix in TABLES if takes_pictures else suffix not in SUFFIXES)
        try:
            if path.is_dir():
                raise DataError(f"{path} holds no files that can be read.")
            yield from of_table(path) if table else [of_picture(path)]
        except (DataError, LimitError) as error:
            yield Answer(str(path), error=error)


def first(model: Model | Ensemble) -> Model:
    """The model that says how data is read: an ensemble's models all agree on that."""
    return model.models[0] if isinstance(model, Ensemble) else model


def files_in(paths: Paths) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was named itself. A folder stands for its visible files."""
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        inner = (file for file in path.rglob("*") if _visible(file, path)) if path.is_dir() else ()
        found = sorted(inner, key=lambda file: [natural_key(part) for part in file.parts])
        yield from [(file, False) for file in found] or [(path, True)]


def _visible(file: Path, folder: Path) -> bool:
    parts = file.relative_to(folder).parts
    return not any(part[0] == "." or part in NOT_DATA for part in parts) and file.is_file()
