"""Claiming the file that a run will end in, before the run starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from glob import escape
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from gpunet.errors import ModelFileError


@dataclass(frozen=True)
class Destination:
    model: Path

    @property
    def checkpoint(self) -> Path:
        return self.model.with_name(self.model.name + ".checkpoint")

    def set_aside(self) -> Path | None:
        """Move an earlier run's checkpoint out of the way, and return where it now is."""
        if not self.checkpoint.exists():
            return None
        names = (Path(f"{self.checkpoint}.{n}") for n in count(1))
        return self.checkpoint.rename(next(name for name in names if not name.exists()))


@contextmanager
def claim(out: Path | None, stem: str, resume: bool) -> Iterator[Destination]:
    """Hold `out` against other runs. Without one, hold a name in this folder that no model has.

    With `resume` that is the name whose checkpoint is the newest.
    """
    for destination in [Destination(out)] if out else _unused(stem, resume):
        lock = _lock(destination.model)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        except OSError as error:
            raise ModelFileError(f"Cannot write {destination.model}: {error.strerror}.") from error
        try:
            if out or not os.path.lexists(destination.model):
                yield destination
                return
        finally:
            Path(lock.lock_file).unlink(missing_ok=True) if os.name == "posix" else None
            lock.release()
    raise ModelFileError(f"Another run is training into {out}. Wait for it, or use another --out.")


def _lock(model: Path) -> FileLock:
    if model.exists() and not model.is_file():
        raise ModelFileError(f"Cannot write {model}: it is not a file. Give --out a file's name.")
    if model.exists() and not os.access(model, os.W_OK):
        raise ModelFileError(f"Cannot write {model}: it is read-only.")
    if not model.resolve().parent.is_dir():
        raise ModelFileError(f"Cannot write {model}: there is no folder {model.parent}.")
    return FileLock(model.resolve().with_name(f".{model.resolve().name}.lock"))


def _unused(stem: str, resume: bool) -> Iterator[Destination]:
    if resume:
        patterns = (
            f"{escape(stem)}{n}.safetensors.checkpoint" for n in ("", "-[0-9]", "-[0-9][0-9]")
        )
        unfinished = [path for pattern in patterns for path in Path().glob(pattern)]
        for path in sorted(unfinished, key=lambda path: -path.stat().st_mtime_ns):
            yield Destination(path.with_suffix(""))
    for n in count(1):
        destination = Destination(Path(f"{stem}{f'-{n}' * (n > 1)}.safetensors"))
        if not os.path.lexists(destination.model) and not destination.checkpoint.exists():
            yield destination
