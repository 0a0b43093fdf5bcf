"""Ending a training run early, with the command that continues it."""

import shlex
import shutil
import signal
import sys
from types import FrameType
from typing import TYPE_CHECKING, Self

from gpunet.errors import CudaError, WriteError

from .output import note

if TYPE_CHECKING:
    from gpunet.io.destination import Destination

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    """Inside it, Ctrl-C and SIGTERM unwind the run, which writes its checkpoint on the way out."""

    destination: "Destination | None" = None

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._stop) for number in _SIGNALS}
        return self

    def hold(self) -> None:
        """Let the command finish: all that is left is to save the model and report."""
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def __exit__(self, kind: object, failure: BaseException | None, trace: object) -> None:
        kept = self.destination and self.destination.checkpoint.exists()
        way_on = f"To continue: {shlex.join(self._command())}"
        if isinstance(failure, SystemExit) or (kept and isinstance(failure, WriteError)):
            note(f"Stopped. {way_on}")
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if kept and isinstance(failure, CudaError):
            raise CudaError(f"{failure} {way_on}") from failure

    @staticmethod
    def _stop(number: int, frame: FrameType | None) -> None:
        raise SystemExit(128 + number)

    def _command(self) -> list[str]:
        """It names the file that gpunet chose, since other runs may leave checkpoints here too."""
        program, *arguments = (each for each in sys.argv if each != "--resume")
        if program == "-c" or shutil.which("gpunet") == program:
            program = "gpunet"
        if self.destination and not self.destination.named:
            arguments.append(f"--out={self.destination.model}")
        return [program, *arguments, "--resume"]
