"""train, eval and summary, as a shell or a script sees them."""

import json
import os
import pty
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from examples import bars, blobs, digits, lenet, refusal, run, save_bars, spawn
from gpunet_cli.main import COMMANDS

import gpunet
from gpunet.display import error_text

BARS = ("--data", "bars.npz")
QUICK = ("train", *BARS, "--epochs", 2)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_bars("bars.npz")


def as_json(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def test_train_with_no_data_named_learns_digits_and_eval_agrees():
    trained = as_json("train", "--epochs", 1)
    assert (trained["device"], trained["engine"]) == ("cpu", "fused")
    assert trained["model_file"] == "lenet5.safetensors"
    assert trained["samples_per_second"] * trained["train_seconds"] == pytest.approx(10_000)
    assert trained["test_error"] < 0.2
    scored = as_json("eval", "lenet5.safetensors")
    assert (scored["samples"], scored["test_error"]) == (2000, trained["test_error"])
    assert np.sum(scored["confusion"], 1).tolist() == np.bincount(digits().test.labels).tolist()


def test_the_command_trains_what_the_library_trains():
    save_bars("test.npz", seed=1)
    settings = {"batch_size": 7, "lr": 0.02, "distort": 0.3, "optimizer": "momentum", "epochs": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    run("train", *BARS, "--test-data", "test.npz", "--network", "local", "--seed", 4, *flags)
    model = gpunet.Model(gpunet.networks.local((1, 8, 8), 3), seed=4)
    model.fit(*bars(), **settings)
    assert (gpunet.load("local.safetensors").outputs(bars()[0]) == model.outputs(bars()[0])).all()


def test_results_go_to_stdout_and_plain_progress_to_stderr():
    result = run(*QUICK, "--out", "m")
    assert re.fullmatch(
        r"Trained in .*\nTest error: [\d.]+%\nAlways .*\nLowest .*\nSaved m\n", result.stdout
    )
    assert re.search(r"^Device: cpu .*^epoch 1/2 .*^epoch 2/2 ", result.stderr, re.M | re.S)
    assert not re.search("[\x1b\r]", result.output)


def test_a_terminal_gets_a_progress_bar_and_its_cursor_back():
    ours, theirs = pty.openpty()
    process = spawn(*QUICK, "--json", stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how Linux ends a terminal's output
        while piece := os.read(ours, 4096):
            shown += piece
    os.close(ours)
    assert json.loads(process.communicate()[0])["epochs"] == 2
    assert b"epoch 2/2" in shown
    assert b"100%" in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")


def test_without_out_no_model_is_overwritten():
    Path("linear.safetensors").write_text("first")
    Path("linear-2.safetensors").symlink_to("nowhere")
    for extra, name in (((), "linear-3"), (["--resume"], "linear-4")):
        assert as_json(*QUICK, "--network", "linear", *extra)["model_file"] == f"{name}.safetensors"
    assert Path("linear.safetensors").read_text() == "first"
    assert len(list(Path().iterdir())) == 5


def test_fine_tuning_starts_from_the_model_and_leaves_it_alone():
    run(*QUICK, "--out", "base.safetensors")
    before = Path("base.safetensors").read_bytes()
    tuned = as_json(*QUICK, "--from", "base.safetensors", "--lr", 0)["model_file"]
    base, tuned = gpunet.load("base.safetensors"), gpunet.load(tuned)
    assert Path("base.safetensors").read_bytes() == before
    assert len(tuned.history) == 4
    assert (tuned.outputs(bars()[0]) == base.outputs(bars()[0])).all()


@pytest.mark.parametrize("labels", [[4], [4, 4, 4], list(range(10))])
def test_fine_tuning_learns_from_every_one_of_a_few_samples(labels):
    lenet().save("m")
    x, y = digits().test.inputs[:300], digits().test.labels[:300]
    own = np.stack([x[y == label][n % 3] for n, label in enumerate(labels)])
    np.savez("own.npz", x=own, y=labels)
    np.savez("all.npz", x=x, y=y)
    command, wanted = ("train", "--from", "m", "--data", "own.npz"), lenet()
    wanted.fit(own, labels, recipe="fine-tune")
    result = as_json(*command)
    assert result["test_error"] is None
    assert (gpunet.load(result["model_file"]).outputs(x) == wanted.outputs(x)).all()
    assert wanted.gradients(own, labels)[0] < lenet().gradients(own, labels)[0]
    assert "Test error" not in run(*command).stdout
    tested = as_json(*command, "--test-data", "all.npz")
    assert tested["test_error"] == (wanted.predict(x) != y).mean()


def test_fine_tuning_holds_a_fifth_of_many_samples_out():
    run(*QUICK, "--out", "m")
    command = ("train", "--from", "m", "--epochs", 1, "--data")
    assert "80 samples to train on and 20 to test" in run(*command, save_bars("a.npz", 100)).stderr


def test_the_shipped_digits_are_no_default_for_a_model_of_other_pictures():
    noise = np.random.default_rng(0).integers(0, 256, (20, 28, 28), np.uint8)
    np.savez("noise.npz", x=noise, y=np.arange(20) % 10)
    run("train", "--data", "noise.npz", "--epochs", 1, "--out", "m")
    for command in (("eval", "m"), ("plot", "m", "confusion"), ("train", "--from", "m")):
        assert "Name its data with --data" in refusal(*command)
    asked = run("eval", "m", "--data", "sample")
    assert "on 2,000 samples" in asked.stdout
    assert "trained on or not" not in asked.stderr
    np.savez("more.npz", x=noise[1:], y=np.arange(19) % 10)
    assert "trained on or not" in run("eval", "m", "--data", "more.npz").stderr


def test_a_table_of_quantities_is_a_regression():
    x = blobs(200)[0]
    table = np.c_[x, 100 + 20 * x[:, 0]]
    np.savetxt("houses.csv", table, delimiter=",", header="a,b,c,d,price", comments="")
    data = ("--data", "houses.csv", "--label", "price")
    assert as_json("train", *data, "--epochs", 20, "--lr", 0.01, "--out", "m")["test_error"] < 2
    assert as_json("eval", "m", *data)["r_squared"] > 0.95
    assert "root mean square" in run("eval", "m", *data).stdout


def test_eval_with_more_models_scores_their_ensemble():
    for seed in "01":
        run(*QUICK, "--seed", seed, "--out", seed)
    models = [gpunet.load(name, engine="array") for name in "01"]
    wanted, data = gpunet.Ensemble(models).evaluate(*bars(seed=1)), save_bars("test.npz", seed=1)
    scored = as_json("eval", "0", "--with", "1", "--data", data, "--engine", "array")
    assert scored == wanted | {"mistakes": scored["mistakes"]}


def test_eval_lists_the_commonest_mistakes_of_many_classes():
    np.savez("many.npz", x=bars(80)[0], y=np.arange(80) % 40)
    gpunet.Model(gpunet.networks.linear(64, 40)).save("m")
    assert "commonest mistakes" in run("eval", "m", "--data", "many.npz").stdout


def test_summary_prints_the_layer_table_of_a_name_or_a_file():
    lenet().save("digits")
    assert run("summary", "digits").stdout == run("summary", "lenet5").stdout
    assert run("summary", "lenet5").stdout.split()[-3:] == ["total", "60,000", "340,908"]
    c3 = {"name": "C3", "shape": [16, 10, 10], "parameters": 1516, "connections": 151_600}
    assert c3.items() <= as_json("summary", "lenet5")["layers"][2].items()
    assert as_json("summary", "mlp-1000000-1000000")["parameters"] > 10**12


def test_names_stay_text_on_the_terminal():
    save_bars("[bold]\x1b[2J.npz", names=("[red]", "$x$ :smile:", "a\x1b]0;title\x07b"))
    data, out = ("--data", "[bold]\x1b[2J.npz"), "[link=x]\x1b[1m"
    texts = [
        *(run("train", *data, "--epochs", 1, "--out", out).output, run("eval", out, *data).output),
        *(refusal("eval", f"{out}\nmissing"), refusal("train", out, status=2)),
    ]
    assert not re.search("[\x1b\x07]", "".join(texts))
    assert all(name in texts[1] for name in ("[red]", "$x$ :smile:", r"a\x1b]0;title\x07b"))
    assert all(r"[link=x]\x1b[1m" in text for text in (texts[0], *texts[2:]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*QUICK, "--epochs", 0), "epochs must be"),
        ((*QUICK, "--batch-size", -3), "batch_size must be"),
        ((*QUICK, "--lr", "nan"), "lr must be"),
        ((*QUICK, "--distort", 60), "from 0 to 1"),
        ((*QUICK, "--seed", 10**50), "seed must be"),
        ((*QUICK, "--recipe", "slow"), "Unknown recipe"),
        ((*QUICK, "--network", "mlp-0"), "units must be"),
        ((*QUICK, "--network", "mlp-100000-100000"), "at most 100,000,000"),
        ((*QUICK, "--network", "missing.py"), "no Python file"),
        ((*QUICK, "--device", "tpu"), "Unknown device"),
        ((*QUICK, "--input-range", 5, 1), "input range"),
        ((*QUICK, "--from", "bars.npz"), "not a gpunet model"),
        (("train", "--data", "missing.csv"), "missing.csv"),
        (("eval", "missing.safetensors"), "No such file"),
        (("eval", "."), "folder"),
        (("summary", "alexnet"), "Unknown network"),
        (("summary", "x" * 300), "too long"),
    ],
)
def test_bad_input_ends_in_one_line_and_leaves_no_file(arguments, cause):
    assert cause in refusal(*arguments)
    assert [path.name for path in Path().iterdir()] == ["bars.npz"]


@pytest.mark.parametrize(
    "arguments",
    [
        *(("trian",), ("--fast",), ("eval",), ("train", "--epochs", "many")),
        *(("train", "--seed", -1), ("train", "--from", "m", "--network", "linear")),
    ],
)
def test_a_mistyped_command_ends_in_one_line(arguments):
    assert run(*arguments, status=2).stderr == refusal(*arguments, status=2) + "\n"


def test_eval_refuses_data_of_another_shape():
    lenet().save("digits")
    np.savez("rows.npz", x=blobs()[0], y=blobs()[1])
    assert "28" in refusal("eval", "digits", "--data", "rows.npz")


def test_help_lists_the_commands_without_loading_numpy():
    forbid = "import sys; sys.modules['numpy'] = None"
    stdout, stderr = spawn("--help", before=forbid).communicate()
    assert all(re.search(rf"^  {name} ", stdout, re.M) for name in COMMANDS), stderr


@pytest.mark.parametrize(("error", "text"), [(16953.4, "16,953"), (5.4567, "5.457"), (0, "0")])
def test_a_large_regression_error_is_written_out(error, text):
    assert error_text(error, classes=False) == f"{text} (root mean square)"
