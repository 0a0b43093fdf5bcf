"""From the training data's own units to the network's. A model learns this once, and keeps it."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend.base import Array, array_module, to_host
from gpunet.backend.geometry import Shape, Volume, volume
from gpunet.core.samples import arrange, chunks, look_like_pictures, sample_shape
from gpunet.errors import DataError, FarFeatureError, SettingError
from gpunet.layers.settings import LARGE, bound, finite_row

BACKGROUND, INK = -0.1, 1.175
"""The paper's levels, which give MNIST a mean near 0 and a variance near 1."""

KINDS = ("auto", "pictures", "features", "none")

Range = tuple[float, float]

_USUAL_RANGES = ((0, 1), (0, 16), (0, 255), (-1, 1))
_BYTE = np.dtype(np.uint8)
_TINY = 1 / LARGE
_STATE_IT = "state their range: input_range=(low, high), or --input-range LOW HIGH"


class InputTransform(NamedTuple):
    """How a stored sample becomes the network's input: warp it, pad it, then scale it.

    A network with a flat input takes the sample in its stored order. Any other gets it in the
    middle of its input, among stored zeros, with (spare // 2) rows above and columns to the left.
    """

    shape: Volume
    scale: float = 1.0
    offset: float = 0.0
    """input = scale * stored + offset"""


@dataclass(frozen=True)
class Scaling(ABC):
    kind: ClassVar[str]
    shape: Shape
    """Of one sample."""

    @cached_property
    def transform(self) -> InputTransform:
        return InputTransform(volume(self.shape))

    @abstractmethod
    def check(self, samples: Array, stated: Range | None) -> None:
        """Refuse arranged samples that are not finite, or seem to be in other units."""

    @abstractmethod
    def store(self, samples: Array, stated: Range | None) -> Array:
        """Arranged samples as the rows that an engine takes."""

    def affine(self, stated: Range | None) -> tuple[Any, Any] | None:
        """The origin and the factor, alike or for each channel, by which `store` changes values."""
        return None

    def stores_as_given(self, samples: Array) -> bool:
        """Whether `arrange`, `check` and `store` would leave these samples as they are."""
        return False


@dataclass(frozen=True)
class Pixels(Scaling):
    """One range for all values: `low` becomes the background and `high` full ink."""

    kind = "pictures"
    low: float = 0
    high: float = 255

    def __post_init__(self) -> None:
        bound(self, low=(-LARGE, LARGE), high=(-LARGE, LARGE))
        valid_range((self.low, self.high))

    @cached_property
    def transform(self) -> InputTransform:
        return InputTransform(
            volume(self.shape), (INK - BACKGROUND) / (self.high - self.low), BACKGROUND
        )

    def check(self, samples: Array, stated: Range | None) -> None:
        low, high = stated or (self.low, self.high)
        if samples.dtype == _BYTE and (low, high) == (0, 255):
            return
        least, most = _extremes(samples)
        slack = (high - low) / 2
        outside = least < low - slack or most > high + slack
        tiny = samples.dtype.kind in "bf" and high >= 16 and 0 < max(most, -least) <= 1
        standardised = low == 0 and high >= 16 and least < -0.1 and most < high / 16
        if outside or ((tiny or standardised) and not stated):
            source = "their stated range is" if stated else "the model was trained on"
            raise DataError(
                f"The values lie in {least:g}..{most:g}, but {source} {low:g}..{high:g}. "
                f"Convert them, or {_STATE_IT}."
            )

    def affine(self, stated: Range | None) -> tuple[float, float] | None:
        low, high = stated or (self.low, self.high)
        factor = (self.high - self.low) / (high - low)
        return None if (low, factor) == (0, 1) else (low, factor)

    def store(self, samples: Array, stated: Range | None) -> Array:
        if affine := self.affine(stated):
            return _affine(samples, *affine)
        small = samples.dtype == _BYTE
        if not small and samples.dtype.kind in "biu":
            least, most = _extremes(samples)
            small = least >= 0 and most <= 255
        return _rows(samples, _BYTE if small else np.float32)

    def stores_as_given(self, samples: Array) -> bool:
        laid_out = samples.shape[1:] in self._byte_shapes and samples.flags.c_contiguous
        return bool(laid_out and samples.dtype == _BYTE)

    @cached_property
    def _byte_shapes(self) -> set[Shape]:
        grey = [self.shape[1:]] * (len(self.shape) == 3 and self.shape[0] == 1)
        return (
            {self.shape, (math.prod(self.shape),), *grey}
            if (self.low, self.high) == (0, 255)
            else set()
        )


