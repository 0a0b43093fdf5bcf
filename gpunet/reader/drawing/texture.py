"""Smooth noise, cut from a few fields that are made once."""

from functools import cache
from random import Random

import numpy as np
from PIL import Image

from gpunet.backend.base import Array

_FIELD = 256, 4096


def texture(grain: int, shape: tuple[int, ...], random: Random) -> Array:
    """A random field of about unit variance that changes over `grain` pixels."""
    top, left = (random.randint(0, whole - n) for whole, n in zip(_FIELD, shape, strict=True))
    return _noise(grain)[top : top + shape[0], left : left + shape[1]]


@cache
def _noise(grain: int) -> Array:
    coarse = np.random.default_rng(grain).standard_normal([n // grain for n in _FIELD], "f")
    return np.asarray(Image.fromarray(coarse).resize(_FIELD[::-1], Image.Resampling.BICUBIC))
