"""Bring arrays, as files hold them, to the shapes and types of `Samples`."""

import math

import numpy as np

from gpunet.core.labels import is_one_hot
from gpunet.core.samples import fits_bytes, look_like_pictures, narrowed
from gpunet.data.labels import settle
from gpunet.data.limits import check_count, check_size
from gpunet.data.samples import Array, Samples
from gpunet.errors import DataError

BLOCK = 1 << 20  # values converted at a time, which bounds the temporary arrays


def to_samples(inputs: Array, labels: Array, task: str | None, where: object) -> Samples:
    """Check and tidy the two arrays of an IDX pair or an npz file."""
    if inputs.dtype.kind not in "buif" or labels.dtype.kind not in "buifUS":
        raise DataError(
            f"{where}: inputs of type {inputs.dtype} with labels of type {labels.dtype} "
            "cannot be used. Save numbers, with numbers or text as labels."
        )
    if not 1 <= inputs.ndim <= 4 or inputs.size == 0:
        raise DataError(
            f"{where}: inputs of shape {inputs.shape} hold no samples. "
            "Save rows (N, F) or pictures (N, H, W) or (N, C, H, W)."
        )
    check_count(where, len(inputs))
    labels = one_each(labels, where)
    if len(inputs) != len(labels):
        raise DataError(
            f"{where}: {len(inputs):,} samples have {len(labels):,} labels. "
            "Check that the two belong together."
        )
    inputs = shaped(compact(channels_first(inputs), where), where)
    return Samples(inputs, settle(labels, task, where, pictures=inputs.ndim > 2))


def one_each(labels: Array, where: object) -> Array:
    """(N,) labels from a vector, a column, or one-hot rows."""
    if labels.ndim == 1 or labels.shape[1:] == (1,):
        return labels.reshape(-1)
    if is_one_hot(labels):
        return np.asarray(labels.argmax(axis=1))
    raise DataError(
        f"{where}: labels of shape {labels.shape} cannot be used. "
        "Save one label for each sample, or one-hot rows."
    )


def channels_first(inputs: Array) -> Array:
    """Rows (N, F), grey pictures (N, H, W) or others (N, C, H, W)."""
    if inputs.ndim == 1:
        return inputs[:, None]
    if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1]:
        inputs = inputs.transpose(0, 3, 1, 2)
    return inputs[:, 0] if inputs.ndim == 4 and inputs.shape[1] == 1 else inputs


def compact(inputs: Array, where: object) -> Array:
    """A contiguous array of the same values: uint8 if they allow, or else floats."""
    if inputs.dtype == np.uint8:
        return np.ascontiguousarray(inputs)
    step = max(1, BLOCK // inputs[0].size)
    blocks = {start: inputs[start : start + step] for start in range(0, len(inputs), step)}
    if all(map(fits_bytes, blocks.values())):
        return np.ascontiguousarray(inputs, np.uint8)
    for start, block in blocks.items():
        if len(bad := np.argwhere(~(np.abs(block) <= np.finfo(np.float32).max))):
            raise DataError(
                f"{where}: sample {start + bad[0, 0] + 1} holds {block[tuple(bad[0])]}, "
                "which is not a finite float32. Correct or remove it."
            )
    check_size(where, 4 * inputs.size)
    return np.ascontiguousarray(
        narrowed(inputs) if inputs.ndim == 2 else inputs.astype("f4", copy=False)
    )


def shaped(inputs: Array, where: object) -> Array:
    """Rows (N, F) as square pictures if they are such, or else as features."""
    if inputs.ndim > 2:
        return inputs
    if look_like_pictures(inputs):
        side = math.isqrt(inputs.shape[1])
        return inputs.reshape(-1, side, side)
    check_size(where, 4 * inputs.size)
    return inputs.astype(np.float32) if inputs.dtype == np.uint8 else inputs