@dataclass(frozen=True)
class Features(Scaling):
    """Each feature, or each channel of a signal, is brought to mean 0 and variance 1."""

    kind = "features"
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]

    def __post_init__(self) -> None:
        rows = (self.mean, self.deviation, self.low, self.high)
        if not all(finite_row(row, self.shape[0]) for row in rows) or min(self.deviation) < _TINY:
            raise DataError("The scaling needs a mean, a deviation and a range for each feature.")

    def check(self, samples: Array, stated: Range | None) -> None:
        _extremes(samples)
        if stated:
            return
        # One odd sample is an outlier; most of them at once are a change of units.
        low, high = np.array(self.low), np.array(self.high)
        some = to_host(samples[:: 1 + len(samples) // 256])
        middle = np.median(some, axis=(0, *range(2, some.ndim)))
        far = (high > low) & (np.maximum(low - middle, middle - high) > 3 * (high - low))
        if far.any():
            i = int(far.argmax())
            error = FarFeatureError(
                f"Feature {i + 1} is around {middle[i]:g}, but the model was trained on "
                f"{low[i]:g}..{high[i]:g}. Convert the values or, if they are right, {_STATE_IT}."
            )
            error.feature = i
            raise error

    def affine(self, stated: Range | None) -> tuple[Array, Array]:
        column = (-1,) + (1,) * (len(self.shape) - 1)
        mean, deviation = (np.reshape(values, column) for values in (self.mean, self.deviation))
        return mean, 1 / deviation

    def store(self, samples: Array, stated: Range | None) -> Array:
        return _affine(samples, *map(array_module(samples).asarray, self.affine(stated)))


@dataclass(frozen=True)
class Unscaled(Scaling):
    """The values reach the network as they are."""

    kind = "none"

    def check(self, samples: Array, stated: Range | None) -> None:
        _extremes(samples)

    def store(self, samples: Array, stated: Range | None) -> Array:
        return _rows(samples, np.float32)


SCALINGS: dict[str, type[Scaling]] = {kind.kind: kind for kind in (Pixels, Features, Unscaled)}


def infer(
    samples: Array, input_shape: Shape, kind: str, stated: Range | None, training: bool
) -> Scaling:
    """The scaling that suits these samples. Only `training` data may set means and deviations."""
    shape = sample_shape(samples, input_shape)
    samples = arrange(samples, shape)
    least, most = _extremes(samples)
    side = math.isqrt(shape[0])
    square = len(shape) == 1 and side > 1 and side * side == shape[0]
    if kind == "auto":
        whole = not (samples[:256] % 1).any() if samples.dtype.kind == "f" else True
        pixel_rows = square and side >= 8 and least >= 0 and most <= (255 if whole else 1)
        # What training settles is kept for good, so a square number of features is not enough.
        pixel_rows = pixel_rows and (not training or look_like_pictures(samples))
        kind = "pictures" if len(shape) == 3 or pixel_rows else "features"
    if kind == "pictures":
        usual = (bounds for bounds in _USUAL_RANGES if bounds[0] <= least and most <= bounds[1])
        span = stated or next(usual, None)
        if training:
            span = span or (least, most if most - least >= _TINY else least + max(1, abs(least)))
        elif not stated and samples.dtype == np.uint8:
            span = (0, 255)  # however dark these few are
        if span:
            return Pixels((1, side, side) if square else shape, *span)
    return _features(samples) if kind == "features" and training else Unscaled(shape)


def _features(samples: Array) -> Features:
    axes, count = (0, *range(2, samples.ndim)), samples.size // samples.shape[1]
    mean = samples.mean(axes, dtype=np.float64, keepdims=True)
    squares = sum(((samples[part] - mean) ** 2).sum(axes) for part in chunks(samples))
    low, high = (to_host(edge).astype(float) for edge in (samples.min(axes), samples.max(axes)))
    deviation = np.sqrt(to_host(squares) / count)
    deviation[(high == low) | (deviation < _TINY)] = 1
    columns = (to_host(mean).ravel(), deviation, low, high)
    return Features(samples.shape[1:], *(tuple(column.tolist()) for column in columns))


def _rows(samples: Array, dtype: DTypeLike) -> Array:
    """Not a copy, if they are that already."""
    return samples.astype(dtype, order="C", copy=False).reshape(len(samples), -1)


def _affine(samples: Array, origin: Array | float, factor: Array | float) -> Array:
    """(samples - origin) * factor as float32 rows. In float64 first: the origin may be large."""
    stored = array_module(samples).empty(samples.shape, np.float32)
    for part in chunks(samples):
        with np.errstate(over="ignore"):  # the outputs will show it
            exact = samples[part].astype(np.float64)
            exact -= origin
            exact *= factor
            stored[part] = exact
    return stored.reshape(len(samples), -1)


def _extremes(samples: Array) -> Range:
    least, most = float(samples.min()), float(samples.max())
    if not -LARGE <= least <= most <= LARGE:
        rows = (
            part.start + row
            for part in chunks(samples)
            for row in np.nonzero(~(abs(to_host(samples[part]).astype(float)) <= LARGE))[0]
        )
        raise DataError(
            f"The sample at index {next(rows, 0)} holds NaN, or a value that is infinite or "
            f"beyond {LARGE:g}. Correct or remove it."
        )
    return least, most


def valid_range(stated: Any) -> Range | None:
    """A stated range as two floats."""
    if stated is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        low, high = map(float, stated)
        if low >= -LARGE and high <= LARGE and high - low >= _TINY:
            return low, high
    raise SettingError(f"The input range must be (low, high), low first, not {stated!r}.")
