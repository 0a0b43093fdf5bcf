"""Claiming the file that a run will end in, before the run starts."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile

from filelock import FileLock, Timeout

from gpunet.errors import WriteError
from gpunet.io import storage


@dataclass(frozen=True)
class Destination:
    model: Path
    named: bool = False
    """The user chose the name, so a file of that name may be replaced."""

    @property
    def checkpoint(self) -> Path:
        return Path(f"{self.model}.checkpoint")

    def set_aside(self) -> Path | None:
        """Move an earlier run's checkpoint out of the way, and return where it now is."""
        if not self.checkpoint.exists():
            return None
        with storage.writing(self.checkpoint):
            return self.checkpoint.rename(storage.spare_name(self.checkpoint))

    def finish(self, save: Callable[[Path], None]) -> Path:
        """Save the model, drop the checkpoint, and return where the model is."""
        if self.named or not os.path.lexists(self.model):
            save(path := self.model)
        else:  # another program took the name during the run
            with claim(None, self.model.stem, resume=False) as other:
                path = other.finish(save)
        self.checkpoint.unlink(missing_ok=True)
        return path


@contextmanager
def claim(out: Path | None, stem: str, resume: bool) -> Iterator[Destination]:
    """Hold `out` against other runs. Without one, hold a name in this folder that no model has.

    With `resume` that is the name whose checkpoint is the newest.
    """
    for model in [out] if out else _candidates(stem, resume):
        destination = Destination(model, named=bool(out))
        with _held(destination) as held:
            if held and (out or not os.path.lexists(model)):
                yield destination
                return
    raise WriteError(f"Another run is training into {out}. Wait for it, or use another --out.")


def output_file(out: Path | None, name: str, inputs: Iterable[Path]) -> Path:
    """The file `out`; or a new one called about `name`, in the folder `out` or in this one."""
    if out and out.suffix and not out.is_dir():
        if out.exists() and any(map(out.samefile, inputs)):
            raise WriteError(f"Cannot write {out}: it is one of the inputs. Choose another name.")
        return out
    folder, wanted = make_folder(out or Path()), Path(name)
    names = (folder / f"{wanted.stem}{f'-{n}' * (n > 1)}{wanted.suffix}" for n in count(1))
    return next(path for path in names if not os.path.lexists(path))


def make_folder(folder: Path) -> Path:
    """Make sure that `folder` exists and takes new files."""
    with storage.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    return folder


@contextmanager
def _held(destination: Destination) -> Iterator[bool]:
    """Whether the lock was free. The system releases it if the process is killed."""
    model = destination.model
    with storage.writing(model):
        for path in (model, destination.checkpoint):
            storage.check_writable(path)
        lock = FileLock(storage.companion(model, "lock"))
        with suppress(Timeout):
            lock.acquire(blocking=False)
    if not lock.is_locked:
        yield False
        return
    try:
        for path in (model, destination.checkpoint):
            storage.remove_partial(path)
        yield True
    finally:
        # Safe only before the release: filelock refuses a lock won on a file that has lost its
        # name. Windows cannot remove an open file, and there filelock removes it afterwards.
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def unfinished(stem: str) -> list[Path]:
    """The models of about this name that have a checkpoint in this folder, the newest first."""
    pattern = re.compile(rf"{re.escape(stem)}(-[0-9]+)?\.safetensors\.checkpoint")
    found = [path for path in Path().iterdir() if pattern.fullmatch(path.name)]
    return [path.with_suffix("") for path in sorted(found, key=lambda p: -p.stat().st_mtime_ns)]


def _candidates(stem: str, resume: bool) -> Iterator[Path]:
    if resume:
        yield from unfinished(stem)
    for n in count(1):
        model = Path(f"{stem}{f'-{n}' * (n > 1)}.safetensors")
        if not any(map(os.path.lexists, (model, Destination(model).checkpoint))):
            yield model
