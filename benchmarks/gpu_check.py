"""Every check that needs a real GPU: python benchmarks/gpu_check.py [--data MNIST] [--out DIR]

It takes under ten minutes, uses no network, and runs the checkout whether or not it is installed.
Each step is a process with a time limit. One that cannot run here is reported as not run.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
SECONDS = 580
PACKAGES = {"gpunet": "gpunet", "gpunet_cli": "cli", "gpunet_cuda": "cuda"}
TESTS = ("test_gpu*.py", "test_fused*.py", "test_bench.py")
FIGURES = {"first-compile": 40, "99-percent": 30, "paper": 50, "128-paper-runs": 100}
"""Of gpu_figures.py, each with its time limit."""

CANNOT_RUN = ("not run: ", "Device not supported")
"""How gpu_figures.py and compute-sanitizer say so."""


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


def steps(data: str, out: Path) -> Iterator[Step]:
    python, figures = sys.executable, [sys.executable, HERE / "gpu_figures.py"]
    gpunet = [python, "-c", "from gpunet_cli.main import main; main(prog_name='gpunet')"]
    yield Step("check", [*gpunet, "check"], 60, shown=20)
    yield Step("bench", [*gpunet, "bench"], 40, missing("threadpoolctl"), shown=40)
    for name, seconds in FIGURES.items():
        yield Step(name, [*figures, name, data], seconds, shown=20)

    files = sorted(file for pattern in TESTS for file in (ROOT / "tests").glob(pattern))
    parallel = ["-n", "4"] if find_spec("xdist") else []
    pytest = [python, "-m", "pytest", "-q", "-p", "gpu_check", "-p", "no:cacheprovider"]
    yield Step("tests", [*pytest, *parallel, *files], 150, missing("pytest", "hypothesis"), 2)

    toolkit = Path(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    lacks = "" if sanitizer else "compute-sanitizer is not installed"
    # The array kernels have no shared memory and no barriers.
    for tool, which in (("memcheck", "all"), ("racecheck", "fused"), ("synccheck", "fused")):
        command = [sanitizer, "--tool", tool, "--error-exitcode", "1", *figures, f"{which}-kernels"]
        yield Step(tool, command, 50, lacks)

    compare = [python, HERE / "compare.py", "--device", "gpu", "--quick", "--out", out / "peers"]
    compare += ["--networks", "lenet5,wide", "--tasks", "train,infer"]  # wide is too large to fuse
    lacks = "" if find_spec("torch") or find_spec("jax") else "neither torch nor jax is installed"
    yield Step("peers", compare, SECONDS, lacks, shown=60)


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
    if reasons := [line for line in lines if any(sign in line for sign in CANNOT_RUN)]:
        verdict, lines = "not run", [reasons[0].removeprefix(CANNOT_RUN[0])]
    shown = lines[-max(step.shown, 15 * (verdict == "failed")) :]
    return Outcome(step.name, verdict, time.monotonic() - start, "\n".join(shown))


def outcomes(data: str, out: Path, scratch: Path) -> Iterator[Outcome]:
    variables, deadline, obstacle = environment(scratch), time.monotonic() + SECONDS, ""
    for step in steps(data, out):
        left = deadline - time.monotonic()
        if reason := obstacle or step.lacks or ("no time was left" if left < 10 else ""):
            yield Outcome(step.name, "not run", 0.0, reason)
            continue
        outcome = run(step, min(step.seconds, left), variables, out / f"{step.name}.log")
        if step.name == "check" and " engine: " not in outcome.output:
            obstacle = "there is no GPU that works"
        yield outcome


def report(done: list[Outcome]) -> str:
    lines = ["# GPU check", "", "| step | verdict | seconds |", "|---|---|--:|"]
    for each in done:
        reason = f": {each.output}" if each.verdict == "not run" else ""
        lines.append(f"| {each.step} | {each.verdict}{reason} | {each.seconds:.0f} |")
    for each in done:
        if each.verdict != "not run":
            lines += ["", f"## {each.step}", "", "```text", each.output, "```"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with MNIST's four IDX files")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check")
    arguments = parser.parse_args()
    if arguments.data and not arguments.data.exists():
        parser.error(f"there is no {arguments.data}")
    data = str(arguments.data.resolve()) if arguments.data else "sample"
    out, done = arguments.out.resolve(), []
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for outcome in outcomes(data, out, Path(scratch)):
            done.append(outcome)
            print(f"{outcome.step}: {outcome.verdict}", file=sys.stderr)
            (out / "report.md").write_text(report(done))
            (out / "report.json").write_text(json.dumps(list(map(asdict, done)), indent=1))
    print(report(done))
    return any(outcome.verdict == "failed" for outcome in done)


if __name__ == "__main__":
    sys.exit(main())
