"""The compiled engine as part of a program: threads, forks, Ctrl-C and the machine's limits."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from examples import digits
from threadpoolctl import threadpool_limits

import gpunet
from gpunet.backend import processor
from gpunet.backend.llvm import pacing, pool
from gpunet.engines.compiled import loops
from gpunet.errors import MissingExtraError
from gpunet.layers import Custom, Dense

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they look into /proc")


def lenet(workers=2, **settings):
    model = gpunet.Model(gpunet.networks.lenet5(), seed=1, **settings)
    model.engines.backend.threads = workers
    return model


def some(count=700):
    return digits().train.inputs[:count], digits().train.labels[:count]


def test_a_batch_is_shared_among_as_many_workers_as_there_are(monkeypatch):
    threads, all_here = set(), threading.Event()

    class Waiting(Custom):
        def forward(self, x):
            threads.add(threading.get_ident())
            if len(threads) == 8:
                all_here.set()
            assert all_here.wait(60)
            return x

        def backward(self, x, dy):
            return dy

    monkeypatch.setattr(loops, "_CUSTOM_SAMPLES", 16)
    model = gpunet.Model(gpunet.Network(784, [Dense(4), Waiting(), Dense(10)]))
    model.engines.backend.threads = 8
    model.fit(*some(512), epochs=1, batch_size=512)
    assert len(threads) == 8


def test_the_leader_does_all_tasks_if_no_worker_comes(monkeypatch):
    wanted = lenet(1).outputs(some()[0])
    monkeypatch.setattr(pool.Pool, "run", lambda self, slots, workers: self._lead(slots))
    np.testing.assert_array_equal(lenet(40).outputs(some()[0]), wanted)


def test_idle_workers_go_to_sleep():
    lenet().outputs(some()[0])
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.005:
            return
    pytest.fail("The workers still spin.")


def test_models_may_answer_and_train_from_many_threads_at_once():
    models, batches = [lenet(), lenet()], np.split(some(640)[0], 10)
    wanted = [lenet(1).outputs(batch) for batch in batches]

    def trained(model):
        model.fit(*some(), epochs=1)
        return model.state.vector.tobytes()

    with ThreadPoolExecutor(5) as threads:
        runs = [threads.submit(trained, lenet()) for _ in range(2)]
        got = list(threads.map(lambda n: models[n % 2].outputs(batches[n % 10]), range(60)))
    np.testing.assert_array_equal(got, wanted * 6)
    assert {run.result() for run in runs} == {trained(lenet(1))}


def test_threads_that_start_at_once_share_one_pool(monkeypatch):
    monkeypatch.setattr(pool, "_pools", [])
    monkeypatch.setattr(pool, "Pool", lambda: time.sleep(0.02) or object())
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: pool.pool(), range(4)))) == 1


def test_models_hold_no_file_descriptors_processes_or_threads_of_their_own():
    def held():
        children = "".join(path.read_text() for path in Path("/proc/self/task").glob("*/children"))
        return len(list(Path("/proc/self/fd").iterdir())), children, threading.active_count()

    lenet().outputs(some(64)[0])
    before, models = held(), [lenet() for _ in range(200)]
    for model in models:
        model.outputs(some(64)[0])
    assert held() <= before


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("engine", ["fused", "array"])
def test_a_fork_beside_a_running_prediction_can_predict(engine):
    model, (x, _), stop = (
        lenet(engine=engine),
        some(700 if engine == "fused" else 99),
        threading.Event(),
    )
    wanted = model.outputs(x)

    def predict():
        while not stop.is_set():
            model.outputs(x)

    def agrees():
        os._exit(not np.array_equal(model.outputs(x), wanted))

    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(predict)
        try:
            for _ in range(20 if engine == "fused" else 3):
                child = multiprocessing.get_context("fork").Process(target=agrees, daemon=True)
                child.start()
                child.join(60)
                assert child.exitcode == 0
        finally:
            stop.set()
        running.result()


def test_a_long_job_returns_to_python_often_and_gives_the_same_bits(monkeypatch):
    """Which is when Ctrl-C is seen, also within one large batch."""

    def run():
        model = lenet()
        model.fit(*some(2600), epochs=1, batch_size=2600)
        return model.state.vector.tobytes(), model.outputs(some()[0]).tobytes()

    calls, lead = [], pool.Pool.run
    monkeypatch.setattr(pool.Pool, "run", lambda *arguments: calls.append(lead(*arguments)))
    wanted, usual = run(), len(calls)
    calls.clear()
    monkeypatch.setattr(pacing, "CALL_CYCLES", 1_000_000)
    assert run() == wanted
    assert len(calls) > max(2 * usual, 10)


@pytest.mark.parametrize(
    ("cycles", "shared", "best"), [(70_000, 25e-6, 1), (70_000, 8e-6, 2), (10**6, 25e-6, 2)]
)
def test_short_answers_go_to_the_faster_number_of_workers(monkeypatch, cycles, shared, best):
    clock, paced, used = [0.0], pacing.Pacing(cycles, 2), []
    monkeypatch.setattr(pacing, "perf_counter", lambda: clock[0])
    for _ in range(100):
        for *_, workers in paced.lone_call():
            clock[0] += shared if workers == 2 else 13e-6
            used.append(workers)
        clock[0] += 1  # the caller's own time does not count
    assert (len(used), set(used[30:])) == (100, {best})


def test_many_steps_are_one_call(monkeypatch):
    calls, lead = [], pool.Pool.run
    monkeypatch.setattr(pool.Pool, "run", lambda *arguments: calls.append(lead(*arguments)))
    lenet().fit(*some(400), epochs=1, batch_size=1)
    assert len(calls) <= 4  # two are trials, and the last checks the trained model's outputs


def test_ctrl_c_during_machine_code_is_not_lost_in_a_users_layer():
    script = """
