"""Write predictions down: as a spreadsheet, and as pictures of what the network saw."""

import csv
import filecmp
import io
import pickle
import re
import shutil
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from operator import attrgetter, itemgetter
from os import PathLike
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from PIL import Image

from gpunet.errors import WriteError
from gpunet.io.storage import check_writable, spare_name, write_output, writing
from gpunet.pictures.predicting import Answer

_FIELDS = ("file", "row", "page", "label", "confidence", "rejected", "reason")
_HEADER = re.compile(rb"file,(row,)?(page,)?label,confidence,rejected,reason\r?\n")
_BATCH = 10_000


class Records:
    """Answers as plain values, to be read any number of times. Errors are left out.

    Whether they need `row` or `page` is known only at the end, so many wait in a temporary file.
    """

    def __init__(self, answers: Iterable[Answer]) -> None:
        self._file = SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.count = self.rejected = self._batches = 0
        unused, values = {"row", "page"}, attrgetter(*_FIELDS)
        sound = (answer for answer in answers if not answer.error)
        while batch := list(islice(sound, _BATCH)):
            unused -= {name for name in unused if any(map(attrgetter(name), batch))}
            pickle.dump(list(map(values, batch)), self._file)
            self.count += len(batch)
            self.rejected += sum(answer.rejected for answer in batch)
            self._batches += 1
        self.names = [name for name in _FIELDS if name not in unused]

    def batches(self) -> Iterator[list[dict[str, Any]]]:
        wanted = itemgetter(*map(_FIELDS.index, self.names))
        self._file.seek(0)
        for _ in range(self._batches):
            yield [
                dict(zip(self.names, wanted(each), strict=True)) for each in pickle.load(self._file)
            ]


def check_csv(path: Path) -> None:
    """Refuse a place that cannot be written, and any file there but earlier answers."""
    with writing(path):
        check_writable(path)
        if path.exists():
            with path.open("rb") as file:
                if (head := file.readline(100)) and not _HEADER.fullmatch(head):
                    raise WriteError(f"{path} holds other data. Give the answers another name.")


def write_csv(answers: Iterable[Answer] | Records, path: str | PathLike[str]) -> Path | None:
    """One line for each answer, written whole or not at all.

    Earlier answers that differ may have been corrected by hand. The result is where they now are.
    """
    check_csv(path := Path(path))
    records = answers if isinstance(answers, Records) else Records(answers)
    batches = ((map(_cell, each.values()) for each in batch) for batch in records.batches())
    with writing(path):
        filled = path.exists() and path.stat().st_size
        earlier = Path(shutil.copy2(path, spare_name(path))) if filled else None
        write_output(path, map(_lines, chain([[records.names]], batches)))
        if earlier and filecmp.cmp(path, earlier, shallow=False):
            earlier.unlink()
            return None
    return earlier


def _lines(rows: Iterable[Iterable[Any]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return f"{value:.7g}" if isinstance(value, float) else value


def save_seen(answers: Iterable[Answer], folder: str | PathLike[str]) -> list[Path]:
    """Save what the network saw of each picture as NAME-seen.png. No file is replaced."""
    saved, numbers = [], defaultdict[str, "count[int]"](lambda: count(1))
    for answer in answers:
        if (seen := answer.seen) is not None:
            picture = Image.fromarray(seen[0] if len(seen) == 1 else seen.transpose(1, 2, 0))
            name = f"{Path(answer.file).stem}-seen"
            saved.append(save_new(picture, Path(folder), name, numbers[name]))
    return saved


def save_new(
    picture: Image.Image, folder: Path, name: str, numbers: Iterable[int] | None = None
) -> Path:
    """Save a picture under the first free one of NAME.png, NAME-2.png and so on."""
    paths = (folder / f"{name}{f'-{n}' if n > 1 else ''}.png" for n in numbers or count(1))
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        path = next(path for path in paths if not path.exists())
        with path.open("xb") as file:
            picture.save(file, "PNG", compress_level=3)
    return path
