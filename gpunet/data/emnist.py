"""EMNIST's quirks: its pictures are stored transposed, and its labels are positions."""

import re
import string
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpunet.data.reading import Part
from gpunet.data.samples import Array, Classes
from gpunet.errors import DataError

NAME = re.compile(r"emnist[-_](byclass|bymerge|balanced|letters|digits|mnist)[-_.]", re.IGNORECASE)
# Only these lower-case letters differ enough from their capitals to have classes of their own.
MERGED = tuple(string.digits + string.ascii_uppercase + "abdefghnqrt")
CLASSES: dict[str, Classes] = {
    "byclass": tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase),
    "bymerge": MERGED,
    "balanced": MERGED,
    "letters": tuple(string.ascii_uppercase),
    "digits": tuple(range(10)),
    "mnist": tuple(range(10)),
}


def turn(inputs: Array, path: Path) -> None:
    """If the file is named as one of EMNIST's, transpose its pictures or rows in place."""
    if NAME.match(path.name) and inputs[0].size == 28 * 28:
        for start in range(0, len(inputs), 1024):
            block = inputs[start : start + 1024].reshape(-1, 28, 28)
            block[:] = block.transpose(0, 2, 1).copy()


def upright(part: Part, path: Path) -> Part:
    """If the file is named as one of EMNIST's, turn its pictures and name their classes."""
    match = NAME.match(path.name)
    pictures, labels = part.samples.inputs, part.samples.labels
    if not match or pictures.shape[1:] != (28, 28) or labels.dtype.kind != "i":
        return part
    split = match[1].lower()
    classes, first = CLASSES[split], int(split == "letters")
    if labels.min() < first or labels.max() >= first + len(classes):
        raise DataError(
            f"{path}: EMNIST {split} has labels {first} to {first + len(classes) - 1}, but these "
            f"run from {labels.min()} to {labels.max()}. If it is other data, rename the files."
        )
    turn(pictures, path)
    samples = replace(part.samples, labels=np.array(classes)[labels - first])
    note = f"{path.name} is EMNIST {split}: its pictures are turned upright."
    return replace(part, samples=samples, classes=classes, notes=(*part.notes, note))
