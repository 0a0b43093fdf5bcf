"""Every check that needs a real GPU: python benchmarks/gpu_check.py [PART ...] [--data MNIST]

Each part takes under ten minutes, and adds to the report in --out. It runs the checkout whether
or not that is installed. Each step is a process with a time limit. One that cannot run here is
reported as not run.
"""

import argparse
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PACKAGES = {"gpunet": "gpunet", "gpunet_cli": "cli", "gpunet_cuda": "cuda"}
TAKES_GPU = re.compile(r'def \w+\([^)]*\bgpu(_command)?\b|usefixtures\("gpu"')
"""A test or a fixture that asks for the GPU. Other files may need packages that are absent."""

FIRST = "first"
"""The steps that every run begins with."""

PARTS = ("headline", "inference", "convnet", "tests", "sanitizer", "more")

CANNOT_RUN = re.compile(r"^not run: (.*)|^=+ .*(Device not supported.*)")
"""How our scripts and compute-sanitizer say so."""


@dataclass(frozen=True)
class Step:
    name: str
    command: list[Any]
    seconds: float
    lacks: str = ""
    shown: int = 1
    """How many of its last lines of output go into the report."""


@dataclass(frozen=True)
class Outcome:
    step: str
    verdict: str
    """passed, failed or not run"""
    seconds: float
    output: str
    ended: str = field(default_factory=lambda: time.strftime("%Y-%m-%d %H:%M"))


def plan(data: str, out: Path) -> dict[str, list[Step]]:
    """Each part's steps. With the first ones, their limits add up to less than ten minutes."""
    python, figures = sys.executable, [sys.executable, HERE / "gpu_figures.py"]
    gpunet = [python, "-c", "from gpunet_cli.main import main; main(prog_name='gpunet')"]

    def figure(name: str, seconds: int) -> Step:
        return Step(name, [*figures, name, data], seconds, shown=20)

    def peers(network: str, seconds: int) -> Step:
        command = [python, HERE / "compare.py", "--device", "gpu", "--quick", "--tasks", "train"]
        command += ["--networks", network, "--out", out / f"peers-{network}"]
        lacks = missing("torch") and missing("jax") and "needs torch or jax"
        return Step(f"train-{network}-peers", command, seconds, lacks, shown=60)

    def graphs(task: str, network: str, batches: str, seconds: int) -> Step:
        command = [python, HERE / "gpu_graphs.py", task, network, *batches.split()]
        return Step(f"{task}-{network}-graphs", command, seconds, missing("torch"), shown=20)

    def sanitizer(tool: str, kernels: str, seconds: int) -> Step:
        toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
        found = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
        command = [found, "--tool", tool, "--error-exitcode", "1", *figures, f"{kernels}-kernels"]
        return Step(tool, command, seconds, "" if found else "compute-sanitizer is not installed")

    pytest: list[Any] = [python, "-m", "pytest", "-q", "-p", "gpu_check", "-p", "no:cacheprovider"]
    pytest += ["-n", "auto", "--maxprocesses", "4"] if find_spec("xdist") else []
    pytest += [x for x in sorted(ROOT.glob("tests/test_*.py")) if TAKES_GPU.search(x.read_text())]
    return {
        FIRST: [Step("check", [*gpunet, "check"], 60, shown=20), figure("data", 30)],
        "headline": [figure("99-percent", 60), figure("paper", 60), peers("lenet5", 370)],
        "inference": [graphs("infer", "lenet5", "1 128 1024 0", 490)],
        "convnet": [
            graphs("train", "convnet", "128", 200),
            graphs("infer", "convnet", "1 128", 290),
        ],
        "tests": [Step("tests", pytest, 490, missing("pytest", "hypothesis", "psutil"), shown=2)],
        "sanitizer": [
            sanitizer("memcheck", "all", 170),
            # The array kernels have no shared memory and no barriers.
            sanitizer("racecheck", "fused", 220),
            sanitizer("synccheck", "fused", 100),
        ],
        "more": [
            figure("first-compile", 40),
            Step("bench", [*gpunet, "bench"], 50, missing("threadpoolctl"), shown=40),
            figure("128-paper-runs", 130),
            peers("wide", 270),  # which is too large to fuse
        ],
    }


