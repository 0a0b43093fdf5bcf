"""How the array engine's workers share out the samples.

A batch is cut into *tiles* that stay in cache, and the tiles are dealt to a few *shards*, each of
which adds up its tiles in order. Both cuts follow from the network and the batch size alone, so
the number of workers changes who computes a sum, never its order.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from gpunet.backend.base import Backend
from gpunet.core.network import Network
from gpunet.engines.task import Task
from gpunet.layers import BUILT_IN

MAX_SHARDS = 4
"""Each costs a pass over the gradient in every step, whether or not there is a core for it."""

_SHARD_CONNECTIONS = 900_000
"""Less work than this does not pay for meeting another worker."""

_VECTOR = 16
"""Samples in a cache line. A few idle ones cost less than rows that do not start on one."""

STAGED_VALUES = 4_000_000
"""About how many values of samples and results the workers are handed at a time."""


def tile_size(network: Network, backend: Backend, samples: int) -> int:
    """How many of `samples` go through the layers at once."""
    most = max(1, backend.largest_tile(network.units, network.parameters))
    tiles = math.ceil(samples / (1 << most.bit_length() - 1))
    if backend.name == "cpu" and samples * network.connections >= 2 * _SHARD_CONNECTIONS:
        tiles += tiles % 2
    tile = math.ceil(samples / tiles)
    spare = -tile % _VECTOR
    return tile + spare if backend.name == "cpu" and 8 * spare <= tile else tile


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
