"""The array engine: any network, on either backend, through the layers' array code."""

import os
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from gpunet.backend.base import Array, Backend, to_host
from gpunet.backend.numpy import loops
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.base import Engine, Job, Steps, Trainer
from gpunet.engines.descent import Descent
from gpunet.engines.forward import Inference, InferenceTeam, head_pays
from gpunet.engines.passes import Backward, Forward
from gpunet.engines.team import Team
from gpunet.engines.tiles import MAX_SHARDS, tile_size
from gpunet.losses import Loss
from gpunet.optimizers import Adam, Optimizer

_KEPT_TEAMS = 6

JOINED_UPDATES = 3e9
"""So many updates of a parameter save about twice the time that Numba takes to start."""

_JOINED_WORK = 150
"""A batch's connections per parameter up to which Adam is a fifth of a step or more."""


class ArrayEngine(Engine):
    name = "array"

    def __init__(self, network: Network, backend: Backend) -> None:
        super().__init__(network, backend)
        self._vector: Array = None
        # The last training team is kept, since a short `fit` would spend long recording its plans.
        self._hire = lru_cache(1)(lambda task, workers, pid: Team(task, backend, workers))
        self._tile_size = cache(partial(tile_size, network, backend))
        self._teams = lru_cache(_KEPT_TEAMS)(
            lambda transform, stored, first, tile, head, workers, pid: InferenceTeam(
                Inference(network, backend.dtype, stored, tile, transform, first, head),
                backend,
                workers,
            )
        )
        self._kept: tuple[Any, Array, Backward] | None = None

    def load(self, parameters: Array) -> None:
        if parameters is not self._vector:
            self._vector = parameters.copy() if parameters.flags.writeable else parameters

    def outputs(self, transform: InputTransform, inputs: Array) -> Array:
        return self._infer(transform, inputs, len(self.network.stages) - 1)[0]

    def activations(self, transform: InputTransform, inputs: Array) -> list[Array]:
        """Every layer's outputs, each (samples, *its shape)."""
        layers = zip(self.network.stages, self._infer(transform, inputs, 0), strict=True)
        return [y.reshape(-1, *stage.output) for stage, y in layers]

    def gradients(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array
    ) -> tuple[float, Array]:
        return self._mean(transform, loss, inputs, targets, curvature=False)

    def curvature(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array
    ) -> Array:
        """The mean Gauss-Newton diagonal, as a flat host vector."""
        return self._mean(transform, loss, inputs, targets, curvature=True)[1]

    def trainer(self, job: Job, models: int = 1, steps: int = 0) -> Trainer:
        joined = joining_pays(self.network, job.optimizer, job.batch_size, models * steps)
        joined &= self.backend.name == "cpu"
        return ArrayTrainer(self.network, self.backend, job, models, joined, self._hire)

    def _infer(self, transform: InputTransform, inputs: Array, first: int) -> list[Array]:
        """The outputs of the layers from `first` on, a row per sample."""
        count = 1 << (len(inputs) - 1).bit_length()  # a few teams serve every count
        tile = self._tile_size(count)
        workers = min(self.backend.threads, MAX_SHARDS, count // tile)
        head = count if self.backend.name == "cpu" and head_pays(self.network, count, tile) else 0
        # A forked child shares a team's memory with its parent, so it must make its own.
        team = self._teams(transform, inputs.dtype, first, tile, head, workers, os.getpid())
        return team.infer(self._vector, self.backend.put(inputs))

    def _mean(
        self, transform: InputTransform, loss: Loss, inputs: Array, targets: Array, curvature: bool
    ) -> tuple[float, Array]:
        network, backend, count = self.network, self.backend, len(inputs)
        inputs, targets = backend.put(inputs), backend.put(targets)
        tile = self._tile_size(count)
        backward = self._passes(transform, loss, inputs.dtype, tile, targets.ndim == 1, curvature)
        zeros = backward.forward.plan.zeros
        losses, gradient = zeros(count), zeros(network.parameters)
        for start in range(0, count, tile):
            part = slice(start, start + tile)
            losses[part] = backward.run(inputs[part], targets[part], count)
            gradient += backward.gradient
        return float(to_host(losses).mean(dtype=np.float64)), to_host(gradient)

    def _passes(
        self,
        transform: InputTransform,
        loss: Loss,
        stored: Any,
        tile: int,
        classes: bool,
        curvature: bool,
    ) -> Backward:
        """A plan with the loaded parameters. The curvature's is kept, since every epoch of every
        model asks for it, and on a GPU recording it takes longer than running it."""
        network, backend = self.network, self.backend
        key = transform, loss, stored, tile, classes, curvature
        if self._kept and self._kept[0] == key:
            _, parameters, backward = self._kept
        else:
            parameters = backend.xp.empty(network.size, backend.dtype)
            forward = Forward(network, backend, parameters, transform, stored, tile)
            backward = Backward(forward, loss, classes, curvature)
            if curvature:
                self._kept = key, parameters, backward
        parameters[...] = backend.put(self._vector)
        return backward


def joining_pays(network: Network, optimizer: Optimizer, batch: int, steps: int) -> bool:
    """Whether so many steps on a CPU are worth Numba's start and its memory."""
    heavy = batch * network.connections <= _JOINED_WORK * network.parameters
    long = steps * network.parameters >= JOINED_UPDATES
    return isinstance(optimizer, Adam) and heavy and long and loops.available()


class ArrayTrainer(Trainer):
    """Models take turns in one team's buffers."""

    def __init__(
        self,
        network: Network,
        backend: Backend,
        job: Job,
        models: int,
        joined: bool,
        hire: Callable[[Descent, int, int], Team],
    ) -> None:
        self._hire, self._joined = hire, joined
        self._network, self._backend, self._job = network, backend, job
        zeros = backend.plan().zeros
        self._states = [zeros(1 + job.optimizer.slots, network.size) for _ in range(models)]
        self._team: Team | None = None

    def set_data(self, inputs: Array, targets: Array) -> None:
        network, backend, job = self._network, self._backend, self._job
        self._inputs, self._targets = backend.put(inputs), backend.put(targets)
        tile = tile_size(network, backend, job.batch_size)
        classes, on_cpu = targets.ndim == 1, backend.name == "cpu"
        task = Descent(
            network, backend.dtype, inputs.dtype, tile, job, classes, on_cpu, self._joined
        )
        self._team = self._hire(task, min(task.most_workers, backend.threads), os.getpid())

    def set_state(self, model: int, state: Array) -> None:
        self._states[model][...] = self._backend.put(state)

    def state(self, model: int) -> Array:
        return to_host(self._states[model]).copy()

    def run(self, steps: Sequence[Steps]) -> list[float]:
        assert self._team, "set_data comes first"
        losses = []
        for state, chunk in zip(self._states, steps, strict=True):
            for n, row in enumerate(state):
                self._team.shared[f"state{n}"][...] = row
            losses.append(self._run(self._team, chunk))
            for n, row in enumerate(state):
                row[...] = self._team.shared[f"state{n}"]
        return losses

    def _run(self, team: Team, steps: Steps) -> float:
        backend, shared, batch = self._backend, team.shared, self._job.batch_size
        samples, table = backend.put(steps.samples.astype(np.intp)), backend.put(steps.coefficients)
        warps = None if steps.warps is None else backend.put(steps.warps)
        losses = backend.xp.empty(len(samples), backend.dtype)
        for start in range(0, len(samples), len(shared["inputs"])):
            part = slice(start, start + len(shared["inputs"]))
            used = len(samples[part])
            backend.gather(self._inputs, samples[part], shared["inputs"][:used])
            shared["targets"][:used] = self._targets[samples[part]]
            rows = table[start // batch : part.stop // batch]
            shared["coefficients"][: len(rows)] = rows
            if warps is not None:
                shared["warps"][:used] = warps[part]
            team.run(used)
            losses[part] = shared["losses"][:used]
        return float(to_host(losses).sum(dtype=np.float64))
