"""Cuts a program's rounds into calls, and finds out how many workers they are best given.

Whether a step of some microseconds gains by another core depends on how far apart the cores are,
and on what else runs: across two chiplets, handing over the weights can cost more than the step.
That can only be timed. The number of workers changes no bit of a result, so timing may decide it.
"""

from collections.abc import Iterator
from time import perf_counter

CALL_CYCLES = 500_000_000
"""About a fifth of a second of one core. Ctrl-C is seen between calls."""

TRIAL_CYCLES = 10_000_000
"""Rounds that are longer than this gain by every worker, and are not timed."""

_CYCLES_BETWEEN_TRIALS = 60 * TRIAL_CYCLES
_LONE_CYCLES = 150_000
"""A job of one round that is longer than this gains by every worker."""
_LONE_TRIAL, _LONE_PERIOD = 15, 2000
"""In calls: how many are timed with each number of workers, and how often."""

Call = tuple[int, int, int]
"""Its first round, the round that it stops before, and its number of workers."""


class Pacing:
    """For rounds of so many cycles each."""

    def __init__(self, cycles: int, most_workers: int) -> None:
        self._most = self._workers = most_workers
        self._cycles, self._trial = cycles, TRIAL_CYCLES // cycles if most_workers > 1 else 0
        self._since_trial, self._fewer = _CYCLES_BETWEEN_TRIALS, True
        self._lone_calls, self._lone_seconds = 0, list[float]()

    def calls(self, rounds: int) -> Iterator[Call]:
        """Make each call before asking for the next."""
        first = 0
        while first < rounds:
            if (
                self._since_trial >= _CYCLES_BETWEEN_TRIALS
                and 0 < 2 * self._trial <= rounds - first
            ):
                yield from self._compare(first)
                first, self._since_trial = first + 2 * self._trial, 0
                continue
            stop = min(rounds, first + CALL_CYCLES // self._cycles + 1)
            yield first, stop, self._workers
            first, self._since_trial = stop, self._since_trial + (stop - first) * self._cycles

    def lone_call(self) -> Iterator[Call]:
        """For a job of one round, such as one sample's answer. A trial is spread over many jobs."""
        place, self._lone_calls = self._lone_calls, (self._lone_calls + 1) % _LONE_PERIOD
        if place >= 2 * _LONE_TRIAL or not self._trial or self._cycles > _LONE_CYCLES:
            yield 0, 1, self._workers
            return
        began = perf_counter()
        yield 0, 1, self._most if place < _LONE_TRIAL else 1
        self._lone_seconds[place:] = [perf_counter() - began]
        if len(seconds := self._lone_seconds) == 2 * _LONE_TRIAL:
            shared, alone = (sorted(seconds[n:][:_LONE_TRIAL]) for n in (0, _LONE_TRIAL))
            self._workers = 1 if alone[_LONE_TRIAL // 2] < shared[_LONE_TRIAL // 2] else self._most

    def _compare(self, first: int) -> Iterator[Call]:
        """The present number against half or twice as many, whichever last gained."""
        self._fewer = self._workers == self._most or (self._workers > 1 and self._fewer)
        other = (self._workers + 1) // 2 if self._fewer else min(2 * self._workers, self._most)
        seconds = {}
        for workers, start in ((self._workers, first), (other, first + self._trial)):
            began = perf_counter()
            yield start, start + self._trial, workers
            seconds[workers] = perf_counter() - began
        fewer, more = sorted(seconds)
        self._workers = fewer if seconds[fewer] < 0.9 * seconds[more] else more
        self._fewer = self._fewer == (self._workers == other)
