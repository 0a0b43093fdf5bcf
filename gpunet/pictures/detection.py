"""Where a page's characters are: the line network reads wherever the ink suggests a line."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from gpunet.backend.base import Array
from gpunet.pictures import lines
from gpunet.pictures.lines import Strip
from gpunet.pictures.page import Page
from gpunet.reader import HEIGHT, UNKNOWN, LineReader


class Found(NamedTuple):
    """A character on a page."""

    guess: str
    """The likeliest class, however doubtful. "?" stands for any that the model lacks."""
    confidence: float
    box: Array
    contrast: float = 1.0
    """The share of its brightest pixel's light that its darkest one lacks."""

    @property
    def height(self) -> float:
        return float(self.box[3] - self.box[1])

    @property
    def weight(self) -> float:
        """How plainly it is what the picture is about."""
        return self.confidence * self.contrast * self.height / (1 + 9 * (self.guess == UNKNOWN))


def boxes_of(characters: Sequence[Found]) -> Array:
    return np.array([character.box for character in characters]).reshape(-1, 4)


def tall(line: Sequence[Found]) -> list[Found]:
    """Without points and dashes, which say little of where a line runs."""
    least = 0.55 * max((each.height for each in line), default=0)
    return [each for each in line if each.height > least and each.guess not in ".,-"]


def detect(page: Page, reader: LineReader) -> list[Found]:
    """Characters that do not overlap. Each counts for its ink, times the confidence in it.

    So a displayed 8 outweighs the 1s that its segments look like, and the digits of a page
    outweigh whatever the whole page looks like.
    """
    whole = np.array([[0.0, 0.0, *page.grey.size]])
    strips = [Strip(whole, 0, HEIGHT)] * (page.grey.height >= 8)
    for boxes in page.proposals():
        strips += [Strip(boxes[line], 0.7) for line in lines.group(boxes, reach=2)]
    seen = [each for line in read_strips(page, reader, strips) for each in tall(line)]
    boxes, known = boxes_of(seen), np.array([each.guess != UNKNOWN for each in seen], bool)
    weights, kept = [each.confidence**2 * page.ink(each.box) for each in seen], set[int]()
    overlaps = lines.overlaps(boxes)
    for i in np.lexsort((lines.sizes(boxes).prod(1), ~known)).tolist():
        rivals = kept.intersection(overlaps[i])
        if weights[i] > sum(weights[j] * _standing(seen[j], seen[i]) for j in rivals):
            kept -= rivals
            kept.add(i)
    return [seen[i] for i in sorted(kept)]


def _standing(held: Found, new: Found) -> float:
    """How much a character's ink counts for, against one that would take its place."""
    return math.inf if new.guess == UNKNOWN != held.guess else 1


def read_strips(page: Page, reader: LineReader, strips: Sequence[Strip]) -> list[list[Found]]:
    cuts, found = [_without_shadow(strip.cut(page.grey)) for strip in strips], []
    for strip, cut, line in zip(strips, cuts, reader.read(cuts), strict=True):
        boxes = np.array([each.box for each in line.characters]).reshape(-1, 4)
        places = zip(line.characters, strip.boxes_on_page(boxes), strict=True)
        found.append(
            [Found(c.guess, c.confidence, box, _contrast(cut, c.box)) for c, box in places]
        )
    return found


def _without_shadow(grey: Array) -> Array:
    """Hairlines are so faint at a line's size that a shadow's edge hides them. Any other strokes
    are read better as they are."""
    grey, closing, opening = grey.clip(1), ndimage.grey_closing, ndimage.grey_opening
    ground = (opening(closing(grey, 9), 9) + closing(opening(grey, 9), 9)) / 2
    ink = abs(grey - ground)[4:-4]
    contrast, shadow = np.quantile(ink, 0.99), np.ptp(np.quantile(ground[6:-6], (0.1, 0.9)))
    if shadow > 0.7 * contrast and (ink > contrast / 2).mean() < 0.06:
        return (grey / ground * np.median(ground)).clip(0, 255)
    return grey


def _contrast(grey: Array, box: Sequence[float]) -> float:
    left, top, right, bottom = map(round, box)
    own = grey[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2]
    return float(np.ptp(own) / max(own.max(), 40))
