"""NumPy archives, as Keras saves MNIST. Pickled objects are never read."""

import math
import zipfile
from pathlib import Path

from numpy.lib import format as npy

from gpunet.data.arrays import to_samples
from gpunet.data.limits import check_size
from gpunet.data.reading import Half, Part, Request
from gpunet.data.samples import Array
from gpunet.errors import DataError, GpunetError

PAIRS = (("x", "y"), ("images", "labels"), ("inputs", "labels"), ("data", "target"))
SPELLINGS = {
    "train": ("{}_train", "train_{}", "{}"),
    "validation": ("{}_val", "val_{}", "{}_valid"),
    "test": ("{}_test", "test_{}"),
}


def read(path: Path, half: Half, request: Request) -> Part | None:
    """One half of an archive of x_train, y_train, x_test and y_test, or of names like those."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = _members(archive, half, path)
                arrays = [_read_array(archive, member, path) for member in members]
        except (GpunetError, MemoryError):
            raise
        except Exception as error:  # zipfile, zlib and NumPy each have errors of their own
            raise DataError(
                f"{path} is damaged or is not an npz file. Save it again with numpy.savez."
            ) from error
    return Part(to_samples(arrays[0], arrays[1], request.task, path)) if arrays else None


def _members(archive: zipfile.ZipFile, half: Half, path: Path) -> list[zipfile.ZipInfo]:
    """The members with a half's inputs and labels; none if the archive has only the other half."""
    members = {info.filename.lower().removesuffix(".npy"): info for info in archive.infolist()}
    found: dict[str, list[zipfile.ZipInfo]] = {}
    for which, spellings in SPELLINGS.items():
        for keys in ([form.format(key) for key in pair] for form in spellings for pair in PAIRS):
            if all(key in members for key in keys):
                found.setdefault(which, [members[key] for key in keys])
    lone = any("train" in key for key in members) and "train" not in found
    if lone or not found:
        raise DataError(
            f"{path} holds {list(members)[:8]}, but no inputs with their labels. "
            "Name the arrays x_train and y_train, with x_test and y_test for a test set."
        )
    return found.get(half, [])


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> Array:
    where = f"{path}, {member.filename!r}"
    # zipfile unpacks the other methods without a bound, and NumPy never writes them.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile
    with archive.open(member) as stream:
        # NumPy writes later versions only for records with very many or non-Latin field names.
        if npy.read_magic(stream) != (1, 0):
            raise DataError(f"{where} is no plain array. Save numbers or text.")
        shape, _, dtype = npy.read_array_header_1_0(stream)
        if dtype.hasobject:
            raise DataError(
                f"{where} holds pickled objects, which could run code. "
                "Save numbers, or text with labels.astype(str)."
            )
        stored = min(member.compress_size, path.stat().st_size)
        check_size(where, math.prod(shape) * max(dtype.itemsize, 1), stored)
        stream.seek(0)
        array: Array = npy.read_array(stream, allow_pickle=False)
        if stream.read(1):  # reaching the end also makes zipfile verify its checksum
            raise zipfile.BadZipFile
        return array
