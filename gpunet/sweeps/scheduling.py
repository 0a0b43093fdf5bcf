"""Find the runs that a folder lacks, and schedule them on the workers."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from gpunet.core.state import ModelState
from gpunet.data.reading import Report
from gpunet.engines.choice import Engines
from gpunet.errors import CudaError
from gpunet.sweeps import pools, work
from gpunet.sweeps.grid import Cell
from gpunet.sweeps.pools import Pool
from gpunet.sweeps.ranking import Result, error_text
from gpunet.sweeps.result_store import ResultStore
from gpunet.sweeps.work import Shared, Trial
from gpunet.training.loop import Run


def complete(
    shared: Shared,
    cells: Sequence[Cell],
    out: Path,
    device: str,
    workers: int | None,
    scheduler: str | None,
    report: Report,
) -> tuple[dict[str, Result], int]:
    """Every run's result by its name, and how many of them had to be trained."""
    store = ResultStore(out)
    asked = {trial.name: (trial, cell.settings) for cell in cells for trial in cell.trials}
    results = {name: found for name, (trial, _) in asked.items() if (found := store.get(trial))}
    missing = [trial for name, (trial, _) in asked.items() if name not in results]
    report(
        f"Runs: {len(cells):,} setting(s) x {len(cells[0].trials):,} seed(s), "
        f"of which {len(results):,} are in {out} already"
    )
    if missing:
        with _resumable(), _pool(shared, missing, device, workers, scheduler, report) as pool:
            report(f"Workers: {pool.size or 'none yet; waiting for one to join'}")
            for outcomes in pool.each(work.run, list(_groups(missing, pool))):
                for outcome in outcomes:
                    results[outcome.name] = store.put(*asked[outcome.name], outcome)
                    line = _line(*asked[outcome.name], results[outcome.name])
                    report(f"{len(results)}/{len(asked)}  {line}")
    return results, len(missing)


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except CudaError as error:
        raise CudaError(f"{error} {pools.KEPT}") from error


def _pool(
    shared: Shared,
    trials: Sequence[Trial],
    device: str,
    workers: int | None,
    scheduler: str | None,
    report: Report,
) -> AbstractContextManager[Pool]:
    if scheduler:
        from gpunet.sweeps import cluster

        return cluster.connect(scheduler, shared, device)
    engines = Engines(trials[0].model.network, device, shared.engine)
    report(f"Device: {engines.note}")
    devices = pools.devices(engines, device, workers and min(workers, len(trials)))[: len(trials)]
    return pools.processes(shared, devices) if devices[1:] else pools.here(shared, devices[0])


def _groups(trials: Sequence[Trial], pool: Pool) -> Iterator[list[Trial]]:
    """The runs that train side by side, in groups that leave no worker idle."""
    alike: dict[Any, list[Trial]] = defaultdict(list)
    for trial in trials:
        assert trial.model.scaling
        job = Run(trial.recipe, (), state=None).job(trial.model.scaling.transform)
        alike[trial.model, job, trial.recipe.epochs].append(trial)

    @cache
    def capacity(model: ModelState, batch_size: int) -> int:
        return next(pool.each(work.capacity, [(model.network, batch_size)]))

    for (model, job, _), runs in alike.items():
        fewest = math.ceil(len(runs) / capacity(model, job.batch_size))
        count = min(len(runs), max(fewest, math.ceil(pool.size / len(alike))))
        yield from (runs[start::count] for start in range(count))


def _line(trial: Trial, settings: dict[str, Any], result: Result) -> str:
    named = "  ".join(f"{name} {value}" for name, value in {**settings, "seed": trial.seed}.items())
    if result.validation_error is None:
        return f"{named}: diverged"
    return f"{named}: held-out error {error_text(result.validation_error, trial.regression)}"
