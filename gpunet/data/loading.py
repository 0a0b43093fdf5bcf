"""Load a data set from a name, a path or a data frame, whatever its format."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpunet.core.columns import Encoding
from gpunet.core.samples import is_frame
from gpunet.data import idx, named, npz, split
from gpunet.data.labels import among, classes_of
from gpunet.data.reading import Half, Part, Prepare, Report, Request
from gpunet.data.samples import Array, Classes, Dataset, Samples
from gpunet.data.split import HeldOut
from gpunet.errors import DataError, GpunetError, LimitError, SettingError

Source = Any  # a name, a path or a data frame
SAMPLE = Path(__file__).with_name("sample")
NAMES = ("sample", *named.SETS)
NOT_TABLES = {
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
    holdout: float | None = None,
    shape: tuple[int, ...] | None = None,
    prepare: Prepare | None = None,
    columns: Sequence[str] | None = None,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    group: str | None = None,
    decimal: str | None = None,
    report: Report | None = None,
    tuning: bool = False,
) -> Dataset:
    """Load a data set by name, or from IDX files, an npz file, pictures, a table or a data frame.

    test: a separate test set. Without it, the source's own test half is used, or else the share
        `holdout` of the samples, by default a fifth, chosen by `seed`.
    label: a table's label column: its name, its number counted from 1, "first" or "last".
    task: "classify" or "regress", for numeric labels that could be either.
    shape: what picture files are brought to, (C, H, W) or (H, W); by default it suits them.
    prepare: turns an opened picture and a shape (C, H, W) into a uint8 sample of that shape;
        by default `gpunet.preprocessing.image_files.resize`.
    columns: the features to take from a table with a header, in this order.
    drop, keep: columns to leave out, and columns to use although they look like identifiers.
    group: a column whose rows of one value stay on one side of the split.
    decimal: "point" or "comma", for a table that does not show its decimal mark.
    report: is told when a download starts.
    tuning: the data is for a model that has its classes already. One class will do, the test set
        may have others, and of fewer than 100 samples none is held out.
    """
    request = Request(label, task, shape, prepare, columns, report, drop, keep, group, decimal)
    return dataset(source, test, request, seed, holdout, {} if tuning else None)


def dataset(
    source: Source,
    test: Source | None,
    request: Request,
    seed: int,
    holdout: float | None,
    tuned: HeldOut | None,
) -> Dataset:
    """`load`. For fine-tuning, `tuned` says what the model has held out before."""
    if holdout is not None and not 0 <= holdout < 1:
        raise SettingError(f"--holdout is a share from 0 to below 1, such as 0.2, not {holdout}.")
    read, tuning = _reader(source, request), tuned is not None
    own = read("train", request)
    part = own or _either(source, read, request)
    train, notes = part.samples, [*_shadowed(source), *part.notes, *_skipped(part)]
    if train.unit == "index" and (request.group or request.drop or request.keep):
        raise SettingError(f"{_name(source)} is no table, so no option can name its columns.")
    found = classes_of(train.labels, _name(source), one_will_do=tuning)
    classes, shape = part.classes or found, train.inputs.shape[1:]
    encoding = part.encoding or Encoding.plain(None, math.prod(shape), len(shape) > 1)
    following = replace(
        request,
        label=None if part.encoding and not request.encoding else request.label,
        task="regress" if classes is None else "classify",
        shape=shape,
        group=None,
        encoding=encoding,
        classes=request.classes if tuning else classes,
    )

    def conformed(other: Part | None, where: Source) -> Samples | None:
        if not other:
            return None
        left_out = (note for note in other.notes if "Left out" in note and note not in notes)
        notes.extend([*(f"{_name(where)}: {note}" for note in left_out), *_skipped(other)])
        return _conform(other.samples, shape, None if tuning else classes, _name(where))

    validation = conformed(own and read("validation", following), source)
    if test is not None:
        tested = conformed(_either(test, _reader(test, following), following), test)
        notes += ["--test-data replaces any test folder of the data."] * (train.unit == "file")
    elif not (tested := conformed(own and read("test", following), source)):
        tested, validation = validation, None
    if not request.grouped:
        validation = None
    if tested and holdout is not None:
        notes.append("There is a test set, so --holdout does nothing.")
    record: HeldOut = {}
    if test is not None or not tested:
        share = 0 if tested else holdout
        train, held_out, record, note = split.for_testing(
            train, seed, share, tuned, request.grouped
        )
        tested, notes = (tested, notes) if tested else (held_out, [*notes, note])
    if part.encoding and not request.encoding:
        from gpunet.preprocessing.columns.encoding import learn, summary

        encoding = learn(encoding, train.inputs)
        notes += summary(encoding)
    return Dataset(
        _features(train, encoding),
        _features(tested, encoding),
        classes,
        encoding.names,
        tuple(notes),
        validation and _features(validation, encoding),
        part.encoding and encoding,
        record,
    )


def load_test(
    source: Source,
    *,
    label: str | int | None = None,
    task: str | None = None,
    shape: tuple[int, ...] | None = None,
    prepare: Prepare | None = None,
    columns: Sequence[str] | None = None,
    decimal: str | None = None,
    report: Report | None = None,
) -> Samples:
    """The test half of a source, without reading its training half; or else the whole source.

    `report` is told the notes too. Without it, an unreadable picture is an error.
    """
    return test_set(source, Request(label, task, shape, prepare, columns, report, decimal=decimal))


def test_set(source: Source, request: Request, records: Sequence[HeldOut] = ()) -> Samples:
    """`load_test`. Of data that the models with these records learnt from, what they held out."""
    part = _either(source, _reader(source, request), request)
    samples, encoding, notes = part.samples, part.encoding, [*_shadowed(source), *part.notes]
    if part.whole:
        samples, note = split.held_out_before(samples, records)
        notes.append(f"{_name(source)} {note}")
    if request.report:
        for note in (*notes, *_skipped(part)):
            request.report(note)
    elif part.skipped:
        raise DataError(part.skipped[0])
    if encoding and not request.encoding:
        from gpunet.preprocessing.columns.encoding import learn

        encoding = learn(encoding, samples.inputs)
    return _features(samples, encoding)


def load_rows(
    path: Source,
    *,
    features: int,
    label: str | int | None = None,
    columns: Sequence[str] | None = None,
    decimal: str | None = None,
) -> Array:
    """The rows of a table of numbers as (N, features): uint8 where the values allow.

    A label column and an id column are left out. Where the table has a header, `columns` picks
    the features by name, in any order.
    """
    encoding = Encoding.plain(columns, features, pictures=False)
    return np.concatenate(list(rows(path, encoding, Request(label, decimal=decimal))))


def rows(source: Source, encoding: Encoding, request: Request) -> Iterator[Array]:
    """A table's rows as features, a chunk at a time."""
    from gpunet.data import tables  # imports pandas

    with _file_errors(source):
        source = source if is_frame(source) else _table(_existing(source))
        yield from tables.rows(source, encoding, request)


