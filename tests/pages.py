"""Draw the shipped MNIST digits as people's pictures: on paper, in any pen, in any light."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage

import gpunet

FIXTURES = Path(__file__).with_name("fixtures") / "pictures"


@cache
def sample():
    return gpunet.data.load("sample")


@cache
def digit_model():
    """Quickly trained, and shared by all the picture tests."""
    model = gpunet.Model(gpunet.networks.lenet5(), device="cpu", seed=0)
    model.fit(sample().train.inputs, sample().train.labels, epochs=4)
    return model


def stroke(digit, height=100, pen=None):
    """A 28 x 28 digit as a tight mask, in its own pen or one that is about `pen` pixels wide."""
    side = round(height * 1.4)
    mask = np.asarray(Image.fromarray(digit).resize((side, side), Image.Resampling.BICUBIC)) > 110
    if pen:
        mask = ndimage.distance_transform_edt(~np.pad(_skeleton(mask), round(pen))) <= pen / 2
    return mask[ndimage.find_objects(mask.astype(np.uint8))[0]]


def _skeleton(mask):
    """Peel pixels off, a side at a time, wherever that leaves the strokes connected."""
    mask, before = np.pad(mask, 1), None
    ring = [(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)]
    while before != mask.sum():
        before = mask.sum()
        for side in (0, 4, 2, 6):
            around = np.stack([np.roll(mask, (-y, -x), (0, 1)) for y, x in ring])
            one_arc = (~around & np.roll(around, 1, 0)).sum(0) == 1
            mask = mask & ~(one_arc & (around.sum(0) > 2) & ~around[side])
    return mask


def row(masks, gap):
    """Masks side by side. With a gap of None, each is pushed left until it touches."""
    height = max(len(mask) for mask in masks)
    line = np.zeros((height, sum(mask.shape[1] + (gap or 0) for mask in masks)), bool)
    left = 0
    for mask in masks:
        rows, width = slice(height - len(mask), height), mask.shape[1]
        while gap is None and left and not (line[rows, left : left + width] & mask).any():
            left -= 1
        line[rows, left : left + width] |= mask
        left += width + (gap or 0)
    return line[ndimage.find_objects(line.astype(np.uint8))[0]]


def placed(size, *items):
    """An empty (height, width) mask with each (mask, top, left) on it."""
    page = np.zeros(size, bool)
    for mask, top, left in items:
        page[top : top + len(mask), left : left + mask.shape[1]] |= mask
    return page


def photo(mask, ink=(30, 30, 40), paper=(225, 220, 210), light=1.0, noise=3.0, rules=None):
    """The mask in ink. `light` multiplies the page, and `rules` is (mask, colour), under it."""
    colours = np.broadcast_to(np.float32(paper), (*mask.shape, 3))
    if rules:
        colours = np.where(rules[0][..., None], np.float32(rules[1]), colours)
    colours = np.where(mask[..., None], np.float32(ink), colours) * np.atleast_3d(light)
    picture = Image.fromarray(colours.clip(0, 255).astype(np.uint8))
    grain = noise * np.random.default_rng(0).standard_normal((*mask.shape, 1), np.float32)
    blurred = np.asarray(picture.filter(ImageFilter.GaussianBlur(0.6)))
    return Image.fromarray((blurred + grain).clip(0, 255).astype(np.uint8))


def shadow(size, softness):
    """Light with a shadow whose edge runs aslant through the middle."""
    y, x = np.indices(size)
    return 0.72 + 0.28 * np.tanh((x - size[1] / 2 + 0.4 * (y - size[0] / 2)) / softness)


def ruled(size, spacing, tilt=0.02, squared=False):
    y, x = np.indices(size)
    return ((y + tilt * x + 17) % spacing < 2) | squared & ((x - tilt * y + 17) % spacing < 2)


def scribble(size, seed, turns=22):
    """A pen that runs to and fro at random."""
    points = np.random.default_rng(seed).uniform(0.2, 0.8, (turns, 2)) * size
    path = ndimage.zoom(points, (300, 1), order=3).round().astype(int)
    mask = np.zeros(size, bool)
    mask[tuple(path.clip(0, np.subtract(size, 1)).T)] = True
    return ndimage.binary_dilation(mask, iterations=2)


def _middle(mask, size=(240, 300)):
    return placed(size, (mask, (size[0] - len(mask)) // 2, (size[1] - mask.shape[1]) // 2))


def _on_table(digit):
    page = Image.fromarray(np.pad(np.ones((300, 260), bool), ((40, 40), (90, 70)))).rotate(7)
    return photo(_middle(stroke(digit, 90, 4), (380, 420)), light=np.where(page, 1, 0.25))


def _dotted(digit):
    dot = np.ones((5, 5), bool)
    spots = [(dot, 20, 30), (dot, 200, 260), (dot, 120, 75), (dot, 50, 215)]
    return photo(_middle(stroke(digit, 100, 5)) | placed((240, 300), *spots))


def _broken(digit):
    mask = _middle(stroke(digit, 140, 7))
    return photo(
        mask & (np.indices(mask.shape).sum(0) % 45 > 6) & (np.arange(240) % 60 > 4)[:, None]
    )


def _alpha_only(digit, colour):
    picture = Image.new("RGBA", (300, 240), colour)
    picture.putalpha(Image.fromarray(_middle(stroke(digit, 140, 8))).convert("L"))
    return picture


def _lined(digit, colour, **ruling):
    return photo(_middle(stroke(digit, 110, 5)), rules=(ruled((240, 300), **ruling), colour))


KINDS = {
    "pen on paper": lambda d: photo(_middle(stroke(d, 150, 6))),
    "chalk": lambda d: photo(_middle(stroke(d, 150, 8)), (230, 230, 230), (30, 60, 40)),
    "red on green": lambda d: photo(_middle(stroke(d, 150, 8)), (230, 60, 60), (40, 160, 60)),
    "yellow on white": lambda d: photo(_middle(stroke(d, 150, 12)), (250, 240, 60), (250,) * 3),
    "faint pencil": lambda d: photo(_middle(stroke(d, 150, 4)), (180, 178, 172)),
    "soft shadow": lambda d: photo(_middle(stroke(d, 120, 4)), light=shadow((240, 300), 30)),
    "hard shadow": lambda d: photo(_middle(stroke(d, 120, 4)), light=shadow((240, 300), 2)),
    "hairline": lambda d: Image.fromarray(~_middle(stroke(d, 170, 1))),
    "marker": lambda d: photo(_middle(stroke(d, 150, 30))),
    "tight crop": lambda d: photo(stroke(d, 100)),
    "tight thin crop": lambda d: photo(stroke(d, 120, 4)),
    "corner of a page": lambda d: photo(placed((800, 600), (stroke(d, 40, 3), 715, 30))),
    "page on a table": _on_table,
    "stray dots": _dotted,
    "broken strokes": _broken,
    "ruled": lambda d: _lined(d, (140, 160, 210), spacing=70),
    "ruled in black": lambda d: _lined(d, (40, 40, 40), spacing=60),
    "squared": lambda d: _lined(d, (150, 160, 190), spacing=35, squared=True),
    "black in alpha": lambda d: _alpha_only(d, "black"),
    "white in alpha": lambda d: _alpha_only(d, "white"),
    "16-bit": lambda d: Image.fromarray(np.uint16(60000 - 45000 * _middle(stroke(d, 150, 8)))),
    "tiny and inverted": lambda d: Image.fromarray(255 - d),
    "tiny and off centre": lambda d: Image.fromarray(np.roll(d, (-2, 2), (0, 1))),
}
"""Each turns a 28 x 28 digit into a picture."""
