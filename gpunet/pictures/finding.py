"""Read the lines of a page with the line network.

The characters that it has detected tell where the lines run and how high they are. Each line is
cut out level and read at a few widths, and the readings vote.
"""

from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np

from gpunet.pictures import lines
from gpunet.pictures.detection import Found, boxes_of, detect, read_strips, tall
from gpunet.pictures.lines import Strip
from gpunet.pictures.page import Page
from gpunet.reader import SURE, UNKNOWN, LineReader

_VIEWS = ((22, 1.2), (21, 1.0), (22, 1.4))  # (text height, stretch)
_REREAD = 120  # characters of a page that are read in all views: its most doubtful lines first
_MARGIN = 3  # heights beyond a line's ends: a minus may stand that far off
_FAINT = 0.3  # of the main line's contrast: what shows through from the back has less
_WIDEST = 0.7  # a usual character, in its own heights


@cache
def shipped_reader() -> LineReader:
    return LineReader.load()


def find(page: Page, reader: LineReader) -> list[list[Found]]:
    """Lines from top to bottom, each from left to right."""
    seen = detect(page, reader)
    groups = [[seen[i] for i in line] for line in lines.group(boxes_of(seen))]
    doubt = np.argsort([min(each.confidence for each in line) for line in groups])
    reread = doubt[np.cumsum([0, *(len(groups[i]) for i in doubt)])[:-1] < _REREAD].tolist()
    jobs = [(i, _VIEWS[0]) for i in range(len(groups))] + list(product(reread, _VIEWS[1:]))
    strips = [_strip(groups[i], *view) for i, view in jobs]
    readings: list[list[list[Found]]] = [[] for _ in groups]
    for (i, _), line in zip(jobs, read_strips(page, reader, strips), strict=True):
        readings[i].append(_without_borders(page, line))
    found = list(map(_voted, readings))
    return _writing(page, _each_once(found))


def _strip(line: Sequence[Found], text_height: float, stretch: float) -> Strip:
    """Wide writing is squeezed."""
    widths, heights = lines.sizes(boxes_of([c for c in line if c.guess != "1"] or line)).T
    squeeze = np.clip(_WIDEST * heights.sum() / max(widths.sum(), 1), 0.5, 1)
    return Strip(boxes_of(line), _MARGIN, text_height, stretch * squeeze)


def _without_borders(page: Page, line: Sequence[Found]) -> list[Found]:
    """A cell's edge is no 1 and its corner no 7, unless it is as high as the characters near it."""
    border = [each.guess != "0" and page.is_border(each.box) for each in line]
    others = [each.height for each, b in zip(line, border, strict=True) if not b]
    highest = max(others, default=0) * (1.6 if others[1:] else 1.2)
    return [each for each, b in zip(line, border, strict=True) if not b or each.height < highest]


def _voted(readings: Sequence[list[Found]]) -> list[Found]:
    """One line from several readings of it. A character has the mean of their confidences."""
    places = [[each] for each in readings[0]]
    slack = 0.3 * max((each.height for line in readings for each in line), default=0) + 1
    for line in readings[1:]:
        free = {i: votes[0] for i, votes in enumerate(places)}
        for each in sorted(line, key=lambda each: -each.confidence):
            fit, i = max(
                ((_same(each, other, slack), i) for i, other in free.items()), default=(0, 0)
            )
            if fit > 0.5:
                places[i].append(each)
                del free[i]
            else:
                places.append([each])
    voted = []
    for votes in places:
        means = [sum(v.confidence for v in votes if v.guess == each.guess) for each in votes]
        confidence = max(means) / len(readings)
        if len(votes) > len(readings) / 2 or confidence > 1 - SURE:
            voted.append(votes[np.argmax(means)]._replace(confidence=confidence))
    return sorted(voted, key=lambda each: each.box[0] + each.box[2])


def _same(a: Found, b: Found, slack: float) -> float:
    """The share of their columns that two characters have in common. A point needs the slack."""
    (a0, _, a1, _), (b0, _, b1, _) = a.box.tolist(), b.box.tolist()
    return float((min(a1, b1) - max(a0, b0) + slack) / (max(a1, b1) - min(a0, b0) + slack))


def _each_once(found: Sequence[list[Found]]) -> list[list[Found]]:
    """Where two strips show the same place, it belongs to the line that has more to show."""
    weights = [sum(each.weight for each in line) for line in found]
    homes = [i for i, line in enumerate(found) for _ in line]
    overlaps = lines.overlaps(boxes_of([each for line in found for each in line]))
    own = (
        all(weights[homes[j]] <= weights[i] for j in others)
        for i, others in zip(homes, overlaps, strict=True)
    )
    return [[each for each in line if next(own)] for line in found]


def _writing(page: Page, found: Sequence[list[Found]]) -> list[list[Found]]:
    """The lines that are like the main one, and any others that are read surely."""
    if not (found := [line for line in found if tall(line)]):
        return []
    main = tall(max(found, key=lambda line: sum(each.weight for each in line)))

    def height(line: list[Found]) -> float:
        return float(np.median([each.height for each in line]))

    def is_writing(line: list[Found]) -> bool:
        sure = sum(each.confidence > 0.9 and each.guess != UNKNOWN for each in line)
        if max(each.contrast for each in line) < _FAINT * max(each.contrast for each in main):
            return sure >= max(2, 0.75 * len(line))
        alike = 0.5 < height(line) / height(main) < 2
        clear = sure >= max(1, sum(each.guess != UNKNOWN for each in line) / 2)
        tiny = height(line) < min(14, page.grey.height / 4)
        return sure >= 2 or (alike and clear if tiny else alike or clear)

    return [line for line in found if is_writing(tall(line))]
