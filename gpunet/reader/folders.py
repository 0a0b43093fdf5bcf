"""Pictures with their texts, from a folder or a table."""

import csv
import os
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image

from gpunet.errors import DataError
from gpunet.preprocessing.image_files import is_picture, open_picture, walk
from gpunet.reader.network import HEIGHT
from gpunet.reader.normalisation import at_line_height

_SEPARATORS = "\t;|,"
_TEXT_COLUMNS = {"text", "label", "transcription"}


def load_lines(source: str | os.PathLike[str]) -> tuple[list[Image.Image], list[str]]:
    """Grey pictures and their texts, for `LineReader.fit`.

    `source` is a CSV table of file names and texts, or a folder. There each picture's text is in
    NAME.txt or NAME.gt.txt beside it or, if none has such a file, its folder is named for it.
    """
    source = Path(source)
    if not source.exists():
        raise DataError(f"There is no {source}. Name a folder of pictures, or a table of them.")
    texts = _in_folder(source) if source.is_dir() else _listed(source)
    if not texts:
        raise DataError(f"{source} has no pictures. Name a folder of pictures, or a table of them.")
    for path, text in texts:
        if not text:
            raise DataError(
                f"{path} has no text. Write it into {path.stem}.txt or a table of file names and "
                "texts, or put each picture into a folder named for its one character."
            )
    return [_small(path) for path, _ in texts], [text for _, text in texts]


def _in_folder(root: Path) -> list[tuple[Path, str]]:
    pictures = list(filter(is_picture, walk(root)[0]))
    if any(texts := list(map(_text_beside, pictures))):
        return list(zip(pictures, texts, strict=True))
    return [(path, "" if path.parent == root else _named(path.parent)) for path in pictures]


def _text_beside(picture: Path) -> str:
    files = picture.with_suffix(".gt.txt"), picture.with_suffix(".txt")
    return next((_read(file, "utf-8-sig").strip() for file in files if file.is_file()), "")


def _named(folder: Path) -> str:
    """The character that a folder is named for, if any."""
    name = unicodedata.normalize("NFC", folder.name)
    try:
        return name if len(name) == 1 else unicodedata.lookup(name)
    except KeyError:
        return ""


def _listed(table: Path) -> list[tuple[Path, str]]:
    """The rows above the first picture's are a title or a header."""
    rows = _rows(table)
    if (first := next((n for n, row in rows.items() if _pictures_in(row)), None)) is None:
        return []
    place = _pictures_in(rows[first])[0]
    header = next((rows[n] for n in reversed(rows) if n < first), [])
    named = [n for n, name in enumerate(header) if name.lower() in _TEXT_COLUMNS]
    column, width = (named[0], len(header)) if named else (1 - min(place, 1), 2)
    texts = []
    for number, row in rows.items():
        if number < first and not (row[0] and (table.parent / row[0]).is_file()):
            continue
        row += [""] * (width - len(row))
        if place not in _pictures_in(row) or any(row[width:]):
            raise DataError(
                f"{table}, row {number}: it must hold a picture's file name and the text. Put a "
                "text that has commas in quotes. Among more columns, name the text's `text`."
            )
        texts.append((table.parent / row[place], row[column]))
    return texts


def _rows(table: Path) -> dict[int, list[str]]:
    """Those that are not empty, by their numbers. The separator is what sets file names off."""
    from gpunet.data.table_files import encoding_of  # imports pandas

    lines = _read(table, encoding_of(table)).splitlines()
    for separator in _SEPARATORS:
        try:
            rows = [
                [cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)
            ]
        except csv.Error as error:
            raise DataError(f"{table} is not a CSV table: {error}.") from None
        if any(len(row) > 1 and _pictures_in(row) for row in rows):
            break
    return {number: row for number, row in enumerate(rows, 1) if any(row)}


def _pictures_in(row: list[str]) -> list[int]:
    return [place for place, cell in enumerate(row) if is_picture(Path(cell))]


def _read(file: Path, encoding: str | None) -> str:
    try:
        return unicodedata.normalize("NFC", file.read_text(encoding or "utf-8"))
    except UnicodeError:
        raise DataError(f"{file} is not text in UTF-8. Save it so.") from None


def _small(path: Path) -> Image.Image:
    """As high as a line, and with its file's name for any error about it."""
    grey = at_line_height(open_picture(path, side=2 * HEIGHT), str(path))
    picture = Image.fromarray(np.rint(grey).astype(np.uint8))
    vars(picture)["filename"] = str(path)
    return picture
