"""Faces: sources of glyphs that belong together, such as a font or one person's handwriting."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from gpunet.backend.base import Array

SIZE = 40
"""A digit's height in a glyph."""
DIGITS, SIGNS = "0123456789", ".,-+/:"

_SEGMENTS = {
    "0": "abcdef", "1": "bc", "2": "abged", "3": "abgcd", "4": "fgbc", "5": "afgcd",
    "6": "afgecd fgecd", "7": "abc abcf", "8": "abcdefg", "9": "abcdfg abcfg", "-": "g",
    "?": "afed afged afge abefg abcefg fed bcefg eg ceg cdeg bcdef defg bcdeg",
}  # fmt: skip


class Glyph(NamedTuple):
    ink: Image.Image
    top: float
    """How far its first row lies below a digit's top."""
    ghost: Image.Image | None = None
    """A display's unlit segments."""


@dataclass(frozen=True)
class Face:
    glyph: Callable[[str], Glyph]
    style: str = "script"
    """Or "print" or "display"."""
    characters: str = DIGITS
    signs: str = SIGNS
    """What may stand among the `characters`."""
    letters: str = "?"
    """What it has besides. All of them are to be read as "another character"."""


def trimmed(ink: Image.Image, top: float) -> Glyph:
    """The glyph in a picture whose row `top` is a digit's top."""
    box = ink.getbbox() or (0, 0, 1, 1)
    return Glyph(ink.crop(box), box[1] - top)


def table(name: str) -> list[list[str]]:
    """The words in each row of a text file beside this one."""
    rows = files(__package__).joinpath(name).read_text("utf-8").splitlines()
    return [row.split() for row in rows if not row.startswith("#")]


def pen(random: Random, thickness: int | None = None) -> Face:
    """An invented hand, which bends the shapes in strokes.txt anew each time."""
    width, aspect = (
        thickness or random.choice((1, 1, 2, 2, 2, 3, 3, 4, 6)),
        random.uniform(0.38, 1),
    )
    shake, noise = random.uniform(0.12, 0.45), np.random.default_rng(random.getrandbits(32))

    def glyph(character: str) -> Glyph:
        points, strokes = random.choice(_templates()[character])
        small = character in ".,:-"
        bend = _monomials(points) @ noise.normal(0, 0.1 if small else 0.45, (6, 2))
        points = points + bend + noise.normal(0, shake, points.shape)
        if character in "/()":
            points[:, 1] = random.uniform(1.15, 1.45) * (points[:, 1] - 5) + 4.5
        wide = 0.75 if character in SIGNS else aspect * random.uniform(0.85, 1.15)
        points = points * (SIZE / 9 * wide, SIZE / 9) + SIZE / 2
        draw = ImageDraw.Draw(ink := Image.new("L", (3 * SIZE, 5 * SIZE // 2)))
        for spline in strokes:
            curve = (spline @ points).ravel().tolist()
            if len(curve) == 2:
                draw.circle(curve, width / 2 + random.uniform(0.8, 1.8), 255)
            else:
                if character in DIGITS and random.random() < 0.2:
                    hook = noise.normal(0, 2.5, 2)  # where the pen lands or lifts
                    ends = [*(curve[:2] + hook), *curve], [*curve, *(curve[-2:] + hook)]
                    curve = random.choice(ends)
                draw.line(curve, random.randint(200, 255), width)
        return trimmed(ink, SIZE / 2)

    return Face(glyph)


def _monomials(points: Array) -> Array:
    """The terms of a smooth warp of the unit grid, which leaves its centre where it is."""
    x, y = (points / 4.5 - 1).T
    return np.array([x, 0.5 * y, x * y, 0.7 * x * x, 0.7 * y * y, y * (1 - y * y)]).T


@cache
def _templates() -> dict[str, list[tuple[Array, list[Array]]]]:
    """Each shape's distinct points, and for each stroke the matrix that makes its curve of them."""
    shapes: dict[str, list[tuple[Array, list[Array]]]] = {}
    for character, *strokes in table("strokes.txt"):
        names = sorted({name for stroke in strokes for name in stroke.split("-")})
        picks = ([names.index(name) for name in stroke.split("-")] for stroke in strokes)
        points = np.array([[int(digit, 16) for digit in name] for name in names], float)
        splines = [_catmull_rom(np.eye(len(names))[pick]) for pick in picks]
        shapes.setdefault(character, []).append((points, splines))
    return shapes


def _catmull_rom(points: Array) -> Array:
    """Samples of the smooth curve through these rows."""
    basis = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2
    weights = np.vander(np.arange(4) / 4, 4, increasing=True) @ basis
    padded = np.vstack([points[:1], points, points[-1:]])
    return np.vstack([*(weights @ padded[n : n + 4] for n in range(len(points) - 1)), points[-1:]])


def seven_segments(random: Random) -> Face:
    """An invented display."""
    width, thick = random.uniform(0.3, 0.7) * SIZE, random.uniform(2, 7.5)
    thick, gap = min(thick, width / 3.2), random.choice((0, random.uniform(0.3, 1.5), 0.7))
    half, pointed = thick / 2, thick > 4.5 or random.random() < 0.6
    left, right, top, foot = half, width - half, half, SIZE - half
    middle, bars = SIZE * random.uniform(0.46, 0.51), random.choice((1, random.uniform(0.55, 1.1)))
    corners = [(x, y) for y in (top, middle, foot) for x in (left, right)]
    ends = dict(zip("abcdefg", ("01", "13", "35", "45", "24", "02", "23"), strict=True))

    def lit(segments: str) -> Image.Image:
        draw = ImageDraw.Draw(ink := Image.new("L", (2 * math.ceil(width), 2 * SIZE)))
        for segment in segments:
            a, b = (complex(*corners[int(end)]) for end in ends[segment])
            along = (b - a) / abs(b - a)
            a, b, inward, side = a + gap * along, b - gap * along, half * along, half * along * 1j
            side *= bars if segment in "adg" else 1
            outline = [a + inward - side, a, a + inward + side]
            outline += [b - inward + side, b, b - inward - side]
            if not pointed:
                del outline[1::3]
            draw.polygon([(2 * z.real, 2 * z.imag) for z in outline], 255)
        return ink.reduce(2)

    ghost, dot = lit("abcdefg"), random.uniform(0.7, 1.3)
    sunk = random.choice((0, random.uniform(0, 4)))

    def glyph(character: str) -> Glyph:
        if character in ".:":
            dots = display_dots(character, thick * dot)
            return dots._replace(top=dots.top + sunk * (character == "."))
        return Glyph(lit(random.choice(_SEGMENTS[character].split())), 0, ghost)

    return Face(glyph, "display", signs="..-:")


def display_dots(character: str, thickness: float) -> Glyph:
    side = round(max(3.5, thickness))
    draw = ImageDraw.Draw(ink := Image.new("L", (side + 1, SIZE + 1)))
    for foot in (SIZE,) if character == "." else (15, 31):
        draw.ellipse((0, foot - side, side, foot), 255)
    return trimmed(ink, 0)


def with_letters(face: Face, other: Face) -> Face:
    """The characters of one face, and the letters of another."""

    def glyph(character: str) -> Glyph:
        return (other if character in other.letters else face).glyph(character)

    return replace(face, glyph=glyph, letters=other.letters)


def collected(glyphs: Mapping[str, Sequence[Glyph]], random: Random) -> Face:
    """A face that takes each glyph from among these."""
    return Face(
        lambda character: random.choice(glyphs[character]),
        characters="".join(glyphs),
        signs="",
        letters="",
    )
