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
    "empty": 0.09, "lone": 0.22, "words": 0.12, "rolling": 0.03, "small": 0.02, "one sign": 0.4,
    "wrapped": 0.03,
    # how it is written
    "touching": 0.25, "leaning": 0.2, "bold": 0.12, "worn": 0.25, "fading": 0.1, "wide": 0.06,
    "wobbly": 0.05, "joined": 0, "dotted": 0, "glowing": 0, "embossed": 0,
    # what stands around it
    "rules": 0.25, "boxes": 0.12, "comb": 0.06, "squared": 0.07, "edges": 0.25,
    "neighbours": 0.2, "dirt": 0.2, "struck": 0.06, "patterned": 0.08, "panel": 0.03,
    # how it is seen
    "faint": 0.2, "shadow": 0.25, "blur": 0.35, "jpeg": 0.1, "inverted": 0.12, "glare": 0.04,
    "dim": 0.03, "unfocused": 0.02, "cropped": 0.2,
}  # fmt: skip
"""Each one's chance in a training line."""


_BY_STYLE: dict[str, dict[str, float]] = {
    "script": {"joined": 0.15, "wobbly": 0.5},
    "print": {
        "lone": 0.3, "words": 0.22, "wrapped": 0.1, "small": 0.08, "leaning": 0.08,
        "touching": 0.15, "dotted": 0.1, "embossed": 0.08, "panel": 0.25, "inverted": 0.25,
        "unfocused": 0.1,
    },
    "display": {
        "lone": 0.1, "leaning": 0.4, "boxes": 0.08, "comb": 0, "squared": 0, "rules": 0.05,
        "edges": 0.2, "shadow": 0.4, "glare": 0.3, "inverted": 0.3, "small": 0.25, "words": 0.2,
        "wide": 0.25, "glowing": 0.2, "fading": 0.25, "struck": 0, "patterned": 0.02,
        "panel": 0.5, "dim": 0.2, "one sign": 0.7, "faint": 0.3,
    },
}  # fmt: skip

_HARMS = {
    "worn": 1, "fading": 1, "jpeg": 1, "patterned": 1, "blur": 2, "faint": 2, "glare": 2,
    "glowing": 2, "dotted": 3, "embossed": 3, "dim": 3, "unfocused": 3,
}  # fmt: skip
_MOST_HARM = 4


def random_kinds(face: Face, random: Random) -> set[str]:
    chances = KINDS | _BY_STYLE[face.style]
    kinds = {kind for kind, chance in chances.items() if random.random() < chance}
    if kinds & {"empty", "lone"} and random.random() < 0.4:
        kinds.add("edges")
        if face.style == "print":  # a cell of a puzzle, on newsprint
            kinds.update(random.choice((["blur"], ["unfocused"], ["unfocused", "bold"])))
    # A line that nobody can read would teach the network to invent characters.
    burden = 0
    for kind in random.sample(harms := sorted(kinds & _HARMS.keys()), len(harms)):
        if burden + _HARMS[kind] > _MOST_HARM:
            kinds.remove(kind)
        else:
            burden += _HARMS[kind]
    return kinds


def draw_line(face: Face, kinds: Set[str], random: Random) -> Example:
    text = layout.made_up_text(face, kinds, random)
    row = layout.set_row(text, face, kinds, WIDEST, random)
    margin = random.uniform(0, row.height * (0.8 if "edges" in kinds else 0.4))
    margin += layout.surrounding(row, kinds, random)
    width = ZOOM * min(WIDEST, max(4, math.ceil((row.end + margin) / ZOOM)))
    row.ink = row.ink.crop((0, 0, width, ROWS))
    if "joined" in kinds:
        clutter.add_joins(row, random)
    if "neighbours" in kinds:
        clutter.add_neighbours(row, face, width, random)
    if "empty" in kinds and random.random() < 0.5:
        clutter.add_unreadable(row, face, width, "edges" in kinds, random)
    grey = camera.photograph(row, clutter.marks(row, kinds, width, random), kinds, random)
    return Example(grey, row.text, np.reshape(row.boxes, (-1, 4)) / ZOOM)
