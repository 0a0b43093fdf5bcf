import errno
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import loky
import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from gpunet_cli.main import main

import gpunet
from gpunet import Network, networks
from gpunet.engines.choice import Engines
from gpunet.errors import DataError, LimitError, SettingError, WorkerError, WriteError
from gpunet.layers import Custom, Dense
from gpunet.sweeps import pools, work
from gpunet.sweeps.ranking import Result, Row, ranked

X = np.random.default_rng(0).normal(size=(240, 5)).astype(np.float32)
Y = (X[:, :3] + np.random.default_rng(1).normal(0, 0.5, (240, 3))).argmax(1)
TRAIN, TEST = (X[:180], Y[:180]), (X[180:], Y[180:])
KEPT, HELD = gpunet.data.hold_out(gpunet.data.Samples(*TRAIN), 1 / 6, seed=0)
COMMAND = [sys.executable, "-c", "from gpunet_cli.main import main; main()"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sweep(data=TRAIN, **arguments):
    usual = {"network": "mlp-6", "epochs": 2, "seeds": [0, 1], "workers": 1}
    return gpunet.sweep(data, **usual | arguments)


def alone(seed, device="cpu", engine="auto", **settings):
    model = gpunet.Model(networks.mlp(5, (6,), 3), seed=seed, device=device, engine=engine)
    model.fit(KEPT.inputs, KEPT.labels, **settings)
    return model


def assert_same_weights(run, model):
    saved = gpunet.load(run.model_file, device="cpu")
    np.testing.assert_array_equal(saved.state.vector, model.state.vector)


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_runs_equal_plain_training_and_are_ranked_by_validation_error():
    ranking = sweep(lr=[1e-5, 0.05], seeds=range(3), test=TEST)
    assert [row.settings["lr"] for row in ranking.rows] == [0.05, 1e-5]
    for row in ranking.rows:
        models = [alone(seed, epochs=2, lr=row.settings["lr"]) for seed in range(3)]
        errors = [np.mean(model.predict(HELD.inputs) != HELD.labels) for model in models]
        assert [run.validation_error for run in row.runs] == errors
        assert row.validation_error == pytest.approx(np.mean(errors))
        assert row.spread == pytest.approx(np.std(errors, ddof=1))
        for run, model in zip(row.runs, models, strict=True):
            assert_same_weights(run, model)
    assert ranking.winner == min(ranking.rows[0].runs, key=lambda run: run.validation_error)
    winner = gpunet.load(ranking.winner.model_file)
    assert ranking.test_error == np.mean(winner.predict(TEST[0]) != TEST[1])


def test_the_test_data_has_no_say():
    honest = sweep(lr=[1e-5, 0.05], test=TEST)
    wrong = sweep(lr=[1e-5, 0.05], test=(TEST[0], (TEST[1] + 1) % 3))
    assert (wrong.rows, wrong.winner, wrong.trained) == (honest.rows, honest.winner, 0)
    assert wrong.test_error > honest.test_error


def test_a_rerun_does_only_what_is_missing():
    first = sweep()
    before = files("sweep")
    assert (first.trained, sweep().trained, sweep(seeds=[1, 2, 2]).trained) == (2, 0, 1)
    lost, damaged = (Path(run.model_file) for run in first.rows[0].runs)
    lost.unlink()
    damaged.with_suffix(".json").write_text("{")
    assert sweep().trained == 2
    assert before.items() <= files("sweep").items()


@pytest.mark.parametrize("row", [KEPT.inputs[0], HELD.inputs[0]], ids=["trained on", "held out"])
def test_a_result_of_other_data_is_never_reused(row):
    sweep()
    x = TRAIN[0].copy()
    x[(x == row).all(1), 0] += 0.01
    assert sweep((x, TRAIN[1])).trained == 2


def test_a_result_of_other_settings_or_other_code_is_never_reused():
    def network(forward):
        layer = type("Own", (Custom,), {"forward": forward, "backward": lambda self, x, dy: dy})
        return Network(5, [layer(), Dense(3)])

    sweep()
    for change in ({"epochs": 3}, {"optimizer": "sgd"}, {"validation": 0.3}, {"network": "mlp-7"}):
        assert sweep(**change).trained == 2
    assert sweep(network=network(lambda self, x: x + 1), test=TEST).trained == 2
    assert sweep(network=network(lambda self, x: x + 1)).trained == 0
    assert sweep(network=network(lambda self, x: x + 2)).trained == 2


def test_a_diverged_run_is_a_row_and_is_not_repeated():
    ranking = sweep(lr=[1e29, 0.01])
    good, bad = ranking.rows
    assert (good.diverged, bad.diverged, bad.validation_error) == (0, 2, None)
    assert len(list(Path("sweep").glob("*.safetensors"))) == 2
    assert sweep(lr=[1e29, 0.01]).trained == 0


def test_lucky_seeds_do_not_beat_a_reliable_setting():
    lucky = Row.of({}, [Result(0, 0.01, "a", "cpu"), Result(1, None, None, "cpu")])
    steady = Row.of({}, [Result(0, 0.2, "b", "cpu"), Result(1, 0.3, "c", "cpu")])
    assert ranked([lucky, steady]) == (steady, lucky)


def test_regression_is_ranked_by_its_root_mean_square_error():
    y = 10 * X[:, 0] + 100
    ranking = sweep((X, y), lr=[1e-6, 0.05], epochs=10, test=(X, y))
    assert ranking.rows[0].validation_error < 2 < 8 < ranking.rows[1].validation_error
    answers = gpunet.load(ranking.winner.model_file).predict(X)
    assert ranking.test_error == pytest.approx(np.sqrt(np.mean((answers - y) ** 2)))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"lr": [0.1, -1]}, SettingError, "lr must be"),
        ({"lr": []}, SettingError, "empty"),
        ({"rate": [0.1]}, SettingError, "Unknown setting 'rate'"),
        ({"seeds": [0, 0.5]}, SettingError, "seed must be"),
        ({"seeds": range(10**12)}, LimitError, "100,000 runs"),
        ({"workers": 0}, SettingError, "workers must be"),
        ({"test": (X[:, :4], Y)}, DataError, "shape"),
        ({"out": __file__}, WriteError, "Cannot write"),
    ],
)
def test_mistakes_are_found_before_any_training(arguments, error, cause):
    with pytest.raises(error, match=cause):
        sweep(**arguments)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("batch_size", [1, 32])
