"""The recipe of the reader of numbers that ships with gpunet."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cache
from itertools import count, islice
from random import Random

import loky
import numpy as np

from gpunet.backend import processor
from gpunet.reader import training
from gpunet.reader.drawing import faces
from gpunet.reader.drawing.lines import draw_line, random_kinds
from gpunet.reader.drawing.sources import Sources
from gpunet.reader.examples import Example, packed
from gpunet.reader.model import LineReader

STEPS, RATE = 50_000, 2.7e-3
FONTS = "/usr/share/fonts"

_REPLAYS, _SPREAD = 4, 100_000
_BLOCK = 200
"""Lines that a worker draws from one seed."""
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
    """Train a reader from nothing, on drawn lines alone. Its weights are rounded to float16."""
    reader, random = LineReader(faces.DIGITS + faces.SIGNS, device=device, seed=seed), Random(seed)
    unseen = drawn_lines(Sources("validation", mnist, fonts), Random(0))
    with closing(_drawn_by_workers(os.fspath(mnist), os.fspath(fonts), seed)) as fresh:
        lines = training.replayed(fresh, _REPLAYS, _SPREAD, random)
        result = training.train(
            reader,
            lambda rows: packed(lines, rows, training.WIDTH, reader.alphabet, random),
            list(islice(unseen, _VALIDATION_LINES)),
            STEPS if steps is None else steps,
            RATE if lr is None else lr,
            progress,
        )
    reader.vector[...] = reader.vector.astype(np.float16)
    return reader, result


def drawn_lines(sources: Sources, random: Random) -> Iterator[Example]:
    shares: dict[Callable[[], faces.Face], int] = {
        lambda: sources.mnist(random, adorned=0.2): 36,
        lambda: faces.pen(random): 22,
        lambda: sources.font(random, "script"): 7,
        lambda: sources.font(random, "print"): 21,
        lambda: sources.font(random, "display"): 3,
        lambda: sources.lettered(faces.seven_segments(random), "print", random): 11,
    }
    while True:
        (make,) = random.choices(list(shares), list(shares.values()))
        face = make()
        yield draw_line(face, random_kinds(face, random), random)


def _drawn_by_workers(mnist: str, fonts: str, seed: int) -> Generator[Example, None, None]:
    """Normalised training lines, drawn while the steps run. The workers' number changes none."""
    workers = min(4, (processor.cores() + 1) // 2)
    executor = loky.ProcessPoolExecutor(workers)
    blocks = (executor.submit(_block, mnist, fonts, f"{seed} {number}") for number in count())
    try:
        waiting = deque(islice(blocks, 4 * workers))
        for block in blocks:
            waiting.append(block)
            yield from waiting.popleft().result()
    finally:
        executor.shutdown(kill_workers=True)


_sources = cache(Sources)


def _block(mnist: str, fonts: str, seed: str) -> list[Example]:
    lines = drawn_lines(_sources("train", mnist, fonts), Random(seed))
    return [line.normalised() for line in islice(lines, _BLOCK)]
