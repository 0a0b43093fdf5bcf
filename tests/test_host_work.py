"""What the host does for the GPU: launches, transfers, waits, and CUDA graphs."""

import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import pytest
from comparison import CUSTOM
from emulator import KernelFault, cublas, streams
from emulator.machine import CUDARuntimeError

from gpunet import Model, Network, networks, ops
from gpunet.backend.cupy.gpu import GpuBackend
from gpunet.backend.cupy.launches import Launches
from gpunet.core.scaling import Features, Pixels
from gpunet.engines import self_check
from gpunet.engines.array import ArrayEngine
from gpunet.engines.self_check import Trial
from gpunet.errors import DataError, DeviceError, DivergenceError
from gpunet.inference import prediction
from gpunet.layers import Conv, Dense
from gpunet.training.augmentation import Distortion

SMALL = Network((2, 4, 5), [Conv(2, 3), Dense(3)])
PIXELS = Pixels(SMALL.input_shape)
FEATURES = Features(SMALL.input_shape, (100.0, 120.0), (50.0, 70.0), (0.0, 0.0), (255.0, 255.0))
both_engines = pytest.mark.parametrize("engine", ["array", "fused"])


@pytest.fixture
def cupy(emulated):
    return sys.modules["cupy"]


def models(engine, scaling=PIXELS):
    state = replace(Model(SMALL, device="cpu").state, scaling=scaling)
    return Model(state, device="gpu", engine=engine), Model(state, device="cpu", engine="array")


def pictures(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *SMALL.input_shape), np.uint8)


def cost(machine, work):
    """The launches, the transfers and the waits."""
    before = np.array([machine.launches, machine.transfers, machine.synchronisations])
    work()
    return tuple([machine.launches, machine.transfers, machine.synchronisations] - before)


@pytest.mark.parametrize(("engine", "launches"), [("fused", 1), ("array", 3)])
@pytest.mark.parametrize("count", [1, 100])
def test_outputs_on_resident_samples_neither_transfer_nor_wait(
    emulated, cupy, engine, launches, count
):
    """The array engine copies in, replays a graph, and copies out."""
    model, x = models(engine)[0], cupy.asarray(pictures(count))
    model.outputs(x)
    assert cost(emulated, lambda: model.outputs(x)) == (launches, 0, 0)


def test_batches_of_many_sizes_keep_their_plans_and_share_one_workspace(
    emulated, cupy, monkeypatch
):
    model, x, workspaces = models("array")[0], cupy.asarray(pictures(128)), set()

    def watched(handle, address, size, set_workspace=cublas.set_workspace):
        workspaces.add(address)
        set_workspace(handle, address, size)

    monkeypatch.setattr(cublas, "set_workspace", watched)
    costs = [cost(emulated, lambda: [model.outputs(x[: 1 << n]) for n in range(8)]) for _ in "12"]
    assert (costs[1], len(workspaces)) == ((8 * 3, 0, 0), 1)


def test_an_operation_takes_host_operands_in_a_dtype_that_cupy_lacks(gpu):
    x, weight = pictures(2).astype(np.float32), np.ones((1, 2, 3, 3), ">f4")
    np.testing.assert_allclose(ops.conv2d(gpu.asarray(x), weight).get(), ops.conv2d(x, weight))


SPELLINGS = {
    "bytes": lambda x: x,
    "flat float32": lambda x: x.reshape(len(x), -1).astype(np.float32),
    "float64": lambda x: x.astype(np.float64),
    "int16": lambda x: x.astype(np.int16),
    "channels last": lambda x: x.transpose(0, 2, 3, 1).copy(),
    "a view with channels last": lambda x: x.transpose(0, 2, 3, 1),
    "every other": lambda x: x[::2],
    "one alone": lambda x: x[1],
}


@both_engines
@pytest.mark.parametrize(
    ("scaling", "stated"), [(PIXELS, None), (PIXELS, [-10, 300]), (FEATURES, None)]
)
def test_every_spelling_gives_the_cpus_outputs_with_no_wait(
    emulated, cupy, engine, scaling, stated
):
    model, reference = models(engine, scaling)
    for name, spelt in SPELLINGS.items():
        given, results = [spelt(cupy.asarray(pictures(5, seed))) for seed in range(3)], []

        def ask(x, results=results):
            results.append(model.outputs(x, input_range=stated))

        costs = [cost(emulated, lambda x=x: ask(x))[1:] for x in given]
        assert costs[1:] == [(0, 0)] * 2, name
        for x, y in zip(given, results, strict=True):
            expected = reference.outputs(x.get(), input_range=stated)
            np.testing.assert_allclose(y.get(), expected, atol=1e-5, err_msg=name)


