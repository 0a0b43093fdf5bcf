"""Write predictions down: as a spreadsheet, and as pictures of what the network saw."""

import csv
import io
from collections.abc import Iterable, Sequence
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image

from gpunet.errors import WriteError
from gpunet.io.storage import check_writable, write_output, writing
from gpunet.pictures.predicting import Answer


def as_records(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    """The answers as plain values. Files that gave an error are left out."""
    rows = ("row",) if any(answer.row for answer in answers) else ()
    names = ("file", *rows, "label", "confidence", "rejected", "reason")
    return [{name: getattr(each, name) for name in names} for each in answers if not each.error]


def check_csv(path: Path) -> None:
    """Refuse a place that cannot be written, and any file there but earlier answers."""
    with writing(path):
        check_writable(path)
        if path.exists():
            with path.open("rb") as file:
                if (head := file.read(16)) and not head.startswith((b"file,label,", b"file,row,")):
                    raise WriteError(f"{path} holds other data. Give the answers another name.")


def write_csv(answers: Iterable[Answer], path: str | PathLike[str]) -> None:
    """One line for each answer, written whole or not at all."""
    check_csv(Path(path))
    records, text = as_records(list(answers)), io.StringIO()
    writer = csv.writer(text)
    writer.writerows(record.keys() for record in records[:1])
    writer.writerows(map(_cell, record.values()) for record in records)
    write_output(Path(path), text.getvalue().encode(errors="backslashreplace"))


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return f"{value:.7g}" if isinstance(value, float) else value


def save_seen(answers: Iterable[Answer], folder: str | PathLike[str]) -> list[Path]:
    """Save what the network saw of each picture as NAME-seen.png. No file is replaced."""
    folder, saved = Path(folder), []
    numbers: dict[str, count[int]] = {}
    for answer in answers:
        if (seen := answer.seen) is None:
            continue
        stem = Path(answer.file).stem
        endings = (f"-{n}" if n > 1 else "" for n in numbers.setdefault(stem, count(1)))
        paths = (folder / f"{stem}-seen{ending}.png" for ending in endings)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            saved.append(next(path for path in paths if not path.exists()))
            with saved[-1].open("xb") as file:
                picture = Image.fromarray(seen[0] if len(seen) == 1 else seen.transpose(1, 2, 0))
                picture.save(file, "PNG")
    return saved
