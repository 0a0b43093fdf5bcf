"""The line network, and what its outputs mean.

It has convolutions only, so the same weights suit any width. For each *frame* of `STRIDE` columns
it gives a score for the blank, for "another character" and for each character of its alphabet,
and then the four edges of the box of the character that stands there.
"""

import numpy as np

from gpunet.backend.base import Array
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.layers import Conv, MaxPool

HEIGHT = 32
TEXT_HEIGHT = 21
"""How high a digit should be, in the middle of a line of `HEIGHT` pixels."""
STRIDE = 4
REACH = 40
"""No frame sees more than this many columns beyond its own, to either side."""

UNKNOWN = "?"
OTHER = 1
"""The class that is printed as `UNKNOWN`. It comes after the blank, and before the alphabet."""
EDGES = 4
_BOX_UNIT = 8


def line_network(alphabet: str, width: int) -> Network:
    """(1, HEIGHT, width) -> (classes + EDGES, 1, width / STRIDE)"""
    return Network(
        (1, HEIGHT, width),
        [
            Conv(16, 6, stride=2, padding=2, activation="relu", name="C1"),
            Conv(32, 3, padding=1, activation="relu", name="C2"),
            MaxPool(2),
            Conv(48, 3, padding=1, activation="relu", name="C3"),
            Conv(64, 3, padding=1, activation="relu", name="C4"),
            MaxPool((2, 1)),
            Conv(96, 3, padding=1, activation="relu", name="C5"),
            MaxPool((2, 1)),
            Conv(160, (2, 3), padding=(0, 1), activation="relu", name="C6"),
            Conv(144, (1, 3), padding=(0, 1), activation="relu", name="C7"),
            Conv(144, (1, 5), padding=(0, 2), activation="relu", name="C8"),
            Conv(144, (1, 5), padding=(0, 2), activation="relu", name="C9"),
            Conv(len(class_names(alphabet)) + EDGES, 1, gain=0.1, name="output"),
        ],
    )


def class_names(alphabet: str) -> list[str]:
    return ["", UNKNOWN, *alphabet]


def labels_of(text: str, alphabet: str) -> Array:
    return np.array([OTHER + 1 + alphabet.find(character) for character in text], int)


def unscaled(network: Network) -> InputTransform:
    return InputTransform((1, HEIGHT, network.input_shape[2]))


def encode_boxes(boxes: Array) -> Array:
    """Each frame's (left, top, right, bottom) in pixels, as the outputs that stand for them."""
    return (boxes - _usual_boxes(len(boxes))).T / _BOX_UNIT


def decode_boxes(outputs: Array) -> Array:
    return outputs.T * _BOX_UNIT + _usual_boxes(outputs.shape[1])


def frame_centres(frames: int) -> Array:
    return STRIDE * (np.arange(frames) + 0.5)


def _usual_boxes(frames: int) -> Array:
    first = TEXT_HEIGHT * np.array([-0.3, -0.5, 0.3, 0.5]) + np.array([0, 0.5, 0, 0.5]) * HEIGHT
    return np.outer(frame_centres(frames), [1, 0, 1, 0]) + first
