"""A model's answers for picture files, folders of them, and tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL.Image import Image

from gpunet.backend.base import Array
from gpunet.core.scaling import Range
from gpunet.data.loading import rows
from gpunet.data.reading import TABLES, Report, Request
from gpunet.ensemble import Ensemble
from gpunet.errors import DataError, GpunetError, LimitError
from gpunet.inference.rejection import REJECT_BELOW
from gpunet.layers.settings import number
from gpunet.model import Model
from gpunet.preprocessing import preparation
from gpunet.preprocessing.cleanup import look
from gpunet.preprocessing.image_files import SUFFIXES, Paths, files_in, numbered, open_pages

if TYPE_CHECKING:
    from gpunet.pictures.naming import Classifier


@dataclass(frozen=True, eq=False, slots=True)
class Answer:
    """For one picture or page, one row of a table, or one file that cannot be used."""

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
    page: int | None = None
    """In a file of several, counted from 1."""


def predict(
    model: Model | Ensemble,
    paths: Paths,
    *,
    prepare: str = "auto",
    label: str | None = None,
    decimal: str | None = None,
    input_range: Range | None = None,
    reject_below: float = REJECT_BELOW,
    report: Report | None = None,
) -> Iterator[Answer]:
    """An answer for each picture, page and table row, in order. A bad file stops no other.

    `prepare` overrides the model's own preparation. `label` names a table's column to leave out,
    `decimal` its decimal mark, and `input_range` what its values span. `report` is told of
    gaps and categories that training never showed. A table is read a chunk at a time.
    """
    state = first(model).state
    style = preparation.style_of(preparation.overridden(state.preparation, prepare))
    reject_below = number("reject_below", reject_below, 0, 1)

    def answers(
        path: Path, samples: Array, stated: Range | None = None
    ) -> Iterator[tuple[str, Any, float | None, bool, str | None]]:
        """The fields of `Answer` up to `reason`."""
        try:
            if model.classes is None:
                values = model.predict(samples, input_range=stated)
                return ((str(path), value, None, False, None) for value in values.tolist())
            results = model.classify(samples, input_range=stated, reject_below=reject_below)
        except DataError as error:
            raise DataError(f"{path}: {error}") from error
        return (
            (str(path), name, confidence, rejected, "unsure" if rejected else None)
            for name, confidence, rejected in zip(*(each.tolist() for each in results), strict=True)
        )

    @cache
    def classifier() -> "Classifier":
        from gpunet.pictures.naming import Classifier  # imports SciPy

        return Classifier(model, style)

    def of_picture(path: Path, page: int | None, picture: Image) -> Answer:
        sight = look(picture, preparation.picture_shape(state), style)
        fields = next(answers(path, preparation.in_units(sight.sample[None], state.scaling)))
        answer = Answer(*fields, seen=sight.sample, page=page)
        if sight.components is None or model.classes is None or not reject_below:
            return answer
        from gpunet.pictures.objections import checked

        try:
            answer = checked(answer, picture, sight, classifier())
        except LimitError as error:
            raise LimitError(f"{path}: {error}") from error
        if answer.reason:
            return replace(answer, confidence=0.0, rejected=True)
        unsure = (answer.confidence or 0) < reject_below
        return replace(answer, rejected=unsure, reason="unsure" if unsure else None)

    def of_table(path: Path) -> Iterator[Answer]:
        request = Request(label, decimal=decimal, report=report)
        found = (
            each
            for chunk in rows(path, state.table_encoding, request)
            for each in answers(path, chunk, input_range)
        )
        return (Answer(*fields, row) for row, fields in enumerate(found, 1))

    takes_pictures = state.scaling is not None and len(state.scaling.shape) == 3
    for path, named in files_in(paths):
        suffix = path.suffix.lower()
        table = named and (suffix in TABLES if takes_pictures else suffix not in SUFFIXES)
        try:
            if path.is_dir():
                raise DataError(f"{path} holds no files that can be read.")
            if suffix == ".npz":
                raise DataError(
                    f"{path} holds arrays, and predict takes pictures and tables. Score it with "
                    f"gpunet eval --data, or pass its array to model.predict in Python."
                )
            pages = (of_picture(path, *page) for page in numbered(open_pages(path)))
            yield from of_table(path) if table else pages
        except (DataError, LimitError) as error:
            yield Answer(str(path), error=error)


def first(model: Model | Ensemble) -> Model:
    """The model that says how data is read: an ensemble's models all agree on that."""
    return model.models[0] if isinstance(model, Ensemble) else model
