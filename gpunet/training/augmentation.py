"""Data augmentation: random warps of the training pictures, drawn on the host.

`gpunet.engines.warp` defines a warp, and applies it on the device.
"""

import math
from dataclasses import dataclass

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.geometry import Volume
from gpunet.engines.warp import AFFINE_TERMS
from gpunet.layers.settings import bound


@dataclass(frozen=True)
class Distortion:
    """The ranges that warps are drawn from, uniformly. Lengths are shares of the picture's side."""

    shift: float = 0.07
    scale: float = 0.1
    squeeze: float = 0.1
    """Wider and lower at once, or narrower and taller."""
    shear: float = 0.2
    rotate: float = 0.0
    """In radians."""
    elastic: float = 0.0
    """How far each control point moves."""
    grid: int = 4
    """Control points per side."""

    def __post_init__(self) -> None:
        bound(self, shift=(0, 1), scale=(0, 1), squeeze=(0, 1), shear=(0, 2), elastic=(0, 1))
        bound(self, rotate=(0, math.pi))
        bound(self, whole=True, grid=(2, 16))

    @property
    def terms(self) -> int:
        return AFFINE_TERMS + (self.grid**2 if self.elastic else 0)

    @property
    def draws(self) -> int:
        """How many uniform numbers one warp takes."""
        return 1 + 2 * self.terms

    def warps(self, uniform: Array, share: float, shape: Volume) -> Array:
        """(samples, 2, terms) from (samples, draws) numbers in [0, 1); `share` of them warp."""
        draws = 2 * uniform[:, 1:] - 1
        sides = np.array(shape[1:])[:, None]
        scale, squeeze, shear, angle = (
            draws[:, 2:6] * (self.scale, self.squeeze, self.shear, self.rotate)
        ).T
        tall, wide, cos, sin = (
            1 + scale + squeeze,
            1 + scale - squeeze,
            np.cos(angle),
            np.sin(angle),
        )
        warps = np.empty((len(draws), 2, self.terms), np.float32)
        warps[:, :, :1] = draws[:, :2, None] * self.shift * sides
        warps[:, 0, 1], warps[:, 0, 2] = tall * cos - 1, tall * sin
        warps[:, 1, 1], warps[:, 1, 2] = shear - wide * sin, wide * cos - 1
        points = draws[:, 6:].reshape(len(draws), 2, -1)
        warps[:, :, AFFINE_TERMS:] = points * self.elastic * sides
        warps[uniform[:, 0] >= share] = 0
        return warps
