"""How the learning rate moves. A schedule maps the share of the run done to a factor on it."""

from collections.abc import Callable

import numpy as np

from gpunet.backend.base import Array

_WARM_UP = 0.15


def one_cycle(done: Array) -> Array:
    """Up in a straight line from a 25th of the rate, then down to zero along a half cosine."""
    falling = (1 + np.cos(np.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2
    return np.where(done < _WARM_UP, 0.04 + 0.96 * done / _WARM_UP, falling)


def paper(done: Array) -> Array:
    """The steps of the 1998 paper, which come after 2, 5, 8 and 12 of its 20 passes."""
    factors = np.array([1, 0.4, 0.2, 0.1, 0.02])
    return factors[np.searchsorted(np.array([2, 5, 8, 12]) / 20, done, side="right")]


SCHEDULES: dict[str, Callable[[Array], Array]] = {
    "one-cycle": one_cycle,
    "paper": paper,
    "constant": np.ones_like,
}