Reader = Callable[[Half, Request], Part | None]
"""Gives one half of a source, or None if it has only others. Unsplit data is "train"."""


def _reader(source: Source, request: Request) -> Reader:
    with _file_errors(source):
        return _file_errors(source)(_format(source, request))


def _format(source: Source, request: Request) -> Reader:
    if isinstance(source, str) and source in named.SETS:
        return partial(named.read, source)
    if not (frame := is_frame(source)):
        source = SAMPLE if source == "sample" else _existing(source)
        if idx.files_in(source) if source.is_dir() else idx.NAME.fullmatch(source.name):
            return partial(idx.read, source)
        if source.suffix.lower() == ".npz" and source.is_file():
            return partial(npz.read, source)
    from gpunet.data import folders, layouts  # they import Pillow

    if not frame and source.is_dir():
        return partial(folders.read, source, layouts.of_folder(source, request))
    from gpunet.data import picture_tables, tables  # they import pandas

    table = tables.whole(source if frame else _table(source), request)
    takes_files = not frame and len(request.shape or ()) != 1
    if takes_files and (listing := picture_tables.named(table, request)):
        return partial(folders.read, source, listing)
    return lambda half, request: tables.read(table, request) if half == "train" else None


def _either(source: Source, read: Reader, request: Request) -> Part:
    """The test half, or the only half. An IDX file that is named picks its own half."""
    path = Path("" if is_frame(source) else source)
    half = idx.identify(path)[1] if idx.NAME.fullmatch(path.name) else "test"
    part = read(half, request) or read("validation", request)
    if part and half == "test":
        return part
    part = part or read("train", request)
    assert part, "every reader finds one of the halves, or says why not"
    return replace(part, whole=True)


def _features(samples: Samples, encoding: Encoding | None) -> Samples:
    """A table's rows, encoded."""
    if not encoding or samples.unit != "row" or samples.inputs.ndim > 2:
        return samples
    from gpunet.data import tables

    return tables.encoded(samples, encoding)


def _name(source: Source) -> str:
    return "The data frame" if is_frame(source) else os.fspath(source)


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
        raise DataError(f"{path} is not a table. {advice}.")
    return path


@contextmanager
def _file_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except GpunetError:
        raise
    except OSError as error:
        raise DataError(
            f"{error.filename or _name(source)} cannot be read: {error.strerror or error}."
        ) from error
    except MemoryError as error:
        raise LimitError(f"{_name(source)} does not fit in memory. Use a part of it.") from error


def _conform(test: Samples, shape: tuple[int, ...], classes: Classes | None, where: str) -> Samples:
    """A test half with the training half's shape and spelling of labels."""
    inputs = test.inputs
    flat = inputs.ndim == 2 or len(shape) == 1
    if inputs.shape[1:] != shape and not (flat and inputs[0].size == math.prod(shape)):
        raise DataError(
            f"{where}: the test samples have shape {inputs.shape[1:]}, but the training samples "
            f"have {shape}. Check that the two belong together."
        )
    labels = test.labels if classes is None else among(test.labels, classes, where)
    return replace(test, inputs=inputs.reshape(-1, *shape), labels=labels)


def _shadowed(source: Source) -> list[str]:
    if isinstance(source, str) and source in NAMES and Path(source).exists():
        return [f"{source} is the built-in data set. For the path of that name, write ./{source}."]
    return []


def _skipped(part: Part) -> list[str]:
    more = [f"{len(part.skipped) - 5:,} more files that cannot be read."] * (len(part.skipped) > 5)
    return [f"Left out: {reason}" for reason in (*part.skipped[:5], *more)]
