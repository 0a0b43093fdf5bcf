"""Load a data set from a name or a path, whatever its format."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from gpunet.data import idx, named, npz, tables
from gpunet.data.labels import among, classes_of
from gpunet.data.reading import Half, Part, Prepare, Report, Request
from gpunet.data.samples import Array, Classes, Dataset, Samples, hold_out_in_place
from gpunet.errors import DataError, GpunetError, LimitError, SettingError

Source = str | os.PathLike[str]
SAMPLE = Path(__file__).with_name("sample")
NAMES = ("sample", *named.SETS)
TEST_SHARE = 0.2
FEW_TO_TUNE = 100  # below this, a fifth would be missed in training and prove little as a test
NOT_TABLES = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".parquet"), "Save it as CSV"),
    **dict.fromkeys((".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz", ".7z"), "Unpack it first"),
    **dict.fromkeys((".npy", ".pkl", ".pt"), "Save it with numpy.savez(path, x=inputs, y=labels)"),
    **dict.fromkeys((".png", ".jpg", ".jpeg"), "Put pictures in one folder for each class"),
}


def load(
    source: Source = "sample",
    *,
    test: Source | None = None,
    label: str | int | None = None,
    task: str | None = None,
    seed: int = 0,
    shape: tuple[int, ...] | None = None,
    prepare: Prepare | None = None,
    columns: Sequence[str] | None = None,
    report: Report | None = None,
    tuning: bool = False,
) -> Dataset:
    """Load a data set by name, or from IDX files, an npz file, class folders or a table.

    test: a separate test set. Without it, the source's own test half is used, or else a fifth
        of the samples is held out, chosen by `seed`.
    label: a table's label column: its name, its number counted from 1, "first" or "last".
    task: "classify" or "regress", for numeric labels that could be either.
    shape: what picture files are brought to, (C, H, W) or (H, W); by default it suits them.
    prepare: turns an opened picture and a shape (C, H, W) into a uint8 sample of that shape;
        by default `gpunet.preprocessing.image_files.resize`.
    columns: the features to take from a table with a header, in this order.
    report: is told when a download starts.
    tuning: the data is for a model that has its classes already. One class will do, the test set
        may have others, and of fewer than 100 samples none is held out.
    """
    request = _request(label, task, shape, prepare, columns, report)
    train = _read(source, "train", request)
    own_test = train is not None
    train = train or _either(source, request)
    inputs, labels = train.samples.inputs, train.samples.labels
    found = classes_of(labels, source, one_will_do=tuning)
    classes = train.classes or found
    request = replace(
        request,
        task="regress" if classes is None else "classify",
        shape=inputs.shape[1:],
        layout=train.layout,
    )
    if test is not None:
        tested: Part | None = _either(test, request)
    else:
        tested = _read(source, "test", request) if own_test else None
    notes = [*_shadowed(source), *train.notes, *_skipped(train)]
    if tested:
        known = None if tuning else classes
        halves = train.samples, _conform(tested.samples, inputs.shape[1:], known, test or source)
        notes += _skipped(tested)
    elif tuning and len(labels) < FEW_TO_TUNE:
        halves = train.samples, Samples(inputs[:0], labels[:0])
        notes.append("There are too few samples to hold any out. Name a test set with --test-data.")
    else:
        halves = hold_out_in_place(train.samples, TEST_SHARE, seed)
        notes.append(
            f"There is no test set, so {len(halves[1]):,} of the {len(labels):,} samples are "
            "held out. Name one with --test-data."
        )
    names = train.layout.feature_names if train.layout else None
    return Dataset(*halves, classes, names, tuple(notes))


def load_test(
    source: Source,
    *,
    label: str | int | None = None,
    task: str | None = None,
    shape: tuple[int, ...] | None = None,
    prepare: Prepare | None = None,
    columns: Sequence[str] | None = None,
    report: Report | None = None,
) -> Samples:
    """The test half of a source, without reading its training half; or else the whole source.

    `report` is told the notes too. Without it, an unreadable picture is an error.
    """
    part = _either(source, _request(label, task, shape, prepare, columns, report))
    if report:
        whole = [f"{source} has no test half, so all of it is scored, trained on or not."]
        for note in (*_shadowed(source), *whole * part.whole, *part.notes, *_skipped(part)):
            report(note)
    elif part.skipped:
        raise DataError(part.skipped[0])
    return part.samples


def load_rows(
    path: Source,
    *,
    features: int,
    label: str | int | None = None,
    columns: Sequence[str] | None = None,
) -> Array:
    """The rows of a table as (N, features): uint8 where the values allow, or else float32.

    A label column and an id column are left out. Where the table has a header, `columns` picks
    the features by name, in any order.
    """
    with _file_errors(path):
        return tables.read_rows(_table(_existing(path)), features, label, columns)


def _request(
    label: str | int | None,
    task: str | None,
    shape: tuple[int, ...] | None,
    prepare: Prepare | None,
    columns: Sequence[str] | None,
    report: Report | None,
) -> Request:
    if task not in (None, "classify", "regress"):
        raise SettingError(f"--task is classify or regress, not {task!r}.")
    return Request(label, task, shape, prepare, tuple(columns) if columns else None, report)


def _either(source: Source, request: Request) -> Part:
    """The test half, or the only half. An IDX file that is named picks its own half."""
    path = Path(source)
    named_half = idx.identify(path)[1] if idx.NAME.fullmatch(path.name) else "test"
    if part := _read(source, named_half, request):
        return part
    part = _read(source, "train", request)
    assert part, "every reader finds one of the halves, or says why not"
    return replace(part, whole=True)


def _read(source: Source, half: Half, request: Request) -> Part | None:
    """One half of a source, or None if it has only the other. Unsplit data is "train"."""
    with _file_errors(source):
        if isinstance(source, str) and source in named.SETS:
            return named.read(source, half, request)
        path = SAMPLE if source == "sample" else _existing(source)
        if idx.files_in(path) if path.is_dir() else idx.NAME.fullmatch(path.name):
            return idx.read(path, half, request)
        if path.is_dir():
            from gpunet.data import folders  # imports Pillow

            return folders.read(path, half, request)
        if path.suffix.lower() == ".npz":
            return npz.read(path, half, request)
        return tables.read(_table(path), half, request)


def _existing(source: Source) -> Path:
    path = Path(source).expanduser()
    if source == "" or not path.exists():
        raise DataError(
            f"{str(source)!r} is no file, folder or data set. "
            f"Give a path, or one of {', '.join(NAMES)}."
        )
    if not (path.is_file() or path.is_dir()):
        raise DataError(f"{path} is a pipe or a device. Save the data in a file first.")
    return path


def _table(path: Path) -> Path:
    if advice := NOT_TABLES.get(path.suffix.lower()):
        raise DataError(f"{path} is not a text table. {advice}.")
    return path


@contextmanager
def _file_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except GpunetError:
        raise
    except OSError as error:
        raise DataError(
            f"{error.filename or source} cannot be read: {error.strerror or error}."
        ) from error
    except MemoryError as error:
        raise LimitError(f"{source} does not fit in memory. Use a part of it.") from error


def _conform(
    test: Samples, shape: tuple[int, ...], classes: Classes | None, where: object
) -> Samples:
    """A test half with the training half's shape and spelling of labels."""
    inputs = test.inputs
    flat = inputs.ndim == 2 or len(shape) == 1
    if inputs.shape[1:] != shape and not (flat and inputs[0].size == math.prod(shape)):
        raise DataError(
            f"{where}: the test samples have shape {inputs.shape[1:]}, but the training samples "
            f"have {shape}. Check that the two belong together."
        )
    labels = test.labels if classes is None else among(test.labels, classes, where)
    inputs = inputs.reshape(-1, *shape)
    return Samples(inputs.astype("float32", copy=False) if len(shape) == 1 else inputs, labels)


def _shadowed(source: Source) -> list[str]:
    if source in NAMES and Path(source).exists():
        return [f"{source} is the built-in data set. For the path of that name, write ./{source}."]
    return []


def _skipped(part: Part) -> list[str]:
    notes = [f"Left out: {reason}" for reason in part.skipped[:5]]
    if len(part.skipped) > 5:
        notes.append(f"Left out: {len(part.skipped) - 5:,} more files that cannot be read.")
    return notes
