"""benchmarks/gpu_check.py tells what passed from what failed and from what did not run."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu_check.py"
check = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def test_without_a_gpu_nothing_is_reported_as_passed(tmp_path):
    done = subprocess.run([sys.executable, SCRIPT, "--out", tmp_path], capture_output=True)
    first, *others = json.loads((tmp_path / "report.json").read_text())
    assert done.returncode == 1
    assert first["verdict"] == "failed" and "gpu: " in first["output"]
    assert {outcome["verdict"] for outcome in others} == {"not run"}
    assert "| memcheck | not run: there is no GPU" in (tmp_path / "report.md").read_text()


def test_parts_add_to_one_report_with_the_headline_first(tmp_path):
    for part in ("tests", "headline"):
        subprocess.run([sys.executable, SCRIPT, part, "--out", tmp_path], capture_output=True)
    steps = [outcome["step"] for outcome in json.loads((tmp_path / "report.json").read_text())]
    assert steps == ["check", "data", "99-percent", "paper", "train-lenet5-peers", "tests"]


def test_a_real_gpu_runs_the_tests_of_graphs_and_products_but_none_that_need_onnx(tmp_path):
    files = {Path(word).name for word in check.plan("sample", tmp_path)["tests"][0].command}
    assert {"test_host_work.py", "test_gpu_array_engine.py", "test_full_load.py"} <= files
    assert "test_export.py" not in files


@pytest.mark.parametrize("part", check.PARTS)
def test_a_parts_limits_leave_every_step_its_time_within_ten_minutes(part, tmp_path):
    parts = check.plan("sample", tmp_path)
    assert sum(step.seconds for step in parts[check.FIRST] + parts[part]) < 590


@pytest.mark.parametrize(
    ("code", "seconds", "verdict", "output"),
    [
        ("print('noise'); print('figure')", 60, "passed", "figure"),
        ("raise SystemExit('wrong')", 60, "failed", "wrong"),
        ("raise SystemExit('not run: needs MNIST')", 60, "not run", "needs MNIST"),
        ("print('| JAX | not run: absent |'); print('ratio')", 60, "passed", "ratio"),
        ("print('==== Error: Device not supported')", 60, "not run", "Device not supported"),
        ("import time; time.sleep(600)", 0.1, "failed", "Stopped unfinished after 0 s."),
    ],
)
def test_a_steps_verdict(tmp_path, code, seconds, verdict, output):
    step = check.Step("step", [sys.executable, "-c", code], seconds)
    outcome = check.run(step, seconds, dict(os.environ), tmp_path / "log")
    assert (outcome.verdict, outcome.output) == (verdict, output)
