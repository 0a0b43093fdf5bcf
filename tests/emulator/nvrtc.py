"""Compiles CUDA source with NVIDIA's own compiler, which needs no GPU, and reads its report."""

import functools
import re
from dataclasses import dataclass

ARCHITECTURES = ("sm_75", "sm_90")
OPTIONS = ["--std=c++17", "-ftz=true", "-default-device", "--ptxas-options=-v"]  # As under CuPy.


@dataclass(frozen=True)
class Usage:
    """What one kernel takes: registers a thread, and the rest in bytes."""

    registers: int
    spills: int
    stack: int
    static_shared: int


@dataclass(frozen=True)
class Compiled:
    kernels: dict[str, Usage]
    ptx: str
    cubin: bytes
    warnings: list[str]


def parse_usage(report):
    def number(pattern):
        return sum(map(int, re.findall(pattern, report)))

    return Usage(
        registers=number(r"Used (\d+) registers"),
        spills=number(r"(\d+) bytes spill"),
        stack=number(r"(\d+) bytes stack frame"),
        static_shared=number(r"(\d+) bytes smem"),
    )


@functools.cache
def compile_for(source, architecture):
    """Compile `source` for an architecture such as "sm_90". A refusal is an AssertionError."""
    from cuda.bindings import nvrtc

    def fetch(size, get):
        buffer = bytearray(size(program)[1])
        get(program, buffer)
        return bytes(buffer)

    _, program = nvrtc.nvrtcCreateProgram(source.encode("ascii"), b"kernel.cu", 0, [], [])
    options = [option.encode() for option in (f"-arch={architecture}", *OPTIONS)]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
    assert int(status) == 0, log
    _, *reports = re.split(r"Compiling entry function '(\w+)'", log)
    compiled = Compiled(
        kernels=dict(zip(reports[::2], map(parse_usage, reports[1::2]), strict=True)),
        ptx=fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode(),
        cubin=fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
        warnings=re.findall(r".*warning.*", log),
    )
    nvrtc.nvrtcDestroyProgram(program)
    return compiled
