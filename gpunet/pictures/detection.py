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
from gpunet.reader import HEIGHT, TEXT_HEIGHT, UNKNOWN, LineReader

FAINT = 0.3  # of the main writing's contrast: what shows through from the back has less
_GRAIN = 12  # grey levels


class Found(NamedTuple):
    """A character on a page."""

    guess: str
    """The likeliest class, however doubtful. "?" stands for any that the model lacks."""
    confidence: float
    box: Array
    contrast: float = 1.0
    """In grey levels."""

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
    cuts = [_lit(strip.cut(page.grey)) for strip in strips]  # its ink may be light after all
    for boxes in page.proposals():
        strips += [Strip(boxes[line], 0.7) for line in lines.group(boxes, reach=2)]
    cuts += [even(strip.cut(page.grey), light=False) for strip in strips[len(cuts) :]]
    seen = [each for line in read_strips(reader, strips, cuts) for each in tall(line)]
    if not (seen := without_borders(page, seen)):
        return []
    main = max(seen, key=lambda each: each.weight)
    seen = [each for each in seen if _stands_out(each, main)]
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
    """How much more than its ink a character counts for, against one that would take its place."""
    if held.guess == UNKNOWN:
        return 1
    if new.guess == UNKNOWN:
        return math.inf
    # Too small and too clear to be a piece of the other, which is rather a table's frame.
    return (
        10 if held.height < 0.3 * new.height and held.confidence > 0.95 and held.guess != "1" else 1
    )


def _stands_out(character: Found, main: Found) -> bool:
    """Whether it is more than a guess at grain, or at what shows through from the back."""
    if character.contrast * max(character.confidence, 0.3) < _GRAIN:
        return False
    if character.contrast < FAINT * main.contrast:
        return character.confidence > 0.9
    return character.confidence > 0.5 or character.height > 0.5 * main.height


def read_strips(
    reader: LineReader, strips: Sequence[Strip], cuts: Sequence[Array]
) -> list[list[Found]]:
    found = []
    for strip, cut, line in zip(strips, cuts, reader.read(cuts), strict=True):
        boxes = np.array([each.box for each in line.characters]).reshape(-1, 4)
        places = zip(line.characters, strip.boxes_on_page(boxes), strict=True)
        found.append(
            [Found(c.guess, c.confidence, box, _contrast(cut, c.box)) for c, box in places]
        )
    return found


def _contrast(grey: Array, box: Sequence[float]) -> float:
    left, top, right, bottom = map(round, box)
    return float(np.ptp(grey[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2]))


def even(grey: Array, light: bool) -> Array:
    """Dark ink on paper that is evenly lit, without shadows or a display's reflections."""
    grey = 255 - grey if light else grey
    return 220 * grey / ndimage.grey_closing(grey.clip(1), TEXT_HEIGHT // 2 + 1)


def _lit(grey: Array) -> Array:
    """As if in good light: a display's dark ground becomes as bright as paper."""
    return (grey * (220 / max(np.quantile(grey, 0.9), 40))).clip(0, 255)


def without_borders(page: Page, line: Sequence[Found]) -> list[Found]:
    """A cell's edge is no 1 and its corner no 7, unless it is as high as the characters near it."""
    border = [each.guess != "0" and page.is_border(each.box) for each in line]
    others = [each.height for each, b in zip(line, border, strict=True) if not b]
    highest = max(others, default=0) * (1.6 if others[1:] else 1.2)
    return [each for each, b in zip(line, border, strict=True) if not b or each.height < highest]