@both_engines
def test_many_resident_samples_are_waited_for_once_or_never(emulated, cupy, monkeypatch, engine):
    monkeypatch.setattr(prediction, "chunk_size", lambda values, outputs: 4)
    (model, reference), x = models(engine), cupy.asarray(pictures(150))
    np.testing.assert_allclose(model.outputs(x).get(), reference.outputs(x.get()), atol=1e-5)
    assert cost(emulated, lambda: model.outputs(x))[1:] == (0, 0)
    assert cost(emulated, lambda: model.predict(x[:60]))[2] == 1


def test_mnists_training_set_is_one_chunk_on_the_gpu(cupy):
    state = Model(networks.lenet5(), device="cpu").state
    assert len(prediction.parts(state, GpuBackend(), cupy.empty((60_000, 784), np.uint8))) == 1


def test_only_the_first_outputs_are_checked_but_every_prediction(cupy):
    model, x = models("fused")[0], cupy.asarray(pictures(3).astype(np.float32))
    for _ in range(2):
        with pytest.raises(DataError, match=r"trained on 0\.\.255"):
            model.outputs(x / 255)
    model.outputs(x)
    x[1, 0, 0, 0] = np.nan
    assert np.isfinite(model.outputs(x).get()).all(1).tolist() == [True, False, True]
    for method in (model.predict, model.probabilities):
        with pytest.raises(DataError, match="index 1 holds NaN"):
            method(x)
    with pytest.raises(DataError, match="the model takes"):
        model.outputs(x[:, :, 1:])
    model.set_parameters({name: 1e30 * w for name, w in model.parameters.items()})
    with pytest.raises(DivergenceError):
        model.outputs(x[:1])


def test_a_model_follows_its_caller_from_stream_to_stream(emulated, cupy, monkeypatch):
    (model, reference), x = models("array"), cupy.asarray(pictures(3))

    def on_a_new_stream():
        with cupy.cuda.Stream(non_blocking=True):
            return model.outputs(x)

    model.outputs(x), model.outputs(x)
    np.testing.assert_allclose(on_a_new_stream().get(), reference.outputs(x.get()), atol=1e-5)
    model.outputs(x)
    monkeypatch.setattr(GpuBackend, "follow_stream", lambda self: None)
    with pytest.raises(KernelFault, match="two streams"):
        on_a_new_stream()


@pytest.mark.parametrize(
    ("network", "graphs"), [(networks.convnet((1, 8, 8), 3, maps=4), 2), (CUSTOM, 4)]
)
def test_a_step_of_the_array_engine_is_a_few_copies_and_graphs(emulated, network, graphs):
    """The passes, which each call of a user's code cuts in two, and the update."""
    trial = Trial(network)
    trainer = trial.trainer(ArrayEngine(network, GpuBackend()), 32)
    costs = []
    for count in (2, 1, 2):
        emulated.replays, steps = 0, trial.steps(count, 32, 1e-3)
        costs.append(cost(emulated, lambda steps=steps: trainer.run([steps])))
    launches, transfers, waits = np.subtract(costs[2], costs[1])
    assert (emulated.replays, transfers, waits) == (2 * graphs, 0, 0)
    assert network is CUSTOM or launches <= graphs + 6


def test_replayed_steps_end_bit_for_bit_as_those_of_new_plans(gpu):
    """So a run that is resumed, and starts with plain launches, ends as it would have."""
    trial, engine = Trial(SMALL), ArrayEngine(SMALL, GpuBackend())
    chunks, whole, state = (
        [trial.steps(1, 4, 0.1) for _ in range(4)],
        trial.trainer(engine, 4),
        None,
    )
    for steps in chunks:
        fresh = trial.trainer(engine, 4)
        fresh.set_state(0, trial.state if state is None else state)
        assert whole.run([steps]) == fresh.run([steps])
        state = fresh.state(0)
    assert np.array_equal(whole.state(0), state)


