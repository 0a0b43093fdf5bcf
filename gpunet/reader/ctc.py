"""Connectionist temporal classification (Graves, Fernández, Gomez and Schmidhuber, 2006).

A network gives class probabilities for each frame of a line. A *path* picks one class per frame,
and spells the text that is left once repeats are merged and blanks dropped: `-11-1-2` spells 112.
The loss is -log of the summed probability of all paths that spell the wanted text.
"""

import numpy as np

from gpunet.backend.base import Array

BLANK = 0
IMPOSSIBLE = -1e9
"""Stands for log 0."""


def ctc(log_p: Array, labels: Array) -> tuple[Array, Array]:
    """Each sample's loss, and the share of its paths' probability on each class in each frame.

    `log_p` is (classes, frames, samples), and `labels` (length, samples), filled up with blanks.
    The shares are minus the loss's gradient by `log_p`. A text that no path can spell gets zeros.
    """
    lengths = (labels != BLANK).sum(0)
    states = np.full((2 * lengths.max() + 1, len(lengths)), BLANK)
    states[1::2] = labels[: lengths.max()]
    place, samples, last = np.arange(len(states))[:, None], np.arange(len(lengths)), 2 * lengths
    emitted = log_p.transpose(1, 0, 2)[:, states, samples].astype(float)
    emitted[:, place > last] = IMPOSSIBLE

    # The backward variables are the forward ones of the reversed line, so one loop finds both.
    both = _forward(
        np.dstack([emitted, emitted[::-1, ::-1]]),
        np.hstack([states, states[::-1]]),
        np.hstack([0 * last, len(states) - 1 - last]),
    )
    alpha, beta = np.dsplit(both, 2)
    through = alpha + beta[::-1, ::-1] - emitted
    total = np.logaddexp.reduce(through[0])
    possible = total > IMPOSSIBLE / 2
    shares = np.exp(through - np.where(possible, total, 0))
    of_class = states.T[:, None] == np.arange(len(log_p))[:, None]
    return np.where(possible, -total, 0), (of_class @ shares.T).transpose(1, 2, 0)


def _forward(emitted: Array, states: Array, first: Array) -> Array:
    """alpha[t, s]: the log probability of all paths that are in state s at frame t.

    A path starts in state `first` or the next. Then it stays, takes one step, or skips the blank
    between two different characters.
    """
    skip = np.where(states == np.roll(states, 2, 0), IMPOSSIBLE, 0)
    alpha = np.full((len(emitted) + 1, 2 + len(states), len(first)), IMPOSSIBLE)
    alpha[0, 2 + first, np.arange(len(first))] = 0
    for before, now, log_p in zip(alpha, alpha[1:], emitted, strict=False):
        now[2:] = np.logaddexp(np.logaddexp(before[2:], before[1:-1]), before[:-2] + skip) + log_p
    return alpha[1:, 2:]
