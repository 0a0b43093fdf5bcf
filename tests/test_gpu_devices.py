"""Which device and engine are taken, and what is said when the GPU cannot be used."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from gpunet import Model, Network, networks
from gpunet.backend.cupy import devices
from gpunet.engines import self_check
from gpunet.engines.choice import Engines
from gpunet.errors import DeviceError, LimitError, SettingError
from gpunet.layers import Conv, Custom, Dense

SMALL = Network((2, 9), [Conv(2, 3, table=[[0], [0, 1]], activation="sigmoid"), Dense(3)])
ARRAY_FAULT = "array/windows.cu", "sum += a.at[s] * b.at[s]", "sum += a.at[s] * b.at[0]"
BATCH_1_FAULT = "kernels/descend.cu", "target, 1.0f", "target, -1.0f"


@pytest.fixture(autouse=True)
def cache(isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUNET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def cupy(emulated):
    return sys.modules["cupy"]


@pytest.fixture
def trials(monkeypatch):
    """The names of the engines that were compared with NumPy."""
    names, difference = [], self_check.Trial.difference

    def counted(trial, engine, batch_size):
        names.append(engine.name)
        return difference(trial, engine, batch_size)

    monkeypatch.setattr(self_check.Trial, "difference", counted)
    return names


def failing(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


def assert_refused(reason, network=SMALL, engine="auto"):
    """`gpu` fails in one line, and `auto` gives the same reason and takes the CPU."""
    with pytest.raises(DeviceError, match=reason) as failure:
        Engines(network, "gpu", engine)
    assert "\n" not in str(failure.value)
    with pytest.warns(RuntimeWarning, match=reason):
        engines = Engines(network, "auto", engine)
    assert engines.backend.name == engines.pick(8).backend.name == "cpu"
    assert engines.note.startswith("cpu") and str(failure.value) in engines.note


def test_without_a_driver_auto_is_silent_and_never_imports_cupy():
    code = (
        "import sys, gpunet.backend.cupy.devices as d; d.driver_version = lambda: 0;"
        "import gpunet;"
        "print(gpunet.Model(gpunet.networks.linear()).device, 'cupy' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("cpu False\n", "")


def test_the_drivers_version_is_read_from_its_library(monkeypatch):
    def report(pointer):
        pointer._obj.value = 12040

    monkeypatch.undo()
    monkeypatch.setattr("ctypes.CDLL", lambda name: SimpleNamespace(cuDriverGetVersion=report))
    assert devices.dotted(devices.driver_version()) == "12.4"
    monkeypatch.setattr("ctypes.CDLL", failing(OSError()))
    assert devices.driver_version() == 0


@pytest.mark.parametrize("wish", [{"device": "gpu"}, {"device": "gpu:1"}])
def test_without_a_driver_the_gpu_is_an_error(wish):
    with pytest.raises(DeviceError, match=r"no NVIDIA driver\. Install"):
        Engines(SMALL, **wish)


@pytest.mark.parametrize(
    ("device", "engine", "message"),
    [
        ("mps", "auto", "Unknown device 'mps'. Use auto, cpu, gpu or gpu:N"),
        ("gpu:-1", "auto", "Unknown device"),
        (0, "auto", "Unknown device 0"),
        ("cpu", "fast", "Unknown engine 'fast'"),
    ],
)
def test_wishes_that_make_no_sense(device, engine, message):
    with pytest.raises(SettingError, match=message):
        Engines(SMALL, device, engine)


@pytest.mark.parametrize(("driver", "build"), [(12040, "cuda12x"), (13010, "cuda13x")])
def test_missing_cupy_names_the_build_for_the_driver(monkeypatch, driver, build):
    monkeypatch.setattr(devices, "driver_version", lambda: driver)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr("importlib.metadata.distributions", list)
    assert_refused(f"CuPy, which is not installed. Run: pip install .cupy-{build}")


@pytest.mark.parametrize("version", ["9.6.0", "13.6.0", "14.2.0rc1"])
def test_an_old_cupy_is_named_as_the_cause(cupy, monkeypatch, version):
    monkeypatch.setattr(cupy, "__version__", version)
    assert_refused(rf"CuPy {version} is too old: gpunet needs 14\.3\. Run: .*\[ctk\]>=14\.3")


def test_a_driver_from_before_cuda_12(monkeypatch):
    monkeypatch.setattr(devices, "driver_version", lambda: 11080)
    assert_refused(r"CUDA 11\.8, which is too old.*Update the driver")


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ("cudaErrorInsufficientDriver: CUDA driver version is insufficient", "too old for this"),
        ("cudaErrorNoDevice: no CUDA-capable device is detected", "finds no GPU"),
        ("cudaErrorUnknown: unknown error", r"does not start \(cudaErrorUnknown"),
    ],
)
def test_cuda_that_does_not_start(cupy, monkeypatch, status, reason):
    runtime = cupy.cuda.runtime
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(runtime, "getDeviceCount", failing(runtime.CUDARuntimeError(status)))
    assert_refused(reason)


def test_a_gpu_that_the_environment_hides(emulated, monkeypatch):
    emulated.devices = 0
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_refused("CUDA_VISIBLE_DEVICES='' leaves no GPU")


@pytest.mark.parametrize(
    ("name", "error", "reason"),
    [
        ("RawKernel", RuntimeError("\nFailure finding libnvrtc.so\nin"), r"libnvrtc.so\).*\[ctk\]"),
        ("RawKernel", Exception("invalid value for --gpu-architecture"), "Older GPUs need"),
        ("zeros", RuntimeError("cudaErrorMemoryAllocation: out of memory"), "no free memory"),
        ("zeros", RuntimeError("cudaErrorDevicesUnavailable: busy"), "does not work"),
    ],
)
def test_what_fails_only_at_its_first_use(cupy, monkeypatch, name, error, reason):
    monkeypatch.setattr(cupy, name, failing(error))
    assert_refused(reason)


@pytest.mark.parametrize(
    ("driver", "present", "advice"),
    [
        (13000, "cupy-cuda12x", 'pip install "cupy-cuda12x'),
        (13000, "cupy-cuda13x", 'pip install "cupy-cuda13x'),
        (12040, "cupy-cuda13x", 'pip uninstall -y cupy-cuda13x && pip install "cupy-cuda12x'),
        (13000, "cupy", 'pip uninstall -y cupy && pip install "cupy-cuda13x'),
        (13000, "cupy-cuda12x cupy-cuda13x", "pip uninstall -y cupy-cuda12x cupy-cuda13x && pip"),
    ],
)
def test_the_advice_never_leaves_two_cupys(cupy, monkeypatch, driver, present, advice):
    installed = [SimpleNamespace(name=name) for name in ("numpy", *present.split())]
    monkeypatch.setattr("importlib.metadata.distributions", lambda: installed)
    monkeypatch.setattr(devices, "driver_version", lambda: driver)
    missing = property(failing(ImportError("libcublas.so.12: cannot open")))
    monkeypatch.setattr(cupy.cuda.Device, "cublas_handle", missing)
    assert_refused(f"lacks a CUDA library .* Run: {advice}")


def test_gpus_are_chosen_by_number(emulated, cupy):
    emulated.devices = 2
    engines = Engines(SMALL, "gpu:1", "array")
    assert engines.note == "gpu:1 (CUDA emulator, 8 GiB)"
    with engines.backend.active():
        assert cupy.cuda.runtime.getDevice() == 1
    with pytest.raises(DeviceError, match=r"There is no gpu:2\. Use gpu:0, gpu:1"):
        Engines(SMALL, "gpu:2")


def test_auto_takes_the_gpu_and_fuses_a_small_network(gpu):
    engines = Engines(SMALL)
    assert engines.note.startswith("gpu:0 (")
    assert engines.pick(1).name == engines.pick(1024).name == "fused"
    assert Engines(SMALL, "gpu", "array").pick(64).name == "array"


def test_a_wide_dense_network_is_fused_at_small_batches_only(emulated):
    network = networks.mlp(300, (300,), 4)
    engines = Engines(network)
    assert (engines.pick(32).name, engines.pick(65_536).name) == ("fused", "array")
    assert Engines(network, engine="fused").pick(65_536).name == "fused"


def test_a_network_that_does_not_fit_is_not_fused(emulated):
    emulated.shared_memory, network = 4096, networks.linear(1300, 2)
    assert Engines(network).pick(8).name == "array"
    with pytest.raises(LimitError, match=r"needs 5,\d\d\d bytes .* has 4,096"):
        Engines(network, engine="fused")


def test_the_fused_engine_runs_on_the_cpu_where_a_driver_has_no_cupy(emulated, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_refused("needs CuPy", engine="fused")
    with pytest.warns(RuntimeWarning):
        assert Engines(SMALL, engine="fused").pick(8).name == "fused"


def test_running_out_of_memory_says_what_to_lower(emulated):
    model = Model(networks.mlp(2, (1000,), 2), device="gpu", engine="array")
    emulated.memory = 20_000_000
    with pytest.raises(LimitError, match=r"gpu:0 .* out of memory\. Lower the batch size"):
        model.fit(np.arange(16_000.0).reshape(-1, 2), np.arange(8000) % 2, batch_size=8000)


@pytest.mark.parametrize(
    ("engine", "fault"),
    [
        ("array", ARRAY_FAULT),
        ("auto", ("activations.cuh", "y * (1.0f - y)", "y * (1.01f - y)")),
    ],
)
def test_a_wrong_kernel_is_caught_despite_an_earlier_verdict(gpu, edit_kernel, engine, fault):
    name = Engines(SMALL, "gpu", engine).pick(64).name
    edit_kernel(*fault)
    assert_refused(f"the {name} engine differs from NumPy", engine=engine)


@pytest.mark.parametrize("fault", [ARRAY_FAULT, BATCH_1_FAULT], ids=["array", "batch 1"])
def test_kernels_that_a_default_run_does_not_use_are_checked_at_first_use(gpu, edit_kernel, fault):
    def fitted(model):
        samples = np.random.default_rng(0).random((6, 2, 9))
        model.fit(samples, np.arange(6) % 3, recipe="paper", epochs=1)
        return model.state.vector

    edit_kernel(*fault)
    with pytest.raises(DeviceError, match="differs from NumPy"):
        fitted(Model(SMALL, device="gpu"))
    model = Model(SMALL)
    assert model.device == "gpu:0"
    with pytest.warns(RuntimeWarning, match="differs from NumPy"):
        assert np.array_equal(fitted(model), fitted(Model(SMALL, device="cpu")))
    assert model.device == "cpu"


def test_a_default_run_compiles_the_fused_kernels_and_one_probe(emulated):
    model, samples = Model(SMALL), np.random.default_rng(0).random((16, 2, 9))
    model.fit(samples, np.arange(16) % 3, epochs=1)
    model.predict(samples[:1])
    assert set(emulated.kernels) == {"elementwise", "infer", "differentiate", "update"}
    assert emulated.kernels["elementwise"] == 1


def test_a_kernel_that_does_not_compile_is_caught(gpu, edit_kernel):
    edit_kernel("array/reductions.cu", "lanes, 0.0f", "lanes, undeclared")
    assert_refused("the array engine fails .*undeclared", engine="array")


def test_a_verdict_is_kept_until_the_network_or_a_version_changes(gpu, trials, monkeypatch):
    for _ in range(2):
        assert Engines(SMALL).array
    assert trials == ["fused", "array"]
    Engines(networks.linear(3, 2), engine="array")
    monkeypatch.setattr(gpu, "__version__", "99")
    Engines(SMALL, engine="array")
    assert trials[2:] == ["array", "array"]


@pytest.mark.parametrize("damage", [b"", b"1.5", b"\xff\n"])
def test_a_verdict_that_was_cut_short_or_damaged_is_made_again(gpu, trials, cache, damage):
    Engines(SMALL, "gpu", "array")
    (verdict,) = (cache / "verdicts").iterdir()
    verdict.write_bytes(damage)
    Engines(SMALL, "gpu", "array")
    assert len(trials) == 2


def test_a_cache_that_cannot_be_written_stops_nothing(gpu, cache):
    cache.write_text("a file, where a folder is wanted")
    assert Engines(SMALL, "gpu", "array").backend.name == "gpu:0"


def test_a_users_layer_that_needs_numpy_is_left_to_the_cpu(gpu):
    class HostOnly(Custom):
        def forward(self, x):
            return np.asarray(x) * 2

        def backward(self, x, dy):
            return dy * 2

    assert_refused("fails .Implicit conversion", Network(3, [HostOnly(), Dense(2)]))
