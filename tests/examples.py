"""Small data sets, and ways to call the command and to alter a saved file."""

import functools
import hashlib
import json
import subprocess
import sys

import numpy as np
import safetensors.numpy
from click.testing import CliRunner
from gpunet_cli.main import main

import gpunet

MAIN = "from gpunet_cli.main import main; main(prog_name='gpunet')"


@functools.cache
def digits():
    """The shipped sample of MNIST."""
    return gpunet.data.load("sample")


@functools.cache
def _briefly_trained():
    model, train = gpunet.Model(gpunet.networks.lenet5()), digits().train
    model.fit(train.inputs[:1500], train.labels[:1500], epochs=3, batch_size=16, distort=0)
    return model.state


def lenet():
    """A LeNet-5 that gets most digits right."""
    return gpunet.Model(_briefly_trained())


def bars(count=60, seed=0):
    """8 x 8 pictures of a bright row (class 0), a bright column (1) or noise alone (2)."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    pictures = random.integers(0, 60, (count, 8, 8), np.uint8)
    pictures[labels == 0, 3:5] = pictures[labels == 1, :, 3:5] = 255
    return pictures, labels


def blobs(count=90, seed=0):
    """Three clusters in four features of very different units."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    points = np.eye(3, 4)[labels] + random.normal(0, 0.1, (count, 4))
    return points * [1, 1000, 0.001, 1] + [0, 5e6, 0, -3], labels


def save_bars(path, count=60, seed=0, names=(0, 1, 2)):
    pictures, labels = bars(count, seed)
    np.savez(path, x=pictures, y=np.array(names)[labels])
    return path


def run(*arguments, status=0):
    """The command, in this process."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def refusal(*arguments, status=1):
    """The one line that a failing command ends with."""
    result = run(*arguments, status=status)
    *progress, last = result.stderr.splitlines()
    assert not result.stdout
    assert last.startswith("Error: ")
    assert not any(line.startswith(("Usage", "Error", "Traceback")) for line in progress)
    return last


def spawn(*arguments, before="", **keywords):
    """The command in a process of its own, after the Python code `before`."""
    command = [sys.executable, "-c", f"{before}\n{MAIN}", *map(str, arguments)]
    keywords = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | keywords
    return subprocess.Popen(command, **keywords)


def opened(path):
    """A model's or a checkpoint's metadata and tensors, read without gpunet."""
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["gpunet"]), safetensors.numpy.load_file(path)


def rewrite(path, metadata, tensors):
    """With the checksum that the manual describes, so that the checks behind it are reached."""
    if isinstance(metadata, dict) and "checksum" in metadata:
        rest = {key: value for key, value in metadata.items() if key != "checksum"}
        content = [json.dumps(rest, sort_keys=True, separators=(",", ":")).encode()]
        content += [tensors[name].tobytes() for name in sorted(tensors)]
        metadata = rest | {"checksum": hashlib.sha256(b"".join(content)).hexdigest()}
    safetensors.numpy.save_file(tensors, path, {"gpunet": json.dumps(metadata)})
