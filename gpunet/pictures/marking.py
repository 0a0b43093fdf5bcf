"""Show on a picture what was read in it."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from statistics import median

from PIL import ImageDraw, ImageFont

from gpunet.pictures.reading import Line
from gpunet.pictures.results import save_new
from gpunet.preprocessing.image_files import open_pages
from gpunet.reader import UNKNOWN

_SURE, _DOUBTFUL = "#007a3d", "#d62718"


def draw(
    path: str | PathLike[str], lines: Sequence[Line], folder: str | PathLike[str]
) -> list[Path]:
    """Save each page as NAME-read.png, with its characters boxed and named. No file is replaced."""
    saved = []
    for number, page in enumerate(open_pages(path, side=None), 1):
        pen = ImageDraw.Draw(marked := page.convert("RGB"))
        for line in (line for line in lines if line.page == number):
            height = median(each.box[3] - each.box[1] for each in line.characters)
            font = ImageFont.load_default(size := max(round(0.4 * height), 10))
            for each in line.characters:
                colour = _DOUBTFUL if each.text == UNKNOWN else _SURE
                pen.rectangle(each.box, outline=colour, width=1 + size // 16)
                left, top = each.box[0], max(each.box[1] - size, 0)
                right = left + font.getlength(each.text) + size / 4
                pen.rectangle((left, top, right, top + size), colour)
                pen.text(((left + right) / 2, top + size / 2), each.text, "white", font, "mm")
        saved.append(save_new(marked, Path(folder), f"{Path(path).stem}-read"))
    return saved
