"""How large each character is and where it sits in its line, which its sample does not show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpunet.backend.base import Array
from gpunet.preprocessing.components import Component

X_HEIGHT = 0.73
EXTENTS = {
    character: extent
    for characters, extent in {
        "acemnorsuvwxz": (X_HEIGHT, 0),
        "bdfhikl": (1.04, 0),
        "gpqy": (X_HEIGHT, -0.28),
        "t": (0.93, 0),
        "j()[]{}|": (1.04, -0.25),
        "JQ/\\": (1, -0.1),
        "$@": (1.02, -0.15),
        ".": (0.16, 0),
        ",": (0.16, -0.18),
        ":": (0.7, 0),
        ";": (0.7, -0.18),
        "'\"": (1, 0.63),
        "`": (1.06, 0.83),
        "^*": (1, 0.52),
        "-~": (0.46, 0.32),
        "_": (-0.18, -0.26),
        "=": (0.62, 0.22),
        "+<>": (0.8, 0.06),
    }.items()
    for character in characters
}
"""(top, bottom) above the baseline, in heights of a capital. Other characters span (1, 0)."""

WIDEST = dict.fromkeys("mwMW%@", 1.5) | dict.fromkeys(".,:;'!|", 0.3)
"""How wide a character gets, in the same unit. Others reach 0.95."""


def usual_height(components: Sequence[Component]) -> float:
    """The height of a whole character. Specks count for little, and so does one long line."""
    heights = np.sort([component.height for component in components])
    weights = np.cumsum(heights)
    return float(heights[np.searchsorted(weights, 0.65 * weights[-1])])


class Guide(NamedTuple):
    """A line's baseline, y = base + slope * x, and the height of its capitals."""

    base: float
    slope: float
    unit: float

    def extents(self, components: Sequence[Component]) -> Array:
        """(components, 2), as in `EXTENTS`."""
        left, top, right, bottom = np.transpose([component.box for component in components])
        baseline = self.base + self.slope * (left + right) / 2
        return np.c_[baseline - top, baseline - bottom] / self.unit


def guides(line: Sequence[Component]) -> list[Guide]:
    """The ways to take a line: with or without capitals, and with few or many descenders."""
    height = usual_height(line)
    left, top, right, bottom = np.transpose(
        [component.box for component in line if component.height >= 0.5 * height]
    )
    x, half = (left + right) / 2, len(top) // 2
    runs, rises = x[half : 2 * half] - x[:half], bottom[half : 2 * half] - bottom[:half]
    slope = float(np.median(rises / np.maximum(runs, 1))) if half >= 3 else 0.0
    return [
        Guide(base, slope, max(float(np.quantile(base + slope * x - top, 0.9)), 1) / tallest)
        for base in np.quantile(bottom - slope * x, (0.5, 0.15)).tolist()
        for tallest in (1.02, X_HEIGHT)
    ]


class Alphabet:
    """What is known of a model's classes from their names."""

    def __init__(self, names: Sequence[str]) -> None:
        self._extents = np.array([EXTENTS.get(name, (1, 0)) for name in names], float)
        self._widest = np.array([WIDEST.get(name, 0.95) for name in names])
        self._blank = np.array([not name.strip() for name in names])
        self.placed = any(name in EXTENTS for name in names)
        self.punctuated = bool((self._extents[:, 0] - self._extents[:, 1]).min() < 0.5)

    def misfits(
        self, components: Sequence[Component], line: Sequence[Component], height: float
    ) -> list[Array]:
        """How badly size and place suit a class: (components, classes) per fit of the line."""
        heights, widths = np.array([component.ink.shape for component in components]).T[..., None]

        def too_wide(unit: float) -> Array:
            excess = np.maximum(widths / np.maximum(heights, unit) - self._widest, 0)
            return np.square(excess / 0.25) + 100 * self._blank

        def misplaced(guide: Guide) -> Array:
            errors = guide.extents(components)[:, None] - self._extents
            return 4 * np.log1p(np.square(errors / 0.15).sum(2))

        if self.placed:
            return [too_wide(guide.unit) + misplaced(guide) for guide in guides(line)]
        # Capitals and other scripts may wander, but are about as tall as each other.
        return [too_wide(height) + np.square(np.maximum(0.8 - heights / height, 0) / 0.13)]
