"""What is measured: the networks, their data, the settings and the arithmetic of each case."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

import gpunet
from gpunet.backend.base import Array
from gpunet.backend.geometry import Shape
from gpunet.core.folding import folded
from gpunet.core.loss_choice import usual_loss
from gpunet.core.scaling import BACKGROUND, INK, Pixels
from gpunet.layers import BatchNorm, Conv, Dense, MaxPool
from gpunet.optimizers import Adam

NETWORKS = ("lenet5", "lenet5-modern", "mlp-300-100", "mlp-1000", "local", "wide", "convnet")
BATCHES = (1, 32, 128, 1024)
LENET5_BATCHES = (1, 32, 64, 128, 256, 1024)
WHOLE_SET = 0
"""In place of a batch size: gpunet gets all samples in one call, and each peer its best batch."""

COLOUR = {"wide": (3, 64, 64), "convnet": (3, 32, 32)}
"""The networks that get random colour pictures."""

MOST_BATCHES = 256
RATE = 1e-3
ADAM = Adam(decay=0.02)


def wide() -> gpunet.Network:
    """For 3 x 64 x 64. The first layer's maps alone, 256 KB, exceed any GPU's shared memory."""
    convolutions = [Conv(maps, 3, padding="same", activation="relu") for maps in (16, 32, 64)]
    front = [layer for convolution in convolutions for layer in (convolution, MaxPool(2))]
    return gpunet.Network((3, 64, 64), [*front, Dense(128, activation="relu"), Dense(10)])


@dataclass(frozen=True)
class Case:
    task: str
    """Either "train" or "infer"."""
    name: str
    batch: int
    device: str
    source: str
    """The data, as `gpunet train --data` takes it."""
    seed: int = 0
    """Of the weights."""
    groups: bool = True
    """Batch normalisation keeps its groups. The peers take whole batches, their fastest way."""

    @property
    def key(self) -> str:
        return f"{self.task} {self.name} {self.batch or 'all'}"

    @property
    def network(self) -> gpunet.Network:
        network = wide() if self.name == "wide" else gpunet.networks.named(self.name, self.shape)
        whole = (replace(x, group=None) if type(x) is BatchNorm else x for x in network.layers)
        return network if self.groups else gpunet.Network(network.input_shape, whole)

    @property
    def shape(self) -> Shape:
        return COLOUR.get(self.name, (1, 28, 28))

    def for_peers(self) -> tuple[gpunet.Network, dict[str, Array]]:
        """The network and its parameters. For inference, batch normalisation is folded."""
        state = self.model("cpu").state
        if self.task == "train":
            return state.network, state.network.views(state.vector)
        return (network := folded(state.network)), network.views(state.folded_vector)

    @property
    def recipe(self) -> gpunet.Recipe:
        loss = usual_loss(self.network, classes=True)
        return gpunet.Recipe(1, self.batch, RATE, ADAM, loss, schedule="constant")

    @property
    def flops(self) -> int:
        """Per sample: two per connection and pass. The first layer needs no input gradient."""
        network = self.network
        if self.task == "infer":
            return 2 * network.connections
        return 6 * network.connections - 2 * network.stages[0].connections

    def model(self, device: str, engine: str = "auto") -> gpunet.Model:
        """The same weights every time, and pixels scaled as after training."""
        state = gpunet.Model(self.network, device="cpu", seed=self.seed).state
        scaling = Pixels(self.data()[0].shape[1:])
        return gpunet.Model(replace(state, scaling=scaling), device=device, engine=engine)

    def data(self) -> tuple[Array, Array]:
        """(N, C, H, W) bytes and N labels, where N is a whole number of batches."""
        on_cpu, on_gpu = (2048, 8192) if self.name in COLOUR else (8192, 61440)
        count = on_cpu if self.device == "cpu" else on_gpu
        images, labels = (
            _noise(self.shape, count) if self.name in COLOUR else _digits(self.source, count)
        )
        count -= count % (self.batch or 1)
        return images[:count], labels[:count]

    def whole_epochs(self, steps: int) -> int:
        """The nearest number of steps that is a part of the data, or so many epochs of it."""
        per_epoch = len(self.data()[0]) // self.batch
        return steps if steps < per_epoch else round(steps / per_epoch) * per_epoch

    def batched(self) -> tuple[Array, Array]:
        """The data as (batches, batch, ...), for those who cycle through a list of batches."""
        images, labels = (array[: MOST_BATCHES * self.batch] for array in self.data())
        return images.reshape(-1, self.batch, *images.shape[1:]), labels.reshape(-1, self.batch)

    def prepared(self) -> tuple[Array, Array]:
        """What the peers get: batches that are already float32, scaled and padded."""
        (images, labels), shape = self.batched(), self.network.input_shape
        if len(shape) == 3 and (margin := (shape[-1] - images.shape[-1]) // 2):
            images = np.pad(images, [(0, 0)] * 3 + [(margin, margin)] * 2)
        inputs = images * np.float32((INK - BACKGROUND) / 255) + np.float32(BACKGROUND)
        return inputs.reshape(*labels.shape, *shape), labels


@lru_cache(1)
def _noise(shape: Shape, count: int) -> tuple[Array, Array]:
    """The first batch, which is checked, repeats 16 pictures. Among a thousand, rounding always
    tips some ReLUs, in every library, and Adam makes whole steps of that."""
    random, rows = np.random.default_rng(0), np.arange(count)
    rows[: max(BATCHES)] %= 16
    images = random.integers(0, 256, (count, *shape), np.uint8)
    return images[rows], random.integers(0, 10, count)[rows]


@lru_cache(1)
def _digits(source: str, count: int) -> tuple[Array, Array]:
    """The source's training set, cut or repeated to `count`."""
    train = gpunet.data.load(source).train
    rows = np.arange(count) % len(train)
    return train.inputs[rows].reshape(count, 1, 28, 28), train.labels[rows].astype(np.int64)
