"""The table of test errors in LeCun, Bottou, Bengio and Haffner (1998), run again."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from gpunet import sources
from gpunet.data.reading import Report
from gpunet.sweeps import grid
from gpunet.sweeps.ranking import Row
from gpunet.sweeps.scheduling import complete
from gpunet.sweeps.work import Shared

DISTORTED = 0.9
"""The paper adds 540,000 distorted copies to the 60,000 originals."""

PUBLISHED = (
    # network, recipe, plain, distorted
    ("lenet5", "paper", 0.0095, 0.008),
    ("mlp-500-150", "fast", 0.0295, 0.0245),
    ("mlp-300-100", "fast", 0.0305, 0.025),
    ("mlp-1000", "fast", 0.045, 0.038),
    ("mlp-300", "fast", 0.047, 0.036),
    ("linear", "fast", 0.12, None),
)
"""The longest runs first, so that the short ones fill the gaps at the end."""


@dataclass(frozen=True)
class Entry:
    network: str
    recipe: str
    distorted: bool
    paper: float
    ours: float | None
    """The mean test error of the seeds; None if one of them diverged."""
    seeds: dict[int, float | None]


def reproduce(
    data: str = "mnist",
    *,
    seeds: Iterable[int] = (0, 1, 2),
    epochs: int | None = None,
    out: Path = Path("reproduce"),
    device: str = "auto",
    engine: str = "auto",
    workers: int | None = None,
    report: Report = lambda line: None,
) -> list[Entry]:
    """Train every row with every seed, as a sweep does, but score each run on the test data.

    Nothing is chosen by these scores. Runs that the folder `out` holds are not repeated.
    """
    seeds = list(islice(seeds, grid.MAX_RUNS + 1))
    material = sources.for_training(data, report=report)
    shared = Shared(material.dataset.train, material.dataset.test, None, engine)
    report(f"Data: {len(shared.train):,} samples to train on, {len(shared.validation):,} to test")
    rows = [
        ({"network": network, "recipe": recipe, "distort": share}, error)
        for network, recipe, *errors in PUBLISHED
        for share, error in zip((0.0, DISTORTED), errors, strict=True)
        if error
    ]
    cells = [
        grid.cells(material, shared, seeds, {**settings, "epochs": epochs})[0]
        for settings, _ in rows
    ]
    results, _ = complete(shared, cells, out, device, workers, None, report)
    entries = []
    for cell, (_, published) in zip(cells, rows, strict=True):
        row = Row.of(cell.settings, [results[trial.name] for trial in cell.trials])
        network, recipe, share = (row.settings[name] for name in ("network", "recipe", "distort"))
        ours = None if row.diverged else row.validation_error
        each = {run.seed: run.validation_error for run in row.runs}
        entries.append(Entry(network, recipe, bool(share), published, ours, each))
    return entries
