"""How the learning rate moves. A schedule maps the share of the run done to a factor on it."""

import hashlib
from collections.abc import Callable

import numpy as np

from gpunet.backend.base import Array
from gpunet.layers.settings import number

Schedule = str | Callable[[float], float]

_WARM_UP = 0.15


def one_cycle(done: Array) -> Array:
    """Up in a straight line from a 25th of the rate, then down to zero along a half cosine."""
    falling = (1 + np.cos(np.pi * (done - _WARM_UP) / (1 - _WARM_UP))) / 2
    return np.where(done < _WARM_UP, 0.04 + 0.96 * done / _WARM_UP, falling)


def step(done: Array) -> Array:
    """The whole rate, a tenth of it from half way, and a hundredth for the last quarter."""
    return np.select([done < 0.5, done < 0.75], [1, 0.1], 0.01)


def paper(done: Array) -> Array:
    """The steps of the 1998 paper, which come after 2, 5, 8 and 12 of its 20 passes."""
    factors = np.array([1, 0.4, 0.2, 0.1, 0.02])
    return factors[np.searchsorted(np.array([2, 5, 8, 12]) / 20, done, side="right")]


SCHEDULES: dict[str, Callable[[Array], Array]] = {
    "one-cycle": one_cycle,
    "step": step,
    "paper": paper,
    "constant": np.ones_like,
}


def factors(schedule: Schedule, done: Array) -> Array:
    """A user's function is called with one number at a time."""
    if isinstance(schedule, str):
        return SCHEDULES[schedule](done)
    return np.array(
        [number(f"schedule({x:g})", np.asarray(schedule(x))[()], 0) for x in done.tolist()]
    )


def describe_function(schedule: Callable[[float], float]) -> dict[str, object]:
    """A file holds no code, so a function is known by its values at a thousand points."""
    values = factors(schedule, (np.arange(1000) + 0.5) / 1000).astype("<f4")
    return {"kind": "function", "custom": True, "values": hashlib.sha256(values.data).hexdigest()}
