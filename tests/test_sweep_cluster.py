"""Against a real `dask scheduler` and `dask worker` processes, all on loopback."""

import json
import pickle
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import distributed
import numpy as np
import pytest

import gpunet
from gpunet.errors import WorkerError
from gpunet.sweeps import cluster, work

X = np.random.default_rng(0).normal(size=(600, 8)).astype(np.float32)
SWEEP = {"data": (X, X[:, :3].argmax(1)), "network": "mlp-8", "batch_size": 1, "device": "cpu"}
SWEEP["engine"] = "array"  # so that a run lasts long enough for its worker to be killed
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}

    def start(self, name, *arguments):
        """Each in an empty folder of its own: they share no files."""
        (home := self.folder / name).mkdir()
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
        self.processes[name] = subprocess.Popen(command, cwd=home, stderr=subprocess.DEVNULL)

    def open(self):
        self.start("scheduler", "scheduler", "--port", "0", "--scheduler-file", "address.json")
        file = self.folder / "scheduler" / "address.json"
        until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add_worker(self, name):
        options = ["--name", name, "--nthreads", "1", "--no-nanny", "--local-directory", "."]
        self.start(name, "worker", self.address, *options)


@contextmanager
def running(folder, *workers):
    own = Cluster(folder)
    try:
        own.open()
        for name in workers:
            own.add_worker(name)
        yield own
    finally:
        for process in own.processes.values():
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with (
        running(tmp_path_factory.mktemp("cluster"), "one", "two") as own,
        distributed.Client(own.address, set_as_default=False) as own.client,
    ):
        own.client.wait_for_workers(2, timeout=120)
        yield own


def on_workers(dask):
    """{name: (running tasks, sweeps whose data it holds)}"""

    def state(dask_worker):
        from gpunet.sweeps.work import HELD

        return dask_worker.name, (dask_worker.state.executing_count, len(HELD))

    return dict(dask.client.run(state).values())


def test_stopping_a_sweep_frees_the_workers(dask, tmp_path):
    def interrupt(line):
        if line.startswith("1/"):
            until(lambda: any(tasks for tasks, _ in on_workers(dask).values()))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        settings = {"seeds": [0], "epochs": [1, 100_000], "scheduler": dask.address}
        gpunet.sweep(**SWEEP, **settings, out=tmp_path, report=interrupt)
    until(lambda: set(on_workers(dask).values()) == {(0, 0)})
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_results_equal_a_serial_runs_though_every_first_worker_is_killed(dask, tmp_path):
    """The third worker joins after the data was sent, and after all who had it are dead."""

    def busy(dask_scheduler):
        return [worker.name for worker in dask_scheduler.workers.values() if worker.processing]

    def kill(line):
        if name := {"1/10": "one", "2/10": "two"}.get(line.split()[0]):
            until(lambda: name in dask.client.run_on_scheduler(busy))
            dask.processes[name].kill()
            if name == "two":
                dask.add_worker("three")

    settings = SWEEP | {"epochs": 6, "lr": [0.01, 0.001], "seeds": range(5)}
    gpunet.sweep(**settings, out=tmp_path / "dask", scheduler=dask.address, report=kill)
    gpunet.sweep(**settings, out=tmp_path / "serial", workers=1)
    spread, serial = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("dask", "serial")
    )
    assert len(serial) == 20 and spread == serial
    assert on_workers(dask) == {"three": (0, 0)}
    assert not list(dask.folder.rglob("*.safetensors"))


def test_a_sweep_ends_when_its_last_worker_has_gone(dask, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_REJOIN_SECONDS", 0)

    def kill(line):
        if line.startswith("1/"):
            for name in set(dask.processes) - {"scheduler"}:
                dask.processes[name].kill()

    with pytest.raises(WorkerError, match=r"last worker .* has gone"):
        settings = {"seeds": range(50), "epochs": 2, "scheduler": dask.address}
        gpunet.sweep(**SWEEP, **settings, out=tmp_path, report=kill)
    assert list(tmp_path.glob("*.safetensors"))


def test_a_lost_scheduler_is_one_line_and_loses_no_finished_run(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 3)

    def kill(line):
        if line.startswith("2/"):
            dask.processes["scheduler"].kill()

    with running(tmp_path, "one") as dask, pytest.raises(WorkerError, match="has gone"):
        settings = {"seeds": range(50), "epochs": 6, "scheduler": dask.address}
        gpunet.sweep(**SWEEP, **settings, out=tmp_path / "out", report=kill)
    assert len(list(tmp_path.glob("out/*.safetensors"))) >= 2


def test_a_run_is_sent_without_the_data(tmp_path, monkeypatch):
    sizes, run = [], work.run
    monkeypatch.setattr(work, "run", lambda *a: sizes.append(len(pickle.dumps(a))) or run(*a))
    gpunet.sweep(**SWEEP, epochs=1, seeds=[0], workers=1, out=tmp_path)
    assert 0 < max(sizes) < X.nbytes / 4


def test_a_scheduler_that_does_not_answer_is_one_line(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(WorkerError, match="No Dask scheduler answers"):
            gpunet.sweep(**SWEEP, out=tmp_path, scheduler=f"127.0.0.1:{silent.getsockname()[1]}")
