"""Compiles CUDA source with g++. Builds are kept under build/emulator by the hash of their text."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "emulator"
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fno-strict-aliasing"]
FLAGS += [
    "-fno-math-errno",
    "-fno-semantic-interposition",
    "-U_FORTIFY_SOURCE",
    "-ffp-contract=off",
]
KERNEL_FLAGS = shlex.split(os.environ.get("GPUNET_EMULATOR_FLAGS", "-O1"))
# Calls to the hooks of conflicts.cpp, without the sanitizer's own library.
WATCH_FLAGS = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]
WATCH_FLAGS += ["-nodefaultlibs", "-lm", "-lc"]

KERNEL = re.compile(r'extern "C" __global__\s+void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\s*\(')
SHARED = re.compile(r"(extern )?__shared__ (?:__align__\(\d+\) )?([\w: ]+?) (\w+)((?:\[.*?\])*);")


class CompileException(Exception):
    """g++ refused the source."""


def compile_library(source, flags):
    """The path of a shared library built from C++ text. Safe when processes race to build it."""
    key = hashlib.sha256(repr((source, FLAGS, flags, platform.platform())).encode()).hexdigest()
    library = BUILDS / f"{key[:24]}.so"
    if not library.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        command = ["g++", *FLAGS, "-o", str(draft), "-x", "c++", "-", "-x", "none", *flags]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        if result.returncode:
            raise CompileException("\n".join(re.findall(".*error.*", result.stderr)))
        draft.replace(library)
    return str(library)


@functools.cache
def scheduler():
    """The fiber scheduler. PyDLL keeps the interpreter's lock, so launches never overlap."""
    source = "".join((HERE / name).read_text() for name in ("scheduler.cpp", "conflicts.cpp"))
    library = ctypes.PyDLL(compile_library(source, ["-O2"]))
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    library.emulator_launch.argtypes = [pointer, pointer, size, size, pointer, ctypes.c_int, size]
    library.emulator_launch.restype = ctypes.c_char_p
    return library


def shared_declaration(match):
    """A `__shared__` variable, inside a function, becomes a reference to the scheduler's memory."""
    dynamic, kind, name, sizes = match.groups()
    if dynamic:
        return f"{kind}* const {name} = ({kind}*)emulator_shared(nullptr, 0);"
    memory = f"emulator_shared(&{name}_declaration, sizeof({kind}{sizes}))"
    return f"static char {name}_declaration; auto& {name} = *({kind}(*){sizes}){memory};"


def translate(source):
    """CUDA source as C++ with an entry point for each kernel."""
    entries = "".join(f"\nEMULATOR_ENTRY({name})" for name in KERNEL.findall(source))
    header = (HERE / "device.h").read_text()
    return f'{header}\n#line 1 "kernel.cu"\n{SHARED.sub(shared_declaration, source)}{entries}\n'


@functools.cache
def load(source, watched=False):
    """The library that holds the kernels of CUDA `source`."""
    source.encode("ascii")  # CuPy writes the source to a file in the locale's encoding.
    flags = [*KERNEL_FLAGS, *WATCH_FLAGS * watched, scheduler()._name]
    return ctypes.PyDLL(compile_library(translate(source), flags))
