"""A network's inference and its training, as the loops that `backend.llvm` compiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunet.backend.llvm.fusion import Group
from gpunet.backend.llvm.loop import Loop, Role
from gpunet.backend.tensor import Tensor, argument, number
from gpunet.core.network import Network, Stage
from gpunet.core.scaling import InputTransform
from gpunet.engines.passes import Backward, Forward, step, summed_parts
from gpunet.layers import Conv, Custom
from gpunet.losses import Loss
from gpunet.optimizers import Optimizer

_LARGEST_MICRO_BATCH = 4_000_000
"""In activations. Samples so large have rows long enough for vectors, and go one at a time."""

_WHOLE_BATCH = 128
"""A larger one's inputs would not stay in cache while the weights pass by."""

_CUSTOM_SAMPLES, _CUSTOM_UNITS = 128, 300_000
"""The most that a user's layer gets at once: enough to hide the call, and still in cache."""

ROUND_SAMPLES, _ROUND_VALUES, _ROUND_CONNECTIONS = 512, 16_000_000, 4e9
"""A round's most. It holds what its micro-batches keep, and Ctrl-C waits for it."""

_TRAINING_ROLES = {
    "inputs": Role.DRAWN,
    "targets": Role.DRAWN,
    "warps": Role.LISTED,
    "keys": Role.LISTED,
    "shares": Role.SHARE,
    "losses": Role.WRITTEN,
    "coefficients": Role.STEP,
}


def micro_batch(network: Network, lanes: int, samples: int, training: bool = False) -> int:
    """A vector's worth of samples unless the idle lanes would cost more than one at a time.

    Two vectors halve the reading of weights, where those outweigh the activations. A batch that
    they outweigh several times over stays whole: the workers then share out its units, and each
    reads the weights that it has updated itself.
    """
    vectors = math.ceil(samples / lanes)
    alone = sum(_slowdown(stage, lanes) * stage.connections for stage in network.stages)
    # Single samples are easier to share among the workers than a single vector is.
    few = samples * alone <= max(vectors, 1.5) * lanes * network.connections
    if few or network.units * lanes > _LARGEST_MICRO_BATCH:
        return 1
    if any(isinstance(layer, Custom) for layer in network.layers):
        most = min(samples // 2, _CUSTOM_UNITS // network.units, _CUSTOM_SAMPLES)
        return max(lanes, 1 << most.bit_length() >> 1)
    if training and samples <= min(_WHOLE_BATCH, network.parameters / (3 * network.units)):
        return vectors * lanes
    return min(vectors, 2) * lanes if network.parameters > 16 * network.units else lanes


def _slowdown(stage: Stage, lanes: int) -> float:
    """About how much longer a layer takes for a sample that is alone. A convolution then fills its
    vectors from a row. Any other layer waits for its weights, each of which is used only once."""
    if not isinstance(stage.layer, Conv):
        return lanes / 2
    geometry = stage.layer.geometry(stage.input)
    columns = geometry.output[2]
    return min(lanes / 2, 1.1 * geometry.stride[1] * lanes * math.ceil(columns / lanes) / columns)


def inference(
    network: Network, transform: InputTransform, stored: np.dtype[Any], samples: int
) -> Loop:
    """From "inputs" to "outputs", in micro-batches of so many samples."""
    y = Forward(network, transform, stored, samples).outputs.T
    roles = {"inputs": Role.LISTED, "outputs": Role.WRITTEN}
    return Loop(samples, 0, roles, [[(argument("outputs", y.shape), y)]])


@dataclass(frozen=True)
class Descent:
    """Steps of the optimizer or, without one, the mean gradient added to "gradient"."""

    transform: InputTransform
    stored: np.dtype[Any]
    loss: Loss
    classes: bool
    batch: int
    optimizer: Optimizer | None = None
    warp_terms: int = 0
    frozen_statistics: bool = False
    curvature: bool = False

    def loop(self, network: Network, lanes: int) -> Loop:
        wanted = micro_batch(network, lanes, self.batch, training=True)
        samples = network.whole_groups(wanted, self.batch)
        inputs = self.transform, self.stored, samples, self.warp_terms
        forward = Forward(network, *inputs, training=True, frozen_statistics=self.frozen_statistics)
        backward = Backward(forward, self.loss, self.classes, self.curvature)
        gradients = {
            network.slots[name].start: g.unshaped for name, g in backward.gradients.items()
        }

        values = sum(x.size for g in gradients.values() for x in _to_keep(g))
        work = samples * network.connections
        most = min(
            ROUND_SAMPLES / samples, _ROUND_VALUES / (values + 1), _ROUND_CONNECTIONS / (work + 1)
        )
        rounds = math.ceil(self.batch / samples / max(1, int(most)))
        kept = _Kept(math.ceil(self.batch / samples / rounds))

        each_round: list[Group] = []
        for start, g in gradients.items():
            if self.optimizer and rounds == 1:
                each_round.append(step(network, self.optimizer, kept.total(g), start))
            else:
                so_far = argument("gradient", g.shape, start=start)
                each_round.append([(so_far, so_far + kept.total(g))])
        each_batch: list[Group] = []
        if self.optimizer and rounds > 1:
            for part in summed_parts(network, self.frozen_statistics):
                cleared = part, number(0).broadcast_to(*part.shape)
                each_batch.append([*step(network, self.optimizer, part, part.detail[1]), cleared])

        losses = [(argument("losses", (samples,)), backward.losses)]
        roles = _TRAINING_ROLES | dict.fromkeys(kept.groups, Role.KEPT)
        stages = [losses, *kept.groups.values()], each_round, each_batch
        return Loop(samples, kept.micro_batches, roles, *stages)


class _Kept:
    """What each micro-batch leaves for its round."""

    def __init__(self, micro_batches: int) -> None:
        self.micro_batches = micro_batches
        self.groups: dict[str, Group] = {}

    def total(self, gradient: Tensor) -> Tensor:
        """The round's sum of a micro-batch's gradient."""
        rows = tuple(map(self._keep, _to_keep(gradient)))
        if len(rows) == 1:
            return rows[0].sum(0)
        return Tensor("over_micro_batches", rows, gradient.shape, detail=gradient)

    def _keep(self, x: Tensor) -> Tensor:
        """(micro-batches, *x.shape). Rows of a power of two would compete for the cache's sets."""
        spaced = x.pad((0, 0), (0, 16)) if len(x.shape) == 2 and x.shape[1] % 256 == 0 else x
        name = f"kept{len(self.groups)}"
        self.groups[name] = [(argument(name, spaced.shape), spaced)]
        return argument(name, (self.micro_batches, *spaced.shape))[:, *map(slice, x.shape)]


def _to_keep(gradient: Tensor) -> Sequence[Tensor]:
    """A micro-batch's part of a gradient, or its two factors unless they are the larger by far.

    A dense or local layer's gradient is then multiplied out once a round, not once a micro-batch.
    A convolution's factors are as large as its work, and pay only where they are the smaller.
    """
    factors = gradient.operands if gradient.op in ("matmul", "kernel_gradient") else ()
    convolution = gradient.op == "kernel_gradient" and len(gradient.shape) == 3
    limit = gradient.size * (1 if convolution else 4)
    return factors if 0 < sum(x.size for x in factors) < limit else [gradient]
