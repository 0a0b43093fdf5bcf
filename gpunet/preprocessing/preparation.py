"""Which preparation a model's picture files get, decided from its training pictures.

A preparation is a short text. "plain" only resizes. "strokes" finds the pen strokes and redraws
them as MNIST's are drawn, and "strokes (dark, size 0.85, pen 0.15)" as some other data set's are.
"""

import re
from dataclasses import dataclass

import numpy as np

from gpunet.backend.base import Array, to_host
from gpunet.core.scaling import Features, Pixels, Range, Scaling
from gpunet.core.state import ModelState
from gpunet.errors import DataError, ModelFileError, SettingError

Shape = tuple[int, int, int]

_SURVEYED = 128
_OWN_STYLE = re.compile(r"strokes \((light|dark), size (0\.[1-9]\d|1\.00), pen (0\.[0-4]\d)\)")


@dataclass(frozen=True)
class Style:
    """How the training pictures show a character. The defaults are MNIST's."""

    dark: bool = False
    """Dark ink on a light ground."""
    size: float = 20 / 28
    """The share of the picture that the character spans, in the direction it fills most."""
    pen: float = 0.12
    """The strokes' width, as a share of the character's longer side."""

    def __str__(self) -> str:
        ink = "dark" if self.dark else "light"
        own = f"strokes ({ink}, size {self.size:.2f}, pen {self.pen:.2f})"
        return "strokes" if self == MNIST else own

    def matches(self, sample: Array) -> bool:
        """Whether a (C, H, W) uint8 picture is in this style already, and needs no clean-up."""
        ink = sample.mean(0, dtype=np.float32)[None] / 255
        ink = 1 - ink if self.dark else ink
        return bool(_ground(ink)[0] < 0.25 and (self != MNIST or _framed_as_mnist(ink)[0]))


MNIST = Style()


def style_of(preparation: str | None) -> Style | None:
    """None for "plain"."""
    if preparation in (None, "plain", "strokes"):
        return MNIST if preparation == "strokes" else None
    if not (match := _OWN_STYLE.fullmatch(str(preparation))):
        raise ModelFileError(f"The model's preparation {preparation!r} is unknown. Train it again.")
    return Style(match[1] == "dark", float(match[2]), float(match[3]))


def decide(samples: Array, scaling: Scaling, wanted: str = "auto") -> str:
    """The preparation for a model trained on `samples`: (N, C, H, W), in the scaling's range.

    They are strokes if they are grey, lie on a black or white ground, and are thin.
    """
    if check(wanted) == "plain" or not isinstance(scaling, Pixels) or len(scaling.shape) != 3:
        return "plain"
    some = to_host(samples[:: -(-len(samples) // _SURVEYED)]).astype(np.float32)
    some = (some - scaling.low) / (scaling.high - scaling.low)
    ink = some.mean(1)
    dark = bool(ink.mean() > 0.5)
    ink = 1 - ink if dark else ink
    plain_ground = np.mean(_ground(ink) < 0.1) >= 0.98 and np.ptp(some, axis=1).mean() < 0.01
    ink = ink[ink.max((1, 2)) > 0.3]
    if not plain_ground or not len(ink):
        return "plain" if wanted == "auto" else str(Style(dark))
    if not dark and _framed_as_mnist(ink).mean() >= 0.98:
        return "strokes"
    spans = _spans(ink > 0.3)
    # The faintest level shows a textured object as solid. It also blurs a stroke by a pixel.
    thin = np.quantile((pen_width(ink > 0.1) - 1) / spans.max(0), 0.75) < 0.175
    if wanted == "auto" and not thin:
        return "plain"
    size = np.median((spans.T / ink.shape[1:]).max(1))
    sharp = np.sqrt(np.maximum(pen_width(ink) ** 2 - 0.6, 1))  # without the pixels' own blur
    pen = np.median(sharp / spans.max(0))
    return str(Style(dark, max(float(size), 0.1), min(float(pen), 0.4)))


def check(wanted: str) -> str:
    if wanted not in ("auto", "strokes", "plain"):
        raise SettingError(f"--prepare is auto, strokes or plain, not {wanted!r}.")
    return wanted


def overridden(preparation: str | None, wanted: str) -> str:
    """A model's own preparation, unless the other kind is wanted."""
    own = preparation or "plain"
    return own if check(wanted) == "auto" or own.startswith(wanted) else wanted


def pen_width(ink: Array) -> Array:
    """Twice the area over the outline's length, for (..., H, W) pictures with values in 0..1."""
    edged = np.zeros((*ink.shape[:-2], ink.shape[-2] + 2, ink.shape[-1] + 2), np.float32)
    edged[..., 1:-1, 1:-1] = ink
    down, across = np.diff(edged, axis=-2)[..., 1:], np.diff(edged, axis=-1)[..., 1:, :]
    outline = np.sqrt(down * down + across * across).sum((-2, -1))
    return 2 * edged.sum((-2, -1)) / np.maximum(outline, 1e-6)


def picture_shape(state: ModelState) -> Shape:
    match state.scaling and state.scaling.shape:
        case (channels, height, width):
            return channels, height, width
    raise DataError("The model was not trained on pictures. Give it a table of its features.")


def in_units(pictures: Array, scaling: Scaling | None) -> Array:
    """Pictures in 0..255, brought to the range that the training pictures had."""
    low, high = _range(scaling)
    if (low, high) == (0, 255):
        return pictures
    values = low + pictures.astype(np.float32) * ((high - low) / 255)
    return np.rint(values).astype(np.uint8) if (low, high) == (0, 16) else values


def _range(scaling: Scaling | None) -> Range:
    if isinstance(scaling, Features):
        return min(scaling.low), max(scaling.high)
    if isinstance(scaling, Pixels):
        return scaling.low, scaling.high
    raise DataError(
        "The model does not record which values are black and white, so it cannot take picture "
        'files. Give it arrays, or train it with scaling="pictures".'
    )


def _ground(ink: Array) -> Array:
    """The level that a quarter of each picture lies below."""
    rows = ink.reshape(len(ink), -1)
    return np.partition(rows, rows.shape[1] // 4)[:, rows.shape[1] // 4]


def _spans(marked: Array) -> Array:
    """(2, N): the height and the width of the box around each picture's components."""
    used = marked.any(2), marked.any(1)
    return np.array([each.shape[1] - each.argmax(1) - each[:, ::-1].argmax(1) for each in used])


def _framed_as_mnist(ink: Array) -> Array:
    """Whether each picture's ink fits 20 pixels of 28, with its centre of mass in the middle."""
    sides = np.array(ink.shape[1:])
    mass = np.maximum(ink.sum((1, 2)), 1e-6)
    centre = np.array([ink.sum(2) @ np.arange(sides[0]), ink.sum(1) @ np.arange(sides[1])]) / mass
    centred = (abs(centre.T / sides - 0.5) < 0.6 / 28).all(1)
    size = (_spans(ink > 0.1).T / sides).max(1)
    return centred & (size > 17.5 / 28) & (size < 21.5 / 28)
