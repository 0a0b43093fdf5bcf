"""Making up a text, and setting its glyphs in a row. The canvas is twice a line's size."""

import math
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from random import Random

from PIL import Image

from gpunet.reader.drawing.faces import SIGNS, SIZE, Face, Glyph
from gpunet.reader.network import HEIGHT, STRIDE, UNKNOWN

ZOOM = 2
ROWS = ZOOM * HEIGHT

_LIKE_DIGITS = "OoIlSsZzbGgq()"
"""Letters that only their neighbours tell from digits."""
_WRAPPINGS = {
    "script": ["({})"],
    "print": ["({})", "({})", "({})", "[{}]", "${}", "£{}", "€{}", "{}€", "{}%", "{}°", "#{}"],
}
_NEAREST = 1.15 * STRIDE * ZOOM
"""The least distance between two characters' middles: each needs a frame."""
_LEAST_HEIGHT = 9 * ZOOM

Box = tuple[float, float, float, float]


@dataclass
class Row:
    """Glyphs on a canvas, and where they are."""

    ink: Image.Image
    height: float
    """Of a digit."""
    middle: float
    tilt: float
    """The text's middle is at y = middle + tilt * x."""
    text: str = ""
    boxes: list[Box] = field(default_factory=list)
    cells: list[float] = field(default_factory=list)
    """Where a form's cells begin and end."""
    end: float = 0.0


def made_up_text(face: Face, kinds: Set[str], random: Random) -> str:
    """Numbers with signs in them and, with the kind "words", letters."""
    if "empty" in kinds:
        return " " * random.randint(1, 4)
    if "lone" in kinds:
        if face.letters and "words" in kinds:
            return _word(face, random, 1)
        return random.choice(face.characters)
    most = 1 if "one sign" in kinds else math.inf
    words = [_number(face, most, random) for _ in range(random.choice((1, 1, 1, 2, 3)))]
    if face.letters and face.style != "display" and "wrapped" in kinds:
        words[0] = random.choice(_WRAPPINGS[face.style]).format(words[0])
    if face.letters and "words" in kinds:
        place = len(words) if "small" in kinds else random.randint(0, len(words))
        words.insert(place, _word(face, random, random.randint(1, 5)))
    return "".join(word + random.choice(("", " ", " ")) for word in words).strip()


def _number(face: Face, most_signs: float, random: Random) -> str:
    leading, inner = [s for s in face.signs if s in "-+"], face.signs
    text = random.choice(leading) if leading and random.random() < 0.1 else ""
    if "." in inner and random.random() < 0.04:
        text += "."
    character, length = random.choice(face.characters), random.randint(1, 7)
    often = 0.3 if face.style == "display" else 0.14
    for place in range(length):
        if random.random() > (0.35 if character == "0" else 0.1):
            character = random.choice(face.characters)
        text += character
        if inner and most_signs and random.random() < (often if place < length - 1 else 0.03):
            most_signs -= 1
            text += random.choice(inner + "." if place < length - 1 else inner.replace("/", ""))
    return text


def _word(face: Face, random: Random, length: int) -> str:
    letters, capitals = "", face.style == "print" and random.random() < 0.45
    while len(letters) < length:
        letter = random.choice(face.letters)
        letter = letter.upper() if capitals else letter
        if letter not in _LIKE_DIGITS or length > 1:
            letters += letter
    return letters