def test_on_a_gpu_runs_share_launches_and_end_as_they_would_alone(batch_size, gpu, monkeypatch):
    together, train = [], work.train
    monkeypatch.setattr(work, "train", lambda *a: together.append(len(a[-1])) or train(*a))
    settings = {"device": "gpu:0", "engine": "fused", "batch_size": batch_size, "epochs": 1}
    *rows, diverged = sweep(lr=[0.01, 1e29, 0.003], **settings).rows
    assert (together, diverged.diverged) == ([6], 2)
    for row in rows:
        for run in row.runs:
            assert run.device == "gpu:0"
            assert_same_weights(run, alone(run.seed, lr=row.settings["lr"], **settings))


def test_each_gpu_gets_a_worker_unless_one_is_named(emulated, monkeypatch):
    engines = Engines(networks.linear(2, 2), "gpu", "array")
    monkeypatch.setattr(pools, "gpu_count", lambda: 2)
    assert pools.devices(engines, "auto", None) == ["gpu:0", "gpu:1"]
    assert pools.devices(engines, "gpu", 3) == ["gpu:0", "gpu:1", "gpu:0"]
    assert pools.devices(engines, "gpu:0", None) == ["gpu:0"]


def test_a_plain_script_with_its_own_layer_gets_the_same_files_from_two_processes():
    script = """
        import numpy as np, gpunet

        class Twice(gpunet.layers.Custom):
            def forward(self, x): return 2 * x
            def backward(self, x, dy): return 2 * dy

        print("started")
        x = np.random.default_rng(0).normal(size=(90, 4))
        network = gpunet.Network(4, [Twice(), gpunet.layers.Dense(4)])
        for n in (1, 2):
            gpunet.sweep((x, x.argmax(1)), network=network, epochs=[1, 2], workers=n, out=f"by{n}")
    """
    Path("script.py").write_text(textwrap.dedent(script))
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=200
    )
    assert (done.stdout, done.stderr) == ("started\n", "")
    assert len(files("by1")) == 12 and files("by1") == files("by2")


