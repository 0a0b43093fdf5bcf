"""Files that appear whole or not at all, and the safetensors container of models and checkpoints."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from gpunet.backend.base import Array
from gpunet.errors import GpunetError, ModelFileError

FORMAT_VERSION = 1

_KEY = "gpunet"
"""The only metadata key: safetensors writes several in a random order."""


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` in one step. Whatever goes wrong, what was there stays."""
    path = path.resolve()  # through a link, not over it
    scratch = path.with_name(f".gpunet-{secrets.token_hex(6)}.partial")
    try:
        with scratch.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write(path: Path, kind: str, tensors: Mapping[str, Array], facts: Mapping[str, Any]) -> None:
    facts = {"format": kind, "version": FORMAT_VERSION, **facts}
    text = json.dumps(facts, sort_keys=True, separators=(",", ":"), allow_nan=False)
    try:
        write_whole(path, safetensors.numpy.save(dict(tensors), {_KEY: text}))
    except OSError as error:
        raise ModelFileError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def reading(path: Path, kind: str) -> Iterator[tuple[dict[str, Array], dict[str, Any]]]:
    """The file's tensors and facts. Whatever is wrong with them inside is blamed on the file."""
    try:
        path.open("rb").close()  # names the cause, which safetensors does not
        with safe_open(path, "numpy") as file:
            facts = _facts(path, kind, file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if any(tensor.dtype != np.float32 for tensor in tensors.values()):
            raise ValueError("its tensors are not float32")
        yield tensors, facts
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise ModelFileError(f"{path} is cut short, or is not a gpunet {kind}.") from error
    except ModelFileError:
        raise
    except (
        GpunetError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise ModelFileError(f"{path} is damaged: {error}") from error


def _facts(path: Path, kind: str, metadata: Mapping[str, str]) -> dict[str, Any]:
    if _KEY not in metadata:
        raise ModelFileError(
            f"{path} is a safetensors file of another program, not a gpunet {kind}."
        )
    facts: dict[str, Any] = json.loads(metadata[_KEY], parse_constant=int)
    if facts["version"] > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} has format version {facts['version']}, and this gpunet reads up to "
            f"{FORMAT_VERSION}. Upgrade gpunet."
        )
    if facts["format"] != kind:
        raise ModelFileError(f"{path} is a {facts['format']}, not a {kind}.")
    return facts
