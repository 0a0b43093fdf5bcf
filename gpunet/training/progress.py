"""How far a run is: what `fit` reports, and a display of it for terminals, pipes and notebooks."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape

from gpunet.core.state import Epoch
from gpunet.display import display, error_text, notebook
from gpunet.errors import SettingError
from gpunet.training.recipes import Recipe


@dataclass(frozen=True)
class Progress:
    """What `fit` tells its `progress` callback, before it starts and several times a second."""

    recipe: Recipe
    engine: str
    done: int
    total: int
    """Both count samples, over all epochs."""
    seconds: float
    """Spent on training steps in this call."""
    finished: Epoch | None = None
    """The epoch that has just ended, if one has."""
    landmark: bool = False
    """That epoch is one of about a dozen, the last among them, that are scored and shown."""
    notes: tuple[str, ...] = ()
    """In the first report: the choices that were made for the run."""


Callback = Callable[[Progress], None]
Bar = Callable[[float, list[str]], None]
"""Takes the share done, and any new lines to show above the bar."""

_NOTEBOOK_SECONDS = 0.1
"""Between redraws. Short epochs would otherwise flood a notebook's message channel."""


class Reporter:
    """A `progress` callback that shows the run, and remembers the first and the last report."""

    def __init__(self, show: Bar, classes: bool, scored: str = "held-out") -> None:
        self._show, self._classes, self._scored = show, classes, scored
        self.seen: list[Progress] = []

    def __call__(self, progress: Progress) -> None:
        self._show(progress.done / progress.total, list(self._lines(progress)))
        self.seen[1:] = [progress]

    def _lines(self, progress: Progress) -> Iterator[str]:
        recipe, epoch = progress.recipe, progress.finished
        if not self.seen:
            yield (
                f"Training on the {progress.engine} engine: {recipe.epochs} "
                f"epoch{'s' * (recipe.epochs > 1)}, batch "
                f"{recipe.batch_size}, {recipe.optimizer.name} at {recipe.lr:.3g}, "
                f"{recipe.schedule if isinstance(recipe.schedule, str) else 'own'} schedule, "
                f"{recipe.loss.name} loss, {recipe.distort:.0%} distorted"
                + ", half mirrored"
                * recipe.distortion.flip
            )
            if recipe.distort:
                ranges = (
                    f"{name} {value:g}"
                    for name, value in vars(recipe.distortion).items()
                    if value and name not in ("grid", "flip")
                )
                yield f"Distortions, up to: {', '.join(ranges)}"
            yield from progress.notes
            if progress.done:
                yield f"Resuming at {progress.done / progress.total:.0%}"
        if epoch and progress.landmark:
            number = progress.done * recipe.epochs // progress.total
            line = f"epoch {number}/{recipe.epochs}  loss {epoch['loss']:.4f}"
            if (error := epoch.get("held_out_error")) is not None:
                line += f"  {self._scored} error {error_text(error, self._classes)}"
            yield f"{line}  {progress.seconds:.1f} s"


@contextmanager
def callback_for(progress: bool | Callback | None, classes: bool) -> Iterator[Callback]:
    """The function that `fit(progress=...)` stands for."""
    if callable(progress):
        yield progress
    elif progress not in (True, False, None):
        raise SettingError(f"progress must be True, False or a function, not {progress!r}.")
    elif progress:
        with bar() as show:
            yield Reporter(show, classes)
    else:
        yield lambda report: None


@contextmanager
def bar() -> Iterator[Bar]:
    """HTML in a notebook. Anywhere else, lines on stderr, with a bar if that is a terminal."""
    if notebook():
        yield _NotebookBar()
    elif sys.stderr.isatty():
        from rich import console, progress

        terminal = console.Console(stderr=True)
        with progress.Progress(console=terminal, transient=True, redirect_stdout=False) as live:
            task = live.add_task("Training", total=1)

            def show(share: float, lines: list[str]) -> None:
                _print(share, lines)  # rich moves the bar out of their way
                live.update(task, completed=share)

            yield show
    else:
        yield _print


def _print(share: float, lines: list[str]) -> None:
    for line in lines:
        print(line, file=sys.stderr, flush=True)


class _NotebookBar:
    """One output that is redrawn. It is plain HTML, so it needs no widgets and can be saved."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._id = display({"text/plain": ""}, display_id=True).display_id
        self._due = 0.0

    def __call__(self, share: float, lines: list[str]) -> None:
        if not lines and time.monotonic() < self._due:
            return
        self._lines += lines
        text = "\n".join(self._lines)
        html = f'<pre>{escape(text)}</pre><progress value="{share:.3f}"></progress> {share:.0%}'
        display({"text/plain": text, "text/html": html}, display_id=self._id, update=True)
        self._due = time.monotonic() + _NOTEBOOK_SECONDS
