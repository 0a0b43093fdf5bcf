"""Class weights: how much more often than its share each class is drawn."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpunet.core.labels import listed
from gpunet.errors import SettingError
from gpunet.layers.settings import number

ClassWeights = str | Mapping[Any, float] | Sequence[float]

RARE = 0.1
"""A class is rare below this share of the largest one's samples."""

MOST = 10
"""The highest weight, for each sample of the class: a stray file or two must not fill an epoch."""


def settled(wanted: ClassWeights, counts: Mapping[Any, int]) -> tuple[float, ...]:
    """A weight for each class, or () if all are alike. `counts` is in the outputs' order."""
    rule = wanted if isinstance(wanted, str) else None
    if (
        rule == "none"
        or (rule == "auto" and not counts)
        or (isinstance(wanted, tuple) and not wanted)
    ):
        return ()
    if not counts:
        raise SettingError("Only classes can be weighted, and the targets are quantities.")
    sizes = np.array(list(counts.values()))
    even = np.where(sizes > 0, sizes.max() / np.maximum(sizes, 1), 1)
    if rule == "auto":
        rare = (sizes > 0) & (sizes < RARE * sizes.max())
        weights = np.where(rare, np.minimum(even, MOST * sizes), 1)
    elif rule == "balanced":
        weights = even
    else:
        weights = np.array([number("A class weight", each, 0) for each in _given(wanted, counts)])
    if not weights @ sizes:
        raise SettingError("The class weights leave no sample to train on. Make one positive.")
    return tuple(weights.tolist()) if np.ptp(weights[sizes > 0]) else ()


def _given(wanted: Any, counts: Mapping[Any, int]) -> list[Any]:
    if isinstance(wanted, Mapping):
        named, classes = {str(name): wanted[name] for name in wanted}, list(map(str, counts))
        if unknown := named.keys() - set(classes):
            raise SettingError(
                f"{min(unknown)!r} has a weight, but the classes are {listed(classes)}."
            )
        return [named.get(name, 1) for name in classes]
    if not isinstance(wanted, tuple | list | np.ndarray) or np.shape(wanted) != (len(counts),):
        raise SettingError(
            "Class weights are auto, balanced, none, weights by the classes' names or, in Python, "
            f"a list of {len(counts)} numbers in the classes' order, not {wanted!r}."
        )
    return list(wanted)
