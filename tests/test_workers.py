"""Threads, helper processes and one worker alone all give the same bits."""

import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import gpunet
from gpunet.backend.numpy import blas
from gpunet.backend.numpy.numpy_plan import NumpyPlan
from gpunet.engines import team
from gpunet.engines.helpers import helpers
from gpunet.errors import WorkerError
from gpunet.layers import Conv, Custom
from gpunet.training import loop

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="helper processes are Linux's")


@pytest.fixture(scope="module")
def digits():
    train = gpunet.data.load("sample").train
    return train.inputs[:700], train.labels[:700]


@pytest.fixture
def only_helpers(monkeypatch):
    """Three helpers that are up, and no threads to fall back on."""
    helpers.missed(1.0, 3)
    deadline = time.monotonic() + 60
    while not all(helper.is_up() for helper in helpers.crew) and time.monotonic() < deadline:
        time.sleep(0.01)
    monkeypatch.delattr(team, "_in_threads")


def lenet(workers):
    model = gpunet.Model(gpunet.networks.lenet5(), seed=1)
    model.engines.backend.threads = workers
    return model


def trained(workers, digits):
    model = lenet(workers)
    history = model.fit(*digits, epochs=1, batch_size=200, distort=0.5)
    return history, model.state.vector.tobytes(), model.outputs(digits[0]).tobytes()


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_helper_processes_change_no_bit(workers, digits, only_helpers):
    assert trained(workers, digits) == trained(1, digits)


@pytest.mark.parametrize("samples", [3, 20, 32])
def test_helpers_change_no_bit_of_a_large_first_layer(samples, digits, only_helpers):
    one, two = (gpunet.Model(gpunet.networks.named("mlp-1000")) for _ in range(2))
    one.engines.backend.threads, two.engines.backend.threads = 1, 2
    two.outputs(digits[0][-32:])
    assert (two.outputs(digits[0][:samples]) == one.outputs(digits[0][:samples])).all()


def test_helpers_follow_a_change_of_the_parameters(digits, only_helpers):
    model, other = lenet(2), gpunet.Model(gpunet.networks.lenet5(), seed=2)
    other.engines.backend.threads = 1
    model.outputs(digits[0])
    model.set_parameters(other.parameters)
    np.testing.assert_array_equal(model.outputs(digits[0]), other.outputs(digits[0]))


@pytest.mark.parametrize("name", ["lenet5", "lenet5-modern", "mlp-300-100", "mlp-1000", "local"])
def test_blas_threads_change_no_bit_of_one_sample(name, digits):
    """Small products are left to BLAS's own setting."""
    model = gpunet.Model(gpunet.networks.named(name))
    with threadpool_limits(3):
        several = model.outputs(digits[0][0])
    with threadpool_limits(1):
        np.testing.assert_array_equal(model.outputs(digits[0][0]), several)


@pytest.mark.parametrize("samples", [1, 2, 3, 5, 9])
def test_blas_is_held_for_every_product_that_it_could_split(samples, monkeypatch):
    """A table's gaps and a tile's idle samples make products larger than the connections say."""
    sizes, product = [], NumpyPlan._product

    def spy(plan, a, b, out):
        held = max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
        sizes.append(a.shape[-1] * math.prod(out.shape[-2:]) if held > 1 else 0)
        product(plan, a, b, out)

    monkeypatch.setattr(NumpyPlan, "_product", spy)
    sparse = gpunet.Network((64, 8, 8), [Conv(64, 5, table=[[n] for n in range(64)])])
    with threadpool_limits(2):
        for network in (sparse, gpunet.networks.mlp(200, (), 250), gpunet.networks.linear(9, 2)):
            model = gpunet.Model(network, scaling="none")
            model.outputs(np.ones((samples, *network.input_shape)))
    assert 0 < max(sizes) < blas.THREADED_PRODUCT


