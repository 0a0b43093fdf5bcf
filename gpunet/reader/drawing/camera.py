"""What light, a lens and a sensor make of ink on paper."""

from collections.abc import Set
from functools import cache
from io import BytesIO
from random import Random

import numpy as np
from PIL import Image, ImageFilter

from gpunet.backend.base import Array
from gpunet.reader.drawing.clutter import UNMARKED
from gpunet.reader.drawing.layout import ZOOM

_TEXTURE = 256, 4096


def photograph(ink: Image.Image, marks: Image.Image, kinds: Set[str], random: Random) -> Array:
    """The grey line that these two canvases give."""
    between = random.uniform
    if "bold" in kinds:
        ink = ink.filter(ImageFilter.BoxBlur(1)).point(_steeper())
    text, rest = (np.asarray(canvas.reduce(ZOOM), np.float32) for canvas in (ink, marks))
    shape = text.shape
    text *= (1 + between(0, 0.2) * texture(16, shape, random)).clip(0.5, 1.2) / 255
    if "worn" in kinds:
        text *= (0.85 + between(0.1, 0.3) * texture(2, shape, random)).clip(0.1, 1)
    rest = (rest - UNMARKED) * (between(0.5, 1.4) / (255 - UNMARKED) * max(text.max(), 0.6))
    depth = between(0.14, 0.45) if "faint" in kinds else between(0.45, 0.95)
    grey = between(130, 250) * (1 - depth * (text + rest - text * rest.clip(max=1)).clip(max=1))
    if "inverted" in kinds:
        grey = 255 - grey
    if "shadow" in kinds:
        edge = np.tanh(texture(64, shape, random) * random.choice((0.7, 2, 8)))
        grey *= 1 - between(0.1, 0.45) * depth * (1 + edge) / 2
    if "glare" in kinds:
        shine = texture(random.choice((16, 32)), shape, random) + 0.2 * texture(4, shape, random)
        glare = np.tanh(shine * random.choice((0.7, 2, 5))) + 1
        grey = 0.6 * grey + between(10, 50) * depth * glare
    grey += max(0, between(-6, 14)) * depth * texture(random.choice((4, 16, 64)), shape, random)
    return degrade(grey, kinds, depth, random)


def degrade(grey: Array, kinds: Set[str], depth: float, random: Random) -> Array:
    """Blur, noise and compression. `depth` is the ink's contrast, from 0 to 1."""
    between, (height, width) = random.uniform, grey.shape
    if "blur" in kinds:
        picture, factor = Image.fromarray(grey.astype(np.float32)), between(0.36, 0.9)
        small = picture.resize(
            (max(1, round(factor * width)), round(factor * height)), Image.Resampling.BILINEAR
        )
        smooth = random.choice((Image.Resampling.BILINEAR, Image.Resampling.BICUBIC))
        grey = np.asarray(small.resize(picture.size, smooth))
    grain = texture(random.choice((1, 1, 2)), grey.shape, random)
    grey = grey + random.choice((0, between(0, 5), between(0, 14))) * depth * grain
    grey = grey.clip(0, 255).astype(np.uint8)
    if "jpeg" in kinds:
        Image.fromarray(grey).save(file := BytesIO(), "JPEG", quality=random.randint(25, 80))
        grey = np.asarray(Image.open(file, formats=["JPEG"]))
    return grey


def texture(grain: int, shape: tuple[int, ...], random: Random) -> Array:
    """A random field of about unit variance that changes over `grain` pixels."""
    top, left = (random.randint(0, whole - n) for whole, n in zip(_TEXTURE, shape, strict=True))
    return _noise(grain)[top : top + shape[0], left : left + shape[1]]


@cache
def _noise(grain: int) -> Array:
    coarse = np.random.default_rng(grain).standard_normal([n // grain for n in _TEXTURE], "f")
    return np.asarray(Image.fromarray(coarse).resize(_TEXTURE[::-1], Image.Resampling.BICUBIC))


@cache
def _steeper() -> list[int]:
    return [min(255, round(2.2 * level)) for level in range(256)]
