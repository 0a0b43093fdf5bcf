"""gpunet, through its public API and from raw bytes."""

import time
from collections.abc import Callable
from importlib.metadata import version
from itertools import cycle, islice
from typing import Any

import numpy as np
import with_command
from cases import Case
from contestant import TRIAL_STEPS, Contestant, Trial
from threadpoolctl import threadpool_info

from gpunet import Model
from gpunet.backend.base import Array, to_host
from gpunet.core.state import Epoch

FEWEST_SAMPLES = 256
"""A shorter `fit` would time its set-up, not its steps."""


def start(device: str, one_thread: bool, tf32: bool) -> str:
    blas = [
        f"{pool['internal_api']} {pool['version']}, {pool.get('architecture', 'its own')} kernels"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    ]
    numpy = f"NumPy {np.__version__} with {'; '.join(blas) or 'an unknown BLAS'}"
    return f"on llvmlite {version('llvmlite')}; the product on {numpy}"


def product(matrix: Array, device: str) -> Callable[[], object]:
    a = _put(matrix, device)
    return lambda: float((a @ a)[0, 0])


def build(case: Case, method: str) -> Contestant:
    if method == "CLI":
        return (with_command.Inference if case.task == "infer" else with_command.Training)(case)
    if case.task == "infer":
        return Inference(case, case.model(case.device))
    return Training(case, case.model(case.device), method)


def reference(case: Case) -> Trial:
    model = case.model("cpu", engine="array")
    return (Inference if case.task == "infer" else Training)(case, model).trial()


class Inference(Contestant):
    def __init__(self, case: Case, model: Model) -> None:
        self.model, self.batches = model, list(_put(case.batched()[0], model.device))
        self.note = f"{self.model.engines.for_outputs(case.batch).name} engine"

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

    def __init__(self, case: Case, model: Model, method: str = "") -> None:
        self.model, self.recipe = model, case.recipe
        self.distort = float(method == "distorted")
        self.case, (images, self.labels) = case, case.data()
        self.images = _put(images, model.device)
        self.per_epoch = len(self.images) // case.batch

    def trial(self) -> Trial:
        """Without distortions, which no peer has."""
        first, before = slice(self.recipe.batch_size), self.model.parameters
        history = self.fit(first, epochs=TRIAL_STEPS)
        return Trial(np.array([epoch["loss"] for epoch in history]), before, self.model.parameters)

    def fit(self, used: slice, **settings: Any) -> list[Epoch]:
        images, labels = self.images[used], self.labels[used]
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
