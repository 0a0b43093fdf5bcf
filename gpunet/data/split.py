"""Holding samples out, so that the test error is honest, and finding the same ones again."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gpunet.data.samples import Array, Samples
from gpunet.errors import DataError, SettingError

TEST_SHARE = 0.2
FEW_TO_TUNE = 100  # below this, a fifth would be missed in training and prove little as a test

HeldOut = Mapping[str, str]
"""By the digest of each data set that a model learnt from: which samples it never saw, as bits."""


def hold_out(samples: Samples, share: float, seed: int) -> tuple[Samples, Samples]:
    """Split samples at random into (kept, held out), each in its original order.

    Every class gives up `share` of its samples, to within one, and keeps at least one. Float
    labels are a regression target, and count as one class. Identical samples, and those of one
    group, stay together.
    """
    if not 0 < share < 1:
        raise SettingError(f"The share to hold out must lie between 0 and 1, not {share}.")
    if not (held := held_out_mask(samples, share, seed)).any():
        raise DataError(
            f"None of the {len(samples):,} samples can be held out, since no class has two "
            "independent ones. Add samples."
        )
    return samples.take(~held), samples.take(held)


def held_out_mask(samples: Samples, share: float, seed: int) -> Array:
    """Which samples `hold_out` takes. There may be none."""
    return _choose(samples, _fingerprints(samples.inputs), share, seed)


def for_testing(
    samples: Samples, seed: int, share: float | None, tuned: HeldOut | None, grouped: bool
) -> tuple[Samples, Samples, HeldOut, str]:
    """(kept, held out, the record of that, a note). `tuned` is a trained model's own record."""
    prints, held = _fingerprints(samples.inputs), np.zeros(len(samples), bool)
    advice = "Name a test set with --test-data."
    linked = samples if grouped else replace(samples, groups=None)
    identities = prints if grouped else np.arange(len(prints), dtype=np.uint64)
    if share == 0:
        note = "All samples are trained on, so there is no test error."
    elif tuned and (before := _unseen(samples, prints, [tuned])) is not None:
        held, note = before, "The model learnt from this data. The same samples are held out."
    elif tuned is not None and share is None and len(samples) < FEW_TO_TUNE:
        note = f"There are too few samples to hold any out. {advice}"
    elif not (held := _choose(linked, identities, share or TEST_SHARE, seed)).any():
        note = f"No class has two independent samples, so none is held out. {advice}"
    else:
        note = (
            f"There is no test set, so {held.sum():,} of the {len(held):,} samples are held out. "
        )
        note += "Copies stay on one side. " * (len(np.unique(prints)) < len(prints)) + advice
    bits = np.packbits(held[_order(samples, prints)]).tobytes().rstrip(b"\0")
    return *_in_place(samples, held), {_digest(prints): base64.b64encode(bits).decode()}, note


def held_out_before(samples: Samples, records: Sequence[HeldOut]) -> tuple[Samples, str]:
    """What the models with these records held out, if they learnt from the samples; and a note."""
    held = _unseen(samples, _fingerprints(samples.inputs), records) if any(records) else None
    if held is None:
        return samples, "has no test half, so all of it is scored, trained on or not."
    if not held.any():
        return samples, "was all trained on, so its error is no test error."
    return samples.take(held), f"is the training data. Its {held.sum():,} held-out samples count."


def _in_place(samples: Samples, held: Array) -> tuple[Samples, Samples]:
    """The split without a copy: the held-out samples swap places with the last ones."""
    samples, kept = samples.take(slice(None)), np.count_nonzero(~held)
    arrays = [each for each in vars(samples).values() if isinstance(each, np.ndarray)]
    front, back = np.flatnonzero(held[:kept]), kept + np.flatnonzero(~held[kept:])
    for start in range(0, len(front), 1024):
        a, b = front[start : start + 1024], back[start : start + 1024]
        for array in arrays:
            array[a], array[b] = array[b], array[a]
    return samples.take(slice(kept)), samples.take(slice(kept, None))


