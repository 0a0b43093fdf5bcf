"""Data sets: by name, or from IDX files, npz files, picture files, tables and data frames."""

from gpunet.data.loading import NAMES, load, load_rows, load_test
from gpunet.data.samples import Dataset, Samples
from gpunet.data.split import hold_out

__all__ = ["NAMES", "Dataset", "Samples", "hold_out", "load", "load_rows", "load_test"]