def missing(*modules: str) -> str:
    absent = [name for name in modules if not find_spec(name)]
    return f"needs {', '.join(absent)}" if absent else ""


def pytest_collection_modifyitems(items: list[Any]) -> None:
    """As a pytest plug-in, this file keeps the tests that use the real GPU."""
    items[:] = [item for item in items if {"gpu", "emulated"} & {*item.fixturenames} == {"gpu"}]


def environment(scratch: Path) -> dict[str, str]:
    """The checkout's packages under their installed names, and empty caches."""
    for name, folder in PACKAGES.items():
        (scratch / name).symlink_to(ROOT / folder)
    path = filter(None, [str(scratch), str(HERE), os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(path),
        "GPUNET_CACHE": str(scratch / "verdicts"),
        "CUPY_CACHE_DIR": str(scratch / "kernels"),
    }


def run(step: Step, seconds: float, variables: dict[str, str], log: Path) -> Outcome:
    start = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=variables, stdout=file, stderr=file, start_new_session=True
        )
        try:
            verdict = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "failed"
        finally:
            if unfinished := process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    lines = log.read_text(errors="replace").strip().splitlines()
    lines += [f"Stopped unfinished after {seconds:.0f} s."] if unfinished else []
    if reason := next(filter(None, map(CANNOT_RUN.match, lines)), None):
        verdict, lines = "not run", [reason[1] or reason[2]]
    shown = lines[-max(step.shown, 15 * (verdict == "failed")) :]
    return Outcome(step.name, verdict, time.monotonic() - start, "\n".join(shown))


def outcomes(steps: list[Step], patience: float, out: Path, scratch: Path) -> Iterator[Outcome]:
    variables, obstacle = environment(scratch), ""
    for step in steps:
        if reason := obstacle or step.lacks:
            yield Outcome(step.name, "not run", 0.0, reason)
            continue
        outcome = run(step, step.seconds * patience, variables, out / f"{step.name}.log")
        if step.name == "check" and " engine: " not in outcome.output:
            obstacle = "there is no GPU that works"
        yield outcome


def report(done: list[Outcome]) -> str:
    lines = ["# GPU check", "", "| step | verdict | seconds | ended |", "|---|---|--:|---|"]
    for each in done:
        reason = f": {each.output}" if each.verdict == "not run" else ""
        lines.append(
            f"| {each.step} | {each.verdict}{reason} | {each.seconds:.0f} | {each.ended} |"
        )
    for each in done:
        if each.verdict != "not run":
            lines += ["", f"## {each.step}", "", "```text", each.output, "```"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--data", default="sample", help="MNIST's folder, or mnist to download it")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    arguments = parser.parse_args()
    data, out, asked = arguments.data, arguments.out.resolve(), arguments.parts or PARTS
    if unknown := set(asked) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; use {', '.join(PARTS)}")
    if not 0 < arguments.patience < math.inf:
        parser.error("--patience must be a positive number")
    if Path(data).exists():
        data = str(Path(data).resolve())
    elif data not in ("sample", "mnist"):
        parser.error(f"there is no {data}")

    parts, saved, failed = plan(data, out), out / "report.json", False
    steps = [step for part in (FIRST, *PARTS) if part in (FIRST, *asked) for step in parts[part]]
    order = [step.name for part in parts.values() for step in part]
    known = (
        {row["step"]: Outcome(**row) for row in json.loads(saved.read_text())}
        if saved.exists()
        else {}
    )
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for outcome in outcomes(steps, arguments.patience, out, Path(scratch)):
            known[outcome.step], failed = outcome, failed or outcome.verdict == "failed"
            print(f"{outcome.step}: {outcome.verdict}", file=sys.stderr)
            done = [known[name] for name in order if name in known]
            (out / "report.md").write_text(report(done))
            saved.write_text(json.dumps(list(map(asdict, done)), indent=1))
    print(report(done))
    return failed


if __name__ == "__main__":
    sys.exit(main())
