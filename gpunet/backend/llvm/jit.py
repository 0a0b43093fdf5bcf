"""From LLVM IR to machine code in this process, by way of a cache on disk."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

import llvmlite
import llvmlite.binding as llvm

from gpunet.backend.cache import folder
from gpunet.backend.llvm.ir import Module
from gpunet.backend.llvm.target import Target

CACHED_FILES = 1000
"""Past so many, of some 30 KB each, the oldest are deleted."""

_DIGEST_BYTES = 32
_NO_CACHE = OSError, RuntimeError  # the latter for a user without a home folder

Source = Callable[[], tuple[Module, Any]]
"""Gives the IR, and whatever JSON is to be kept with its code."""

_lock = Lock()  # a fork waits for it: the child would find LLVM half-way through a change
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Code:
    """Machine code, which stays in memory for as long as this object does."""

    def __init__(self, entry: bytes, target: Target) -> None:
        header, _, binary = entry.partition(b"\n")
        self.metadata, ends = json.loads(header)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine(target))
        for start, stop in pairwise([0, *ends]):
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(binary[start:stop]))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        with _lock:
            return int(self._engine.get_function_address(name))


_loaded: WeakValueDictionary[str, Code] = WeakValueDictionary()


def load(description: bytes, target: Target, source: Source) -> Code:
    """The code for all that `description` stands for. `source` is called only if none is kept."""
    inputs = _compiler(), llvmlite.__version__, llvm.llvm_version_info, target
    key = hashlib.sha256(repr(inputs).encode() + description).hexdigest()
    with _lock:
        if (code := _loaded.get(key)) is None:
            if (entry := _read(key)) is None:
                _write(key, entry := _compile(source, target))
            code = _loaded[key] = Code(entry, target)
        return code


def _compile(source: Source, target: Target) -> bytes:
    (module, metadata), objects = source(), []
    for text in module.parts():
        if os.environ.get("GPUNET_SHOW_SOURCE") == "1":
            print(text, file=sys.stderr)
        objects.append(machine(target).emit_object(optimised(text, target)))
    header = json.dumps([metadata, list(accumulate(map(len, objects)))])
    return b"".join([header.encode(), b"\n", *objects])


def optimised(text: str, target: Target) -> Any:
    """The module, with its variables in registers. `ir` has done all else that is needed."""
    own, module = machine(target), llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(own.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(own, llvm.create_pipeline_tuning_options(1)))
    return module


def machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    kind = llvm.Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, target.features, opt=2, jit=True)


@cache
def _compiler() -> str:
    """A digest of the Python that writes the IR."""
    backend, digest = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted([*backend.glob("*.py"), *backend.glob("llvm/*.py")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _checksum(key: str, entry: bytes) -> bytes:
    return hashlib.sha256(key.encode() + entry).digest()


def _read(key: str) -> bytes | None:
    """Code is run, so it is taken only whole, and only from the user's own files."""
    with suppress(*_NO_CACHE), (folder() / "compiled" / key).open("rb") as opened:
        own = not hasattr(os, "getuid") or os.fstat(opened.fileno()).st_uid == os.getuid()
        checksum, entry = opened.read(_DIGEST_BYTES), opened.read()
        if own and checksum == _checksum(key, entry):
            return entry
    return None


def _write(key: str, entry: bytes) -> None:
    with suppress(*_NO_CACHE):
        file = folder() / "compiled" / key
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(_checksum(key, entry) + entry)
        Path(draft.name).replace(file)
        if len(files := list(file.parent.iterdir())) > CACHED_FILES:
            for old in sorted(files, key=lambda each: each.stat().st_mtime)[: len(files) // 2]:
                old.unlink()
