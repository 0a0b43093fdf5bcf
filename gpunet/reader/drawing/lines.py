"""Whole drawn lines, each of a random choice of kinds."""

import math
from collections.abc import Set
from random import Random

import numpy as np

from gpunet.reader.drawing import camera, clutter, layout
from gpunet.reader.drawing.faces import Face
from gpunet.reader.drawing.layout import ROWS, ZOOM
from gpunet.reader.examples import Example

WIDEST = 224

KINDS = {
    # the text
    "empty": 0.09, "lone": 0.22, "words": 0.12, "rolling": 0.03,
    # how it is written
    "touching": 0.25, "leaning": 0.2, "bold": 0.12, "worn": 0.25,
    # what stands around it
    "rules": 0.25, "boxes": 0.12, "comb": 0.06, "squared": 0.07, "edges": 0.25,
    "neighbours": 0.2, "dirt": 0.2,
    # how it is seen
    "faint": 0.2, "shadow": 0.25, "blur": 0.35, "jpeg": 0.1, "inverted": 0.15, "glare": 0.04,
}  # fmt: skip
"""Each one's chance in a training line."""


_BY_STYLE: dict[str, dict[str, float]] = {
    "script": {},
    "print": {"lone": 0.35, "words": 0.22, "leaning": 0.08, "touching": 0.15},
    "display": {
        "lone": 0.1, "leaning": 0.4, "boxes": 0.02, "comb": 0, "squared": 0, "rules": 0.05,
        "edges": 0.45, "shadow": 0.4, "glare": 0.4, "inverted": 0.3,
    },
}  # fmt: skip


def random_kinds(face: Face, random: Random) -> set[str]:
    chances = KINDS | _BY_STYLE[face.style]
    kinds = {kind for kind, chance in chances.items() if random.random() < chance}
    if kinds & {"empty", "lone"} and random.random() < 0.4:
        kinds |= {"edges", "blur"} if face.style == "print" else {"edges"}
    return kinds


def draw_line(face: Face, kinds: Set[str], random: Random) -> Example:
    text = layout.made_up_text(face, kinds, random)
    row = layout.set_row(text, face, kinds, WIDEST, random)
    margin = random.uniform(0, row.height * (0.8 if "edges" in kinds else 0.4))
    width = ZOOM * min(WIDEST, max(4, math.ceil((row.end + margin) / ZOOM)))
    row.ink = row.ink.crop((0, 0, width, ROWS))
    if "neighbours" in kinds:
        clutter.add_neighbours(row, face, width, random)
    if "empty" in kinds and random.random() < 0.5:
        clutter.add_unreadable(row, face, width, "edges" in kinds, random)
    grey = camera.photograph(row.ink, clutter.marks(row, kinds, width, random), kinds, random)
    return Example(grey, row.text, np.reshape(row.boxes, (-1, 4)) / ZOOM)
