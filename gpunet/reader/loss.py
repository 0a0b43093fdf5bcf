"""What the line network minimises: the CTC loss, plus the error of the boxes where they are known.

A sample's targets have its outputs' shape, (rows, frames), of which the first few rows are used.
"""

from dataclasses import dataclass

import numpy as np

from gpunet.backend.base import Array, array_module, to_host
from gpunet.backend.tensor import Tensor, call, log, maximum, minimum
from gpunet.losses import Loss, softmax
from gpunet.reader.ctc import BLANK, IMPOSSIBLE, ctc
from gpunet.reader.network import EDGES

LABELS = 0
"""The row of the text's classes, from the left, and then blanks."""
ALLOWED = 1
"""The one class besides the blank that a path may take in each frame, or `ANY`. Where the places
of the characters are known, this keeps each answer in its character's middle."""
BOX_WEIGHTS = 2
BOXES = slice(3, 3 + EDGES)
ANY = -1


@dataclass(frozen=True)
class LineLoss(Loss):
    """E = CTC(softmax(scores), labels) + sum over frames of weight * Huber(box - wanted box)."""

    name = "ctc"
    classes: int

    @property
    def gain(self) -> float:
        return 1.0

    def value_and_gradient(self, y: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        rows, samples = self.classes + EDGES, y.shape[1]
        y, t = y.reshape(rows, -1, samples), t.copy().reshape(rows, -1, samples)
        p, shifted, total = softmax(y[: self.classes])
        operands = shifted - log(total), t[LABELS], t[ALLOWED]
        losses, shares = call(_alignment, operands, [(samples,), p.shape])
        by_scores = p * shares.sum(0) - shares

        error = y[self.classes :] - t[BOXES]
        clipped = minimum(maximum(error, -1), 1)
        by_boxes = t[BOX_WEIGHTS] * clipped
        losses += (by_boxes * (error - 0.5 * clipped)).sum(0, 1)
        none = 0, 0, 0
        dy = by_scores.pad(none, (EDGES, 0, 0)) + by_boxes.pad((self.classes, 0, 0), none)
        return losses, dy.reshape(-1, samples)

    def curvature(self, y: Tensor, t: Tensor) -> Tensor:
        raise NotImplementedError("The CTC loss has no Gauss-Newton diagonal.")


def _alignment(log_p: Array, labels: Array, allowed: Array) -> list[Array]:
    """On the host: the recursion is hundreds of tiny steps, each of which would be a launch."""
    xp, classes = array_module(log_p), np.arange(len(log_p))[:, None, None]
    log_p, labels, allowed = map(to_host, (log_p, labels, allowed))
    free = (classes == BLANK) | (classes == allowed) | (allowed == ANY)
    results = ctc(np.where(free, log_p, IMPOSSIBLE), labels.astype(int))
    return [xp.asarray(np.ascontiguousarray(x, log_p.dtype)) for x in results]
