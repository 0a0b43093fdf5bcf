"""Workers that hold a sweep's data: this process, or a pool of processes on this machine."""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe, current_process
from queue import Empty, SimpleQueue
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
_ALONE = "Run the sweep in this process, with --workers 1 (workers=1)."


@dataclass(frozen=True)
class Pool:
    size: int
    executor: Executor | None
    """None for this process."""
    sweep: str
    """Where its workers find the data in `HELD`."""
    watch: Callable[[], None] = lambda: None
    """Is called every second of waiting, and raises if no result can come any more."""

    def each(self, function: Callable[[str, T], R], items: Iterable[T]) -> Iterator[R]:
        """function(sweep, item) for every item, in the order in which they finish."""
        calls = [partial(function, self.sweep, item) for item in items]
        if not self.executor:
            yield from (call() for call in calls)
            return
        finished: SimpleQueue[Future[R]] = SimpleQueue()
        for call in calls:
            self.executor.submit(call).add_done_callback(finished.put)
        for _ in calls:
            yield self._next(finished).result()

    def _next(self, finished: SimpleQueue[T]) -> T:
        while True:
            with suppress(Empty):
                return finished.get(timeout=1)
            self.watch()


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
    if current_process().daemon:
        raise WorkerError(f"A daemon process cannot start workers. {_ALONE}")
    sweep, parcel = new_sweep(), [pickle.dumps(shared)]
    lifeline, held_end = Pipe(duplex=False)
    try:
        import loky

        free = loky.backend.get_context().SimpleQueue()
        for device in devices:
            free.put(device)
        executor = loky.ProcessPoolExecutor(
            len(devices), initializer=startup.start, initargs=(sweep, parcel, free, lifeline)
        )
    except (ImportError, NotImplementedError, OSError) as error:
        raise WorkerError(
            f"Worker processes need shared memory (/dev/shm), which fails here: {error}. {_ALONE}"
        ) from error
    with lifeline, held_end:
        try:
            yield Pool(len(devices), executor, sweep)
        except BrokenExecutor as error:
            raise WorkerError(
                f"A worker was killed, perhaps for lack of memory: try fewer --workers. {KEPT}"
            ) from error
        finally:
            executor.shutdown(kill_workers=True)