def test_the_first_use_check_finds_products_that_a_graph_lacks(emulated, monkeypatch):
    set_stream = cublas.set_stream
    monkeypatch.setattr(cublas, "set_stream", lambda handle, stream: set_stream(handle, 0))
    with pytest.raises(DeviceError, match="differs from NumPy"):
        self_check.verify(ArrayEngine(SMALL, GpuBackend()), afresh=True)


def test_a_spoilt_capture_falls_back_to_plain_launches(emulated, cupy, monkeypatch):
    begin = streams.Stream.begin_capture

    def disturbed(stream):
        begin(stream)
        with pytest.raises(CUDARuntimeError):
            cupy.cuda.runtime.deviceSynchronize()

    monkeypatch.setattr(streams.Stream, "begin_capture", disturbed)
    with pytest.warns(RuntimeWarning, match="launched one by one"):
        assert self_check.verify(ArrayEngine(SMALL, GpuBackend()), afresh=True) < 1e-4
    assert not emulated.replays


def test_a_change_of_stream_waits_until_another_thread_has_captured(emulated, cupy, monkeypatch):
    model, x, other = models("array")[0], cupy.asarray(pictures(3)), GpuBackend()
    model.outputs(x), other.follow_stream()
    begin, changes = streams.Stream.begin_capture, []

    def change():
        with cupy.cuda.Stream(non_blocking=True):
            other.follow_stream()

    def begin_beside_a_change(stream):
        begin(stream)
        changes.append(pool.submit(change))
        wait(changes, timeout=0.2)

    monkeypatch.setattr(streams.Stream, "begin_capture", begin_beside_a_change)
    with ThreadPoolExecutor(1) as pool:
        emulated.replays = 0
        model.outputs(x)
    assert (emulated.replays, [each.exception() for each in changes]) == (1, [None])


@pytest.mark.parametrize(
    "ask",
    [
        lambda model, x: model.scan(x),
        lambda model, x: model.activations(x),
        lambda model, x: model.gradients(x, np.arange(len(x))),
    ],
)
def test_all_of_a_models_gpu_work_takes_turns(emulated, monkeypatch, ask):
    """Its engines share a stream's order and cuBLAS's workspace, in their first check too."""
    model, held = models("auto")[0], []
    monkeypatch.setattr(self_check, "_recall", lambda file: None)
    monkeypatch.setattr(
        GpuBackend, "follow_stream", lambda self: held.append(model._lock._lock._is_owned())
    )
    ask(model, pictures(3))
    assert held and all(held)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 4, 3), (3, 1, 2), (3, 4, 1), (2, 3, 4)])
def test_products_of_operands_in_any_layout(gpu, shape):
    (rows, terms, columns), random = shape, np.random.default_rng(0)
    layouts = [
        lambda x, m, n: x[0, :m, :n],
        lambda x, m, n: x[0, :n, :m].T,
        lambda x, m, n: x[1, 1 : 2 * m : 2, : 2 * n : 2],
        lambda x, m, n: np.broadcast_to(x[0, 0, :n], (m, n)),
        lambda x, m, n: x[:2, :m, :n],
        lambda x, m, n: x[:n, :2, :m].transpose(1, 2, 0),
    ]
    launches, x = Launches(GpuBackend()), gpu.asarray(random.standard_normal((4, 8, 8), "f4"))
    pairs = [(p(x, rows, terms), q(x, terms, columns)) for p in layouts for q in layouts]
    pairs = [(a, b) for a, b in pairs if a.ndim == b.ndim]
    results = [launches.matmul(a, b, launches.zeros((*a.shape[:-1], columns))) for a, b in pairs]
    for _ in range(2):
        x *= 2
        launches.run()
        for (a, b), result in zip(pairs, results, strict=True):
            np.testing.assert_allclose(result.get(), a.get() @ b.get(), atol=1e-4)


@both_engines
def test_warps_are_drawn_while_the_gpu_works(emulated, monkeypatch, engine):
    model, busy, warps = models(engine)[0], [], Distortion.warps

    def watched(*arguments):
        busy.append(bool(emulated.unfinished))
        return warps(*arguments)

    monkeypatch.setattr(Distortion, "warps", watched)
    model.fit(pictures(12), np.arange(12) % 3, epochs=3, batch_size=4, distort=1.0)
    assert busy[-2:] == [True, True]
