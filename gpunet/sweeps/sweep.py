"""One sweep: from data and lists of settings to a ranking."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from gpunet import sources
from gpunet.backend.base import to_host
from gpunet.core.labels import is_one_hot
from gpunet.core.samples import is_frame, numeric
from gpunet.core.scaling import Range
from gpunet.core.targets import labels_for
from gpunet.data import Dataset, Samples, hold_out
from gpunet.data.arrays import channels_first, one_each
from gpunet.data.labels import classes_of, settle
from gpunet.data.loading import rows
from gpunet.data.reading import Report, Request
from gpunet.errors import SettingError
from gpunet.layers import Custom
from gpunet.layers.settings import number
from gpunet.model import load
from gpunet.sources import Material
from gpunet.sweeps import grid
from gpunet.sweeps.ranking import Ranking, Row, ranked
from gpunet.sweeps.scheduling import complete
from gpunet.sweeps.work import Shared
from gpunet.training.validation import ValidationSet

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
    material = _material(data, report)
    train, own_validation = material.dataset.train, material.dataset.validation
    halves = (train, own_validation) if own_validation else hold_out(train, validation, seed=0)
    shared = Shared(*halves, input_range, engine)
    cells = grid.cells(material, shared, seeds, settings)
    if test is None and len(own := material.dataset.test):
        test = own.inputs, own.labels
    if test is not None:
        ValidationSet(
            cells[0].trials[0].model, *test, input_range
        )  # refused now, not after the training

    report(
        f"Data: {len(shared.train):,} samples to train on, {len(shared.validation):,} to rank by"
    )
    results, trained = complete(shared, cells, Path(out), device, workers, scheduler, report)
    table = ranked(Row.of(cell.settings, [results[t.name] for t in cell.trials]) for cell in cells)
    winner, error = table[0].best, None
    if winner and winner.model_file and test is not None:
        best = next(cell for cell in cells if cell.settings is table[0].settings)
        network = best.trials[0].model.network
        custom = [type(layer) for layer in network.layers if isinstance(layer, Custom)]
        model = load(winner.model_file, device="cpu" if scheduler else device, layers=custom)
        error = model.evaluate(*test, input_range=input_range)["test_error"]
    return Ranking(table, winner, error, trained, cells[0].trials[0].regression)


def _material(data: Any, report: Report) -> Material:
    if isinstance(data, str | PathLike):
        data = sources.for_training(str(data), report=report)
    if isinstance(data, Dataset):
        data = Material(data)
    if isinstance(data, Material):
        return data
    if not isinstance(data, Sequence) or len(data) != 2:
        raise SettingError("The data must be a name, a path, a Dataset or (samples, labels).")
    inputs, encoding = data[0], None
    if is_frame(inputs):
        from gpunet.preprocessing.columns.selection import learnt  # imports pandas

        encoding = learnt(inputs, None)
        inputs = next(rows(inputs, encoding, Request()))
    inputs = to_host(numeric(inputs))
    labels = labels_for(data[1], len(inputs))
    inputs = channels_first(inputs)
    if labels.size == len(labels) or is_one_hot(labels):
        labels = settle(
            one_each(labels, "The labels"), None, "The labels", pictures=inputs.ndim > 2
        )
    else:
        labels = labels.astype(float)  # several quantities
    halves = Samples(inputs, labels), Samples(inputs[:0], labels[:0])
    names, classes = encoding.names if encoding else None, classes_of(labels, "The labels")
    return Material(Dataset(*halves, classes, names, encoding=encoding), from_arrays=True)
