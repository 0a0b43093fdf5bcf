"""The recipe of the reader of numbers that ships with gpunet."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from random import Random

from gpunet.reader import training
from gpunet.reader.drawing import faces
from gpunet.reader.drawing.lines import draw_line, random_kinds
from gpunet.reader.drawing.sources import Sources
from gpunet.reader.examples import Example, packed
from gpunet.reader.model import LineReader

STEPS, RATE = 60_000, 2e-3
FONTS = "/usr/share/fonts"

_REPLAYS, _SPREAD = 5, 60_000
_VALIDATION_LINES = 2000


def build(
    mnist: str | os.PathLike[str] = "mnist",
    fonts: str | os.PathLike[str] = FONTS,
    *,
    steps: int | None = None,
    lr: float | None = None,
    device: str = "auto",
    seed: int = 0,
    progress: training.Report | None = None,
) -> tuple[LineReader, training.Validation]:
    """Train a reader from nothing, on drawn lines alone."""
    reader, random = LineReader(faces.DIGITS + faces.SIGNS, device=device, seed=seed), Random(seed)
    unseen = drawn_lines(Sources("validation", mnist, fonts), Random(0))
    lines = drawn_lines(Sources("train", mnist, fonts), random)
    lines = training.replayed(map(Example.normalised, lines), _REPLAYS, _SPREAD, random)
    return reader, training.train(
        reader,
        lambda count: packed(lines, count, training.WIDTH, reader.alphabet, random),
        list(islice(unseen, _VALIDATION_LINES)),
        STEPS if steps is None else steps,
        RATE if lr is None else lr,
        progress,
    )


def drawn_lines(sources: Sources, random: Random) -> Iterator[Example]:
    shares: dict[Callable[[], faces.Face], int] = {
        lambda: sources.mnist(random, adorned=0.2): 38,
        lambda: faces.pen(random): 25,
        lambda: sources.font(random, "script"): 6,
        lambda: sources.font(random, "print"): 20,
        lambda: sources.font(random, "display"): 3,
        lambda: faces.seven_segments(random): 8,
    }
    while True:
        (make,) = random.choices(list(shares), list(shares.values()))
        face = make()
        yield draw_line(face, random_kinds(face, random), random)
