"""How sure a model is of an answer, and when it had better give none.

A network is often sure of pictures that are nothing like its classes. So the confidence in a
class is its probability times two doubts, each from 0 to 1: whether the output lies near that
class's centre (RBF networks), and whether the picture's traits are those of the training pictures
(`gpunet.core.outliers`).
"""

import math

import numpy as np

from gpunet.backend.base import Array
from gpunet.core.network import Network

REJECT_BELOW = 0.5


def nearness(network: Network, y: Array) -> Array | float:
    """A soft step from 1 to 0, at half the distance that an all-zero pattern has to any centre."""
    if not network.gives_distances:
        return 1.0
    return (1 - np.tanh(10 * y / math.prod(network.stages[-1].input) - 5)) / 2
