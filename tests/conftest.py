"""Every test sees a machine with no GPU, unless it asks for the `gpu` or `emulated` fixture."""

import functools
import shutil
import sys

import emulator
import gpunet_cuda
import pytest
from hypothesis import HealthCheck, settings

from gpunet.backend.cupy import devices

settings.register_profile(
    "gpunet",
    deadline=None,
    derandomize=True,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("gpunet")


@functools.cache
def real_gpu():
    """The name of the GPU, or None. One that is present but broken fails the tests that use it."""
    if not devices.driver_version():
        return None
    import cupy

    if not cupy.cuda.is_available():
        return None
    return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()


def pytest_configure():
    real_gpu()  # Before any test hides it.


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"GPU tests ran on: {real_gpu() or 'the CUDA emulator (no GPU)'}")


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path_factory):
    """Keep gpunet's cache out of the home folder, and hide the GPU, from subprocesses too."""
    monkeypatch.setenv("GPUNET_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    if not {"gpu", "emulated"} & set(request.fixturenames):
        monkeypatch.setattr(devices, "driver_version", lambda: 0)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def emulated(monkeypatch):
    """The emulated GPU, even beside a real one: set its limits and read its counts."""
    with emulator.installed():
        yield emulator.machine
        monkeypatch.undo()  # or it would later put parts of the emulator back


@pytest.fixture
def gpu(request):
    """The `cupy` module: the real one where there is a GPU, and otherwise the stand-in."""
    if not real_gpu():
        request.getfixturevalue("emulated")
    return sys.modules["cupy"]


@pytest.fixture
def edit_kernel(monkeypatch, tmp_path):
    """Replaces text in a copy of cuda/, which gpunet then reads."""
    copy = shutil.copytree(gpunet_cuda.__path__[0], tmp_path / "cuda")
    monkeypatch.setattr(gpunet_cuda, "__path__", [str(copy)])

    def edit(name, old, new):
        text = (copy / name).read_text()
        assert text.count(old) == 1
        (copy / name).write_text(text.replace(old, new))

    return edit


@pytest.fixture
def gpu_command(gpu):
    """What stands for `gpunet` in a subprocess that is to see the same GPU as `gpu`."""
    if real_gpu():
        return [sys.executable, "-c", "from gpunet_cli.main import main; main(prog_name='gpunet')"]
    return emulator.COMMAND
