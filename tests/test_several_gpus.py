"""Only the GPU that was asked for is opened, arrays may come from any, and a GPU may fail."""

import sys

import numpy as np
import pytest
from click.testing import CliRunner
from gpunet_cli.main import main

import gpunet
from gpunet import Model, Network, ops
from gpunet.backend.cupy import driver
from gpunet.backend.cupy.gpu import GpuBackend
from gpunet.errors import CudaError
from gpunet.layers import Conv, Dense

SMALL = Network((1, 6, 6), [Conv(2, 3), Dense(3)])
PICTURES, LABELS = np.random.default_rng(0).random((12, 6, 6)), np.arange(12) % 3


@pytest.fixture
def cupy(emulated):
    emulated.devices = 3
    return sys.modules["cupy"]


def answers(model, put):
    """Of every call that takes samples."""
    x, y = put(PICTURES), put(LABELS)
    model.fit(x, y, held_out=(x, y), recipe="paper", epochs=1, batch_size=4)
    yield from (model.outputs(x), model.predict(x), model.probabilities(x), *model.classify(x))
    yield from (model.scan(put(np.tile(PICTURES, 2))), gpunet.Ensemble([model]).probabilities(x))
    yield from (*model.activations(x).values(), *model.gradients(x, y)[1].values())
    yield from model.backpropagate(x, y).gradients.values()
    yield ops.conv2d(x[:, None], put(PICTURES[:2, None, :3, :3]))


@pytest.mark.parametrize("from_cupy", [False, True])
def test_the_other_gpus_are_never_opened(emulated, cupy, from_cupy):
    model = Model(SMALL, device="gpu:1")

    def put(array):
        with model.engines.backend.active():
            moved = cupy.asarray(array)
        emulated.current = 0  # as in a new thread
        return moved

    assert list(answers(model, put if from_cupy else np.asarray))
    assert emulated.opened == {1}


def test_a_sweep_opens_only_its_gpu(emulated, cupy, tmp_path):
    gpunet.sweep((PICTURES, LABELS), network=SMALL, epochs=1, device="gpu:2", out=tmp_path)
    assert emulated.opened == {2}


@pytest.mark.parametrize(
    ("device", "home", "current"),
    [("gpu:1", 1, 0), ("gpu:1", 0, 0), ("gpu:0", 1, 2), ("cpu", 1, 0)],
)
def test_results_return_to_the_gpu_of_the_samples(cupy, monkeypatch, device, home, current):
    def put(array):
        with cupy.cuda.Device(home):
            return cupy.asarray(array)

    cupy.cuda.Device(current).use()
    monkeypatch.setattr(GpuBackend, "free_bytes", lambda self: 1000 * 1000**current)  # streams
    expected = answers(Model(SMALL, device="cpu", engine="array"), np.asarray)
    actual = answers(Model(SMALL, device=device, engine="array"), put)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.device.id, cupy.cuda.runtime.getDevice()) == (home, current)
        np.testing.assert_allclose(ours.get(), theirs, rtol=1e-4, atol=1e-5)


def test_a_cuda_error_is_ours_and_leaves_the_model_as_it_was(emulated):
    model = Model(SMALL, device="gpu")
    before, emulated.fails_after = model.state, emulated.launches + 3
    with pytest.raises(CudaError, match=r"gpu:0 failed \(cudaErrorLaunchTimeout.*new process"):
        model.fit(PICTURES, LABELS, epochs=5)
    assert model.state is before


@pytest.mark.parametrize(
    ("command", "way_on"),
    [("train", "To continue: gpunet {} --resume"), ("sweep", "the same sweep does the rest.")],
)
def test_a_cuda_error_in_mid_run_is_one_line_that_says_how_to_resume(
    emulated, monkeypatch, tmp_path, command, way_on
):
    def run(out, *more):
        words = f"{command} --data d.npz --network linear --epochs 9 --device gpu --out {out}"
        monkeypatch.setattr(sys, "argv", ["-c", *words.split()])
        emulated.launches = 0
        return CliRunner().invoke(main, [*words.split(), *more]), words

    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", x_train=PICTURES, y_train=LABELS, x_test=PICTURES, y_test=LABELS)
    run("checked"), run("whole")
    emulated.fails_after = emulated.launches // 2
    failed, words = run("broken")
    last = failed.stderr.splitlines()[-1]
    assert failed.exit_code == 1 and "Traceback" not in failed.stderr
    assert last.startswith("Error: gpu:0 failed (") and last.endswith(way_on.format(words))
    emulated.fails_after = np.inf
    assert run("broken", *["--resume"] * (command == "train"))[0].exit_code == 0
    if command == "train":
        assert (tmp_path / "broken").read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.mark.parametrize(("file", "printed"), [("driver.pyx", 0), ("script.py", 1)])
def test_only_cupys_destructors_are_kept_from_repeating_the_error(cupy, monkeypatch, file, printed):
    reports, error = [], cupy.cuda.runtime.CUDARuntimeError()
    monkeypatch.setattr(sys, "excepthook", lambda *report: reports.append(report))
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)  # so that it is put back
    driver._silence_destructors.__wrapped__()
    with pytest.raises(RuntimeError):
        exec(compile("raise error", file, "exec"), {"error": error})
    sys.excepthook(type(error), error, error.__traceback__.tb_next)
    assert len(reports) == printed
