"""From the network's frames to characters, each with its box and its probability."""

import math
from dataclasses import dataclass

import numpy as np

from gpunet.backend.base import Array
from gpunet.reader.ctc import BLANK
from gpunet.reader.network import EDGES, UNKNOWN, decode_boxes

SURE = 0.75
"""The probability that a gap needs to be left empty, and a character to have a `text`."""

_FAINT = 0.01
"""Frames that are less likely to hold a character are plain blanks."""
_SAME_PLACE = 0.45
"""Frames whose boxes share this much of their columns speak of one character."""


@dataclass(frozen=True)
class Character:
    guess: str
    """The likeliest character. It is `UNKNOWN` only for one that is not in the alphabet."""
    confidence: float
    """The probability that there is a character here, and that it is the `guess`."""
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in the line's pixels."""

    @property
    def text(self) -> str:
        return self.guess if self.confidence >= SURE else UNKNOWN


@dataclass(frozen=True)
class Line:
    characters: tuple[Character, ...]
    confidence: float
    """The probability that all guesses are right, and that no character is missing."""

    @property
    def text(self) -> str:
        return "".join(character.text for character in self.characters)


def probabilities(outputs: Array) -> Array:
    """(classes, frames), from a line's outputs."""
    powers = np.exp(outputs[:-EDGES] - outputs[:-EDGES].max(0), dtype=float)
    return powers / powers.sum(0)


def decode(outputs: Array, names: list[str], size: tuple[int, int], scale: Array) -> Line:
    """`size` is the line's width and height, and `scale` its pixels for each of the network's."""
    p, boxes = probabilities(outputs), decode_boxes(outputs[-EDGES:])
    characters, confidence = [], math.prod(p[BLANK, p[BLANK] >= 1 - _FAINT].tolist())
    for frames in _places(p, boxes):
        blank = p[BLANK, frames]
        nothing = float(blank.prod())
        # The paths through these frames that hold one class, and no other.
        alone = (p[1:, frames] + blank).prod(1) - nothing
        if nothing < SURE:
            box = np.average(boxes[frames], 0, 1 - blank).reshape(2, 2) * scale
            (left, top), (right, bottom) = np.sort(box.clip(0, size), 0).tolist()
            guess = names[1 + alone.argmax()]
            characters.append(Character(guess, float(alone.max()), (left, top, right, bottom)))
        confidence *= nothing if nothing >= SURE else characters[-1].confidence
    return Line(tuple(characters), confidence)


def _places(p: Array, boxes: Array) -> list[list[int]]:
    """The frames of each possible character, from left to right. The surest frames choose first.

    As in CTC, neighbours of one class belong together. So do frames that see the same box: a 4 in
    one and a 9 in the next are one doubtful digit, not two.
    """
    best, spans = p[1:].argmax(0).tolist(), boxes[:, ::2].tolist()
    places: dict[int, list[int]] = {}
    leaders: dict[int, int] = {}
    for frame in np.argsort(p[BLANK], kind="stable")[: (p[BLANK] < 1 - _FAINT).sum()].tolist():
        claims = [(_SAME_PLACE, frame)]
        for other in leaders.keys() & range(frame - 2, frame + 3):
            repeats = abs(other - frame) == 1 and best[other] == best[frame]
            overlap = _overlap(spans[frame], spans[leaders[other]])
            claims.append((overlap + repeats * 2 * _SAME_PLACE, leaders[other]))
        leaders[frame] = max(claims)[1]
        places.setdefault(leaders[frame], []).append(frame)
    return [places[leader] for leader in sorted(places)]


def _overlap(a: list[float], b: list[float]) -> float:
    """Intersection over union."""
    return max(0, min(a[1], b[1]) - max(a[0], b[0])) / max(max(a[1], b[1]) - min(a[0], b[0]), 1)
