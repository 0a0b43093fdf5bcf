"""The workers of an existing Dask cluster."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from gpunet.errors import WorkerError
from gpunet.io import extras
from gpunet.sweeps.pools import KEPT, Pool, new_sweep
from gpunet.sweeps.work import HELD, Shared

extras.require("distributed", "dask", "--scheduler")

import distributed  # noqa: E402
from distributed.comm.core import CommClosedError  # noqa: E402

_CONNECT_SECONDS = 10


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
        yield Pool(sum(client.nthreads().values()), executor, sweep)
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


def _client(address: str) -> Any:
    make: Any = distributed.Client
    try:
        return make(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise WorkerError(
            f"No Dask scheduler answers at {address}. Use the address that `dask scheduler` "
            "prints, such as tcp://127.0.0.1:8786."
        ) from error