def test_a_custom_layer_sees_the_callers_settings():
    class Printing(Custom):
        def forward(self, x):
            return np.full_like(x, np.get_printoptions()["precision"])

        def backward(self, x, dy):
            return dy

    with np.printoptions(precision=3):
        assert gpunet.Model(gpunet.Network(1, [Printing()])).outputs([[0.0]]) == 3


def test_threads_change_no_bit(digits, monkeypatch):
    monkeypatch.setattr(helpers, "possible", False)
    assert trained(3, digits) == trained(1, digits)


def test_a_helper_that_dies_in_a_run_is_a_clear_error(digits, only_helpers):
    process = helpers.crew[0]._process
    process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(trained, 2, digits)
        while not helpers._busy.locked():
            time.sleep(0.01)
        time.sleep(0.2)
        process.kill()
        with pytest.raises(WorkerError, match="worker process died"):
            run.result()
    assert not helpers.crew


def test_models_may_answer_from_many_threads_at_once(digits):
    models = [lenet(2), lenet(2)]
    batches = np.split(digits[0][:640], 10)
    wanted = [lenet(1).outputs(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda n: models[n % 2].outputs(batches[n % 10]), range(60)))
    np.testing.assert_array_equal(got, wanted * 6)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_shares_no_buffers_with_its_parent(digits):
    model = lenet(2)
    batches = digits[0][:64], digits[0][64:128]
    wanted = [model.outputs(batch) for batch in batches]

    def agrees(n):
        return all(np.array_equal(model.outputs(batches[n]), wanted[n]) for _ in range(200))

    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not agrees(1)))
    child.start()
    assert agrees(0)
    child.join()
    assert child.exitcode == 0


def test_a_helper_ends_when_its_parent_is_killed():
    script = (
        "import os; from gpunet.engines.helpers import helpers; helpers.missed(1, 1);"
        "helper = helpers.crew[0]; helper.line.wait();"
        "print(helper._process.pid, flush=True); input()"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], stdin=pipe, stdout=pipe) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
    deadline = time.monotonic() + 30
    while (alive := running(pid)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not alive


def running(pid):
    state = subprocess.run(["cat", f"/proc/{pid}/stat"], capture_output=True, text=True).stdout
    return bool(state) and state.rpartition(")")[2].split()[0] != "Z"


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_in_blocks_is_the_same_product(transposed, monkeypatch):
    monkeypatch.setattr(blas, "_has_small_kernels", lambda: True)
    random = np.random.default_rng(0)
    a, b = random.normal(size=(3, 64, 288)), random.normal(size=(3, 288, 256))
    b = b.swapaxes(1, 2).copy().swapaxes(1, 2) if transposed else b
    out = np.zeros((3, 64, 256))
    blocks = blas.in_blocks(a, b, out)
    np.matmul(*blocks)
    assert blocks[2].shape[1] * blocks[2].shape[2] > 1
    np.testing.assert_allclose(out, a @ b, atol=1e-10)


@pytest.mark.parametrize("batch_size", [1, 7, 150])
def test_large_dense_layers_follow_the_gradient_whoever_updates_them(batch_size, digits):
    """Their gradients are multiplied out block by block, and the last batch is short."""
    x, y = (part[: 2 * batch_size + batch_size // 3] for part in digits)
    network = gpunet.networks.mlp(784, (300, 250), 10)
    models = [gpunet.Model(network) for _ in range(3)]
    for workers, model in zip((1, 3), models, strict=False):
        model.engines.backend.threads = workers
        model.fit(
            x, y, epochs=1, batch_size=batch_size, optimizer="sgd", schedule="constant", lr=0.01
        )

    by_hand, order = models[2], loop._random((0, 0), loop._ORDER, 0).permutation(len(x))
    for start in range(0, len(x), batch_size):
        rows = order[start : start + batch_size]
        gradients = by_hand.gradients(x[rows], y[rows])[1]
        by_hand.set_parameters({n: w - 0.01 * gradients[n] for n, w in by_hand.parameters.items()})

    np.testing.assert_array_equal(models[0].state.vector, models[1].state.vector)
    np.testing.assert_allclose(models[0].state.vector, by_hand.state.vector, atol=1e-7)
