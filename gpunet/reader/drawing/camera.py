"""What light, a lens and a sensor make of ink on paper."""

import cmath
from collections.abc import Set
from functools import cache
from io import BytesIO
from random import Random

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage

from gpunet.backend.base import Array
from gpunet.reader.drawing.clutter import UNMARKED
from gpunet.reader.drawing.layout import ZOOM, Row
from gpunet.reader.drawing.surroundings import cropped, on_panel, scenery
from gpunet.reader.drawing.texture import texture


def photograph(row: Row, marks: Image.Image, kinds: Set[str], random: Random) -> Array:
    """The grey line that the text and the marks around it give."""
    between, text = random.uniform, _inked(row.ink, kinds, random)
    rest, shape = np.asarray(marks.reduce(ZOOM), np.float32), text.shape
    rest = (rest - UNMARKED) * (between(0.5, 1.4) / (255 - UNMARKED) * max(text.max(), 0.6))
    if "patterned" in kinds:
        rest += between(0.1, 0.4) * text.max() * _guilloche(shape, random)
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
    if "unfocused" in kinds:
        grey = ndimage.gaussian_filter(grey, between(0.04, 0.1) * row.height / ZOOM)
    if "dim" in kinds:
        dimming = between(0.2, 0.6)
        grey, depth = grey * dimming, depth * dimming
    if "panel" in kinds:
        grey = on_panel(grey, row, random) if row.text else scenery(shape, random)
    grey = degrade(grey, kinds, depth, random)
    if "cropped" in kinds:
        upright_rules = not kinds.isdisjoint({"edges", "boxes", "panel"})
        grey = cropped(grey, row, upright_rules, random).astype(np.uint8)
    return grey


def _inked(ink: Image.Image, kinds: Set[str], random: Random) -> Array:
    """How much of each pixel the text covers, about 0 to 1. A relief's lit side is below 0."""
    between = random.uniform
    if "wobbly" in kinds:
        ink = _wobbled(ink, between(0.7, 2.2), random)
    if "bold" in kinds:
        ink = ink.filter(ImageFilter.BoxBlur(1)).point(_steeper())
    ink = ink.reduce(ZOOM)
    text = np.asarray(ink, np.float32) / 255
    shape = text.shape
    text *= (1 + between(0, 0.2) * texture(16, shape, random)).clip(0.5, 1.2)
    if "worn" in kinds:
        text *= (0.85 + between(0.1, 0.3) * texture(2, shape, random)).clip(0.1, 1)
    if "fading" in kinds:
        text *= (0.8 + 0.3 * texture(64, shape, random)).clip(0.3, 1)
    if "dotted" in kinds:
        y, x = np.ogrid[: shape[0], : shape[1]]
        dots = np.cos(between(1.7, 3) * x) + np.cos(between(1.7, 3) * y)
        text *= (0.7 + 0.35 * dots).clip(0, 1)
    if "glowing" in kinds:
        halo = ink.filter(ImageFilter.GaussianBlur(between(1, 3.5)))
        text = np.maximum(between(0.6, 1) * text, np.asarray(halo) * (between(0.5, 1.2) / 255))
    if "embossed" in kinds:
        light = random.choice(((1, 1), (1, -1), (-1, 1), (-1, -1), (1, 0), (-1, 0)))
        text = between(0.2, 1) * text - between(0.4, 0.8) * np.roll(text, light, (0, 1))
    return text


def _wobbled(ink: Image.Image, pixels: float, random: Random) -> Image.Image:
    """An elastic distortion (Simard, Steinkraus and Platt, 2003)."""
    values = np.asarray(ink)
    y, x = (
        (places + 0.5 + pixels * texture(16, values.shape, random)).astype(int).clip(0, size - 1)
        for places, size in zip(np.ogrid[: ink.height, : ink.width], values.shape, strict=True)
    )
    return Image.fromarray(values.take(y * ink.width + x))


def _guilloche(shape: tuple[int, ...], random: Random) -> Array:
    """The fine waves on a cheque, from 0 to 1."""
    y, x = np.ogrid[: shape[0], : shape[1]]
    wave = cmath.rect(random.uniform(0.7, 2.2), random.uniform(0, 3))
    phase = wave.real * x + wave.imag * y + random.uniform(0, 6) * texture(32, shape, random)
    return np.maximum(np.cos(phase), 0) ** 2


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


@cache
def _steeper() -> list[int]:
    return [min(255, round(2.2 * level)) for level in range(256)]
