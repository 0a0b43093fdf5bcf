"""What a sweep found."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpunet.display import quantity_text, text_table


@dataclass(frozen=True)
class Result:
    """One run. If it diverged, it has neither an error nor a model."""

    seed: int
    validation_error: float | None
    model_file: str | None
    device: str


@dataclass(frozen=True)
class Row:
    """One combination of settings, over all seeds."""

    settings: dict[str, Any]
    validation_error: float | None
    """The mean over the runs that did not diverge."""
    spread: float | None
    """Their sample standard deviation, if there are two or more."""
    diverged: int
    runs: tuple[Result, ...]

    @classmethod
    def of(cls, settings: dict[str, Any], runs: Sequence[Result]) -> "Row":
        errors = [run.validation_error for run in runs if run.validation_error is not None]
        mean = statistics.fmean(errors) if errors else None
        spread = statistics.stdev(errors) if len(errors) > 1 else None
        return cls(settings, mean, spread, len(runs) - len(errors), tuple(runs))

    @property
    def best(self) -> Result | None:
        finished = (run for run in self.runs if run.model_file)
        return min(finished, key=lambda run: run.validation_error or 0.0, default=None)


@dataclass(frozen=True)
class Ranking:
    rows: tuple[Row, ...]
    """The best first."""
    winner: Result | None
    """The first row's best run on the validation data; None if all runs diverged."""
    test_error: float | None
    """The winner's, if there is test data. No other run ever sees that."""
    trained: int
    """How many runs this call trained. It found the others in the folder."""
    regression: bool
    """Errors are root mean squares, not fractions."""

    def __str__(self) -> str:
        """The table that `gpunet sweep` prints."""
        shown = partial(error_text, regression=self.regression)
        cells = [[*self.rows[0].settings, "validation error", "spread", "seeds", "diverged"]]
        for row in self.rows:
            figures = shown(row.validation_error), shown(row.spread), len(row.runs), row.diverged
            cells.append(list(map(str, (*row.settings.values(), *figures))))
        lines = text_table(cells, left=0)
        if best := self.winner:
            lines += ["", f"Winner: seed {best.seed} of the first row, {best.model_file}"]
        if self.test_error is not None:
            lines.append(f"Test error: {shown(self.test_error)}")
        return "\n".join(lines)


def error_text(error: float | None, regression: bool) -> str:
    return "-" if error is None else quantity_text(error) if regression else f"{error:.2%}"


def ranked(rows: Iterable[Row]) -> tuple[Row, ...]:
    """Divergence counts first: a mean over the lucky seeds must not beat a reliable setting."""
    return tuple(sorted(rows, key=lambda row: (row.diverged, row.validation_error or 0.0)))
