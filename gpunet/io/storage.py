"""Files that appear whole or not at all, and the safetensors form of models and checkpoints."""

import errno
import hashlib
import json
import math
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from gpunet.backend.base import Array
from gpunet.backend.geometry import Shape
from gpunet.errors import LimitError, ModelFileError, WriteError

FORMAT_VERSION = 2

MAX_HEADER_BYTES = 32 << 20
MAX_HEADER_VALUES = 1_500_000
"""Parsed JSON takes many times the room of its text, so its values are counted first."""

_KINDS = {"model": {"F32"}, "checkpoint": {"F32"}, "line reader": {"F32", "F16"}}
"""The types that each one's tensors may have."""

_KEY = "gpunet"
"""The only metadata key: safetensors writes several in a random order."""

_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

Fetch = Callable[[Mapping[str, Shape]], dict[str, Array]]
"""Reads a file's tensors, once they are known to have exactly these names and shapes."""


def write_whole(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replace `path` in one step, or raise `OSError` and leave what was there."""
    check_writable(path)
    scratch = companion(path, f"{secrets.token_hex(6)}.partial")
    try:
        with scratch.open("xb") as file:
            with suppress(OSError):  # there is no file yet, or the file system has no modes
                shutil.copymode(path, scratch)
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(os.path.realpath(path))
    finally:
        scratch.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Raise `OSError` for what a rename would replace, but must not, or could not reach."""
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise OSError(errno.ENOENT, f"there is no folder {folder}", str(path))
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is a folder or a device, not a file", str(path))
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only", str(path))


def companion(path: Path, ending: str) -> Path:
    """A hidden file that belongs to `path`, or to the file it links to. Its name is short."""
    real = Path(os.path.realpath(path))
    return real.with_name(f".gpunet-{zlib.crc32(os.fsencode(real.name)):08x}.{ending}")


def spare_name(path: Path) -> Path:
    """The first free one of NAME.1, NAME.2..., for an earlier version of `path`."""
    names = (Path(f"{path}.{n}") for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


def remove_partial(path: Path) -> None:
    """Remove what killed writers of `path` left behind. Nobody may be writing it now."""
    pattern = companion(path, "*.partial")
    for scratch in pattern.parent.glob(pattern.name):
        scratch.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report what the operating system refuses as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_output(path: Path, content: bytes | Iterable[bytes]) -> None:
    """`write_whole`, with a failure as a `WriteError`."""
    with writing(path):
        write_whole(path, content)


def write(path: Path, kind: str, tensors: Mapping[str, Array], metadata: Mapping[str, Any]) -> None:
    metadata = {"format": kind, "version": FORMAT_VERSION, **metadata}
    text = _text(metadata | {"checksum": _checksum(metadata, tensors)})
    content = safetensors.numpy.save(dict(tensors), {_KEY: text})
    _check_header(path, content[: 8 + MAX_HEADER_BYTES])  # never write what would not open
    write_output(path, content)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[tuple[dict[str, Any], Fetch]]:
    """The file's metadata, and its tensors on demand. A fault inside is blamed on the file."""
    foreign = ModelFileError(f"{path} is cut short, or is not a gpunet {kind}.")
    try:
        if path.exists() and not path.is_file():
            raise ModelFileError(f"{path} is a folder or a device, not a gpunet {kind}.")
        with path.open("rb") as raw:
            start = raw.read(8)
            if (length := int.from_bytes(start, "little")) > path.stat().st_size:
                raise foreign
            _check_header(path, start + raw.read(min(length, MAX_HEADER_BYTES)))
        with safe_open(path, "numpy") as file:
            metadata = _metadata(path, kind, file.metadata() or {})
            yield metadata, partial(_fetch, file, metadata)
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise foreign from error
    except ModelFileError:
        raise
    except LimitError as error:
        raise LimitError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None
    except _DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ModelFileError(f"{path} is damaged: {cause[:300]}. Get another copy.") from error


def _check_header(path: Path, start: bytes) -> None:
    """`start` is the beginning of a file: the header's length in 8 bytes, and then its JSON."""
    length = int.from_bytes(start[:8], "little")
    # safetensors decodes the text once before we parse it, so a mark may be spelt as an escape.
    marks = (b",", b"[", b"{", b"\\u002c", b"\\u002C", b"\\u005b", b"\\u005B", b"\\u007")
    if length > MAX_HEADER_BYTES or (
        sum(start.count(mark, 8, 8 + length) for mark in marks) > MAX_HEADER_VALUES
    ):
        raise LimitError(
            f"{path}: the description is past the limit of {MAX_HEADER_BYTES >> 20} MiB or "
            f"{MAX_HEADER_VALUES:,} values. Use fewer features or classes."
        )


def _metadata(path: Path, kind: str, header: Mapping[str, str]) -> dict[str, Any]:
    if _KEY not in header:
        raise ModelFileError(
            f"{path} is a safetensors file of another program, not a gpunet {kind}."
        )
    metadata: dict[str, Any] = json.loads(header[_KEY], parse_float=_finite, parse_constant=_finite)
    if metadata["version"] > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} has format version {metadata['version']}, and this gpunet reads up to "
            f"{FORMAT_VERSION}. Upgrade gpunet."
        )
    if metadata["format"] not in _KINDS or metadata["version"] < 1:
        raise ValueError("its format is unknown")
    if metadata["format"] != kind:
        raise ModelFileError(f"{path} is a {metadata['format']}, not a {kind}.")
    return metadata


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"it holds the number {text}")
    return value


def _fetch(file: Any, metadata: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, Array]:
    if odd := set(file.keys()) ^ shapes.keys():
        raise ValueError(f"its tensor {min(odd)!r} is missing or out of place")
    types = _KINDS[metadata["format"]]
    for name, shape in shapes.items():
        stored = file.get_slice(name)
        if stored.get_dtype() not in types or tuple(stored.get_shape()) != shape:
            raise ValueError(f"its tensor {name!r} is not float32 of the shape {shape}")
    tensors = {name: file.get_tensor(name) for name in shapes}
    checked = metadata["version"] > 1 or "checksum" in metadata
    if checked and metadata["checksum"] != _checksum(metadata, tensors):
        raise ValueError("its checksum does not match its content")
    return tensors


def _text(metadata: Mapping[str, Any]) -> str:
    return json.dumps(metadata, sort_keys=True, separators=(",", ":"), allow_nan=False)


def _checksum(metadata: Mapping[str, Any], tensors: Mapping[str, Array]) -> str:
    """SHA-256 of the other metadata as it is written, and then of the tensors by their names."""
    text = _text({key: value for key, value in metadata.items() if key != "checksum"})
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(np.ascontiguousarray(tensors[name], "<f4").data)
    return digest.hexdigest()
