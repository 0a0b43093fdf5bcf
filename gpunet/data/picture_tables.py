"""Tables that give the file names and the labels of pictures."""

import os
from pathlib import Path

from gpunet.core.labels import listed
from gpunet.data import table_labels, tables
from gpunet.data.reading import TABLES, Entry, Half, Listing, Request, half_of, halves_of
from gpunet.data.split import merged
from gpunet.errors import DataError
from gpunet.preprocessing.columns import file_names, selection
from gpunet.preprocessing.columns.table import PANDAS, Table
from gpunet.preprocessing.image_files import walk


def among(files: list[Path], request: Request) -> Listing | None:
    """From a folder's tables. Their own names say which is for training and which for testing."""
    found: dict[Half, Listing] = {}
    candidates = [file for file in files if file.suffix.lower() in TABLES]
    candidates = [file for file in candidates if "submission" not in file.stem.lower()][:20]
    names: set[str] = set()
    for path in sorted(candidates, key=lambda file: half_of(file.stem) not in (None, "train")):
        half = half_of(path.stem) or "train"
        try:
            table = tables.whole(path, request)
        except DataError:
            if path.suffix.lower() == ".txt":  # it may be a licence, or notes
                continue
            raise
        # A test table that lacks a column of the training table is one to predict on.
        labelled = half == "train" or names <= set(table.names)
        if labelled and (listing := _listing(table, files, half, request)):
            if half in found:
                raise DataError(
                    f"{found[half].tables[0]} and {path} both label pictures. Name one."
                )
            found[half], names = listing, names or set(table.names)
    if not found:
        return None
    entries, notes, paths = (
        [x for part in parts for x in part] for parts in zip(*found.values(), strict=True)
    )
    return Listing(entries, notes, paths)


def named(table: Table, request: Request) -> Listing | None:
    """From a table that was named itself. If it has numbers too, those are its features."""
    if not file_names.only_names_files(table):
        return None
    return _listing(table, walk(Path(table.source).parent)[0], "train", request)


def _listing(table: Table, files: list[Path], half: Half, request: Request) -> Listing | None:
    with PANDAS:
        if not (found := file_names.pictures(table, files)):
            return None
        column, paths = found[0], dict(zip(table.rows.tolist(), found[1], strict=True))
        chosen = selection.beside_files(table, column, request.label, request.group)
        table = table_labels.labelled(table, chosen.labels, request)
        labels = table_labels.read(table, chosen.labels, request, pictures=True).tolist()
        groups = merged(selection.group_keys(table, [column, *chosen.groups])).tolist()
    rows = zip(table.rows.tolist(), labels, groups, strict=True)
    entries = [
        Entry(path, label, half, group) for row, label, group in rows if (path := paths[row])
    ]
    if entries and not half_of(Path(table.source).stem):  # then the pictures' folders may tell
        used = [entry.path for entry in entries]
        halves, _ = halves_of(Path(os.path.commonpath([path.parent for path in used])), used)
        entries = [each._replace(half=halves.get(each.path.parent, half)) for each in entries]
    notes = [f"{table.source} names the pictures.", *table.notes, *chosen.notes(table)]
    if lost := [row for row, path in paths.items() if not path]:
        notes.append(
            f"Left out: {len(lost):,} row(s), as their pictures are lost ({listed(lost)})."
        )
    return Listing(entries, notes, [Path(table.source)])
