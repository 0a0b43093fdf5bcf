"""The usual spellings of an array of samples, and which shape of sample they mean."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from gpunet.backend.base import Array, on_gpu, to_host
from gpunet.backend.geometry import Shape, framed
from gpunet.core.network import is_shape
from gpunet.errors import DataError

_CHUNK_VALUES = 1 << 22
_SMALLEST_SIDE = 8  # rows of fewer than 8x8 values are always plain features


def numeric(samples: Any) -> Array:
    """`samples` as an array of numbers, on the device where it already is."""
    try:
        array = samples if type(samples) is np.ndarray or on_gpu(samples) else np.asarray(samples)
    except ValueError:
        raise DataError("The samples are not all of the same shape.") from None
    if array.dtype.kind == "O":  # such as a data frame whose columns differ in type
        with suppress(TypeError, ValueError, OverflowError):
            array = array.astype(float)
    if array.dtype.kind not in "biuf":
        raise DataError(f"Samples must be numbers, but these are of type {array.dtype}.")
    if not array.ndim or not array.size:
        raise DataError(f"There are no samples: their array has the shape {array.shape}.")
    return array


def is_frame(samples: Any) -> bool:
    """Whether it is a data frame, of pandas or another library. pandas is not imported for this."""
    return hasattr(samples, "columns") and hasattr(samples, "dtypes")


def fits_bytes(values: Array) -> bool:
    """Whether uint8 holds all values exactly."""
    return bool(values.min() >= 0 and values.max() <= 255 and np.all(values.astype("u1") == values))


def narrowed(rows: Array) -> Array:
    """(N, F) as float32, unless that blurs a column beside its own spread: then as float64."""
    if rows.dtype.itemsize <= 2 or rows.dtype == np.float32 or not len(rows):
        return rows.astype(np.float32, copy=False)
    narrow, spread = rows.astype(np.float32), rows.max(0).astype(float) - rows.min(0)
    errors = np.max([abs(rows[part] - narrow[part]).max(0) for part in chunks(rows)], 0)
    blurred = (errors > 1e-4 * spread) & ((spread > 0) | (errors >= 1))
    return rows.astype(np.float64, copy=False) if blurred.any() else narrow


def square_side(count: int) -> int | None:
    """The side of the square picture that has `count` pixels, if there is one."""
    side = math.isqrt(max(count, 0))
    return side if side >= _SMALLEST_SIDE and side * side == count else None


def look_like_pictures(rows: Array) -> bool:
    """Whether values go with those one picture row on, and clearly less with those half a row on.

    A survey's answers go with all others alike, and a signal's with the nearer ones more.
    """
    if not (side := square_side(rows.shape[1])):
        return False
    some = to_host(rows[:: max(1, rows.size >> 18)]).astype(np.float64)
    if len(some) > 2:
        some -= some.mean(axis=0)
    below, aside = (correlation(some[:, gap:], some[:, :-gap]) for gap in (side, side // 2))
    return below > max(0.25, aside + 0.1)


def look_like_signals(samples: Array) -> bool:
    """Whether (N, A, B) are channels along a length, either way round, rather than pictures.

    A signal is at least twice as long as it has channels. A picture may be too, but then it has 8
    rows or more, and each goes with the next clearly more than with a distant one.
    """
    if samples.ndim != 3 or max(samples.shape[1:]) < 2 * (channels := min(samples.shape[1:])):
        return False
    if channels < _SMALLEST_SIDE:
        return True
    some = to_host(samples[:: max(1, samples.size >> 18)]).astype(np.float64)
    some = arrange(some, signal_shape(samples))
    some -= some.mean(axis=0) if len(some) > 2 else 0
    near, far = (correlation(some[:, gap:], some[:, :-gap]) for gap in (1, channels // 2))
    return near <= max(0.25, far + 0.1)


def signal_shape(samples: Array) -> Shape:
    """(channels, length) of rows, or of (N, A, B), where the longer side is the length."""
    return tuple(sorted((1, *samples.shape[1:])[-2:]))


def are_aligned(signals: Array, classes: Array) -> bool:
    """Whether a class's mean signal has a shape: twice the variance that chance would give it."""
    step = max(1, signals.size >> 20)
    some, classes = to_host(signals[::step]).astype(np.float64), classes[::step]
    some -= some.mean(2, keepdims=True)
    members = [some[classes == each] for each in np.unique(classes)]
    shaped = np.mean([len(own) * np.square(own.mean(0)).mean(1) for own in members], 0)
    return bool((shaped > 2 * np.square(some).mean((0, 2))).any())


def correlation(a: Array, b: Array) -> float:
    """Pearson's r over all elements, and 0 where it is undefined."""
    with np.errstate(all="ignore"):
        a, b = a - a.mean(), b - b.mean()
        return float(np.nan_to_num(np.sum(a * b) / np.sqrt(np.sum(a * a) * np.sum(b * b))))


def arrange(samples: Array, shape: Shape) -> Array:
    """(N, *shape), from flat rows, channels first, last or left out, or one sample alone."""
    if samples.shape[1:] == shape:
        return samples
    spellings = _spellings(shape)
    if samples.shape[1:] not in spellings and samples.shape in spellings:
        samples = samples[None]
    elif samples.ndim == 1 and shape == (1,):
        samples = samples[:, None]
    if samples.shape[1:] not in spellings:
        raise DataError(
            f"The samples have the shape {samples.shape}, but the model takes "
            f"(N, {', '.join(map(str, shape))}), or the same as flat rows."
        )
    if samples.shape[1:] == (*shape[1:], shape[0]) != shape:
        return samples.transpose(0, len(shape), *range(1, len(shape)))
    return samples.reshape(len(samples), *shape)


def sample_shape(samples: Array, input_shape: Shape) -> Shape:
    """The shape of one sample, for a network that has not yet been shown any."""
    candidates = [input_shape]
    given = samples.shape[1:]
    if len(given) == 2 and (len(input_shape) == 1 or input_shape[0] == 1):
        candidates.append((1, *given))
    if samples.ndim == 2 and len(input_shape) == 1:  # perhaps one picture alone
        candidates.append((1, *samples.shape))
    if len(given) == 3:
        last = (given[2], *given[:2])
        candidates += [last, given] if given[2] < given[0] else [given, last]
    if len(input_shape) > 1:
        candidates += [(input_shape[0], *(side - 4 for side in input_shape[1:])), given]
    fitting = [shape for shape in candidates if fits(shape, input_shape)]
    for seen in (given, samples.shape):
        for shape in fitting:
            if seen in _spellings(shape):
                return shape
    return fitting[-1]  # `arrange` says what is wrong


def chunks(samples: Array, outputs: int = 1) -> Iterator[slice]:
    """Slices that are small enough for their temporaries, and `outputs` each, not to matter."""
    size = chunk_size(math.prod(samples.shape[1:]), outputs)
    return (slice(start, start + size) for start in range(0, len(samples), size))


@lru_cache
def chunk_size(values: int, outputs: int) -> int:
    return 1 << max(1, _CHUNK_VALUES // max(values, 16 * outputs)).bit_length() - 1


@lru_cache
def _spellings(shape: Shape) -> set[Shape]:
    spellings = {shape, (math.prod(shape),), (*shape[1:], shape[0])}
    if len(shape) == 3 and shape[0] == 1:
        spellings.add(shape[1:])
    return spellings


def fits(shape: Shape, input_shape: Shape) -> bool:
    """Whether a network with this input takes samples of this shape."""
    if not is_shape(shape):
        return False
    if len(input_shape) == 1:
        return math.prod(shape) == input_shape[0]
    return input_shape in (shape, framed(shape))
