"""One of gpu_check.py's measurements, in a process of its own: gpu_figures.py NAME [DATA]"""

import os
import statistics
import sys
import tempfile
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

import gpunet
from gpunet import networks
from gpunet.backend.cupy import devices
from gpunet.data import Dataset
from gpunet.engines import self_check
from gpunet.engines.array import ArrayEngine
from gpunet.engines.fused import FusedEngine
from gpunet.training import loop, recipes
from gpunet.training.progress import Progress
from gpunet.training.training_data import TrainingData
from gpunet.training.validation import ValidationSet

MNIST_SAMPLES = 60_000
RUNS = 128
SEEDS = (0, 1, 2)
EPOCHS_AND_BATCHES = (
    (2, 128),
    (3, 128),
    (2, 256),
    (3, 256),
    (3, 512),
    (5, 256),
    (5, 512),
    (8, 512),
)


def lenet5(seed: int = 0) -> gpunet.Model:
    return gpunet.Model(networks.lenet5(), device="gpu", seed=seed)


def describe(data: Dataset) -> None:
    print(f"{len(data.train):,} samples to train on and {len(data.test):,} to test")


def first_compile(data: Dataset) -> None:
    """From CUDA's start to a model that has trained and answered: with empty caches, then again."""
    images, labels = data.train.inputs[:128], data.train.labels[:128]
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(GPUNET_CACHE=empty, CUPY_CACHE_DIR=empty, CUDA_CACHE_DISABLE="1")
        times = [perf_counter()]
        devices.open_gpu(0)
        for _ in range(2):
            times.append(perf_counter())
            model = lenet5()
            model.fit(images, labels, epochs=1, batch_size=64)
            model.predict(images)
        start, first, second = np.diff([*times, perf_counter()])
    print(f"Starting CuPy, CUDA and cuBLAS: {start:.2f} s")
    print(f"First model: {first:.2f} s; second model: {second:.2f} s")
    print(f"Compilation and self-check: {first - second:.2f} s (target: under 3 s)")


def to_99_percent(data: Dataset) -> None:
    """A fixed list of short runs of the default recipe, all of them shown."""
    if len(data.train) != MNIST_SAMPLES:
        sys.exit("not run: needs all of MNIST; give its folder as --data")

    def run(epochs: int, batch: int, seed: int) -> tuple[float, float, float]:
        model, seen, start = lenet5(seed), list[Progress](), perf_counter()
        settings: dict[str, Any] = {"epochs": epochs, "batch_size": batch}
        model.fit(data.train.inputs, data.train.labels, progress=seen.append, **settings)
        whole = perf_counter() - start
        error = model.evaluate(data.test.inputs, data.test.labels)["test_error"]
        return seen[-1].seconds, whole, error

    run(1, 512, 0)  # compiles
    reached = []
    for epochs, batch in EPOCHS_AND_BATCHES:
        steps, whole, errors = zip(*(run(epochs, batch, seed) for seed in SEEDS), strict=True)
        print(
            f"{epochs} epochs at batch {batch}: {statistics.median(steps):.3f} s of training, "
            f"{statistics.median(whole):.3f} s for all of fit; "
            f"test errors {', '.join(f'{error:.2%}' for error in errors)}"
        )
        reached += [statistics.median(steps)] if max(errors) <= 0.01 else []
    best = f"{min(reached):.3f} s" if reached else "not reached"
    print(f"99% on each of {len(SEEDS)} seeds: {best} (target: under 0.1 s)")


def paper(data: Dataset, count: int, target: int) -> None:
    """`count` runs of the paper's recipe side by side. Less data than MNIST's is repeated."""
    rows, model = np.arange(MNIST_SAMPLES) % len(data.train), lenet5()
    training_data = TrainingData(model.state, data.train.inputs[rows], data.train.labels[rows])
    recipe, transform = (
        recipes.resolve("paper", training_data.problem, {}),
        training_data.inputs.transform,
    )
    runs: Any = [
        training_data.start(recipe, seed, model.network.initial(np.random.default_rng(seed)))
        for seed in range(count)
    ]
    next(
        loop.train(
            model.engines, transform, training_data.stored[:8], training_data.targets[:8], runs[:1]
        )
    )
    start = perf_counter()
    for latest in loop.train(
        model.engines, transform, training_data.stored, training_data.targets, runs
    ):
        runs = latest
    seconds = perf_counter() - start
    if diverged := sum(run.diverged for run in runs):
        sys.exit(f"{diverged} of {count} runs diverged.")
    print(f"{count} x {recipe.epochs} passes: {seconds:.1f} s (target: under {target} s)")
    validation_set = ValidationSet(training_data.state, data.test.inputs, data.test.labels, None)
    errors = [validation_set.error(training_data.so_far(run, ()), model.engines) for run in runs]
    print(
        f"Test error from {min(len(data.train), MNIST_SAMPLES):,} different samples: "
        f"{statistics.mean(errors):.2%} in the mean, {min(errors):.2%} to {max(errors):.2%}"
    )


def kernels(data: Dataset, kinds: tuple[Any, ...]) -> None:
    """The self-check of every kernel, for compute-sanitizer to watch: two models, several steps
    and several samples a block. Then LeNet-5 fills the GPU."""
    backend = devices.open_gpu(0)
    backend.xp.cuda.set_allocator(None)  # The pool's spare bytes would hide small overruns.
    for network in (networks.lenet5(), networks.lenet5_modern(), networks.local()):
        for kind in kinds:
            for samples in (1, self_check.SAMPLES):
                self_check.verify(kind(network, backend), afresh=True, samples=samples)
    for kind in kinds:
        self_check.verify(kind(networks.lenet5(), backend), True, self_check.FULL_LOAD)
    if ArrayEngine in kinds:  # Batch normalisation trains on no other.
        self_check.verify(ArrayEngine(networks.named("convnet"), backend), afresh=True)


FIGURES: dict[str, Any] = {
    "data": describe,
    "first-compile": first_compile,
    "99-percent": to_99_percent,
    "paper": partial(paper, count=1, target=20),
    "128-paper-runs": partial(paper, count=RUNS, target=60),
    "all-kernels": partial(kernels, kinds=(ArrayEngine, FusedEngine)),
    "fused-kernels": partial(kernels, kinds=(FusedEngine,)),
}

if __name__ == "__main__":
    FIGURES[sys.argv[1]](gpunet.data.load(*sys.argv[2:]))
