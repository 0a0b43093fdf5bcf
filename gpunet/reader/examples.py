"""Lines with their texts, and how they become rows of inputs and targets."""

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

import numpy as np

from gpunet.backend.base import Array
from gpunet.reader import loss
from gpunet.reader.network import (
    EDGES,
    HEIGHT,
    STRIDE,
    class_names,
    encode_boxes,
    frame_centres,
    labels_of,
)
from gpunet.reader.normalisation import normalise

_SLACK = 1.1 * STRIDE
"""How far from its middle a character may be answered."""
BOX_WEIGHT = 0.5
_OPEN_ROWS = 8


class Example(NamedTuple):
    grey: Array
    """(HEIGHT, width)"""
    text: str
    """Without spaces."""
    boxes: Array | None = None
    """Each character's (left, top, right, bottom), if they are known."""

    def normalised(self) -> "Example":
        return self._replace(grey=normalise(self.grey))


def packed(
    examples: Iterator[Example], rows: int, width: int, alphabet: str, random: Random
) -> tuple[Array, Array]:
    """Inputs (rows, HEIGHT, width), each filled with normalised lines, and their targets."""
    inputs = np.zeros((rows, HEIGHT, width), np.float32)
    targets = np.zeros((rows, len(class_names(alphabet)) + EDGES, width // STRIDE), np.float32)
    used, written, first = [0] * rows, [0] * rows, 0
    while first < rows:
        example = next(examples)
        own = example.grey.shape[1]
        choices = range(first, min(first + _OPEN_ROWS, rows))
        if (row := next((n for n in choices if used[n] + own <= width), None)) is None:
            row, first = first + _OPEN_ROWS, first + 1
        if row >= rows:
            continue
        start = min(used[row] + random.randrange(STRIDE), width - own)
        inputs[row, :, start : start + own] = random.lognormvariate(0, 0.2) * example.grey
        labels = labels_of(example.text, alphabet)
        free = targets[row, loss.LABELS, written[row] :][: len(labels)]
        free[:] = labels[: len(free)]
        if example.boxes is None:
            targets[row, loss.ALLOWED, start // STRIDE : (start + own) // STRIDE + 1] = loss.ANY
        elif example.text:
            _place(targets[row], labels, np.add(example.boxes, (start, 0, start, 0)))
        used[row] = start + own + random.randint(8, 20)
        written[row] += len(labels)
    return inputs, targets


def _place(targets: Array, labels: Array, boxes: Array) -> None:
    """Give each frame near a character's middle its class and its box."""
    away = abs(frame_centres(targets.shape[1])[:, None] - (boxes[:, 0] + boxes[:, 2]) / 2)
    owners, near = away.argmin(1), away.min(1) < _SLACK
    targets[loss.ALLOWED, near] = labels[owners[near]]
    targets[loss.BOX_WEIGHTS, near] = BOX_WEIGHT
    targets[loss.BOXES, near] = encode_boxes(boxes[owners])[:, near]
