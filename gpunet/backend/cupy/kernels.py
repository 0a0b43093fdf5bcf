"""Reads our CUDA sources, and launches their kernels with checked arguments.

CuPy compares nothing with a kernel's signature: a Python float given for a `float`, or a
transposed array, is silent garbage. Every launch in gpunet therefore goes through `Kernel`.
"""

import copy
import operator
import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np

OPTIONS = ("--std=c++17",)
DEFAULT_SHARED_BYTES = 48 * 1024  # A kernel has to opt in to more.
C_TYPES = {
    "float": np.float32,
    "double": np.float64,
    "int": np.int32,
    "unsigned": np.uint32,
    "long long": np.int64,
    "unsigned char": np.uint8,
    "void": np.void,
}
C_NAMES = {np.dtype(scalar): name for name, scalar in C_TYPES.items()}
INCLUDE = re.compile(r'#include "(.+)"')


def paste_includes(source: str) -> str:
    """Replace each `#include "path"` by that file under cuda/, the first time it is named.

    CuPy's cache hashes the source string but not the files it includes, so an edited header would
    otherwise give a stale kernel.
    """
    root = Path(import_module("gpunet_cuda").__path__[0])
    seen = set()

    def paste(text: str, name: str) -> str:
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate(text.splitlines(), 1):
            if not (match := INCLUDE.match(line)):
                lines.append("" if line == "#pragma once" else line)
                continue
            if (header := match[1]) not in seen:
                seen.add(header)
                lines.append(paste((root / header).read_text("ascii"), header))
            lines.append(f'#line {number + 1} "{name}"')
        return "\n".join(lines)

    return paste(source, "generated.cu") + "\n"


@dataclass(frozen=True)
class Parameter:
    """One parameter of a kernel's signature."""

    name: str
    scalar: type[Any]
    is_pointer: bool

    @classmethod
    def parse(cls, declaration: str) -> Self:
        *kind, name = re.findall(r"\w+", re.sub(r"\b(const|__restrict__)\b", "", declaration))
        return cls(name, C_TYPES[" ".join(kind)], "*" in declaration)

    def convert(self, value: Any) -> Any:
        """`value` as CuPy must be given it. None is a null pointer."""
        if not self.is_pointer:
            if self.scalar in (np.float32, np.float64):
                return self.scalar(value)
            return self.scalar(operator.index(value))  # NumPy refuses one that is out of range.
        if value is None:
            return np.uint64(0)
        typed = self.scalar is np.void or value.dtype == self.scalar
        if not typed or isinstance(value, np.ndarray):
            raise TypeError(f"{self.name} must be a device array of {self.scalar.__name__}.")
        if not value.flags.c_contiguous:
            raise TypeError(f"{self.name} must be contiguous.")
        return value


class Kernel:
    """The `extern "C" __global__` function `name` of `source`, compiled at its first launch.

    Kernels of one source share one compilation. Call as `kernel(grid, block, *arguments)`.
    One that takes `shared` bytes of dynamic shared memory belongs to the device it was made on.
    """

    def __init__(self, source: str, name: str, shared: int = 0) -> None:
        import cupy

        bounds = r"(?:__launch_bounds__\(.*?\)\s+)?"
        signature = re.search(rf"__global__\s+void\s+{bounds}{name}\s*\((.*?)\)\s*{{", source, re.S)
        if signature is None:
            raise LookupError(f"The source has no kernel named {name}.")
        declarations = re.sub(r"//.*", "", signature[1]).split(",")
        self.name = name
        self._raw = cupy.RawKernel(source, name, options=OPTIONS)
        self._shared = shared
        if shared > DEFAULT_SHARED_BYTES:
            self._raw.max_dynamic_shared_size_bytes = shared
        self._parameters = [Parameter.parse(declaration) for declaration in declarations]
        self._bound: tuple[Any, ...] = ()

    def bind(self, *arguments: Any) -> Self:
        """This kernel with its leading arguments fixed, and checked once for all its launches."""
        kernel = copy.copy(self)
        kernel._bound = self._convert(arguments)
        kernel._parameters = self._parameters[len(arguments) :]
        return kernel

    def __call__(
        self, grid: int | tuple[int, ...], block: int | tuple[int, ...], *arguments: Any
    ) -> None:
        if len(arguments) < len(self._parameters):
            raise TypeError(f"{self.name} lacks {self._parameters[len(arguments)].name}.")
        values = self._convert(arguments)
        grid = grid if isinstance(grid, tuple) else (grid,)
        block = block if isinstance(block, tuple) else (block,)
        if 0 in grid:  # CuPy would run one block.
            return
        self._raw(grid, block, values, shared_mem=self._shared)

    def _convert(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(arguments) > len(self._parameters):
            raise TypeError(f"{self.name} was given too many arguments.")
        return (*self._bound, *map(Parameter.convert, self._parameters, arguments))
