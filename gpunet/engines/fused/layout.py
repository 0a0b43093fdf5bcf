"""Where the fused kernels keep everything. All sizes and places count floats.

Shared memory holds one sample's activations, then the gradient of the *summed* weights (those that
many units share), and then a copy of as many leading weights as there is room for. So the kernels
keep the weights in an order of their own: the summed ones, and then the other layers from the
smallest to the largest, each aligned to a sector.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.geometry import Volume, volume
from gpunet.core.network import Network, Stage
from gpunet.layers import Conv, Dense, Local, Rbf

FLOAT_BYTES = 4


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def whole_quads(floats: int) -> int:
    return 4 * ceil_div(floats, 4)


def whole_sectors(floats: int) -> int:
    """Global memory moves in sectors of 32 bytes."""
    return 8 * ceil_div(floats, 8)


class Family(Enum):
    """How a layer's weights are stored, and how their gradient comes about."""

    SUMMED = auto()
    MATRIX = auto()
    LOCAL = auto()

    @classmethod
    def of(cls, stage: Stage) -> "Family":
        match stage.layer:
            case Dense() | Rbf():
                return cls.MATRIX
            case Conv() as layer if layer.geometry(stage.input).covers_input:
                return cls.MATRIX
            case Local():
                return cls.LOCAL
        return cls.SUMMED


@dataclass(frozen=True)
class Maps:
    """One layer's activations, as `Maps` in cuda/block.cuh."""

    at: int
    shape: Volume
    pitch: int
    plane: int

    @property
    def floats(self) -> int:
        return whole_quads(self.shape[0] * self.plane + 2)


@dataclass(frozen=True, eq=False)
class Place:
    """A layer with its activations."""

    stage: Stage
    family: Family
    input: Maps
    output: Maps

    @property
    def rows(self) -> int:
        return math.prod(self.stage.output)

    @property
    def quads(self) -> int:
        """Of one row of a matrix, with its bias."""
        return ceil_div(math.prod(self.stage.input) + 1, 4)

    @property
    def pitch(self) -> int:
        """An odd number of 32-byte sectors, so that neighbouring rows start in different banks."""
        return 8 * (ceil_div(self.quads, 2) | 1)

    @property
    def floats(self) -> int:
        """Of its weights."""
        if self.family is Family.MATRIX:
            return self.rows * self.pitch
        count = self.stage.parameters
        return count if self.family is Family.SUMMED else whole_sectors(count)

    @property
    def recorded(self) -> int:
        """What a sample leaves for the update kernel: the layer's inputs and deltas."""
        records = self.family is not Family.SUMMED and self.stage.layer.learns
        return self.input.floats + self.output.floats if records else 0

    @property
    def tiles(self) -> int:
        """How many blocks of the update kernel form its gradient from the records."""
        if not self.recorded:
            return 0
        if self.family is Family.MATRIX:
            return ceil_div(self.rows, 16) * ceil_div(self.quads, 8)
        return ceil_div(self.floats, 128)

    def positions(self) -> Array:
        """Where each parameter lies among the layer's weights, in the network's order."""
        if self.family is Family.MATRIX:
            inputs = math.prod(self.stage.input)
            starts = np.arange(self.rows) * self.pitch
            matrix = (starts[:, None] + np.arange(inputs)).ravel()
            has_bias = "bias" in self.stage.parameter_shapes
            return np.concatenate([matrix, starts + inputs]) if has_bias else matrix
        order = np.arange(self.stage.parameters)
        if self.family is Family.LOCAL:
            weights, units = self.stage.weights, math.prod(self.stage.output[1:])
            order[:weights] = np.arange(weights).reshape(-1, units).T.ravel()
        return order


class Layout:
    """One network on a device whose blocks have `shared_bytes` of shared memory."""

    def __init__(self, network: Network, shared_bytes: int) -> None:
        self.network = network
        self.places = _places(network)
        self.threads = 512 if network.connections > 20_000 else 128

        last = self.places[-1].output
        spare = [p.input.floats for p in self.places[1:] if p.family is Family.LOCAL]
        self.spare_at = last.at + last.floats
        self.gradient_at = whole_sectors(self.spare_at + max(spare, default=0))

        self.starts: dict[Place, int] = {}
        self.size = 0
        self._append([p for p in self.places if p.family is Family.SUMMED])
        self.summed = self.size = whole_sectors(self.size)
        others = [p for p in self.places if p.family is not Family.SUMMED]
        others.sort(key=lambda place: place.floats)
        self._append(others)

        self.weights_at = self.gradient_at + self.summed
        self.resident = self._resident(shared_bytes // FLOAT_BYTES - self.weights_at, others)
        self.record = sum(place.recorded for place in self.places)
        self.update_tiles = ceil_div(self.summed, 128) + sum(place.tiles for place in self.places)

    @property
    def needed_bytes(self) -> int:
        """The least shared memory that the kernels can run in."""
        return FLOAT_BYTES * self.weights_at

    @property
    def shared_bytes(self) -> int:
        """The shared memory that they take."""
        return FLOAT_BYTES * (self.weights_at + self.resident)

    def number(self, place: Place) -> int:
        """A layer's position in the network, from 1."""
        return self.places.index(place) + 1

    def record_at(self, place: Place) -> int:
        """Where a layer's part of a sample's record starts."""
        return sum(earlier.recorded for earlier in self.places[: self.places.index(place)])

    def pack(self, vectors: Array) -> Array:
        """(..., network.size) in the kernels' order, with zeros in the gaps."""
        packed = np.zeros((*vectors.shape[:-1], self.size), np.float32)
        packed[..., self._positions] = vectors
        return packed

    def unpack(self, packed: Array) -> Array:
        return packed.take(self._positions, axis=-1)

    @cached_property
    def _positions(self) -> Array:
        places = sorted(self.places, key=lambda place: not place.stage.layer.learns)
        return np.concatenate([self.starts[place] + place.positions() for place in places])

    def _append(self, places: list[Place]) -> None:
        for place in places:
            self.starts[place] = self.size
            self.size += place.floats

    def _resident(self, room: int, others: list[Place]) -> int:
        """The most leading weights that fit: whole layers, and then a matrix's rows in fours."""
        if room < self.summed:
            return 0
        for place in others:
            start = self.starts[place]
            if start + place.floats > room:
                rows = (room - start) // place.pitch if place.family is Family.MATRIX else 0
                return start + rows // 4 * 4 * place.pitch
        return self.size


def _places(network: Network) -> list[Place]:
    stages = network.stages
    families = [Family.of(stage) for stage in stages]
    # A matrix and the loss read their inputs as one vector. Other rows get an odd pitch.
    gapless = [family is Family.MATRIX for family in families] + [True]
    shapes = [network.input_shape, *(stage.output for stage in stages)]
    maps: list[Maps] = []
    for shape, flat in zip(map(volume, shapes), gapless, strict=True):
        pitch = shape[2] if flat else shape[2] | 1
        at = maps[-1].at + maps[-1].floats if maps else 0
        maps.append(Maps(at, shape, pitch, shape[1] * pitch))
    return list(map(Place, stages, families, maps, maps[1:]))
