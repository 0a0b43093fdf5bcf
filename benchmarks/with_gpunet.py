"""gpunet, through its public API and from raw bytes."""

import math
import time
from collections.abc import Callable
from itertools import cycle, islice
from typing import Any
from unittest.mock import patch

import numpy as np
import with_command
from cases import Case
from contestant import TRIAL_STEPS, Contestant, Trial
from threadpoolctl import threadpool_info

from gpunet.backend.base import Array, to_host
from gpunet.core.state import Epoch
from gpunet.engines import array as array_engine

FEWEST_SAMPLES = 256
"""A shorter `fit` would time its set-up, not its steps."""


def start(device: str, one_thread: bool, tf32: bool) -> str:
    blas = [
        f"{pool['internal_api']} {pool['version']}, {pool.get('architecture', 'its own')} kernels"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    ]
    return f"on NumPy {np.__version__} with {'; '.join(blas) or 'an unknown BLAS'}"


def product(matrix: Array, device: str) -> Callable[[], object]:
    a = _put(matrix, device)
    return lambda: float((a @ a)[0, 0])


def build(case: Case, method: str) -> Contestant:
    if method == "CLI":
        return (with_command.Inference if case.task == "infer" else with_command.Training)(case)
    if case.task == "infer":
        return Inference(case, case.device)
    return Training(case, case.device, method)


def reference(case: Case) -> Trial:
    return (Inference if case.task == "infer" else Training)(case, "cpu").trial()


class Inference(Contestant):
    def __init__(self, case: Case, device: str) -> None:
        self.model, self.batches = case.model(device), list(_put(case.batched()[0], device))
        self.note = f"{self.model.engines.pick(case.batch).name} engine"

    def trial(self) -> Trial:
        return Trial(to_host(self.model.outputs(self.batches[0])))

    def run(self, steps: int) -> None:
        for batch in islice(cycle(self.batches), steps):
            outputs = self.model.outputs(batch)
        float(outputs[0, 0])


class Training(Contestant):
    """The clock runs from `fit`'s first report of progress to its last.

    That takes in shuffling, scaling and distorting. It leaves out
    what `fit` does once to check its arguments and to finish the model; the note gives that.
    """

    turns = 2.5  # a `fit` also copies its state in and out, which the peers never do

    def __init__(self, case: Case, device: str, method: str = "") -> None:
        self.model, self.recipe = case.model(device), case.recipe
        self.distort = float(method == "distorted")
        # A turn stands for a long run, with or without Numba. Like a peer, it compiles beforehand.
        self.joined_from = 0 if method == "with Numba" else math.inf
        self.case, (images, self.labels) = case, case.data()
        self.images = _put(images, device)
        self.per_epoch = len(self.images) // case.batch

    def trial(self) -> Trial:
        """Without distortions, which no peer has."""
        first, before = slice(self.recipe.batch_size), self.model.parameters
        history = self.fit(first, epochs=TRIAL_STEPS)
        return Trial(np.array([epoch["loss"] for epoch in history]), before, self.model.parameters)

    def fit(self, used: slice, **settings: Any) -> list[Epoch]:
        images, labels = self.images[used], self.labels[used]
        with patch.object(array_engine, "JOINED_UPDATES", self.joined_from):
            return self.model.fit(images, labels, recipe=self.recipe, **settings)

    def possible(self, steps: int) -> int:
        return self.case.whole_epochs(max(steps, FEWEST_SAMPLES // self.recipe.batch_size))

    def run(self, steps: int) -> None:
        used = slice(steps * self.recipe.batch_size)
        self.reports: list[float] = []
        self.fit(
            used,
            epochs=max(1, steps // self.per_epoch),
            distort=self.distort,
            progress=lambda progress: self.reports.append(time.perf_counter()),
        )

    def seconds(self, steps: int) -> float:
        whole = super().seconds(steps)
        training = self.reports[-1] - self.reports[0]
        engine = self.model.engines.pick(self.recipe.batch_size).name
        self.note = f"{engine} engine, and {1e3 * (whole - training):.0f} ms per fit"
        return training


def _put(array: Array, device: str) -> Array:
    if device == "cpu":
        return array
    import cupy

    return cupy.asarray(array)
