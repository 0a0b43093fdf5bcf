"""IDX, the format of MNIST: two zero bytes, a type, the number of axes, their sizes, the values.

Everything is big-endian, and a file may be compressed with gzip.
"""

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from gpunet.data import emnist
from gpunet.data.arrays import to_samples
from gpunet.data.limits import check_size
from gpunet.data.reading import Half, Part, Request
from gpunet.data.samples import Array
from gpunet.errors import DataError

TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
NAME = re.compile(
    r"(?P<prefix>[^.].*?)??(?P<half>train|t10k|test)?[-_.]?(?P<kind>images|labels)"
    r"[-_.]idx\d[-_.]ubyte(\.gz)?",
    re.IGNORECASE,
)
CHUNK = 1 << 18  # gzip copies whatever it is asked for, so ask for little at a time


def read_array(path: Path) -> Array:
    """The array in an IDX file. Its first bytes, not its name, say whether it is compressed."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            return _parse(gzip.GzipFile(fileobj=file) if packed else file, path, packed)
        except (EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
            raise DataError(f"{path} is cut short or damaged. Get a new copy.") from error


def _parse(stream: io.BufferedIOBase, path: Path, packed: bool) -> Array:
    zeros, code, axes = struct.unpack(">HBB", stream.read(4))
    if zeros or code not in TYPES or not 1 <= axes <= 4:
        raise DataError(f"{path} is not an IDX file: its first bytes are wrong. Get a new copy.")
    shape = struct.unpack(f">{axes}I", stream.read(4 * axes))
    if 0 in shape:
        raise DataError(f"{path} holds no samples: its header gives the shape {shape}.")
    size, stored = math.prod(shape) * np.dtype(TYPES[code]).itemsize, path.stat().st_size
    check_size(path, size, stored if packed else None)
    if not packed and size > stored:
        raise EOFError
    values = np.empty(size, np.uint8)
    for start in range(0, size, CHUNK):
        chunk = values.data[start : start + CHUNK]
        if stream.readinto(chunk) < len(chunk):
            raise EOFError
    if stream.read(1):  # reaching the end also makes gzip verify its checksum
        raise DataError(f"{path} is longer than its header's shape {shape}. Get a new copy.")
    return values.view(TYPES[code]).reshape(shape)


def files_in(folder: Path) -> list[Path]:
    """The IDX files in a folder, or where torchvision and EMNIST's archive put them."""
    for pattern in ("*", "raw/*", "gzip/*", "*/raw/*", "*ubyte/*"):
        found = [path for path in folder.glob(pattern) if NAME.fullmatch(path.name)]
        if found := sorted(filter(Path.is_file, found)):
            return found
    return []


def identify(path: Path) -> tuple[str, Half, str]:
    """What a file's name says: (the set it is from, its half, "images" or "labels")."""
    match = NAME.fullmatch(path.name.lower())
    assert match
    half: Half = "test" if match["half"] in ("t10k", "test") else "train"
    return (match["prefix"] or "").rstrip("-_."), half, match["kind"]


def _home(path: Path) -> Path:
    """The folder of a file's set. Some unpackers put each file in a folder of its own name."""
    return path.parent.parent if NAME.fullmatch(path.parent.name) else path.parent


def read(source: Path, half: Half, request: Request) -> Part | None:
    """One half of the set in a folder, or of the set that one file belongs to."""
    if source.is_dir():
        files = files_in(source)
        if len({(identify(path)[0], _home(path)) for path in files}) > 1:
            raise DataError(
                f"{source} holds several IDX data sets. Name one file of the set you want, "
                f"such as {files[0]}."
            )
    else:
        files = [source, *files_in(_home(source))]
    prefix = identify(files[0])[0]
    images, labels = (
        next((path for path in files if identify(path) == (prefix, half, kind)), None)
        for kind in ("images", "labels")
    )
    if images and labels:
        samples = to_samples(read_array(images), read_array(labels), request.task, images)
        return emnist.upright(Part(samples), images)
    if images or labels:
        missing = "labels" if images else "images"
        raise DataError(f"{images or labels} has no {missing} file. Put that in the same folder.")
    return None