import gpunet, numpy as np
class Same(gpunet.layers.Custom):
    forward = lambda self, x: x
    backward = lambda self, x, dy: dy
Dense = gpunet.layers.Dense
model = gpunet.Model(gpunet.Network(900, [Dense(900), Dense(2), Same()]), scaling="none")
x, y = np.ones((2000, 900), np.float32), np.arange(2000) % 2
model.fit(x, y, epochs=10**5, lr=1e-9, progress=lambda p: p.done == 2000 and print(flush=True))
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], stdout=pipe, stderr=pipe) as process:
        try:
            process.stdout.readline()
            time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert errors.endswith(b"KeyboardInterrupt\n") and b"ignored" not in errors


def test_a_users_layer_that_fails_on_any_worker_raises_and_leaves_the_model_usable():
    class Fussy(Custom):
        def forward(self, x):
            if (x > 9).any():
                raise ZeroDivisionError
            return x

        def backward(self, x, dy):
            return dy

    model, x = gpunet.Model(gpunet.Network(3, [Fussy()]), scaling="none"), np.ones((900, 3))
    with pytest.raises(ZeroDivisionError):
        model.outputs(np.vstack([x, 10 * x[:1]]))
    assert (model.outputs(x) == x).all()


def test_a_users_layer_sees_the_callers_settings():
    class Printing(Custom):
        def forward(self, x):
            return np.full_like(x, np.get_printoptions()["precision"])

        def backward(self, x, dy):
            return dy

    with np.printoptions(precision=3):
        assert (gpunet.Model(gpunet.Network(1, [Printing()])).outputs(np.ones((900, 1))) == 3).all()


def test_denormal_numbers_work_again_after_a_call():
    lenet().outputs(some(1)[0])
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_blas_threads_change_no_bit_on_numpy():
    results = []
    for threads in (1, 3):
        with threadpool_limits(threads):
            model = gpunet.Model(gpunet.networks.named("mlp-1000"), engine="array")
            results.append(model.gradients(*some())[1]["H1.weight"])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/", {"cpu.max": "150000 100000\n"}, [1.5]),
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, [3]),
        (
            "5:cpuset:/x\n4:cpu,cpuacct:/docker/x",
            {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"},
            [0.5],
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_containers_cpu_quota_limits_the_cores(groups, files, quotas, tmp_path, monkeypatch):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(processor.quotas(tmp_path)) == quotas
    monkeypatch.setattr(processor, "quotas", lambda root: quotas)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    assert processor.cores() == {1.5: 1, 3: 3, 0.5: 1}.get(sum(quotas), 64)


def test_without_llvmlite_numpy_runs_and_the_device_line_says_so(monkeypatch):
    wanted = lenet().outputs(some(9)[0])
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    model = lenet()
    assert "on NumPy" in model.engines.note and "llvmlite is not installed" in model.engines.note
    assert model.engines.pick(9).name == "array"
    np.testing.assert_allclose(model.outputs(some(9)[0]), wanted, rtol=1e-5)
    with pytest.raises(MissingExtraError, match="pip install llvmlite"):
        lenet(engine="fused")


def test_an_llvmlite_that_does_not_load_is_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpunet.engines.compiled", None)
    with pytest.warns(RuntimeWarning, match="llvmlite does not load"):
        assert lenet().engines.pick(9).name == "array"


def test_a_command_leaves_its_first_few_answers_to_numpy():
    engines = lenet().engines
    engines.start_on_numpy()
    assert [engines.pick(n).name for n in (1, 500, 500, 1)] == ["array", "array", "fused", "fused"]


@pytest.mark.parametrize("best", [1, 3, 12])
def test_short_steps_get_the_number_of_workers_that_is_fastest(best, monkeypatch):
    clock, done = [0.0], []
    monkeypatch.setattr(pacing, "perf_counter", lambda: clock[0])
    for first, stop, workers in pacing.Pacing(100_000, 12).calls(99_999):
        clock[0] += (stop - first) * max(workers / best, best / workers)
        done += [(number, workers) for number in range(first, stop)]
    numbers, workers = np.transpose(done)
    assert (numbers == np.arange(99_999)).all()
    assert (workers[-40_000:] == best).mean() > 0.98
