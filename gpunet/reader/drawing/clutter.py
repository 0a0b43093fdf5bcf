"""What stands around the text on paper, and is not to be read."""

from collections.abc import Set
from itertools import pairwise
from random import Random

from PIL import Image, ImageDraw

from gpunet.reader.drawing.faces import SIZE, Face
from gpunet.reader.drawing.layout import ROWS, Row, stamp

UNMARKED = 80
"""The level of bare paper among the marks. 255 is as dark as the ink, and 0 lighter than paper."""


def add_neighbours(row: Row, face: Face, width: int, random: Random) -> None:
    """The feet of the line above, the heads of the one below, and slivers at the sides."""
    scale, between = row.height / SIZE, random.uniform
    shape = scale, scale, 0, row.tilt
    for side in random.choice(((-1,), (1,), (-1, 1))):
        # No more than two fifths of a neighbour's height may show.
        away = max(row.height * between(1.08, 1.5), ROWS / 2 + 0.1 * row.height + 4)
        x = between(-row.height, width / 2)
        for _ in range(random.randint(1, 8)):
            glyph = face.glyph(random.choice(face.characters))
            stamp(row.ink, glyph, x, row.middle + row.tilt * x + side * away, shape)
            if (x := x + scale * glyph.ink.width + between(2, 16)) > width:
                break
    glyph = face.glyph(random.choice(face.characters))
    if row.boxes and (shown := scale * glyph.ink.width * between(0.05, 0.2)) < row.boxes[0][0] - 6:
        stamp(row.ink, glyph, shown - scale * glyph.ink.width / 2, row.middle, shape)


def add_joins(row: Row, random: Random) -> None:
    """Where the pen stays on the paper: from the top of a 0 or a 5, or the foot of a 2."""
    draw, between, thickness = ImageDraw.Draw(row.ink), random.uniform, random.choice((1, 2, 2, 3))
    for (a, one), (b, other) in pairwise(zip(row.text, row.boxes, strict=True)):
        if a in "025" and b.isdigit() and other[0] - one[2] < row.height / 2:
            level = one[3] - 2 if a == "2" else one[1] + between(0.03, 0.2) * row.height
            start = one[2] - 0.3 * (one[2] - one[0]), level
            end = (other[0] + other[2]) / 2, other[1] + between(0, 0.15) * row.height
            if a == "2":
                end = other[0] + 3, other[3] - between(0.1, 0.5) * row.height
            sag = (start[0] + end[0]) / 2, (start[1] + end[1]) / 2 + between(0, 4)
            draw.line([start, sag, end], random.randint(150, 255), thickness)


def add_unreadable(row: Row, face: Face, width: int, in_cell: bool, random: Random) -> None:
    """For an empty line: parts of far too large text, tiny rows, or what shows through a cell."""
    between = random.uniform
    choices = [(ROWS * between(1.5, 3), 255), (between(6, 13), 255)]
    height, level = random.choice(choices + [(row.height, random.randint(5, 16))] * in_cell)
    scale, rows = height / SIZE, [ROWS / 2 + between(-0.45, 0.45) * max(0, height - ROWS)]
    if height < row.height:
        rows = [between(0, height) + 1.5 * height * n for n in range(int(ROWS / height / 1.5) + 1)]
    glyphs = [face.glyph(random.choice(face.characters)) for _ in range(4)]
    for y in rows:
        x = between(0, height)
        while x < width:
            stamp(row.ink, glyph := random.choice(glyphs), x, y, (scale, scale, 0, 0), level)
            x += scale * max(glyph.ink.width, SIZE / 2) + between(0.1, 0.5) * height


