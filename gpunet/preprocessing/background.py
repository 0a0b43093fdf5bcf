"""Tell ink from paper, whatever their colours and the light."""

import math

import numpy as np
from PIL import Image, ImageChops, ImageOps, ImageStat
from scipy import ndimage

from gpunet.backend.base import Array

_THUMBNAIL = 192
_WINDOWS = (1 / 48, 1 / 20, 1 / 9, 1 / 4)  # shares of the picture's longer side
_FAINTEST = 0.03


def reduced(picture: Image.Image, pixels: int) -> Image.Image:
    """The picture, shrunk by a whole factor to at most `pixels` pixels."""
    return picture.reduce(math.ceil(math.sqrt(picture.width * picture.height / pixels)))


def dark_on_light(picture: Image.Image, every_ink: bool = False) -> tuple[Image.Image, float]:
    """In grey with dark strokes, and the share of its longer side that they are narrower than.

    The band that shows one ink best may hide another. `every_ink` keeps those too.
    """
    band, light_ink, share = _survey(picture)

    def shown(band: str) -> Image.Image:
        grey = picture.getchannel(band) if band != "L" else picture.convert("L")
        return ImageOps.invert(grey) if light_ink else grey

    grey = shown(band)
    if every_ink and band != "L":
        plain = shown("L")
        offset = ImageStat.Stat(grey).median[0] - ImageStat.Stat(plain).median[0]
        grey = ImageChops.darker(grey, plain.point(lambda level: level + offset))
    return grey, min(2.5 * share, 0.6)


def darkness(picture: Image.Image, window: float) -> tuple[Array, float]:
    """How much of the paper's light each pixel lacks, from 0 to 1, and what noise alone reaches.

    The paper is the picture's morphological closing: what is left when everything narrower than
    a window is painted over. A shadow is wider, so it dims paper and ink alike and cancels out.
    """
    grey = np.asarray(picture, np.float32)
    if min(grey.shape) > 64:
        grey = ndimage.gaussian_filter(grey, 0.6)
    paper = ndimage.grey_closing(grey, _odd(max(grey.shape) * window, least=9))
    # In the dark, noise is large beside the light that there is.
    lack = (paper - grey) / np.maximum(paper, max(0.5 * float(paper.max()), 32))
    step = 1 + max(lack.shape) // 256
    low, usual = np.quantile(lack[::step, ::step], (0.1, 0.35))
    if usual > 0.3:  # the crop is so tight that it is mostly ink
        low = usual = 0
    return np.maximum(lack - usual, 0), max(5 * float(usual - low), _FAINTEST)


def _survey(picture: Image.Image) -> tuple[str, bool, float]:
    """The band that shows the strokes best, whether they are light, and a window they fit in."""
    small = picture.reduce(math.ceil(max(picture.size) / _THUMBNAIL))
    bands = {"L": small.convert("L")}
    if small.mode == "RGB" and np.ptp(np.asarray(small), axis=2).max() > 24:
        bands |= dict(zip("RGB", small.split(), strict=True))
    grey = np.stack([np.asarray(band) for band in bands.values()])
    evidence = np.array([[_edges(side, share) for share in _WINDOWS] for side in (grey, ~grey)])
    totals = evidence.sum(1)  # (dark and light, bands)
    totals[:, 0] *= 4  # colour is noisier than brightness, and has to show the strokes much better
    band = int(totals.max(0).argmax())
    dark, light = totals[:, band]
    clear = max(dark, light) > 3 * min(dark, light)
    light_ink = bool(light > dark) if clear else _mostly_dark(grey[band])
    growth = evidence[int(light_ink), :, band]
    return list(bands)[band], light_ink, _WINDOWS[int((growth >= 0.7 * growth.max()).argmax())]


def _edges(grey: Array, share: float) -> Array:
    """For each band: how much sharp outline belongs to dark things narrower than the window."""
    window = _odd(max(grey.shape[1:]) * share, least=3)
    if window > 15:  # a dark page with thin light strokes on it is wide, not many narrow strips
        grey = ndimage.grey_opening(grey, (1, window // 6 | 1, window // 6 | 1))
    # The margin makes a dark table at the picture's edge wide. The second filter is the larger,
    # so that the corners of wide things, and the paper between two strokes, do not count.
    edged = np.pad(grey, ((0, 0), (window, window), (window, window)), "edge")
    paper = ndimage.minimum_filter(
        ndimage.maximum_filter(edged, (1, window, window)), (1, 3 * window, 3 * window)
    )[:, window:-window, window:-window]
    depth = np.maximum(paper.astype(np.float32) - grey, 0)
    slopes = (np.square(np.diff(depth, axis=axis)) for axis in (1, 2))
    return sum(np.square(slope).sum((1, 2)) for slope in slopes)


def _mostly_dark(grey: Array) -> bool:
    """Whether the ground is the darker of two levels, going by the whole, its rim and corners."""
    dark = grey < (int(grey.min()) + int(grey.max())) / 2
    rim = np.concatenate([dark[0], dark[-1], dark[:, 0], dark[:, -1]])
    return bool(dark.mean() + rim.mean() + dark[[0, -1]][:, [0, -1]].mean() > 1.5)


def _odd(length: float, least: int) -> int:
    return max(int(length), least) | 1
