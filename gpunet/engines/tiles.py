"""How the array engine's workers share out the samples, and their task for inference.

A batch is cut into *tiles* that stay in cache, and the tiles are dealt to a few *shards*, each of
which adds up its tiles in order. Both cuts follow from the network and the batch size alone, so
the number of workers changes who computes a sum, never its order.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend.base import Backend, samples_first
from gpunet.engines.base import Feed
from gpunet.engines.passes import Forward
from gpunet.engines.task import Buffers, Meet, Shared, Task, Work
from gpunet.layers import BUILT_IN
from gpunet.network import Network

MAX_SHARDS = 4
"""Each costs a pass over the gradient in every step, whether or not there is a core for it."""

_SHARD_CONNECTIONS = 900_000
"""Less work than this does not pay for meeting another worker."""

STAGED_VALUES = 4_000_000
"""About how many values of samples and results the workers are handed at a time."""


def tile_size(network: Network, backend: Backend, samples: int) -> int:
    """How many of `samples` go through the layers at once."""
    most = max(1, backend.largest_tile(network.units, network.parameters))
    tiles = math.ceil(samples / (1 << most.bit_length() - 1))
    if backend.name == "cpu" and samples * network.connections >= 2 * _SHARD_CONNECTIONS:
        tiles += tiles % 2
    return math.ceil(samples / tiles)


@dataclass(frozen=True)
class Tiled(Task):
    network: Network
    dtype: DTypeLike
    stored: DTypeLike
    """The type of the stored samples."""
    tile: int

    @property
    def portable(self) -> bool:
        built_in = all(type(layer) in BUILT_IN for layer in self.network.layers)
        return built_in and self.dtype == np.float32


@dataclass(frozen=True)
class Inference(Tiled):
    """From "parameters" and "inputs" to a buffer for each layer from `first` on, by its number."""

    feed: Feed
    first: int

    @property
    def capacity(self) -> int:
        """How many samples the buffers hold."""
        stages = self.network.stages[self.first :]
        values = math.prod(self.feed.shape) + sum(math.prod(stage.output) for stage in stages)
        group = self.tile * MAX_SHARDS
        return group * (STAGED_VALUES // (group * values)) or 2 * self.tile

    def buffers(self) -> Buffers:
        stages = list(enumerate(self.network.stages))[self.first :]
        return {
            "parameters": ((self.network.size,), self.dtype),
            "inputs": ((self.capacity, math.prod(self.feed.shape)), self.stored),
            **{str(n): ((self.capacity, *stage.output), self.dtype) for n, stage in stages},
        }

    def prepare(self, backend: Backend, shared: Shared, worker: int, workers: int) -> Work:
        tile, inputs = self.tile, shared["inputs"]
        forward = Forward(
            self.network,
            backend,
            shared["parameters"],
            self.feed,
            self.stored,
            tile,
            every_layer=self.first == 0,
        )
        results = [
            (shared[str(n)], y) for n, y in enumerate(forward.activations) if n >= self.first
        ]

        def work(count: int, meet: Meet) -> None:
            for start in range(worker * tile, count, workers * tile):
                forward.inputs[...] = inputs[start : start + tile]
                forward.plan.run()
                for result, y in results:
                    result[start : start + tile] = samples_first(y, result.shape[1:])

        return work
