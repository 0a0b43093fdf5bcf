"""gpunet, through its command: every turn is a new process that reads its data from a file."""

import json
import shutil
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from cases import RATE, Case
from contestant import TRIAL_STEPS, Contestant, Trial

import gpunet
from gpunet.backend.base import Array
from gpunet.inference import prediction

PROGRAM = shutil.which("gpunet", path=sysconfig.get_path("scripts")) or "gpunet"


class Command(Contestant):
    def __init__(self, case: Case) -> None:
        self.case, self._folder = case, tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        model = gpunet.Model(case.model("cpu").state, device="cpu", classes=range(10))
        model.save(self.folder / "start.safetensors")

    def call(self, *words: object) -> tuple[dict[str, Any], float]:
        """What the command prints, and its seconds from start to exit."""
        shared = ["--data", "data.npz", "--device", self.case.device, "--json"]
        start = time.perf_counter()
        done = subprocess.run(
            [PROGRAM, *map(str, words), *shared], cwd=self.folder, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
        return json.loads(done.stdout), time.perf_counter() - start

    def store(self, **arrays: Array) -> None:
        np.savez(self.folder / "data.npz", **arrays)


class Training(Command):
    """The speed is the one that `gpunet train` prints. The note gives the rest of its time."""

    turns = 8.0  # a new process has its code to load, and its workers to start

    def trial(self) -> Trial:
        self.train(self.case.batch, TRIAL_STEPS)
        model = gpunet.load(self.folder / "end.safetensors", device="cpu")
        losses = np.array([epoch["loss"] for epoch in model.history])
        return Trial(losses, after=model.parameters)

    def possible(self, steps: int) -> int:
        return self.case.whole_epochs(steps)

    def run(self, steps: int) -> None:
        samples = min(steps * self.case.batch, len(self.case.data()[0]))
        self.train(samples, steps * self.case.batch // samples)

    def seconds(self, steps: int) -> float:
        self.run(steps)
        return self.training

    def train(self, samples: int, epochs: int) -> None:
        x, y = self.case.data()
        self.store(x_train=x[:samples], y_train=y[:samples], x_test=x[:16], y_test=y[:16])
        settings = f"--recipe fast --schedule constant --lr {RATE} --distort 0 --epochs {epochs}"
        settings += " --keep-best 0 --class-weights none"
        files = "--from start.safetensors --out end.safetensors"
        printed, whole = self.call(
            "train", *settings.split(), *files.split(), "--batch-size", self.case.batch
        )
        self.training = printed["train_seconds"]
        self.note = f"+{whole - self.training:.2f} s"


class Inference(Command):
    """A step is one whole `gpunet eval`. It has no batch size, and prints no outputs."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        images, self.labels = case.data()
        self.store(x_test=images, y_test=self.labels)

    def trial(self) -> Trial:
        return Trial(np.array(self.call("eval", "start.safetensors")[0]["confusion"]))

    def errors(self, own: Trial, reference: Trial) -> dict[str, float]:
        """The share of the samples that it counts in another cell than the outputs imply."""
        answers = prediction.winners(self.case.model("cpu").state, reference.values)
        wanted = np.zeros_like(own.values)
        np.add.at(wanted, (self.labels, answers), 1)
        return {"outputs": float(abs(own.values - wanted).sum() / 2 / len(self.labels))}

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.note = f"{self.call('eval', 'start.safetensors')[1]:.2f} s"
