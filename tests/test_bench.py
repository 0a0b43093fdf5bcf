"""gpunet check and gpunet bench."""

import functools
import itertools
import json

import pytest
from click.testing import CliRunner
from gpunet_cli.main import main

from gpunet import networks
from gpunet.engines import self_check
from gpunet.engines.array import ArrayEngine
from gpunet.engines.choice import Engines
from gpunet.engines.fused import FusedEngine
from gpunet.tools import bench

NETWORK = """
from gpunet import networks

def network(input_shape, outputs):
    return networks.mlp({}, (3,), 2)
"""


@pytest.fixture
def run(isolated, monkeypatch, tmp_path):
    """Runs a command on a tiny network, under a clock that moves one second at every look."""
    monkeypatch.setenv("GPUNET_CACHE", str(tmp_path))
    monkeypatch.setattr(bench, "perf_counter", functools.partial(next, itertools.count()))
    monkeypatch.setattr(bench, "_DATA_BYTES", 64)

    def run(*words, inputs=4):
        (tmp_path / "tiny.py").write_text(NETWORK.format(inputs))
        arguments = [*words, "--network", str(tmp_path / "tiny.py")]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run


def test_check_without_a_gpu_gives_the_reason_and_fails(run):
    result = run("check")
    assert result.exit_code == 1
    assert result.stdout.startswith("gpu: There is no NVIDIA driver. Install")


def test_check_compares_both_engines_with_numpy(gpu, run):
    result = run("check", "--json", "--batch-size", "1")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["ok"]
    assert [row["engine"] for row in report["rows"][:2]] == ["array", "fused"]
    assert all(row["difference"] < 1e-4 for row in report["rows"])
    assert "fused engine: agrees with NumPy" in run("check").stdout


def test_check_passes_a_network_that_is_too_large_to_fuse(emulated, run):
    emulated.shared_memory = 4096
    result = run("check", inputs=1100)
    assert result.exit_code == 0 and "but the GPU has 4,096" in result.stdout


def test_a_wrong_engine_fails_check_and_is_not_timed(gpu, run, monkeypatch):
    assert run("check").exit_code == 0
    outputs = FusedEngine.outputs
    monkeypatch.setattr(FusedEngine, "outputs", lambda *arguments: 1.01 * outputs(*arguments))
    result = run("check")
    assert result.exit_code == 1 and "fused engine differs from NumPy by 0.01" in result.stdout
    fused = json.loads(run("bench", "--json").stdout)["rows"][3]
    assert "differs" in fused["problem"] and "training" not in fused


def test_bench_counts_the_samples_of_every_device_and_engine(emulated, run):
    emulated.devices = 2
    rows = json.loads(run("bench", "--json", "--batch-size", "5").stdout)["rows"]
    assert [f"{row['device']} {row['engine']}" for row in rows] == [
        *("cpu fused", "cpu array", "gpu:0 array", "gpu:0 fused", "gpu:1 array", "gpu:1 fused")
    ]
    for row in rows:
        assert row["training"] == {"median": 5, "spread": 0, "speed_up": 1}
        assert row["inference"]["median"] == 16


def test_bench_shows_an_absent_gpu_as_a_row_with_the_reason(run):
    result = run("bench")
    header, cpu, _, gpu, _, hardware, reason = result.stdout.splitlines()
    assert result.exit_code == 0 and "training/s" in header and " core" in hardware
    assert cpu.split()[:5] == ["cpu", "fused", "64", "0%", "1.0x"]
    assert gpu.startswith("gpu ") and "no NVIDIA driver" in reason


@pytest.mark.parametrize("command", ["check", "bench"])
def test_an_impossible_batch_size_is_one_line(run, command):
    result = run(command, "--batch-size", "0")
    assert result.exit_code == 1 and "Error: The batch size must be from 1" in result.stderr


def test_a_cpu_times_inference_on_fewer_samples_the_larger_the_network(monkeypatch):
    sizes = []

    def outputs(self, transform, inputs):
        sizes.append(len(inputs))
        return inputs

    monkeypatch.setattr(ArrayEngine, "outputs", outputs)
    for network in (networks.linear(), networks.convnet()):
        trial, engine = self_check.Trial(network, 1000), Engines(network, "cpu").array
        bench._inference(trial, engine)(1)
    assert sizes == [1000, 400]
