"""What lies beyond the paper: a display's bezel, the wall behind a sign, the edge of the photo."""

from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from gpunet.backend.base import Array
from gpunet.reader.drawing.layout import ZOOM, Row
from gpunet.reader.drawing.texture import texture


def on_panel(grey: Array, row: Row, random: Random) -> Array:
    """The line on a plate of its own, within rims that may cast a shadow on it."""
    between, shape = random.uniform, grey.shape
    beyond = _beyond(row, shape, (0.08, 1.1), (0.12, 0.7), random)
    shade = np.exp(np.minimum(beyond, 0) / between(1, 5))
    grey = grey * (1 - max(0, between(-0.5, 0.6)) * shade)
    for _ in range(random.choice((0, 1, 1, 2, 3))):
        level = random.choice((between(0, 255), grey.mean() * between(0.3, 1.5)))
        rim = level * (1 + between(0, 0.2) * texture(random.choice((4, 16)), shape, random))
        grey = grey + (beyond + 0.5).clip(0, 1) * (rim - grey)
        beyond = beyond - between(1, 6)
    return grey + (beyond + 0.5).clip(0, 1) * (scenery(shape, random) - grey)


def cropped(grey: Array, row: Row, upright_rules: bool, random: Random) -> Array:
    """As from a picture that ends close to the text, and is continued with plain paper."""
    least = 0.3 if upright_rules else -0.03  # cut to the text's height, a rule is a 1
    outside = _beyond(row, grey.shape, (-0.02, 0.7), (least, 0.5), random) > 0
    return np.where(outside, np.median(grey[~outside]) if not outside.all() else grey, grey)


def scenery(shape: tuple[int, ...], random: Random) -> Array:
    """Things that are no writing: overlapping slabs, discs and long edges on a textured ground."""
    between, (height, width) = random.uniform, shape
    level, spread = between(10, 245), random.choice((5, 20, 60))
    draw = ImageDraw.Draw(canvas := Image.new("L", (width, height), round(level)))
    for _ in range(random.randint(0, 1 + width // 12)):
        x, y, size = between(-10, width), between(-20, height), random.choice((8, 25, 60))
        corners = x, y, x + size * between(0.3, 1), y + size * between(0.3, 1)
        ends = x, y - 2 * height, x + random.gauss(0, 1) * random.choice((4, 150)), y + 2 * height
        tone = int(np.clip(random.gauss(level, spread), 0, 255))
        if (choice := random.random()) < 0.5:
            draw.line(ends, tone, random.randint(1, 5))
        else:
            (draw.rectangle if choice < 0.85 else draw.ellipse)(corners, tone)
    grey = np.asarray(canvas.filter(ImageFilter.BoxBlur(between(0.3, 1.2))), np.float32)
    return grey + between(0, 12) * texture(random.choice((2, 4, 16)), shape, random)


def _beyond(
    row: Row,
    shape: tuple[int, ...],
    beside: tuple[float, float],
    above: tuple[float, float],
    random: Random,
) -> Array:
    """Each pixel's distance from a frame around the text, negative within. The frame's margins
    are drawn from these ranges, in digit heights."""
    height, (y, x) = row.height / ZOOM, np.ogrid[: shape[0], : shape[1]]
    left, right = (row.boxes[0][0], row.end) if row.boxes else (row.end / 4, row.end)
    y = y + 0.5 - row.middle / ZOOM - (row.tilt + random.gauss(0, 0.005)) * x
    x = x + 0.5 + y * random.gauss(0, 0.08)
    before, after, over, under = (
        height * random.uniform(*r) for r in (beside, beside, above, above)
    )
    across = np.maximum(left / ZOOM - before - x, x - right / ZOOM - after)
    return np.maximum(across, np.maximum(-over - y, y - under) - height / 2).astype(np.float32)
