"""Who takes part in a case, and their turns.

Each library runs in a process of its own, and a turn ends only when that process has gone quiet:
thread pools spin for a while after their work, which would slow down whoever comes next.
"""

import gc
import os
import statistics
import time
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib import import_module
from multiprocessing import get_context
from types import ModuleType
from typing import Any

import numpy as np
import with_gpunet
from cases import Case
from contestant import TF32_TOLERANCES, TOLERANCES, Contestant, Trial

from gpunet.backend import cache

Row = dict[str, Any]

DRAWS = 3

FAR_BEHIND = 0.7
"""After two rounds, a peer that never reached this share of the best one's speed sits out."""


@dataclass(frozen=True)
class Host:
    """A library, and the settings that hold for its whole process."""

    library: str
    one_thread: bool = False
    tf32: bool = False

    def __str__(self) -> str:
        return self.library + ", 1 thread" * self.one_thread + ", TF32" * self.tf32


@dataclass(frozen=True)
class Entrant:
    host: Host
    method: str
    batch: int

    @property
    def name(self) -> str:
        """Its column in the report, which shows the best of the entrants with that name."""
        return f"{self.host.library} {self.method}".strip() + " TF32" * self.host.tf32


class Arena:
    """The processes of one run."""

    def __init__(self, device: str, rounds: int, turn_seconds: float) -> None:
        self.device, self.rounds, self.turn_seconds = device, rounds, turn_seconds
        self._processes: dict[Host, ProcessPoolExecutor] = {}

    def close(self) -> None:
        for process in self._processes.values():
            process.shutdown(cancel_futures=True)

    def describe(self, host: Host) -> Row:
        """The library's version and its best float32 matrix product, or why it cannot run."""
        try:
            return self._ask(host, _describe).result()
        except Exception as error:
            return {"failure": _reason(error)}

    def measure(self, case: Case, entrants: list[Entrant]) -> list[Row]:
        """A row per entrant: samples/s in each round, or the failure.

        Rounding can tip a max pooling's near tie, and with it the sign of one of Adam's first
        steps. Only a fault shows for all weights, so a difference has everyone start on others.
        """
        for seed in range(DRAWS):
            rows = self._measure(replace(case, seed=seed), entrants)
            if not any("ArithmeticError" in row.get("failure", "") for row in rows):
                break
        return rows

    def _measure(self, case: Case, entrants: list[Entrant]) -> list[Row]:
        rows: dict[Entrant, Row] = {
            each: {"name": each.name, "host": str(each.host), "batch": each.batch, "rates": []}
            for each in entrants
        }
        built = [self._ask(each.host, _build, case, each) for each in entrants]  # side by side
        own_groups = case.task == "train" and case.network.statistics
        checked_as = {
            each: replace(
                case, batch=each.batch, groups=not own_groups or each.host.library == "gpunet"
            )
            for each in entrants
        }
        references = {each: with_gpunet.reference(each) for each in set(checked_as.values())}
        _settle()

        def record(entrant: Entrant, answer: Future[Any]) -> Any:
            try:
                return answer.result()
            except Exception as error:
                rows[entrant] |= {"failure": _reason(error), "rates": []}

        def running() -> list[Entrant]:
            return [each for each in entrants if "failure" not in rows[each]]

        for each, answer in zip(entrants, built, strict=True):
            record(each, answer)
        for each in running():
            answer = self._ask(each.host, _check, each, references[checked_as[each]])
            rows[each]["errors"] = record(each, answer)
        for number in range(self.rounds):
            order = _contenders(running(), rows, number)
            for each in order[:: -1 if number % 2 else 1]:
                if turn := record(each, self._ask(each.host, _turn, each, self.turn_seconds)):
                    rows[each]["rates"].append(turn[0])
                    rows[each]["note"] = turn[1]
        for host in {each.host for each in entrants}:
            if self._ask(host, _clear).exception():  # it crashed: the next case gets a new one
                self._processes.pop(host).shutdown()
        return list(rows.values())

    def _ask(self, host: Host, function: Any, *arguments: Any) -> Future[Any]:
        if host not in self._processes:
            self._processes[host] = _launch(host, self.device)
        try:
            return self._processes[host].submit(function, *arguments)
        except RuntimeError as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed


