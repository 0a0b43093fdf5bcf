"""Whole commands, each in a new process: from nothing to 99% on MNIST, and `gpunet --help`."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import Row
from with_command import PROGRAM

FLAGS = "--network lenet5 --epochs 4 --batch-size 64 --lr 0.007 --distort 0.5"
"""For both: three such epochs end on either side of 99%, by rounding."""

HELP_RUNS = 9


def measure(device: str, data: str, rounds: int) -> list[Row]:
    """Rows for gpunet's training, PyTorch's, and the help. Every round has the same seed."""
    script = Path(__file__).with_name("plain_pytorch.py")
    ours, peer, usage = (
        {"command": command, "seconds": [], "test_errors": []}
        for command in (
            f"gpunet train {FLAGS}",
            f"python {script.name} {FLAGS}",
            "gpunet --help",
        )
    )
    if Path(data).is_dir():
        common = ["--data", str(Path(data).resolve()), "--device", device]
        for _ in range(rounds):
            _run(ours, [PROGRAM, "train", *FLAGS.split(), *common, "--json"])
            _run(peer, [sys.executable, str(script.resolve()), *FLAGS.split(), *common])
    else:
        ours["failure"] = peer["failure"] = "--data must be a folder with MNIST's four .gz files"
    for _ in range(HELP_RUNS):
        _run(usage, [PROGRAM, "--help"])
    return [ours, peer, usage]


def _run(row: Row, command: list[str]) -> None:
    if "failure" in row:
        return
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        row["seconds"].append(time.perf_counter() - start)
    if done.returncode:
        row["failure"] = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    elif "--help" not in command:
        row["test_errors"].append(json.loads(done.stdout)["test_error"])
