"""Find and decode picture files, and bring pictures to a network's input shape."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from gpunet import extras
from gpunet.core.labels import natural_key
from gpunet.errors import DataError, LimitError, MissingExtraError, SettingError

# Pillow knows more formats, but it hands some of them, such as EPS, to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif"}
)
MAX_PIXELS = 80_000_000
LARGEST_KEPT = 64  # pictures that agree on their size keep it, up to this side

T = TypeVar("T")
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_NOT_DATA = ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_SUBFILE_TYPE, _THUMBNAIL = 254, 1


def open_picture(path: str | os.PathLike[str], *, side: int | None = 512) -> Image.Image:
    """A picture file, or its first page, as a viewer shows it. See `open_pages`."""
    with closing(open_pages(path, side=side)) as pages:
        return next(pages)


def open_pages(
    path: str | os.PathLike[str], *, side: int | None = 512
) -> Generator[Image.Image, None, None]:
    """Each page of a picture file: upright, opaque and 8-bit, in mode "L" or "RGB".

    A large JPEG is decoded at a half, a quarter or an eighth of its size, which is much faster,
    as long as both its sides keep at least `side` pixels. With None it is decoded in full.
    `info["reduced"]` is that factor.
    """
    try:
        with Path(path).open("rb") as file:
            is_heif = file.peek(12)[4:12] in _HEIF_BRANDS
            for page, factor in _heif_pages(file) if is_heif else _pages(file, side):
                shown = _opaque(_eight_bit(page))
                shown.info["reduced"] = factor
                yield shown
    except MissingExtraError as error:
        raise DataError(f"{path}: {error}") from error
    except Image.DecompressionBombError as error:
        raise LimitError(
            f"{path} is past the limit of {MAX_PIXELS:,} pixels. Save a smaller copy."
        ) from error
    except UnidentifiedImageError as error:
        raise DataError(
            f"{path} is not a picture in a known format. Save it as one of {', '.join(FORMATS)}."
        ) from error
    except Exception as error:  # Pillow's decoders raise errors of many types on damaged files
        if isinstance(error, OSError) and error.filename:
            raise DataError(f"{path} cannot be read: {error.strerror}.") from error
        raise DataError(f"{path} is cut short or damaged ({error}). Get a new copy.") from error


def as_shown(picture: Image.Image) -> Image.Image:
    """A picture that someone else has opened, as `open_pages` would give it."""
    return _opaque(_eight_bit(ImageOps.exif_transpose(picture)))


def numbered(pages: Iterator[T]) -> Iterator[tuple[int | None, T]]:
    """Pages with their numbers from 1, or a lone page with None."""
    first = list(islice(pages, 2))
    yield from enumerate(chain(first, pages), 1) if first[1:] else [(None, first[0])]


def _pages(file: BinaryIO, side: int | None) -> Iterator[tuple[Image.Image, int]]:
    """Only a TIFF has pages. The further frames of others are previews, or an animation."""
    picture = Image.open(file, formats=FORMATS)
    if picture.format != "TIFF":
        _check_size(picture.size)
        width = picture.width
        if side:
            picture.draft(None, (side, side))
        factor = round(width / picture.width)
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        yield picture, factor
        return
    for number, page in enumerate(ImageSequence.Iterator(picture)):
        if number == 0 or not page.getexif().get(_SUBFILE_TYPE, 0) & _THUMBNAIL:
            _check_size(page.size)
            yield ImageOps.exif_transpose(page), 1


def _heif_pages(file: BinaryIO) -> Iterator[tuple[Image.Image, int]]:
    """The library is called directly, since its plugin would change Pillow for everyone."""
    extras.require("pi_heif", "heic", "A HEIC photo")
    import pi_heif

    for page in pi_heif.open_heif(file):  # they come upright
        _check_size(page.size)
        yield page.to_pillow(), 1


def _check_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def files_in(paths: Paths) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was named itself. A folder stands for its visible files."""
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        found = walk(path)[0] if path.is_dir() else []
        yield from [(file, False) for file in found] or [(path, True)]


def walk(root: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """The visible files below a folder in natural order, what is hidden, and the empty folders."""
    files, hidden, empty = [], [], []

    def visit(folder: Path, above: set[Path]) -> None:
        if (real := folder.resolve()) in above:  # a link that loops
            return
        entries = sorted(os.scandir(folder), key=lambda entry: natural_key(entry.name))
        empty.extend([folder] * (not entries))
        for entry in entries:
            if entry.name[0] == "." or entry.name in _NOT_DATA:
                hidden.append(folder / entry.name)
            elif entry.is_dir() and os.access(entry, os.R_OK | os.X_OK):
                visit(folder / entry.name, above | {real})
            elif entry.is_file() or not os.access(entry, os.R_OK):  # opening it will say why
                files.append(folder / entry.name)

    visit(root, set())
    return files, hidden, empty


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Scale 16-bit, 32-bit and float grey, which Pillow's own conversion would clip."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.nan_to_num(np.array(picture, np.float32), copy=False).clip(min=0)
    peak = float(values.max())
    white = next(white for white in (1, 255, 65535, peak) if peak <= 1.5 * white)
    values *= 255 / max(white, peak)  # noise and filters overshoot white
    return Image.fromarray(np.rint(values, out=values).astype(np.uint8))


def _opaque(picture: Image.Image) -> Image.Image:
    """Lay the picture on white or black, whichever keeps its strokes visible."""
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if not picture.has_transparency_data:
        return picture if picture.mode == mode else picture.convert(mode)
    picture = picture.convert(mode + "A")
    alpha = picture.getchannel("A")
    if alpha.getextrema() == (0, 0):  # an alpha channel that its writer never filled in
        return picture.convert(mode)
    visible = alpha.point([0] + [255] * 255)
    counts = np.array(picture.convert("L").histogram(mask=visible))
    levels = np.flatnonzero(counts)
    brightness = np.average(np.arange(256), weights=counts)
    # What is visible is either strokes alone, which need contrast, or a page that has strokes
    # on it, whose cut-off margins should match the page.
    strokes = np.ptp(levels) < 32 or 2 * counts.sum() < picture.width * picture.height
    black = brightness > 192 if strokes else brightness < 64
    ground = Image.new(mode, picture.size, "black" if black else "white")
    ground.paste(picture.convert(mode), mask=alpha)
    return ground


def resize(picture: Image.Image, shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    """The whole picture stretched to (C, H, W): grey for one channel, RGB for three.

    A picture that already has that shape keeps its values.
    """
    channels, height, width = shape
    if channels not in (1, 3):
        raise SettingError(f"Picture files give 1 or 3 channels, but {channels} are needed.")
    picture = picture.convert("L" if channels == 1 else "RGB")
    picture = picture.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3)
    return np.array(picture, np.uint8).reshape(height, width, channels).transpose(2, 0, 1).copy()
