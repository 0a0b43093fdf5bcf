"""The largest data gpunet reads. Sizes are checked before the memory is taken."""

import math

from gpunet.errors import LimitError

MAX_BYTES = 8 << 30  # of one array; MNIST's training pictures are 47 MB
MAX_SAMPLES = 10_000_000
MAX_COLUMNS = 200_000  # of a table; a 256x256 colour picture has 196,608 values
MAX_LINE = 8 << 20  # characters in one line of a table

# Small arrays may be packed as tightly as they like: sorted labels shrink a thousandfold.
# MNIST's pictures shrink fivefold.
ALWAYS_UNPACKED = 64 << 20
MAX_COMPRESSION = 250

# A workbook's cells, empty ones included. A filled one takes a byte or more of the file.
MAX_CELLS, ALWAYS_CELLS, CELLS_PER_BYTE = 100_000_000, 2_000_000, 4


def check_count(what: object, samples: int) -> None:
    """Refuse too many samples."""
    if samples > MAX_SAMPLES:
        raise LimitError(
            f"{what}: {samples:,} samples are past the limit of {MAX_SAMPLES:,}. "
            "Use a part of them."
        )


def check_size(what: object, size: int, stored: int | None = None) -> None:
    """Refuse an array of `size` bytes, kept in `stored` bytes on disk, if it is past a limit."""
    if size > MAX_BYTES:
        raise LimitError(
            f"{what}: {size:,} bytes of data are past the limit of {MAX_BYTES >> 30} GiB. "
            "Use a part of it, or get a new copy if the file is damaged."
        )
    if stored is not None and size > max(ALWAYS_UNPACKED, MAX_COMPRESSION * stored):
        raise LimitError(
            f"{what}: {stored:,} bytes claim to unpack to {size:,}, past the limit of "
            f"{MAX_COMPRESSION} to 1. If the file is sound, store it uncompressed."
        )


def check_cells(what: object, sheets: list[tuple[int, int]], stored: int) -> None:
    """Refuse a workbook of `stored` bytes whose sheets, as (rows, columns), span too much."""
    limit = min(MAX_CELLS, max(ALWAYS_CELLS, CELLS_PER_BYTE * stored))
    if sum(map(math.prod, sheets)) > limit:
        rows, columns = max(sheets, key=math.prod)
        raise LimitError(
            f"{what} is past the limit of {limit:,} cells for its size: a sheet reaches row "
            f"{rows:,} and column {columns:,}. Delete any stray cell there, or save it as CSV."
        )
