"""Decode picture files, and bring pictures to a network's input shape."""

import os
import warnings
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from gpunet.errors import DataError, LimitError, SettingError

# Pillow knows more formats, but it hands some of them, such as EPS, to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".pbm", ".pgm", ".ppm", ".pnm"}
)
MAX_PIXELS = 80_000_000


def open_picture(path: str | os.PathLike[str], *, side: int | None = 512) -> Image.Image:
    """A picture file as a viewer shows it: upright, opaque and 8-bit, in mode "L" or "RGB".

    A large JPEG is decoded at a half, a quarter or an eighth of its size, which is much faster,
    as long as both its sides keep at least `side` pixels. With None it is decoded in full.
    """
    try:
        # Pillow warns of odd metadata, and of sizes that MAX_PIXELS already covers.
        with Path(path).open("rb") as file, warnings.catch_warnings(action="ignore"):
            return _opaque(_eight_bit(_decode(file, side)))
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


def _decode(file: BinaryIO, side: int | None) -> Image.Image:
    picture = Image.open(file, formats=FORMATS)
    if picture.width * picture.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if side:
        picture.draft(None, (side, side))
    picture.load()
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _eight_bit(picture: Image.Image) -> Image.Image:
    """Scale 16-bit, 32-bit and float grey, which Pillow's own conversion would clip."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.nan_to_num(np.array(picture, np.float32), copy=False).clip(min=0)
    peak = float(values.max())
    values *= 255 / next(white for white in (1, 255, 65535, peak) if peak <= white)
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