def _contenders(entrants: list[Entrant], rows: dict[Entrant, Row], number: int) -> list[Entrant]:
    """Those who take round `number`. No time goes to peers that plainly decide nothing."""

    def contends(entrant: Entrant) -> bool:
        rates = rows[entrant]["rates"]
        if entrant.host.library == "gpunet" or not number:
            return True
        rivals = [
            statistics.median(rows[each]["rates"])
            for each in entrants
            if each.host.library != "gpunet"
            and each.host.tf32 == entrant.host.tf32
            and (number > 1 or each.name == entrant.name)
        ]
        return len(rates) == number and max(rates) >= FAR_BEHIND * max(rivals)

    return list(filter(contends, entrants))


def _reason(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"[:200]


def _launch(host: Host, device: str) -> ProcessPoolExecutor:
    folder = cache.folder() / "benchmarks" / ("one-thread" if host.one_thread else "all-threads")
    wanted = {
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "pytorch"),
        "JAX_COMPILATION_CACHE_DIR": str(folder / "jax"),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if device == "cpu":  # a pool of compilers would still be starting during the first turns
        wanted["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if host.one_thread:
        wanted["PJRT_NPROC"] = "1"
    if host.library != "gpunet":
        # glibc would hand large blocks back after each step, and a peer would wait for new pages.
        wanted |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}
    added = wanted.keys() - os.environ.keys()
    os.environ.update({name: wanted[name] for name in added})
    process = ProcessPoolExecutor(1, get_context("spawn"))
    process.submit(_arrive, host, device)  # starts it, with this environment
    for name in added:
        del os.environ[name]
    return process


# The rest runs in the libraries' processes.

_here: dict[str, Any] = {}
_built: dict[Entrant, tuple[Contestant, Trial]] = {}
_step_seconds: dict[Entrant, float] = {}


def _arrive(host: Host, device: str) -> None:
    _here.update(host=host, device=device)


def _library() -> ModuleType:
    host = _here["host"]
    module = import_module(f"with_{host.library.lower()}")
    if "version" not in _here:
        _here["version"] = module.start(_here["device"], host.one_thread, host.tf32)
    return module


def _describe() -> Row:
    library, size = _library(), 2048 if _here["device"] == "cpu" else 8192
    if not hasattr(library, "product"):
        return {"version": _here["version"]}
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    multiply, seconds = library.product(matrix, _here["device"]), []
    for _ in range(6):
        start = time.perf_counter()
        multiply()
        seconds.append(time.perf_counter() - start)
    _settle()
    return {"version": _here["version"], "matmul_flops": 2 * size**3 / min(seconds)}


def _build(case: Case, entrant: Entrant) -> None:
    contestant = _library().build(replace(case, batch=entrant.batch), entrant.method)
    _built[entrant] = contestant, contestant.trial()
    _settle()


def _check(entrant: Entrant, reference: Trial) -> dict[str, float]:
    contestant, trial = _built[entrant]
    errors = contestant.errors(trial, reference)
    for what, error in errors.items():
        if not error <= (TF32_TOLERANCES if entrant.host.tf32 else TOLERANCES)[what]:
            raise ArithmeticError(f"its {what} differ from the NumPy engine's by {error:.1e}")
    _settle()
    return errors


def _turn(entrant: Entrant, seconds: float) -> tuple[float, str]:
    """Samples/s over about `seconds`. Runs that come out much shorter only warm up and gauge."""
    contestant = _built[entrant][0]
    seconds *= contestant.turns
    gc.disable()
    while True:
        known = entrant in _step_seconds
        steps = contestant.possible(max(1, round(seconds / _step_seconds.get(entrant, seconds))))
        taken = contestant.seconds(steps)
        _step_seconds[entrant] = taken / steps
        if taken >= seconds / 2 and (known or steps == 1):
            break
    gc.enable()
    _settle()
    return steps * entrant.batch / taken, contestant.note


def _clear() -> None:
    _built.clear()
    _step_seconds.clear()
    if "version" in _here and hasattr(_library(), "clear"):
        _library().clear()
    _settle()


def _settle() -> None:
    """Wait, for a second at most, until this process's threads have stopped spinning."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)
        if time.process_time() - before < 0.001:
            return
