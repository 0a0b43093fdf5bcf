"""Runs gpunet's CUDA kernels, and the CuPy code around them, on the CPU.

Tests ask for the `gpu` fixture, or for `emulated` to read `machine`'s counts and set its limits.
"""

import contextlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from . import cublas, cupy
from .machine import KernelFault, machine

__all__ = ["COMMAND", "KernelFault", "installed", "machine"]

COMMAND = [sys.executable, os.fspath(Path(__file__).with_name("launcher.py"))]
"""Stands for `gpunet` in a subprocess that is to see the emulated GPU."""


@contextlib.contextmanager
def installed(**limits):
    """Within this, `import cupy` gives the stand-in and gpunet finds a driver."""
    machine.reset(**limits)
    # All of the real CuPy goes: its lazy modules would load against the stand-in when touched.
    names = [name for name in sys.modules if name.partition(".")[0] in ("cupy", "cupyx", "nvmath")]
    hidden = {name: sys.modules.pop(name) for name in names}
    stand_ins = {"cupy": cupy, "nvmath.bindings": SimpleNamespace(cublas=cublas)}
    sys.modules.update(stand_ins)
    try:
        package = "gpunet.backend.cupy"
        with (
            mock.patch(f"{package}.devices.driver_version", cupy.cuda.runtime.driverGetVersion),
            mock.patch(f"{package}.driver.has_context", lambda index: index in machine.opened),
        ):
            yield cupy
    finally:
        for name in stand_ins:
            del sys.modules[name]
        sys.modules.update(hidden)