def _choose(samples: Samples, prints: Array, share: float, seed: int) -> Array:
    """A mask of the samples to hold out. It may be empty."""
    labels = samples.labels
    regression = labels.dtype.kind == "f"
    classes = (
        np.zeros(len(labels), int) if regression else np.unique(labels, return_inverse=True)[1]
    )
    if regression or (samples.groups is not None and samples.unit == "row"):
        # Another patient's answer to the same dose is no copy, and would link all patients.
        prints = prints + _fingerprints(labels.astype(float) if regression else classes) // 2
    groups = merged([prints] if samples.groups is None else [prints, samples.groups])
    _, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
    # A group counts towards the class of its first sample.
    order = np.random.default_rng(seed).permutation(len(sizes))
    order = order[np.argsort(classes[firsts[order]], kind="stable")]
    _, starts, counts = np.unique(classes[firsts[order]], return_index=True, return_counts=True)
    totals, sizes = np.add.reduceat(sizes[order], starts), sizes[order]
    # Rounding the running total, not each class, keeps the overall share when classes are small.
    spare = np.where(counts > 1, totals, 0)
    quotas = np.repeat(np.diff(np.ceil(np.round(share * np.cumsum(spare), 6)), prepend=0), counts)
    smallest = np.repeat(np.minimum.reduceat(sizes, starts), counts)
    fitting = np.where(sizes <= np.maximum(2 * quotas, smallest), sizes, 0)
    before = np.cumsum(fitting) - fitting
    before -= np.repeat(before[starts], counts)
    held = np.zeros(len(sizes), bool)
    wanted = (before + sizes / 2 <= quotas) | ((before == 0) & (quotas > 0))
    held[order] = (fitting > 0) & wanted & (before + sizes < np.repeat(totals, counts))
    for lost in np.setdiff1d(classes, classes[~held[groups]]):
        held[groups[np.argmax(classes == lost)]] = False
    return held[groups]


def merged(keys: Sequence[Array]) -> Array:
    """Samples that agree in any key, or are linked by such, share a number, in their order."""
    groups, changed = np.arange(len(keys[0])), True
    codes = [np.unique(key, return_inverse=True)[1] for key in keys]
    while changed:
        before = groups
        for code in codes:
            least = np.full(code.max() + 1, len(groups))
            np.minimum.at(least, code, groups)
            groups = groups.copy()
            np.minimum.at(groups, groups.copy(), least[code])
            groups = np.minimum(groups, least[code])
        changed = not np.array_equal(groups := groups[groups], before)
    return np.unique(groups, return_inverse=True)[1]


def _fingerprints(inputs: Array) -> Array:
    """A 64-bit hash of each sample's bytes. Model files depend on it, so it must never change."""
    size = inputs[:1].nbytes
    weights = np.frombuffer(hashlib.shake_128(b"gpunet").digest(8 * size), "<u8")
    step = max(1, (1 << 17) // size)
    blocks = (np.ascontiguousarray(inputs[at : at + step]) for at in range(0, len(inputs), step))
    return np.concatenate([each.reshape(len(each), -1).view(np.uint8) @ weights for each in blocks])


def _order(samples: Samples, prints: Array) -> Array:
    """The order of a record's bits, which holds however the samples are sorted."""
    return np.lexsort((*samples.labels.reshape(len(prints), -1).T, prints))


def _unseen(samples: Samples, prints: Array, records: Sequence[HeldOut]) -> Array | None:
    """A mask of the samples that all these models held out; None if none knows the data."""
    digest, order = _digest(prints), _order(samples, prints)
    if not (texts := [each[digest] for each in records if digest in each]):
        return None
    held = np.ones(len(prints), bool)
    for text in texts:
        bits = np.frombuffer(base64.b64decode(text) + b"\0", np.uint8)
        held[order] &= np.unpackbits(bits, count=len(prints)).astype(bool)
    return held


def _digest(prints: Array) -> str:
    return hashlib.sha256(np.sort(prints).astype("<u8").tobytes()).hexdigest()[:32]
