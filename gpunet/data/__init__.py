"""Data sets: by name, or from IDX files, npz files, class folders and tables."""

from gpunet.data.loading import load, load_test
from gpunet.data.samples import Dataset, Samples, hold_out

__all__ = ["Dataset", "Samples", "hold_out", "load", "load_test"]
