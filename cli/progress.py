"""A run's progress on stderr: a bar on a terminal, and plain lines anywhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .output import error_text, note

if TYPE_CHECKING:
    from gpunet.training.fit import Progress


@contextmanager
def bar() -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the share done. It shows nothing in a pipe."""
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task("Training", total=1)
        yield lambda share: display.update(task, completed=share)


class Reporter:
    """A `progress` callback that also remembers the first and the last it was told."""

    def __init__(self, show: Callable[[float], None], classes: bool) -> None:
        self._show, self._classes = show, classes
        self.seen: list[Progress] = []

    def __call__(self, progress: "Progress") -> None:
        recipe, epoch = progress.recipe, progress.finished
        if not self.seen:
            note(
                f"Training on the {progress.engine} engine: {recipe.epochs} epochs, batch "
                f"{recipe.batch_size}, {recipe.optimizer.name} at {recipe.lr:g}, "
                f"{recipe.loss.name} loss, {recipe.distort:.0%} distorted"
            )
            if progress.done:
                note(f"Resuming at {progress.done / progress.total:.0%}")
        self.seen[1:] = [progress]
        self._show(progress.done / progress.total)
        if epoch and progress.landmark:
            number = progress.done * recipe.epochs // progress.total
            line = f"epoch {number}/{recipe.epochs}  loss {epoch['loss']:.4f}"
            if "held_out_error" in epoch:
                line += f"  test error {error_text(epoch['held_out_error'], self._classes)}"
            note(f"{line}  {progress.seconds:.1f} s")
