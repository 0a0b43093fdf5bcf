"""Does a GPU engine compute what NumPy computes? Asked once for each network, and remembered."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np

from gpunet.backend import cache
from gpunet.backend.base import Array, to_host
from gpunet.backend.cupy import devices
from gpunet.backend.cupy.driver import summary
from gpunet.backend.geometry import framed, volume
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Engine, Job, Steps, Trainer
from gpunet.errors import DeviceError, LimitError
from gpunet.layers import BUILT_IN, MaxPool
from gpunet.training import recipes

_BLOCKS = 17
"""More than a block has warps, since the update shares the blocks' sums out among its warps."""

SAMPLES = 36
"""The batch of the usual check: over two samples a block."""

FULL_LOAD = 400
"""A batch of over two samples for every multiprocessor of the largest GPUs."""

_FEW, _MODELS = 4, 2

TOLERANCE = 2e-3
"""Rounding gives about 1e-6. This leaves room for a few of a large network's ReLUs to tip."""

_RATE = 0.1
"""A higher one magnifies rounding from step to step, and a lower one's updates drown in it."""

_MOST_UNITS = 1_500_000
"""Over a trial's samples. Among more, rounding often tips a ReLU or a max pooling, and the weights
that this moves tip many others in the next step. So then the batches repeat a few samples, and
only the last step moves the weights; the earlier gradients still show, in the optimizer's state."""

_DRAWS = 10
"""In a small layer one tipped ReLU is a large difference, but not in every draw. A race may spare
some draws too. Unlike rounding, though, it comes out otherwise when a draw is repeated."""


class Trial:
    """Random data and weights for a network, and steps of the default recipe.

    So the kernels that a trial compiles are the ones that a default run goes on to use.
    """

    def __init__(self, network: Network, samples: int = _FEW, seed: int = 0) -> None:
        self.network, self._random = network, np.random.default_rng(seed)
        shape = network.input_shape
        pictures, classes = len(shape) == 3, network.gives_distances or network.outputs > 1
        inner = shape[0], *(side - 4 for side in shape[1:])
        stored = volume(inner if pictures and framed(inner) == shape else shape)
        self.transform = InputTransform(stored, 1 / 128, -1.0)
        self.recipe = recipes.fast(recipes.Problem(network, samples, pictures, classes))
        self.inputs = self._random.integers(0, 256, (samples, math.prod(stored)), np.uint8)
        if classes:
            self.targets: Array = self._random.integers(0, network.outputs, samples, np.int32)
        else:
            self.targets = self._random.random((samples, 1), np.float32)
        self._states = np.zeros((_MODELS, 1 + self.recipe.optimizer.slots, network.size), "f4")
        self._states[:, 0] = [network.initial(self._random) for _ in range(_MODELS)]
        self._states[:, 2:] = 1  # From zero, Adam would turn rounding noise into full steps.
        self.state = self._states[0]

    def trainer(self, engine: Engine, batch_size: int, models: int = 1) -> Trainer:
        recipe = self.recipe
        terms = recipe.distortion.terms if recipe.distort else 0
        trainer = engine.trainer(
            Job(self.transform, recipe.loss, recipe.optimizer, batch_size, terms), models
        )
        trainer.set_data(self.inputs, self.targets)
        for model in range(models):
            trainer.set_state(model, self._states[model])
        return trainer

    def steps(self, count: int, batch_size: int, rate: float) -> Steps:
        return self._through(count * batch_size, np.full(count, rate))

    def _through(self, count: int, rates: Array, distinct: int | None = None) -> Steps:
        """`count` samples, with a step for each rate. Each `distinct` are the same, shuffled."""
        recipe, distinct = self.recipe, distinct or count
        runs = np.tile(np.arange(distinct, dtype=np.int32), (math.ceil(count / distinct), 1))
        samples = self._random.permuted(runs, axis=1).ravel()[:count]
        coefficients = recipe.optimizer.coefficients(rates, np.arange(len(rates)))
        warps = None
        if recipe.distort:
            uniform = self._random.random((distinct, recipe.distortion.draws))[samples]
            warps = recipe.distortion.warps(uniform, recipe.distort, self.transform.shape)
        return Steps(samples % len(self.inputs), coefficients.astype(np.float32), warps)

    def difference(self, engine: Engine, batch_size: int | None = None) -> float:
        """The largest relative difference from NumPy: in the outputs, and in what one pass over
        the data does to each of two models that train side by side."""
        count, batch_size = len(self.inputs), batch_size or len(self.inputs)
        rates = self._random.uniform(_RATE / 2, _RATE, (_MODELS, math.ceil(count / batch_size)))
        if tips := _tips_often(self.network, count):
            rates[:, :-1] = 0
        steps = [self._through(count, own, _FEW if tips else count) for own in rates]
        reference = ArrayEngine(self.network, CpuBackend(threads=1))
        wanted = self._results(reference, steps, batch_size)
        try:
            got = self._results(engine, steps, batch_size)
        except LimitError:
            raise
        except Exception as error:  # from the compiler, the driver, cuBLAS or a user's layer
            raise DeviceError(
                f"On {engine.backend.name} the {engine.name} engine fails "
                f"({summary(error)}). Use --device cpu."
            ) from error
        with np.errstate(all="ignore"):
            ratios = [
                np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) + floor + 1e-30)
                for (ours, _), (theirs, floor) in zip(got, wanted, strict=True)
            ]
        return float(np.max(ratios)) if np.isfinite(ratios).all() else math.inf

    def _results(self, engine: Engine, steps: list[Steps], batch: int) -> list[tuple[Array, float]]:
        """Arrays to compare, each with the size below which it is only rounding."""
        with engine.backend.active():
            engine.load(self.state[0])
            twice = self.inputs[::-1].copy(), self.inputs  # The second may replay a CUDA graph.
            results = [(to_host(engine.outputs(self.transform, x)), 0.0) for x in twice]
            if self.network.parameters:
                trainer = self.trainer(engine, batch, _MODELS)
                results += [(np.array(loss), 1e-3) for loss in trainer.run(steps)]
                changes = np.array([*map(trainer.state, range(_MODELS))]) - self._states
                for change in changes.reshape(-1, self.network.size):
                    floor = 1e-3 * float(np.linalg.norm(change))
                    results += [(part, floor) for part in self.network.views(change).values()]
        return results


