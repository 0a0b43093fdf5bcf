"""What labels may be, and the order of their names."""

import re
from collections.abc import Sequence

import numpy as np

from gpunet.backend.base import Array

MAX_CLASSES = 65_536
MAX_LABEL = 200  # characters; NumPy pads every text label to the longest
FEW = 20  # so many different whole numbers still look like classes, whatever the inputs are


def is_whole(values: Array) -> bool:
    """Whether all values are whole numbers that a float64 holds exactly."""
    values = values.astype(np.float64, copy=False)
    return bool(np.all((values == np.rint(values)) & (np.abs(values) <= 2**53)))


def is_one_hot(labels: Array) -> bool:
    """Whether each row is 0s and a single 1."""
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all())


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts the numbers inside names by value, so that 10 comes after 2."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


def listed(items: Sequence[object], most: int = 10) -> str:
    """The first few and the last, for a message."""
    shown = items if len(items) <= most else [*items[: most - 2], "...", items[-1]]
    return ", ".join(map(str, shown))
