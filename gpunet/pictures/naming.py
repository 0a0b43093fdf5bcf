"""A classifier names the digits that the line network has found."""

import string
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from gpunet.backend.base import Array
from gpunet.data.idx import read_array
from gpunet.data.loading import SAMPLE
from gpunet.data.named import FILES
from gpunet.ensemble import Ensemble
from gpunet.errors import SettingError
from gpunet.model import Model
from gpunet.pictures import lines
from gpunet.pictures.detection import Found
from gpunet.pictures.page import Page
from gpunet.pictures.predicting import first
from gpunet.preprocessing import drawing
from gpunet.preprocessing.preparation import Style, in_units, picture_shape, style_of

_ROWS = 48  # a digit's ink is taken at this height
_VIEWS = ((0.7, 0.0), (1.0, 0.25), (0.3, 0.0), (1.4, 0.0), (0.7, 0.25))  # (width, slant)


class Named(NamedTuple):
    position: int
    """Among the model's classes."""
    confidence: float
    sample: Array


class Classifier:
    """A model of pen strokes, at work on ink."""

    def __init__(self, model: Model | Ensemble, style: Style | None = None) -> None:
        self.model, self._state = model, first(model).state
        style = style or style_of(self._state.preparation)
        if style is None or model.classes is None:
            raise SettingError(
                "Reading needs a classifier of pen strokes, and this model is not one. "
                "Use predict, or train with --prepare strokes."
            )
        self._shape, self._style = picture_shape(self._state), style
        self.names = [str(name) for name in model.classes]

    def draw(self, ink: Array) -> Array:
        return drawing.draw(ink, self._shape, self._style)

    def judge(self, samples: Sequence[Array]) -> Array:
        """(2, samples, classes): the probabilities, and the confidence in each class."""
        inputs = in_units(np.stack(samples), self._state.scaling)
        return np.concatenate(list(self.model.judge(inputs, None)), axis=1)

    @cached_property
    def knows_digits(self) -> bool:
        """Whether its classes are the digits that the line network knows.

        Names alone do not tell: "7" may be the seven of another script, or the seventh
        letter. So it is tried on a few of MNIST's.
        """
        if not set(self.names) <= set(string.digits):
            return False
        digits, labels = (read_array(SAMPLE / name) for name in FILES[2:])
        chosen = np.flatnonzero(np.isin(labels.astype(str), self.names))[:20]
        samples = [self.draw(_trimmed(digit / np.float32(255))) for digit in digits[chosen]]
        answers = np.array(self.names)[self.judge(samples)[0].argmax(1)]
        return bool(np.mean(answers == labels[chosen].astype(str)) >= 0.75)

    def name(
        self, page: Page, found: Sequence[Found], samples: Sequence[Array] | None = None
    ) -> list[Named]:
        """The model's class for each character, from `samples` or from the ink in its box.

        Where it doubts, or differs from the line network, it is shown the ink thinner, narrower,
        wider and aslant. If they still differ, or the line network doubts, its confidence is below
        a half.
        """
        if not found:
            return []
        named = self._named(found, samples or [self.draw(_ink(page, each)) for each in found])
        for i, each in enumerate(found):
            if each.guess in self.names and named[i].confidence < min(3 * each.confidence, 0.9):
                ink = _ink(page, each)
                inks = ink, _trimmed(ink**3), *(_warped(ink, *view) for view in _VIEWS)
                views = self._named([each] * len(inks), list(map(self.draw, inks)))
                options = [named[i], *(v for v in views if self.names[v.position] == each.guess)]
                named[i] = max(options, key=lambda option: option.confidence)
        return named

    def _named(self, found: Sequence[Found], samples: Sequence[Array]) -> list[Named]:
        named = []
        for each, sample, p, confidence in zip(found, samples, *self.judge(samples), strict=True):
            best = int(p.argmax())
            agreed = self.names[best] == each.guess
            trust = min(3 * each.confidence, 1) if agreed else (1 - each.confidence) / 2
            named.append(Named(best, float(confidence[best] * trust), sample))
        return named


def _ink(page: Page, character: Found) -> Array:
    """From 0 to 1: the strokes in a character's box. Those that run on are cut off at its edge."""
    height = max(float(lines.sizes(character.box)[1]), 1)
    low = np.clip(character.box[:2] - 0.2 * height, 0, np.subtract(page.grey.size, 1))
    high = np.clip(character.box[2:] + 0.2 * height, low + 1, page.grey.size)
    size = np.ceil((high - low) * _ROWS / height).astype(int).tolist()
    grey = np.asarray(
        page.grey.resize(size, Image.Resampling.BICUBIC, (*low, *high), 2), np.float32
    )
    left, top, right, bottom = (character.box - np.tile(low, 2)) * _ROWS / height
    y, x = np.ogrid[: size[1], : size[0]]
    inside = (y >= top - 2) & (y < bottom + 2) & (x >= left - 2) & (x < right + 2)
    if inside.any() and not inside.all() and grey[inside].mean() > np.median(grey[~inside]):
        grey = -grey  # light ink: the line network reads either
    darkness = ndimage.grey_closing(grey, _ROWS // 2 + 1) - grey
    ink = (darkness / max(float(np.quantile(darkness * inside, 0.98)), 1)).clip(0, 1)
    labels, count = ndimage.label(ink > 0.45, np.ones((3, 3)))
    whole, held = (
        np.bincount(part.ravel(), minlength=count + 1) for part in (labels, labels[inside])
    )
    own = (held > 0.85 * whole)[labels] | (inside & (held > 0.3 * whole)[labels])
    own &= (labels > 0) & (held > 0.05 * held[1:].max(initial=0))[labels]
    return _trimmed(ink * own)


def _trimmed(ink: Array) -> Array:
    boxes = ndimage.find_objects((ink > 0.2).astype(np.uint8))
    return ink[boxes[0]] if boxes else np.zeros((1, 1), np.float32)


def _warped(ink: Array, width: float, slant: float) -> Array:
    rows, columns = ink.shape
    size = round(width * (columns + slant * rows)) + 1, rows
    terms = 1 / width, slant, -slant * rows, 0, 1, 0
    warped = Image.fromarray(ink).transform(
        size, Image.Transform.AFFINE, terms, Image.Resampling.BILINEAR
    )
    return _trimmed(np.asarray(warped))
