"""Workers that hold a sweep's data: this process, or a pool of processes on this machine."""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe
from typing import TypeVar

from gpunet.backend.cupy.devices import gpu_count
from gpunet.backend.processor import cores
from gpunet.engines.choice import Engines
from gpunet.errors import WorkerError
from gpunet.sweeps import startup
from gpunet.sweeps.work import HELD, Shared

T = TypeVar("T")
R = TypeVar("R")

KEPT = "Finished runs are saved, and the same sweep does the rest."


@dataclass(frozen=True)
class Pool:
    size: int
    executor: Executor | None
    """None for this process."""
    sweep: str
    """Where its workers find the data in `HELD`."""

    def each(self, function: Callable[[str, T], R], items: Iterable[T]) -> Iterator[R]:
        """function(sweep, item) for every item, in the order in which they finish."""
        calls = [partial(function, self.sweep, item) for item in items]
        if not self.executor:
            return (call() for call in calls)
        return (future.result() for future in as_completed(map(self.executor.submit, calls)))


def new_sweep() -> str:
    return f"gpunet-{uuid.uuid4().hex}"


def devices(engines: Engines, device: str, workers: int | None) -> list[str]:
    """Each worker's device: one worker per core or per GPU, unless told how many."""
    backend = engines.backend
    if backend.name == "cpu":
        names = ["cpu"] * cores()
    elif ":" in device:
        names = [backend.name]
    else:
        names = [f"gpu:{n}" for n in range(gpu_count())]
    return [names[n % len(names)] for n in range(workers or len(names))]


@contextmanager
def here(shared: Shared, device: str) -> Iterator[Pool]:
    pool = Pool(1, None, new_sweep())
    HELD[pool.sweep] = shared, device
    try:
        yield pool
    finally:
        del HELD[pool.sweep]


@contextmanager
def processes(shared: Shared, devices: list[str]) -> Iterator[Pool]:
    """Unlike the standard pool, loky neither forks a CUDA context nor runs the user's script
    again, and it can send the custom layers that a script or a notebook defines."""
    import loky

    free = loky.backend.get_context().SimpleQueue()
    for device in devices:
        free.put(device)
    lifeline, held_end = Pipe(duplex=False)
    sweep, parcel = new_sweep(), [pickle.dumps(shared)]
    executor = loky.ProcessPoolExecutor(
        len(devices), initializer=startup.start, initargs=(sweep, parcel, free, lifeline)
    )
    with lifeline, held_end:
        try:
            yield Pool(len(devices), executor, sweep)
        except BrokenExecutor as error:
            raise WorkerError(
                f"A worker was killed, perhaps for lack of memory: try fewer --workers. {KEPT}"
            ) from error
        finally:
            executor.shutdown(kill_workers=True)
