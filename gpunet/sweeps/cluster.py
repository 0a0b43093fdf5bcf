"""The workers of an existing Dask cluster."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from gpunet import extras
from gpunet.errors import WorkerError
from gpunet.sweeps.pools import KEPT, Pool, new_sweep
from gpunet.sweeps.work import HELD, Shared

extras.require("distributed", "dask", "--scheduler")

import distributed  # noqa: E402
from distributed.comm.core import CommClosedError  # noqa: E402

_CONNECT_SECONDS = 10
_REJOIN_SECONDS = 30
"""A worker that died may be restarted, or replaced by an adaptive cluster."""


class Delivery(distributed.WorkerPlugin):
    """The scheduler keeps a plugin and hands it to each worker once, also to those that join
    later. Scattered data would be lost with the workers that held it."""

    def __init__(self, sweep: str, shared: Shared, device: str) -> None:
        self.name, self._held = sweep, (shared, device)

    def setup(self, worker: Any) -> None:
        HELD[self.name] = self._held

    def teardown(self, worker: Any) -> None:
        HELD.pop(self.name, None)


@contextmanager
def connect(address: str, shared: Shared, device: str) -> Iterator[Pool]:
    sweep, client = new_sweep(), _client(address)
    executor = client.get_executor(pure=False)
    try:
        client.register_plugin(Delivery(sweep, shared, device))
        yield Pool(sum(client.nthreads().values()), executor, sweep, _watcher(client, address))
    except ModuleNotFoundError as error:
        raise WorkerError(
            f"A worker at {address} lacks {error.name}. Install gpunet on every worker."
        ) from error
    except distributed.KilledWorker as error:
        raise WorkerError(
            f"A run killed several workers in a row, perhaps for lack of memory. {KEPT}"
        ) from error
    except (CancelledError, CommClosedError) as error:
        raise WorkerError(f"The scheduler at {address} has gone. {KEPT}") from error
    finally:
        if client.status == "running":
            with suppress(OSError, ValueError):  # it has gone, or never got the data
                executor.shutdown(wait=False)
                client.unregister_worker_plugin(sweep)
        client.close()


def _watcher(client: Any, address: str) -> Callable[[], None]:
    """The first worker is awaited without end, as in a batch queue, but not one that has gone."""
    last_seen = time.monotonic() if client.nthreads() else None

    def watch() -> None:
        nonlocal last_seen
        if client.status != "running":
            raise CommClosedError
        if client.nthreads():
            last_seen = time.monotonic()
        elif last_seen is not None and time.monotonic() - last_seen > _REJOIN_SECONDS:
            raise WorkerError(f"The last worker at {address} has gone. Start another. {KEPT}")

    return watch


def _client(address: str) -> Any:
    make: Any = distributed.Client
    try:
        return make(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise WorkerError(
            f"No Dask scheduler answers at {address}. Use the address that `dask scheduler` "
            "prints, such as tcp://127.0.0.1:8786."
        ) from error