def workers_of(process):
    return [child for child in process.children() if "--pipe" in child.cmdline()]


def test_a_killed_worker_is_one_line_and_loses_no_finished_run():
    others = set(workers_of(psutil.Process()))  # joblib keeps those of earlier tests

    def kill(line):
        if line.startswith("1/"):
            (set(workers_of(psutil.Process())) - others).pop().kill()

    with pytest.raises(WorkerError, match="worker was killed"):
        sweep(epochs=[1, 100_000], seeds=[0], workers=2, report=kill)
    assert set(workers_of(psutil.Process())) <= others
    assert sweep(epochs=1, seeds=[0]).trained == 0


@pytest.mark.parametrize("how", ["Ctrl-C", "kill -9"])
def test_an_interrupted_sweep_leaves_no_worker_and_keeps_its_results(how):
    np.savez("data.npz", x=X, y=Y)
    arguments = "sweep --data data.npz --seeds 0 --workers 2 --epochs 1"
    with subprocess.Popen(
        [*COMMAND, *f"{arguments},2,99999,100000".split()],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            next(line for line in process.stderr if line.startswith("2/4"))
            workers = workers_of(psutil.Process(process.pid))
            os.killpg(process.pid, signal.SIGINT) if how == "Ctrl-C" else process.kill()
            rest = process.communicate(timeout=60)[1]  # ends once no worker holds the pipe
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert len(workers) == 2
    if how == "Ctrl-C":
        assert process.returncode == 130 and not any(each.is_running() for each in workers)
        assert rest.startswith("Stopped.") and rest.count("\n") == 1
    assert json.loads(CliRunner().invoke(main, f"{arguments},2 --json").stdout)["trained"] == 0


def test_the_command_prints_a_ranked_table_and_one_test_error():
    np.savez("data.npz", x=X, y=Y)
    common = "sweep --data data.npz --workers 1 --epochs 2"
    result = CliRunner().invoke(main, f"{common} --seeds 0-1,5 --lr 1e29,1e-5 --lr 0.05")
    header, *rows, _, winner, test = result.stdout.splitlines()
    assert header.split()[-5:] == ["validation", "error", "spread", "seeds", "diverged"]
    cells = [
        dict(zip(header.replace("validation ", "").split(), r.split(), strict=True)) for r in rows
    ]
    assert [(c["lr"], c["seeds"], c["diverged"]) for c in cells] == [
        *(("0.05", "3", "0"), ("1e-05", "3", "0"), ("1e+29", "3", "3"))
    ]
    assert Path(winner.split()[-1]).is_file() and test.startswith("Test error: ")
    for arguments, cause in (("--lr 1e29", "Every run diverged"), ("--seeds 4-2", "not a seed")):
        result = CliRunner().invoke(main, f"{common} {arguments}")
        assert result.exit_code and cause in result.stderr


def test_arrays_may_be_spelt_as_for_fit():
    digits = gpunet.data.load_test("sample")
    x, y = digits.inputs[:90], digits.labels[:90]
    plain = sweep((x, y), network="lenet5", epochs=1, seeds=[0])
    spelt = sweep((x[..., None], np.eye(10)[y]), network="lenet5", epochs=1, seeds=[0])
    assert (spelt.rows, spelt.trained) == (plain.rows, 0)


def test_a_daemon_process_is_told_to_sweep_without_workers(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with pytest.raises(WorkerError, match=r"daemon process.*--workers 1"):
        sweep(workers=2)
    assert sweep(workers=1).trained == 2


def test_a_machine_without_shared_memory_is_told_to_sweep_without_workers(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(type(loky.backend.get_context()), "SimpleQueue", refuse)
    with pytest.raises(WorkerError, match=r"shared memory.*--workers 1"):
        sweep(workers=2)
    assert sweep(workers=1).trained == 2
