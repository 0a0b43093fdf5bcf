"""Muon (Jordan and others, 2024): momentum, with each layer's step made an orthogonal matrix.

A few directions dominate a layer's gradient. Muon moves equally far in all of them, and so the line
network learns much faster than it does with Adam.
"""

import numpy as np

from gpunet.backend.base import Array
from gpunet.backend.numpy import blas
from gpunet.core.network import Network

_MOMENTUM, _DECAY = 0.9, 0.1
_SIZE = 0.2
"""The root mean square of a step, in rates. Adam's is about the same."""


class Muon:
    """Works on the host, on a network whose layers each have a weight and a bias."""

    def __init__(self, network: Network) -> None:
        self._velocity = np.zeros(network.size, np.float32)
        places = network.views(np.arange(network.size))
        self._matrices = [
            np.column_stack([weight.reshape(len(weight), -1), places[name[:-6] + "bias"]])
            for name, weight in places.items()
            if name.endswith(".weight")
        ]

    def step(self, vector: Array, gradient: Array, rate: float) -> None:
        """Change the vector in place, with Nesterov's momentum and decoupled weight decay."""
        self._velocity = _MOMENTUM * self._velocity + gradient
        ahead = _MOMENTUM * self._velocity + gradient
        vector *= 1 - rate * _DECAY
        with blas.one_thread:
            for places in self._matrices:
                size = rate * _SIZE * max(places.shape) ** 0.5
                vector[places] -= size * orthogonalised(ahead[places])


def orthogonalised(x: Array) -> Array:
    """The matrix with its singular values brought near to 1, by five Newton-Schulz steps."""
    x = x / (np.linalg.norm(x) + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x
