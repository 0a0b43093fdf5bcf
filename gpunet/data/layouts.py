"""What a folder's layout says: each picture's label, and whether it is for training or testing."""

import re
from collections import Counter
from pathlib import Path

from gpunet.core.labels import listed
from gpunet.data.reading import TABLES, Entry, Listing, Request, halves_of
from gpunet.errors import DataError
from gpunet.preprocessing.image_files import is_picture, walk


def of_folder(root: Path, request: Request) -> Listing:
    """Labels come from the innermost folders, or else from a table, or else from file names."""
    files, hidden, empty = walk(root)
    if not (pictures := list(filter(is_picture, files))):
        raise DataError(
            f"{root} holds no IDX files and no pictures. Make one folder of pictures for each "
            "class, or name a table or an npz file itself."
        )
    halves, paths = halves_of(root, pictures)
    inside = [picture for picture in pictures if picture.parent in halves]
    classes = _classes(paths, Counter(picture.parent for picture in inside))
    labels = {file: classes[file.parent] for file in files if file.parent in classes}
    notes = [f"The folder {folder} has no pictures." for folder in empty[:10]]
    listing, names = None, set(classes.values())
    flat = len(names) < 2 and names.isdisjoint(map(str, request.classes or ()))
    if (flat or request.label) and any(file.suffix.lower() in TABLES for file in files):
        from gpunet.data import picture_tables  # imports pandas

        listing = picture_tables.among(files, request)
    if not listing and flat and (named := _by_name(inside, request)):
        labels, example = named, next(iter(named))
        notes.append(f"The file names give the classes: {example.name} is {named[example]!r}.")
    elif not listing and any(paths[f][:-1] and paths[f][-1] == classes[f] for f in classes):
        notes.append("The classes are the innermost folders. Those of one name are one class.")
    if not listing and request.group:
        raise DataError(f"{root} has no table of its files, in which --group could name a column.")
    entries = [Entry(path, labels[path], halves[path.parent], n) for n, path in enumerate(labels)]
    if not (listing := listing or Listing(entries)).entries:
        raise DataError(
            f"{root} has no class folders. Make one folder of pictures for each class, begin each "
            "file's name with its class, or add a table of file names and labels."
        )
    used = {*listing.tables, *(entry.path for entry in listing.entries)}
    left_out = {"hidden, or the system's": hidden}
    for file in (file for file in files if file not in used):
        why = (
            "without a label" if file.parent in halves else "outside the training and test folders"
        )
        left_out.setdefault(why if is_picture(file) else "no pictures", []).append(file)
    for why, some in left_out.items():
        shown = listed([path.relative_to(root) for path in some], 4)
        notes += [f"Left out: {len(some):,} file(s), as {why} ({shown})."] if some else []
    return listing._replace(notes=(*listing.notes, *notes))


def _classes(paths: dict[Path, list[str]], counts: Counter[Path]) -> dict[Path, str]:
    """Each folder's own name. But cat/images is cat, and so is cat/more beside many cats."""
    fullest: Counter[Path] = Counter()
    for folder in paths:
        for parent in folder.parents:
            fullest[parent] = max(fullest[parent], counts[folder])
    classes = {
        folder for folder in paths if paths[folder] and 2 * counts[folder] >= fullest[folder]
    }
    owners = {f: next((p for p in (*f.parents[::-1], f) if p in classes), None) for f in paths}
    names = {folder: paths[owner] for folder, owner in owners.items() if owner}
    while names and min(map(len, names.values())) > 1 == len({n[-1] for n in names.values()}):
        names = {folder: name[:-1] for folder, name in names.items()}
    return {folder: name[-1] for folder, name in names.items()}


def _by_name(pictures: list[Path], request: Request) -> dict[Path, str]:
    """The first word or short number of the names that varies and repeats, or is a known class."""
    words = {path: re.findall(r"[^\W\d_]+|\d+", path.stem) for path in pictures}
    for place in range(3):
        labels = {path: each[place] for path, each in words.items() if len(each) > max(place, 1)}
        names = set(labels.values())
        digits = max((len(name) for name in names if name.isdigit()), default=0)
        counting = digits > 3 or (digits and len(names) ** 2 > max(len(labels), 400))
        repeats = 1 < len(names) <= len(labels) / 2 and not counting
        if repeats or (names and names <= set(map(str, request.classes or ()))):
            return labels
    return {}
