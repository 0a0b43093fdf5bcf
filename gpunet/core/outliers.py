"""Tells pictures that are unlike the training pictures, by a few traits."""

from dataclasses import dataclass

import numpy as np

from gpunet.backend.base import Array, take, to_host
from gpunet.core.scaling import Pixels, Scaling

_SAMPLES = 4096
_VALUES = 1 << 22
_TAIL = 0.002


@dataclass(frozen=True)
class OutlierDetector:
    """The range of each trait over the training pictures: ink, contrast and roughness."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    def likeness(self, scaling: Scaling, stored: Array) -> Array:
        """1 inside the ranges, and a bell curve outside: a half at 30% of a range beyond it."""
        traits, low, high = _traits(scaling, stored), np.array(self.low), np.array(self.high)
        traits[:, 1].clip(max=high[1], out=traits[:, 1])  # no picture is too crisp
        beyond = (traits - traits.clip(low, high)) / np.maximum((high - low) / 4, 0.02)
        return np.exp(-0.5 * np.square(beyond).sum(1))


def learn(
    scaling: Scaling, stored: Array, earlier: OutlierDetector | None
) -> OutlierDetector | None:
    """The detector for these training samples, wide enough for a model's `earlier` ones too."""
    if not isinstance(scaling, Pixels) or len(scaling.shape) != 3:
        return None
    count = min(len(stored), _SAMPLES, max(256, _VALUES // stored.shape[1]))
    rows = np.linspace(0, len(stored) - 1, count).astype(int)
    low, high = np.quantile(_traits(scaling, take(stored, rows)), (_TAIL, 1 - _TAIL), axis=0)
    if earlier:
        low, high = np.minimum(low, earlier.low), np.maximum(high, earlier.high)
    else:
        unseen = (high - low) * 5 / count  # a few pictures show only part of the range
        low, high = low - unseen, high + unseen
    return OutlierDetector(tuple(low.round(4).tolist()), tuple(high.round(4).tolist()))


def _traits(scaling: Scaling, stored: Array) -> Array:
    """(samples, 3), from pixels x in 0..1 with the mean m:

    ink, sqrt(m); contrast, std(x) / sqrt(m), which is near 1 for strokes and low for shaded
    areas; and roughness, the mean step between neighbours over m, which is high for noise.
    """
    assert isinstance(scaling, Pixels)
    width, traits = scaling.shape[2], np.empty((len(stored), 3))
    block = max(1, 100_000 // stored.shape[1])
    for start in range(0, len(stored), block):
        x = to_host(stored[start : start + block]) * np.float32(1 / (scaling.high - scaling.low))
        mean = abs(x).mean(1) + 1e-4
        steps = sum(abs(x[:, gap:] - x[:, :-gap]).sum(1) for gap in (1, width)) / x.shape[1]
        traits[start : start + block] = np.c_[np.sqrt(mean), x.std(1) / np.sqrt(mean), steps / mean]
    return traits
