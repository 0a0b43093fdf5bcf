"""The array engine's task for inference, and the team that runs it."""

import math
from dataclasses import dataclass

import numpy as np

from gpunet.backend.base import Array, Backend
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.head import Head, can_lead, headless, own_rows
from gpunet.engines.passes import Forward
from gpunet.engines.task import Buffers, Meet, Shared, Work
from gpunet.engines.team import Team
from gpunet.engines.tiles import MAX_SHARDS, STAGED_VALUES, Tiled

_HEAD_SAMPLES = 32
"""Two tiles of 16 wait for their weights. Larger ones do not, and smaller ones gain nothing."""

_HEAD_WEIGHTS = 300_000
"""More than a core's cache holds."""


def head_pays(network: Network, samples: int, tile: int) -> bool:
    if not tile < samples == _HEAD_SAMPLES or not can_lead(network):
        return False
    return network.stages[0].weights > max(_HEAD_WEIGHTS, network.parameters / 2)


@dataclass(frozen=True)
class Inference(Tiled):
    """From "parameters" and "inputs" to a buffer for each layer from `first` on, by its number.

    "version" counts the changes of the parameters. A GPU's plans keep nothing that it outdates.
    """

    transform: InputTransform
    first: int
    head: int
    """How many samples a head takes, or 0 without one: see `engines.head`."""

    @property
    def capacity(self) -> int:
        """How many samples the buffers hold."""
        if self.head:
            return self.head
        stages = self.network.stages[self.first :]
        values = math.prod(self.transform.shape) + sum(math.prod(stage.output) for stage in stages)
        group = self.tile * MAX_SHARDS
        return group * (STAGED_VALUES // (group * values)) or 2 * self.tile

    def buffers(self) -> Buffers:
        stages = list(enumerate(self.network.stages))[self.first :]
        return {
            "parameters": ((self.network.size,), self.dtype),
            "version": ((1,), np.int64),
            "head": ((self.head, *self.network.stages[0].output), self.dtype),
            "inputs": ((self.capacity, math.prod(self.transform.shape)), self.stored),
            **{str(n): ((self.capacity, math.prod(s.output)), self.dtype) for n, s in stages},
        }

    def prepare(self, backend: Backend, shared: Shared, worker: int, workers: int) -> Work:
        network, transform, tile = self.network, self.transform, self.tile
        parameters, inputs, head = shared["parameters"], shared["inputs"], None
        if self.head:
            weight = network.views(parameters)[f"{network.stages[0].name}.weight"]
            rows = own_rows(len(weight), MAX_SHARDS, worker, workers)
            head = Head(backend, transform, weight, rows, shared["head"])
            network, transform = headless(network)
            parameters, inputs = parameters[weight.size :], shared["head"]
        forward = Forward(
            network,
            backend,
            parameters,
            transform,
            inputs.dtype,
            tile,
            every_layer=self.first == 0,
            fixed=True,
        )
        layers = list(enumerate(y.transpose(3, 1, 0, 2) for y in forward.activations))
        results = [(shared[str(n)].reshape(-1, *y.shape[1:]), y) for n, y in layers[self.first :]]
        version, seen = shared["version"] if backend.name == "cpu" else None, 0

        def work(count: int, meet: Meet) -> None:
            nonlocal seen
            if version is not None and version[0] != seen:
                forward.plan.refresh()
                seen = version[0]
            if head:
                head.run(shared["inputs"][:count])
                meet()
            for start in range(worker * tile, count, workers * tile):
                forward.inputs[...] = inputs[start : start + tile]
                forward.plan.run()
                for result, y in results:
                    result[start : start + tile] = y

        return work


class InferenceTeam(Team):
    def __init__(self, task: Inference, backend: Backend, workers: int) -> None:
        super().__init__(task, backend, workers)
        self._backend, self._loaded = backend, None
        self._layers = [self.shared[str(n)] for n in range(task.first, len(task.network.stages))]

    def infer(self, parameters: Array, inputs: Array) -> list[Array]:
        """The task's layers, in new arrays. `parameters` must never be written to."""
        shared, count = self.shared, len(inputs)
        if parameters is not self._loaded:
            self._loaded = None
            shared["parameters"][...] = self._backend.put(parameters)
            shared["version"][...] += 1
            self._loaded = parameters
        staged = shared["inputs"]
        if count <= len(staged):
            staged[:count] = inputs
            self.run(count)
            return [y[:count].copy() for y in self._layers]
        results = [self._backend.xp.empty((count, y.shape[1]), y.dtype) for y in self._layers]
        for start in range(0, count, len(staged)):
            part = slice(start, start + len(staged))
            for result, y in zip(results, self.infer(parameters, inputs[part]), strict=True):
                result[part] = y
        return results
