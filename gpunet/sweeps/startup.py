"""A worker process's first steps.

The parent starts its workers one after another, and waits while each reads its arguments. So this
module imports nothing heavy, and the data arrives still pickled.
"""

import atexit
import os
import pickle
import signal
from multiprocessing import connection
from threading import Thread
from typing import Any


def start(sweep: str, parcel: list[bytes], free_devices: Any, lifeline: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's business
    Thread(target=_end_with_parent, args=(lifeline,), daemon=True).start()
    from gpunet.sweeps.work import HELD

    device = free_devices.get()
    atexit.register(free_devices.put, device)  # for its successor: loky replaces workers that grow
    HELD[sweep] = pickle.loads(parcel.pop()), device  # popped, or the process would keep both


def _end_with_parent(lifeline: Any) -> None:
    """The pipe closes however the parent ends, even by kill -9."""
    connection.wait([lifeline])
    os._exit(1)
