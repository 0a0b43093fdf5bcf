"""One sweep: find what is missing, deal it to the workers, and rank the results."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from gpunet import sources
from gpunet.backend.base import to_host
from gpunet.data import Dataset, Samples, hold_out
from gpunet.data.labels import classes_of, settle
from gpunet.engines.choice import Engines
from gpunet.errors import SettingError
from gpunet.fitting import Exam
from gpunet.layers import Custom
from gpunet.model import load
from gpunet.record import Record
from gpunet.samples import numeric
from gpunet.scaling import Range
from gpunet.settings import number
from gpunet.sources import Material, Report
from gpunet.sweeps import grid, pools, work
from gpunet.sweeps.pools import Pool
from gpunet.sweeps.ranking import Ranking, Result, Row, error_text, ranked
from gpunet.sweeps.shelf import Shelf
from gpunet.sweeps.work import Shared, Trial
from gpunet.targets import Classes, labels_for
from gpunet.training import Run

Pair = tuple[Any, Any]
"""(samples, labels)"""


def sweep(
    data: str | PathLike[str] | Dataset | Material | Pair = "sample",
    *,
    test: Pair | None = None,
    seeds: Iterable[int] = (0, 1, 2),
    validation: float = 1 / 6,
    input_range: Range | None = None,
    out: str | PathLike[str] = "sweep",
    device: str = "auto",
    engine: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    report: Report = lambda line: None,
    **settings: Any,
) -> Ranking:
    """Train every combination of `settings` with every seed, and rank them.

    `settings` are `network`, `recipe` and the fields of `Recipe`, each one value or a list.
    `data` is a name, a path, a `Dataset` or (samples, labels); `test` replaces its test half.
    The share `validation` of the training data ranks the runs, and is the same for all of them.
    Results and models go to the folder `out` as they finish, and are not trained again.
    Runs go to `workers` processes, or to the Dask cluster at the address `scheduler`.
    """
    if workers is not None and number("workers", workers, 1, whole=True) and scheduler:
        raise SettingError("A cluster brings its own workers. Leave out --workers or --scheduler.")
    material, scaling = _material(data, report)
    shared = Shared(*hold_out(material.dataset.train, validation, seed=0), input_range, engine)
    cells = grid.cells(material, scaling, shared, seeds, settings)
    if test is None and len(own := material.dataset.test):
        test = own.inputs, own.labels
    if test is not None:
        Exam(cells[0].trials[0].model, *test, input_range)  # refused now, not after the training

    shelf = Shelf(Path(out))
    asked = {trial.name: (trial, cell.settings) for cell in cells for trial in cell.trials}
    results = {name: found for name, (trial, _) in asked.items() if (found := shelf.get(trial))}
    missing = [trial for name, (trial, _) in asked.items() if name not in results]
    report(
        f"Data: {len(shared.train):,} samples to train on, {len(shared.validation):,} to rank by"
    )
    report(
        f"Runs: {len(cells):,} setting(s) x {len(cells[0].trials):,} seed(s), "
        f"of which {len(results):,} are in {out} already"
    )
    if missing:
        with _pool(shared, missing, device, workers, scheduler, report) as pool:
            report(f"Workers: {pool.size or 'none yet; waiting for one to join'}")
            for outcomes in pool.each(work.run, list(_groups(missing, pool))):
                for outcome in outcomes:
                    results[outcome.name] = shelf.put(*asked[outcome.name], outcome)
                    line = _line(*asked[outcome.name], results[outcome.name])
                    report(f"{len(results)}/{len(asked)}  {line}")

    rows = ranked(Row.of(cell.settings, [results[t.name] for t in cell.trials]) for cell in cells)
    winner, error = rows[0].best, None
    if winner and winner.model_file and test is not None:
        network = asked[Path(winner.model_file).stem][0].model.network
        custom = [type(layer) for layer in network.layers if isinstance(layer, Custom)]
        model = load(winner.model_file, device="cpu" if scheduler else device, layers=custom)
        error = model.evaluate(*test, input_range=input_range)["test_error"]
    return Ranking(rows, winner, error, len(missing), _is_regression(cells[0].trials[0]))


def _material(data: Any, report: Report) -> tuple[Material, str]:
    """The data, and the kind of scaling that `gpunet train` or `Model.fit` would give it."""
    if isinstance(data, str | PathLike):
        data = sources.for_training(str(data), report=report)
    if isinstance(data, Dataset):
        data = Material(data)
    if isinstance(data, Material):
        return data, data.scaling
    if not isinstance(data, Sequence) or len(data) != 2:
        raise SettingError("The data must be a name, a path, a Dataset or (samples, labels).")
    inputs = to_host(numeric(data[0]))
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    labels = labels_for(data[1], len(inputs))
    if labels.size == len(labels):
        labels = settle(labels.ravel(), None, "The labels", pictures=inputs.ndim > 2)
    else:
        labels = labels.astype(float)  # several quantities, or one-hot rows
    halves = Samples(inputs, labels), Samples(inputs[:0], labels[:0])
    return Material(Dataset(*halves, classes_of(labels, "The labels"))), "auto"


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
        job = Run(trial.recipe, (), state=None).job(trial.model.scaling.feed)
        alike[trial.model, job, trial.recipe.epochs].append(trial)

    @cache
    def capacity(model: Record, batch_size: int) -> int:
        return next(pool.each(work.capacity, [(model.network, batch_size)]))

    for (model, job, _), runs in alike.items():
        fewest = math.ceil(len(runs) / capacity(model, job.batch_size))
        count = min(len(runs), max(fewest, math.ceil(pool.size / len(alike))))
        yield from (runs[start::count] for start in range(count))


def _line(trial: Trial, settings: dict[str, Any], result: Result) -> str:
    named = "  ".join(f"{name} {value}" for name, value in {**settings, "seed": trial.seed}.items())
    if result.validation_error is None:
        return f"{named}: diverged"
    return f"{named}: validation error {error_text(result.validation_error, _is_regression(trial))}"


def _is_regression(trial: Trial) -> bool:
    return not isinstance(trial.model.targets, Classes)
