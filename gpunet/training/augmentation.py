"""Data augmentation: random warps of the training pictures, drawn on the host.

`gpunet.engines.warp` defines a warp, and applies it on the device.
"""

import math
from dataclasses import dataclass

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.geometry import Volume
from gpunet.core.scaling import BACKGROUND, INK
from gpunet.engines.warp import AFFINE_TERMS
from gpunet.errors import SettingError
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
    brightness: float = 0.0
    """As a share of the way from black to white."""
    contrast: float = 0.0
    flip: bool = False
    """Mirrors half of all samples from left to right, whether they are warped or not."""

    def __post_init__(self) -> None:
        bound(self, shift=(0, 1), scale=(0, 1), squeeze=(0, 1), shear=(0, 2), elastic=(0, 1))
        bound(self, rotate=(0, math.pi), brightness=(0, 1), contrast=(0, 1))
        bound(self, whole=True, grid=(2, 16))
        if not isinstance(self.flip, bool):
            raise SettingError(f"flip must be True or False, not {self.flip!r}.")

    @property
    def terms(self) -> int:
        return AFFINE_TERMS + self._points + bool(self.brightness or self.contrast)

    @property
    def _points(self) -> int:
        return self.grid**2 if self.elastic else 0

    @property
    def draws(self) -> int:
        """How many uniform numbers one warp takes."""
        return 1 + 2 * self.terms + self.flip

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
        points = draws[:, 6 : 6 + 2 * self._points].reshape(len(draws), 2, -1)
        warps[:, :, AFFINE_TERMS : AFFINE_TERMS + self._points] = points * self.elastic * sides
        if self.brightness or self.contrast:
            tone = draws[:, 2 * self.terms - 2 : 2 * self.terms]
            gain, lift = (tone * (self.contrast, self.brightness)).T
            warps[:, 0, -1] = gain
            warps[:, 1, -1] = lift * (INK - BACKGROUND) - gain * (INK + BACKGROUND) / 2
        warps[uniform[:, 0] >= share] = 0
        if self.flip:  # a pixel then looks as far to the left of the centre as it did to the right
            mirrored = draws[:, -1] > 0
            warps[mirrored, 1, : AFFINE_TERMS + self._points] *= -1
            warps[mirrored, 1, 2] -= 2
        return warps
