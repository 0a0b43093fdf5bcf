"""Hypothesis strategies for connection tables, layers, small networks and data for them."""

import math
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from gpunet import Network
from gpunet.layers import (
    AvgPool,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    GlobalAvgPool,
    Local,
    MaxPool,
    Rbf,
    Subsample,
)
from gpunet.losses import CrossEntropy, Distance, Map, SquaredError
from gpunet.optimizers import Adam, Sgd

SPATIAL = (Conv, Local, Subsample, MaxPool, AvgPool, GlobalAvgPool)
KINDS = (*SPATIAL, Dense, Dropout, BatchNorm)

seeds = st.integers(0, 2**32 - 1)
activations = st.sampled_from([None, "scaled_tanh", "sigmoid", "relu", "tanh", "leaky_relu"])
optimizers = st.sampled_from(
    [
        Sgd(),
        Sgd(momentum=0.9),
        Adam(epsilon=1e-3),
        Adam(beta1=0.8, beta2=0.9, epsilon=1e-3, decay=0.1),
    ]
)
"""Adam's epsilon is large, or it would magnify the rounding of gradients near zero."""


@st.composite
def shapes(draw, axes=(1, 2, 2), side=7):
    """A sample's shape with one of these numbers of axes after the maps; 0 is plain features."""
    sides = [draw(st.integers(1, side)) for _ in range(draw(st.sampled_from(axes)))]
    return draw(st.integers(1, 3 if sides else 9)), *sides


def tables(inputs, maps):
    """For each of `maps` output maps, some of the `inputs` input maps."""
    row = st.sets(st.integers(0, inputs - 1), min_size=1).map(lambda row: tuple(sorted(row)))
    return st.tuples(*[row] * maps)


@st.composite
def layers(draw, shape, kinds=KINDS):
    """A layer of one of these kinds that fits an input of `shape`."""
    flat = [Dense, *(kind for kind in kinds if kind in (Dropout, BatchNorm))]
    kind, sides = draw(st.sampled_from(kinds if len(shape) > 1 else flat)), shape[1:]
    if kind is Dropout:
        return Dropout(draw(st.sampled_from([0.1, 0.3, 0.5])))
    activation = None if kind is MaxPool else draw(activations)
    if kind is Dense:
        return Dense(draw(st.integers(1, 6)), activation=activation)
    if kind is BatchNorm:
        return BatchNorm(group=draw(st.sampled_from([None, None, 2, 3, 16])), activation=activation)
    if kind is GlobalAvgPool:
        return GlobalAvgPool(activation=activation)
    if kind in (Subsample, MaxPool, AvgPool):
        return kind(tuple(draw(st.integers(1, min(n, 3))) for n in sides), activation=activation)
    padding = draw(st.sampled_from([0, "same"]) | st.tuples(*[st.integers(0, 2)] * len(sides)))
    margins = {0: (0, 0), "same": (2, 2)}.get(padding, padding)
    size = tuple(
        draw(st.integers(1, min(n + 2 * m, 4))) for n, m in zip(sides, margins, strict=False)
    )
    stride = tuple(draw(st.sampled_from([1, 1, 2, 3])) for _ in sides)
    maps = draw(st.integers(1, 3))
    table = draw(st.none() | tables(shape[0], maps))
    return kind(maps, size, stride, padding, table, activation=activation)


@st.composite
def networks(draw, kinds=KINDS, axes=(0, 1, 2, 2, 2), depth=3):
    """Up to `depth` layers of these kinds, then an Rbf, a Dense or nothing. Two outputs or more."""
    shape = first = draw(shapes(axes))
    chosen = []
    for _ in range(draw(st.integers(1, depth))):
        chosen.append(draw(layers(shape, kinds)))
        shape = chosen[-1].output_shape(shape)
    inputs, end = math.prod(shape), draw(st.sampled_from([Dense, Rbf, None]))
    if end is Rbf:
        units = draw(st.integers(2, min(5, 2**inputs)))
        chosen.append(Rbf(units, "random", trainable=draw(st.booleans())))
    if end is Dense or (end is None and inputs < 2):
        chosen.append(Dense(draw(st.integers(2, 5)), activation=draw(activations)))
    if not Network(first, chosen).parameters:
        chosen.insert(0, Conv(first[0], 1) if len(first) > 1 else Dense(first[0]))
    return Network(first, chosen)


def losses(network):
    """A loss that suits the network."""
    if network.gives_distances:
        return st.sampled_from([Map(0.1), Map(0.5, j=0.25), Distance(0.5)])
    return st.sampled_from([CrossEntropy(), SquaredError(), SquaredError(low=-1.0)])


@dataclass(frozen=True)
class Case:
    """A network and a loss. The arrays follow from the seed, and are exact in float32."""

    network: Network
    loss: object
    samples: int
    regression: bool
    seed: int

    @property
    def vector(self):
        """All parameters, with no bias at zero and no two coefficients alike."""
        random = np.random.default_rng([self.seed, 0])
        noise = random.normal(0, 0.2, self.network.size)
        vector = (self.network.initial(random) + noise).astype(np.float32)
        for name, view in self.network.views(vector).items():
            view[...] = abs(view) if name.endswith("running_var") else view
        return vector

    @property
    def parameters(self):
        return self.network.views(self.vector)

    @property
    def inputs(self):
        """(samples, *input shape)"""
        shape = (self.samples, *self.network.input_shape)
        return np.random.default_rng([self.seed, 1]).standard_normal(shape, np.float32)

    @property
    def rows(self):
        """The inputs as engines take them."""
        return self.inputs.reshape(self.samples, -1)

    @property
    def targets(self):
        """Class positions, or for regression (samples, outputs)."""
        random, outputs = np.random.default_rng([self.seed, 2]), self.network.outputs
        if self.regression:
            return random.standard_normal((self.samples, outputs), np.float32)
        return random.integers(0, outputs, self.samples, np.int32)


@st.composite
def cases(draw, networks=networks(), samples=st.sampled_from([1, 2, 3, 5])):  # noqa: B008
    network = draw(networks)
    loss = draw(losses(network))
    regression = loss == SquaredError() and draw(st.booleans())
    return Case(network, loss, draw(samples), regression, draw(seeds))
