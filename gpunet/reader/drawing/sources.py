"""The faces that the shipped reader is drawn with: MNIST's digits, and the fonts in fonts.txt."""

import os
import string
from dataclasses import replace
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from gpunet import data
from gpunet.backend.base import Array
from gpunet.errors import DataError
from gpunet.reader.drawing import faces
from gpunet.reader.drawing.faces import DIGITS, SIZE, Face, Glyph, trimmed

VALIDATION_DIGITS = 5000
"""The last of MNIST's training digits are kept for validation."""

_LETTERS = string.ascii_letters + string.ascii_lowercase + "#$%&()*=<>@"
_WRITTEN_LIKE_DIGITS = "OoCcIlGSsZzgq()>"
_MNIST_HEIGHT = 20
_PENS = {"fine": 2, "light": 3, "plain": 4}
"""How an MNIST digit is inked, and the thickness of the strokes that go with it."""


class Sources:
    """The faces of one part: "train", "validation" or "test"."""

    def __init__(
        self, part: str, mnist: str | os.PathLike[str], fonts: str | os.PathLike[str]
    ) -> None:
        self._families = _families(part, Path(fonts))
        digits = data.load(mnist)
        half = digits.test if part == "test" else digits.train
        assert half is not None
        pictures, labels = half.inputs, half.labels
        kept = min(VALIDATION_DIGITS, len(labels) // 10)
        rows = {"train": slice(-kept), "validation": slice(-kept, None), "test": slice(None)}[part]
        self._digits = {digit: pictures[rows][labels[rows] == int(digit)] for digit in DIGITS}
        self._inked = cache(lambda digit, row, pen: _inked(self._digits[digit][row], pen))

    def font(self, random: Random, style: str) -> Face:
        return _font(random.choice(random.choice(self._families[style])), style)

    def mnist(self, random: Random, adorned: float) -> Face:
        """`adorned` is the chance that a 7 is crossed, a 0 slashed, or a 1 footed."""
        pen = random.choice(list(_PENS))
        hand = faces.pen(random, _PENS[pen])

        def glyph(character: str) -> Glyph:
            if character not in DIGITS:
                return hand.glyph(character)
            digit = self._inked(character, random.randrange(len(self._digits[character])), pen)
            if character in "017" and random.random() < adorned:
                return _adorned(digit, character, _PENS[pen], random)
            return digit

        return self.lettered(replace(hand, glyph=glyph), "script", random)

    def lettered(self, face: Face, style: str, random: Random) -> Face:
        """The face with its own letters or, as often, with those of a font of this style."""
        return random.choice((face, faces.with_letters(face, self.font(random, style))))


def sample_digits(random: Random) -> Face:
    """Handwriting that needs neither fonts nor a download: the excerpt of MNIST in gpunet."""
    pen = random.choice(list(_PENS))

    def glyph(digit: str) -> Glyph:
        pictures = _sample()[digit]
        return _inked(pictures[random.randrange(len(pictures))], pen)

    return Face(glyph, signs="", letters="")


def sample_font(random: Random) -> Face:
    """Print that needs no font to be installed: Pillow's own."""
    return _font(None, "print")


@cache
def _sample() -> dict[str, Array]:
    digits = data.load("sample").train
    return {digit: digits.inputs[digits.labels == int(digit)] for digit in DIGITS}


def _families(part: str, folder: Path) -> dict[str, list[list[Path]]]:
    found = {path.name: path for path in sorted(folder.rglob("*.[ot]tf"))}
    families: dict[str, list[list[Path]]] = {}
    missing = set()
    for own, style, package, pattern, *_ in faces.table("fonts.txt"):
        family = [found[name] for name in sorted(found) if found[name].match(pattern)]
        if not family:
            missing.add(package)
        elif own == part:
            families.setdefault(style, []).append(family)
    if missing:
        raise DataError(f"{folder} lacks fonts. Run: apt install {' '.join(sorted(missing))}")
    return families


@cache
def _font(path: Path | None, style: str) -> Face:
    def rows_of_digits(font: ImageFont.FreeTypeFont) -> Array:
        return np.median([font.getbbox(digit)[1::2] for digit in DIGITS], 0)

    basic = ImageFont.Layout.BASIC
    font = (
        ImageFont.truetype(path, 100, layout_engine=basic) if path else ImageFont.load_default(100)
    )
    assert isinstance(font, ImageFont.FreeTypeFont)
    font = font.font_variant(size=round(100 * SIZE / np.ptp(rows_of_digits(font))))
    top = rows_of_digits(font)[0]

    @cache
    def glyph(character: str) -> Glyph:
        if style == "display" and character in ".:":
            return faces.display_dots(character, 5)
        ink = Image.new("L", (4 * SIZE, 3 * SIZE))
        ImageDraw.Draw(ink).text((SIZE, SIZE - top), character, 255, font)
        if style != "display":
            return trimmed(ink, SIZE)
        left, _, right, _ = font.getbbox("8")
        return Glyph(ink.crop((SIZE + left + 4, SIZE, SIZE + right - 4, 2 * SIZE + 1)), 0)

    if style == "display":
        return Face(glyph, style, signs="..-:", letters="ACEFHLP")
    unclear = _WRITTEN_LIKE_DIGITS if style == "script" else ""
    return Face(glyph, style, letters="".join(c for c in _LETTERS if c not in unclear))


def _inked(digit: Array, pen: str) -> Glyph:
    """MNIST's strokes are as thick as a felt pen's. A fine pen follows only their ridges."""
    side = len(digit) * SIZE // _MNIST_HEIGHT
    ink = np.asarray(Image.fromarray(digit).resize((side, side), Image.Resampling.BICUBIC), "f")
    if pen == "plain":
        ink = (ink - 40) * 1.3
    else:
        soft = ndimage.gaussian_filter(ink, 1.6)
        ridge = np.linalg.norm(np.gradient(soft), axis=0) / (soft + 1)
        widest = 0.17 if pen == "fine" else 0.27
        ink = 255 * np.clip(2.2 * (1 - ridge / widest), 0, 1) * np.clip(soft / 30 - 1, 0, 1)
    picture = Image.fromarray(ink.clip(0, 255).astype(np.uint8))
    return trimmed(picture, 0)._replace(top=(SIZE - trimmed(picture, 0).ink.height) / 2)


def _adorned(digit: Glyph, character: str, thickness: int, random: Random) -> Glyph:
    spare, (width, height), between = SIZE // 2, digit.ink.size, random.uniform
    ink = digit.ink.crop((-spare, -spare, width + spare, height + spare))
    rows = np.asarray(ink)

    def stem(share: float) -> tuple[float, float]:
        y = spare + round(share * (height - 1))
        return float(np.average(np.arange(ink.width), weights=rows[y] + 1e-6)), y

    if character == "7":
        (x, y), half = stem(between(0.5, 0.62)), between(6, 13)
        strokes = [(x - half, y + between(-1, 3), x + half, y + between(-3, 1))]
    elif character == "0":
        out = between(-4, 4)
        strokes = [(spare + 0.9 * width, spare - out, spare + 0.1 * width, spare + height + out)]
    else:
        (x, y), (u, v), half, flag = stem(0.96), stem(0.05), between(6, 12), between(5, 14)
        foot = x - half, y + between(-1, 2), x + half, y + between(-2, 1)
        upstroke = u, v, u - flag - max(0, u - x) * flag / SIZE, v + flag * between(0.6, 1.4)
        strokes = random.choice(([foot], [foot, upstroke], [foot, upstroke], [upstroke]))
    for stroke in strokes:
        ImageDraw.Draw(ink).line(stroke, 240, thickness)
    return trimmed(ink, spare - digit.top)
