"""Labels: classes or a regression target, their order, and how two halves agree on them."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from gpunet.core.labels import FEW, MAX_CLASSES, MAX_LABEL, is_whole, listed, natural_key
from gpunet.core.samples import narrowed
from gpunet.data.samples import Array, Classes
from gpunet.errors import DataError, LimitError

WHOLE = re.compile(r"([+-]?[0-9]{1,18})(?:\.0*)?")


def from_text(texts: list[str], where: object) -> Array:
    """Integers if all texts are whole numbers, or else text, in which 6.0 is written as 6."""
    names = {}
    for text in set(texts):
        if len(text) > MAX_LABEL:
            raise LimitError(
                f"{where}: the label {text[:20]!r}... is past the limit of {MAX_LABEL} "
                "characters. Shorten it."
            )
        whole = WHOLE.fullmatch(text)
        names[text] = whole[1] if whole else unicodedata.normalize("NFC", text)
    if all(WHOLE.fullmatch(name) for name in names.values()):
        return np.array([int(names[text]) for text in texts], np.int64)
    return np.array([names[text] for text in texts])


def settle(labels: Array, task: str | None, where: object, *, pictures: bool) -> Array:
    """Labels as classes (integers or text) or as a target (floats), as `task` or they say."""
    if labels.dtype.kind in "US":
        if task == "regress":
            raise DataError(f"{where}: the labels are text, so they cannot be a regression target.")
        return from_text(_texts(labels, where), where)
    if len(bad := np.flatnonzero(~(np.abs(labels.astype(float)) <= np.finfo(np.float32).max))):
        raise DataError(
            f"{where}: the label of sample {bad[0] + 1} is {labels[bad[0]]}. Correct or remove it."
        )
    if (task or _task_of(labels, where, pictures)) == "regress":
        return np.ravel(narrowed(labels[:, None]))
    if is_whole(labels):
        return labels.astype(np.int64)
    return from_text(labels.astype(str).tolist(), where)


def _texts(labels: Array, where: object) -> list[str]:
    try:
        if labels.dtype.kind == "S":
            return [label.decode() for label in labels.tolist()]
        # NumPy does not check that what it read from a file are characters.
        labels.astype(labels.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
    except UnicodeError as error:
        raise DataError(f"{where}: the labels are not valid text. Save them again.") from error
    return list(labels.tolist())


def _task_of(labels: Array, where: object, pictures: bool) -> str:
    """Few whole numbers, or a full run, are classes; many values, some lone, are a quantity."""
    values, counts = np.unique(labels.astype(np.float64), return_counts=True)
    count, whole = len(values), is_whole(values)
    unbroken = whole and values[0] in (0, 1) and values[-1] - values[0] == count - 1
    seldom_repeat = 2 * count > len(labels)
    if whole and pictures and (unbroken or count <= FEW or not seldom_repeat):
        return "classify"
    if whole and (count <= 2 or (not seldom_repeat and (unbroken or count <= FEW))):
        return "classify"
    scattered = not whole or (count > 5 and values[-1] - values[0] > 2 * count)
    if (scattered and seldom_repeat) or (count > FEW and (not whole or counts.min() == 1)):
        return "regress"
    raise DataError(
        f"{where}: the {len(labels):,} labels take {count:,} values from {values[0]:g} to "
        f"{values[-1]:g}, which could be classes or a quantity. "
        "Say which with --task classify or --task regress."
    )


def classes_of(labels: Array, where: object, one_will_do: bool = False) -> Classes | None:
    """The classes that occur, in natural order; None for a regression target."""
    if labels.dtype.kind == "f":
        return None
    found = np.unique(labels).tolist()
    if len(found) == 1 and not one_will_do:
        raise DataError(
            f"{where}: every sample has the label {found[0]!r}. "
            "A classifier needs at least two classes."
        )
    if len(found) > MAX_CLASSES:
        raise LimitError(
            f"{where}: {len(found):,} classes are past the limit of {MAX_CLASSES:,}. "
            "If the labels are a quantity, use --task regress."
        )
    return tuple(sorted(found, key=natural_key) if labels.dtype.kind == "U" else found)


def among(labels: Array, classes: Sequence[int | str], where: object) -> Array:
    """Test labels, spelt as the known classes are: 7 becomes "7" where other classes are text."""
    known: dict[int | str, int | str] = {
        int(name): name for name in classes if re.fullmatch(r"[+-]?[0-9]{1,18}", str(name))
    }
    known |= {name: name for name in classes} | {str(name): name for name in classes}
    found, positions = np.unique(labels, return_inverse=True)
    if unknown := [label for label in found.tolist() if label not in known]:
        raise DataError(
            f"{where}: the test label {unknown[0]!r} is not among the training classes "
            f"({listed(list(map(repr, classes)))}). Remove its samples, or train on that class too."
        )
    return np.array([known[label] for label in found.tolist()])[positions]