def verify(engine: Engine, afresh: bool = False, samples: int = SAMPLES) -> float:
    """A GPU engine's difference from NumPy, cached. One above `TOLERANCE` is a `DeviceError`."""
    file = _verdict_file(engine, samples)
    found = None if afresh or not file else _recall(file)
    if found is None:
        found = _measure(engine, samples)
        if file:
            with suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(f"{found!r}\n")
    if not found <= TOLERANCE:
        raise DeviceError(
            f"On {engine.backend.name} the {engine.name} engine differs from NumPy by {found:.2g}, "
            f"where {TOLERANCE:g} is allowed. Use --device cpu; gpunet check tests it again."
        )
    return found


def _measure(engine: Engine, samples: int) -> float:
    """A pass is several steps, and ends in a short batch. A small batch gets few blocks and short
    launches, so that blocks take several samples, as they do under a full load."""
    from gpunet.engines.fused import FusedEngine

    if isinstance(engine, FusedEngine) and samples <= SAMPLES:
        engine = engine.limited(_BLOCKS, samples_per_block=2)
    count, least = samples + min(samples, SAMPLES) + 3, math.inf

    def draw(seed: int) -> float:
        return Trial(engine.network, count, seed).difference(engine, samples)

    for seed in range(_DRAWS):
        if (found := draw(seed)) <= TOLERANCE:
            return found
        if not math.isclose(found, draw(seed), rel_tol=TOLERANCE):
            return found
        least = min(least, found)
    return least


def _tips_often(network: Network, samples: int) -> bool:
    return _MODELS * samples * network.units > _MOST_UNITS and any(
        isinstance(layer, MaxPool) or layer.activation in ("relu", "leaky_relu")
        for layer in network.layers
    )


def _recall(file: Path) -> float | None:
    try:
        text = file.read_text()
        return float(text) if text.endswith("\n") else None
    except (OSError, ValueError):
        return None


def _verdict_file(engine: Engine, samples: int) -> Path | None:
    """Named after all that the verdict depends on. None for a user's layers, whose code changes."""
    if any(type(layer) not in BUILT_IN for layer in engine.network.layers):
        return None
    backend, cupy = engine.backend, engine.backend.xp
    versions = cupy.__version__, cupy.cuda.nvrtc.getVersion(), devices.driver_version()
    metadata = engine.name, engine.network, samples, backend.name, backend.hardware, versions
    digest = hashlib.sha256(repr((metadata, os.environ.get("NVIDIA_TF32_OVERRIDE"))).encode())
    for source in _kernel_sources():
        digest.update(source.read_bytes())
    return cache.folder() / "verdicts" / digest.hexdigest()[:32]


def _kernel_sources() -> Iterator[Path]:
    """The CUDA files, and the Python that composes and launches them."""
    yield from sorted(Path(import_module("gpunet_cuda").__path__[0]).rglob("*.cu*"))
    for package in ("backend", "engines", "layers"):
        yield from sorted((Path(__file__).parents[1] / package).rglob("*.py"))
