"""Pictures with their texts, from a folder or a table."""

import csv
import os
import unicodedata
from pathlib import Path

from PIL import Image

from gpunet.errors import DataError
from gpunet.preprocessing.image_files import is_picture, open_picture, walk
from gpunet.reader.network import HEIGHT


def load_lines(source: str | os.PathLike[str]) -> tuple[list[Image.Image], list[str]]:
    """Grey pictures and their texts, for `LineReader.fit`.

    `source` is a CSV table of file names and texts, or a folder. There a picture's text is in
    NAME.txt or NAME.gt.txt beside it, or else is the character that its own folder is named for.
    """
    source = Path(source)
    if not source.exists():
        raise DataError(f"There is no {source}. Name a folder of pictures, or a table of them.")
    if source.is_dir():
        texts = [(path, _text_for(path, source)) for path in walk(source)[0] if is_picture(path)]
    else:
        texts = _listed(source)
    if not texts:
        raise DataError(f"{source} has no pictures. Name a folder of pictures, or a table of them.")
    return [_small(path) for path, _ in texts], [text for _, text in texts]


def _text_for(picture: Path, root: Path) -> str:
    for file in (picture.with_suffix(".gt.txt"), picture.with_suffix(".txt")):
        if file.is_file():
            return _read(file).strip()
    name = unicodedata.normalize("NFC", picture.parent.name if picture.parent != root else "")
    try:
        return name if len(name) == 1 else unicodedata.lookup(name)
    except KeyError:
        raise DataError(
            f"{picture} has no text. Write it into {picture.stem}.txt, name a table of file names "
            "and texts, or put the picture into a folder named for its one character."
        ) from None


def _listed(table: Path) -> list[tuple[Path, str]]:
    texts = []
    try:
        rows = list(csv.reader(_read(table).splitlines()))
    except csv.Error as error:
        raise DataError(f"{table} is not a CSV table: {error}.") from None
    for number, row in enumerate(rows, 1):
        named = bool(row) and is_picture(Path(row[0]))
        if named and len(row) == 2:
            texts.append((table.parent / row[0], row[1]))
        elif row and (named or number > 1):
            raise DataError(
                f"{table}, row {number}: it must hold a picture's file name, a comma and the text. "
                "Put a text that has commas in quotes."
            )
    return texts


def _read(file: Path) -> str:
    try:
        return unicodedata.normalize("NFC", file.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise DataError(f"{file} is not text in UTF-8. Save it so.") from None


def _small(path: Path) -> Image.Image:
    """No higher than a line, and with its file's name for any error about it."""
    picture = open_picture(path, side=2 * HEIGHT).convert("L")
    picture.thumbnail((picture.width, HEIGHT))
    vars(picture)["filename"] = str(path)
    return picture