def marks(row: Row, kinds: Set[str], width: int, random: Random) -> Image.Image:
    """Rules, boxes and dirt, on a canvas of their own."""
    draw = ImageDraw.Draw(canvas := Image.new("L", (width, ROWS), UNMARKED))
    between, half = random.uniform, row.height / 2
    level, thick = random.randint(UNMARKED + 30, 255), random.choice((1, 2, 2, 3, 3, 4, 5))

    def rule(x0: float, y0: float, x1: float, y1: float, thickness: int = thick) -> None:
        """Heights count from the text's middle."""
        ends = [(x - row.tilt * y, row.middle + row.tilt * x + y) for x, y in ((x0, y0), (x1, y1))]
        draw.line(ends, level, thickness)

    top, foot = -half * between(1.2, 1.9), half * between(1.15, 1.8)
    if "boxes" in kinds:
        apart, fill = random.choice((0, 0, between(1, 4))), random.randint(30, UNMARKED + 30)
        filled = random.random() < 0.15
        for left, right in zip(row.cells[::2], row.cells[1::2], strict=True):
            left, right = left + apart, right - apart
            if filled:
                y = row.middle + row.tilt * left
                draw.rectangle((left, y + top, right, y + foot), fill)
            for y in (top, foot):
                rule(left, y, right, y)
            for x in (left, right):
                rule(x, top, x, foot)
    elif "comb" in kinds and row.cells:
        tooth = foot - row.height * between(0.2, 0.6)
        rule(row.cells[0], foot, row.cells[-1], foot)
        for x in row.cells:
            rule(x, tooth, x, foot)
    if "rules" in kinds:
        low, step = half * between(0.75, 1.5), row.height * between(1.1, 2.2)
        slope, dash = between(-3, 3), random.choice((width, width, width, random.randint(5, 14)))
        low = max(low, half + 3) if dash < width else low
        for y in (low, low - step)[: random.randint(1, 2)]:
            for x in range(0, width, dash):
                end = x + dash * (1 if dash == width else 0.5)
                rule(x, y + slope * x / width, end, y + slope * end / width, min(thick, 3))
    if "struck" in kinds:
        y = half * between(-0.8, 0.8)
        rule(0, y, width, y + between(-3, 3), min(thick, 3))
    if "squared" in kinds:
        level, step = random.randint(UNMARKED + 10, UNMARKED + 75), round(half * between(1, 3))
        for x in range(-random.randrange(step), width, step):
            rule(x, -ROWS, x, ROWS, min(thick, 2))
        for y in range(-ROWS - random.randrange(step), ROWS, step):
            rule(0, y, width, y, min(thick, 2))
    if "edges" in kinds:
        level = random.choice((255, 255, level, level, 0))
        start = row.boxes[0][0] if row.boxes else between(0, 12)
        end = row.end if row.boxes else width - between(0, 12)
        sides = random.sample(range(4), random.randint(1, 4))
        reach = random.choice((0, ROWS)) if len(sides) > 2 else ROWS  # or it might be a 1
        for side in sides:
            heavy = random.choice((thick, thick, thick, random.randint(4, 10), 30))
            out, lean = (-1, 1)[side % 2] * heavy / 2, between(-2, 2)
            if side < 2:
                x = out + (start - between(2, half), end + between(2, half))[side]
                rule(x + lean, top - 3 - reach, x - lean, foot + 3 + reach, heavy)
            else:
                y = out + (top, foot)[side % 2]
                rule(start - half - reach, y + lean, end + half + reach, y - lean, heavy)
    if "dirt" in kinds:
        _dirt(draw, row, width, random)
    return canvas


def _dirt(draw: ImageDraw.ImageDraw, row: Row, width: int, random: Random) -> None:
    """Specks that cannot be points, faint scratches and, where there is no text, stains."""
    between = random.uniform
    for _ in range(random.randint(1, 2 + width // 30)):
        x, y = between(0, width), between(0, ROWS)
        like_a_point = row.text and 0.2 < (y - row.middle - row.tilt * x) / row.height < 0.7
        level = random.randint(UNMARKED, UNMARKED + 50 if like_a_point else 255)
        draw.circle((x, y), between(0.5, 1.2 if like_a_point else 2.2), level)
    for _ in range(random.randint(0, 2)):
        points = [(between(-width, 2 * width), between(-ROWS, 2 * ROWS)) for _ in range(3)]
        draw.line(points, random.randint(0, UNMARKED + 60), random.randint(1, 3))
    if not row.text and random.random() < 0.4:
        x, y = between(0, width), random.choice((0, ROWS))
        draw.circle((x, y), between(5, 30), random.randint(0, 255))