def set_row(text: str, face: Face, kinds: Set[str], room: int, random: Random) -> Row:
    """As much of the text as fits into `room` columns of the finished line."""
    between, script = random.uniform, face.style == "script"
    in_cells, lone = not kinds.isdisjoint({"boxes", "comb"}), "lone" in kinds
    height = ZOOM * (random.triangular(11, 31, 21) if lone else random.triangular(14, 29, 21))
    height = min(height, ZOOM * between(17, 24)) if in_cells else height
    middle = ROWS / 2 + between(-1, 1) * min(3.5 * ZOOM, (ROWS - height) / 2)
    tilt = random.gauss(0, 0.015)
    run = min(len(text) * height * 0.7, ZOOM * room)
    tilt *= min(1, (ROWS - height) / 2 / (abs(tilt) * run + 1))
    row = Row(Image.new("L", (ZOOM * room, ROWS)), height, middle - tilt * run / 2, tilt)

    wide = math.exp(random.gauss(-0.03, 0.18 if script else 0.12))
    slant = random.gauss(0.02, 0.1 if script else 0.05)
    if "wide" in kinds:
        wide = between(1.15, 1.7)
    if "leaning" in kinds:
        slant = between(0.15, 0.45 if script else 0.25) * random.choice((1, 1, -0.7))
    gap = height * (between(0.04, 0.35) if random.random() < 0.8 else between(0.3, 1.1))
    if "touching" in kinds and face.style != "display":
        gap = height * between(-0.18 if script else -0.03, 0.02)
    pitch = height * between(0.85, 1.6) if in_cells else 0
    unsteady, ghost = between(0.3, 1.4) * script, random.choice((0, 0, between(0.03, 0.25)))
    x = between(0, height / 2) + abs(slant) * height / 2 + surrounding(row, kinds, random)
    last_middle, last_width = x, 0.0
    smaller = _smaller(text, face, height, random) if "small" in kinds else {}
    for place, character in enumerate(text):
        if character == " ":
            row.cells += [x, x + pitch] * in_cells
            row.end = x = x + (pitch or height * between(0.35, 0.9))
            continue
        glyph, scale = face.glyph(character), height / SIZE * (1 + random.gauss(0, 0.08 * unsteady))
        if script and not lone:
            upright = glyph.ink.width < 0.25 * SIZE and slant < 0.15  # a tall slanted 1 is a slash
            taller = 0.3 * upright if character == "1" else 0.04 * character.isdigit()
            if random.random() < taller:
                scale = max(scale, min(scale * between(1.1, 1.35), 0.92 * ROWS / SIZE))
            elif random.random() < 0.06:
                scale *= between(0.6, 0.85)
        share, drop = smaller.get(place, (1, 0))
        scale *= share
        across = min(scale * wide, 0.95 * (pitch or math.inf) / glyph.ink.width)
        width = across * glyph.ink.width
        if in_cells:
            centre = x + pitch / 2 + between(-0.5, 0.5) * (pitch - width) * min(unsteady + 0.2, 1)
        else:
            space = gap + random.gauss(0, 0.06 * height * unsteady)
            if character in SIGNS or row.text[-1:] in SIGNS:
                squeezed = face.style == "display" and "." in (character, row.text[-1:])
                space = max(space * between(0.3, 1), 0.04 * height) * (
                    1 - squeezed * between(0, 1.3)
                )
            elif face.style == "print" and width < 0.4 * height:
                space += between(0, 0.15) * height
            centre = x + max(space, -0.2 * min(width, last_width)) + width / 2
            if row.text:
                centre = max(centre, last_middle + _NEAREST * (1 + (row.text[-1] == character) / 2))
        after = x + pitch if in_cells else centre + width / 2
        if after + abs(slant) * height / 2 > row.ink.width - 2:
            break
        y = row.middle + tilt * centre + drop + random.gauss(0, 0.05 * height * unsteady)
        turn, shear = (random.gauss(0, 0.06 * unsteady) for _ in range(2))
        shape = across, scale, slant + turn + shear, tilt + turn
        if glyph.ghost and ghost:
            stamp(row.ink, glyph._replace(ink=glyph.ghost), centre, y, shape, round(255 * ghost))
        if "rolling" in kinds and face.style == "print" and random.random() < 0.5:
            character, box = UNKNOWN, (centre - width / 2, 0.0, centre + width / 2, float(ROWS))
            for part, offset in _rolled(face, random):
                stamp(row.ink, part, centre, y + offset * height, shape)
        else:
            pressure = between(0.45, 1) if script and random.random() < 0.12 else 1
            box = stamp(row.ink, glyph, centre, y, shape, round(255 * pressure))
        row.text += character if character in face.characters + face.signs else UNKNOWN
        row.boxes.append(box)
        row.cells += [x, after] * in_cells
        x, last_middle, last_width, row.end = after, centre, width, max(after, box[2])
    return row


def surrounding(row: Row, kinds: Set[str], random: Random) -> float:
    """Room at one end of the text, for what lies beyond its paper."""
    return row.height * random.uniform(0.2, 1.3) if kinds & {"panel", "cropped"} else 0


def _smaller(
    text: str, face: Face, height: float, random: Random
) -> dict[int, tuple[float, float]]:
    """By their places in the text: the size and the drop of a unit's letters, or else of the
    decimals, as on a meter or a price tag."""
    share = max(random.uniform(0.5, 0.85), _LEAST_HEIGHT / height)
    if places := [n for n, character in enumerate(text) if character in face.letters]:
        side = random.choice((-1, 1))
    else:
        side = random.choice((-1, 1, 1, 1, 1))
        decimals = re.search(r"(?<=[.,])\d+$|(?<=..)\d$", text)
        places = list(range(*decimals.span())) if decimals else []
    return dict.fromkeys(places, (share, side * (1 - share) * height / 2))


def _rolled(face: Face, random: Random) -> Iterator[tuple[Glyph, float]]:
    """A counter's wheel between two digits."""
    step, turn = random.uniform(1.15, 1.45), random.uniform(0.38, 0.62)
    for place in (0, 1):
        yield face.glyph(random.choice(face.characters)), (place - turn) * step


def stamp(
    canvas: Image.Image, glyph: Glyph, x: float, y: float, shape: Box, level: int = 255
) -> Box:
    """Put a glyph where a digit's middle would be at (x, y), and return its box.

    `shape` is its scale across and down, its slant, and the line's tilt.
    """
    (across, down, slant, tilt), (width, height) = shape, glyph.ink.size
    above, slant = SIZE / 2 - glyph.top, slant - tilt
    lean = [slant * down * (above - row) for row in (0, height)]
    rise = abs(tilt) * across * width / 2 + 1
    left, top = math.floor(x - across * width / 2 + min(lean)), math.floor(y - down * above - rise)
    size = int(across * width + abs(lean[0] - lean[1])) + 3, int(down * height + 2 * rise) + 2
    u, v = left - x, top - y
    back = [1 / across, slant / across, (u + slant * v) / across + width / 2]
    back += [-tilt / down, 1 / down, (v - tilt * u) / down + above]
    ink = glyph.ink.transform(size, Image.Transform.AFFINE, back, Image.Resampling.BILINEAR)
    canvas.paste(level, (left, top), ink)
    a, b, c, d = ink.getbbox() or (0, 0, *size)
    return left + a, max(top + b, 0), min(left + c, canvas.width), min(top + d, ROWS)
