"""The line network's training loop, and the calibration of its probabilities."""

import math
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.tensor import Tensor
from gpunet.engines.base import Job, Steps
from gpunet.engines.choice import Engines
from gpunet.errors import DivergenceError
from gpunet.layers.settings import number
from gpunet.optimizers import Optimizer
from gpunet.reader.ctc import ctc
from gpunet.reader.decoding import probabilities
from gpunet.reader.drawing.lines import WIDEST
from gpunet.reader.examples import Example
from gpunet.reader.loss import LineLoss
from gpunet.reader.muon import Muon
from gpunet.reader.network import EDGES, class_names, labels_of, line_network, unscaled
from gpunet.reader.normalisation import normalise

if TYPE_CHECKING:
    from gpunet.reader.model import LineReader

BATCH = 32
WIDTH = WIDEST
"""Of a training row. Where a line is wider, a step has fewer rows."""

Rows = Callable[[int], tuple[Array, Array]]
"""Gives so many new rows of inputs, and their targets."""
Report = Callable[[int, int, float], None]
"""Is told the steps that are done, their total, and a row's mean loss in the last one."""

T = TypeVar("T")

_CHUNK = 8
"""Steps whose rows are packed at once."""
_WARM_UP = 0.05
"""The share of the steps in which the rate rises. Then it falls to zero, in a straight line."""
_LEAST_UNSEEN = 20
_TEMPERATURES = np.geomspace(1, 3, 23)


class Validation(NamedTuple):
    """How many lines were kept out of training, and how many were read exactly right."""

    lines: int
    right_before: int
    right: int
    temperature: float | None
    """None if they are too few to calibrate on."""


class _KeepGradient(Optimizer):
    """Leaves a step's gradient in its slot, for Muon, which needs each layer as a matrix."""

    name = "gradient"
    slots = 1

    def update(self, w: Tensor, g: Tensor, state: Sequence[Tensor], c: Tensor) -> list[Tensor]:
        return [w, g]


def train(
    reader: "LineReader",
    rows: Rows,
    unseen: Sequence[Example],
    steps: int,
    lr: float,
    progress: Report | None,
    width: int = WIDTH,
) -> Validation:
    """Take steps of Muon, and calibrate on the `unseen` lines. The reader changes at the end."""
    steps, lr = number("steps", steps, 1, 10**8, whole=True), number("lr", lr, 1e-9, 1)
    network, batch = line_network(reader.alphabet, width), max(2, BATCH * WIDTH // width)
    rule = LineLoss(len(class_names(reader.alphabet)))
    job = Job(unscaled(network), rule, _KeepGradient(), batch)
    engine, before = Engines(network, *reader.place).for_job(job), _right(reader, unseen)
    muon, state = Muon(network), np.stack([reader.vector, 0 * reader.vector])
    with engine.backend.active():
        trainer = engine.trainer(job)
        for step in range(steps):
            if not (first := step % _CHUNK * batch):
                count = batch * min(_CHUNK, steps - step)
                trainer.set_data(*(array.reshape(count, -1) for array in rows(count)))
            trainer.set_state(0, state)
            samples = np.arange(first, first + batch, dtype=np.int32)
            (loss,) = trainer.run([Steps(samples, np.zeros((1, 1), np.float32))])
            if not math.isfinite(loss):
                raise DivergenceError(f"Training diverged at the rate {lr:g}. Use a lower one.")
            rate = lr * min((step + 1) / _WARM_UP, (steps - step) / (1 - _WARM_UP)) / steps
            muon.step(state[0], trainer.state(0)[1], min(rate, lr))
            if progress:
                progress(step + 1, steps, loss / batch)
    reader.vector = state[0]
    temperature = calibrate(reader, unseen) if len(unseen) >= _LEAST_UNSEEN else None
    return Validation(len(unseen), before, _right(reader, unseen), temperature)


def calibrate(reader: "LineReader", unseen: Sequence[Example]) -> float:
    """Temperature scaling: divide the scores by what makes these lines' texts likeliest.

    That is at least 1: a few lines that are all read well must not make the network bolder.
    """
    losses = np.zeros(len(_TEMPERATURES))
    outputs = reader.outputs([normalise(line.grey) for line in unseen])
    for y, line in zip(outputs, unseen, strict=True):
        p = probabilities(y[..., None] / _TEMPERATURES)
        labels = np.tile(labels_of(line.text, reader.alphabet)[:, None], len(_TEMPERATURES))
        losses += ctc(np.log(p + 1e-300), labels)[0]
    temperature = float(_TEMPERATURES[losses.argmin()])
    for name in ("output.weight", "output.bias"):
        reader.network.views(reader.vector)[name][:-EDGES] /= temperature
    return temperature


def _right(reader: "LineReader", lines: Sequence[Example]) -> int:
    answers = reader.read(line.grey for line in lines)
    return sum(
        np.array_equal(*(labels_of(each.text, reader.alphabet) for each in pair))
        for pair in zip(answers, lines, strict=True)
    )


def replayed(items: Iterator[T], times: int, spread: int, random: Random) -> Iterator[T]:
    """Each item so many times, shuffled among `spread` others: drawing costs as much as a step."""
    waiting: list[T] = []
    for item in items:
        waiting += [item] * times
        for _ in range(times if len(waiting) > spread else times - 1):
            place = random.randrange(len(waiting))
            waiting[place], waiting[-1] = waiting[-1], waiting[place]
            yield waiting.pop()
