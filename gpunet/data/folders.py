"""A folder of class folders, with or without `train` and `test` halves above them."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from gpunet.core.labels import natural_key
from gpunet.data.labels import from_text
from gpunet.data.limits import check_size
from gpunet.data.reading import Half, Part, Request, Shape
from gpunet.data.samples import Samples
from gpunet.errors import DataError, LimitError
from gpunet.preprocessing.image_files import SUFFIXES, open_picture, resize

HALVES = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
NOT_DATA = ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")
LARGEST_KEPT = 64  # pictures that agree on their size keep it, up to this side
SURVEYED = 128  # pictures that the common shape is chosen from


def _entries(folder: Path) -> list[Path]:
    visible = (p for p in folder.iterdir() if p.name[0] != "." and p.name not in NOT_DATA)
    return sorted(visible, key=lambda path: natural_key(path.name))


def _files(folder: Path) -> list[Path]:
    """The files in a folder and below it. Links to folders are not followed: they could loop."""
    files = []
    for path in _entries(folder):
        if path.is_file():
            files.append(path)
        elif path.is_dir() and not path.is_symlink():
            files += _files(path)
    return files


def _class_folders(root: Path) -> list[Path]:
    return [path for path in _entries(root) if path.is_dir()]


def _root_of(source: Path, half: Half) -> Path | None:
    """The folder that holds a half's class folders."""
    inner = {path.name.lower(): path for path in _class_folders(source)}
    roots = {
        which: next((inner[name] for name in names if name in inner), None)
        for which, names in HALVES.items()
    }
    # "train" is also a class of vehicles; as a half, it has class folders of its own.
    if any(root and _class_folders(root) for root in roots.values()):
        return root if (root := roots[half]) and _class_folders(root) else None
    if roots["train"] and roots["test"]:
        raise DataError(f"{roots['train']} has no class folders. Make one for each class.")
    if len(inner) == 1:  # unpacking an archive often adds a folder around the data
        (only,) = inner.values()
        if _class_folders(only) and not only.is_symlink():
            return _root_of(only, half)
    return source if half == "train" else None


def class_files(source: Path, half: Half) -> dict[str, list[Path]] | None:
    """The files of each class, in natural order; None if the source has only the other half."""
    if (root := _root_of(source, half)) is None:
        return None
    return {folder.name: _files(folder) for folder in _class_folders(root)}


def read(source: Path, half: Half, request: Request) -> Part | None:
    """One half's pictures, in one shape, labelled with the names of their folders."""
    if (classes := class_files(source, half)) is None:
        return None
    files = [(name, path) for name, paths in classes.items() for path in paths]
    if not any(path.suffix.lower() in SUFFIXES for _, path in files):
        raise DataError(
            f"{source} holds no IDX files and no class folders with pictures. "
            "Make one folder of pictures for each class, or name a table or an npz file itself."
        )
    if request.task == "regress":
        raise DataError(f"{source}: folders give classes. Leave out --task regress.")
    shape = _shape_of(request.shape, source) or _common_shape([path for _, path in files])
    check_size(source, len(files) * shape[0] * shape[1] * shape[2])
    inputs = np.empty((len(files), *shape), np.uint8)
    names: list[str] = []
    skipped: list[str] = []
    for name, path in files:
        try:
            inputs[len(names)] = (request.prepare or resize)(open_picture(path), shape)
            names.append(name)
        except (DataError, LimitError) as error:
            skipped.append(str(error) if str(path) in str(error) else f"{path}: {error}")
    if not names:
        raise DataError(f"{source}: no picture can be read. {skipped[0]}")
    labels = from_text(names, source)
    if len(np.unique(labels)) < len(set(names)):  # folders 1 and 01 are two classes
        labels = np.array(names)
    inputs = inputs[: len(names), 0] if shape[0] == 1 else inputs[: len(names)]
    kind = "grey" if shape[0] == 1 else "colour"
    notes = [f"The pictures are read as {shape[2]}x{shape[1]} {kind}."]
    notes += [f"The folder {name!r} has no pictures." for name in sorted(set(classes) - set(names))]
    return Part(Samples(inputs, labels), notes=tuple(notes), skipped=tuple(skipped))


def _shape_of(shape: tuple[int, ...] | None, source: Path) -> Shape | None:
    match shape:
        case None:
            return None
        case (height, width):
            return 1, height, width
        case (channels, height, width):
            return channels, height, width
    raise DataError(f"{source} holds pictures, but samples of shape {shape} are needed.")


def _common_shape(paths: list[Path]) -> Shape:
    """The size that most pictures have, if it is small; or else MNIST's, or CIFAR's for colour."""
    sizes: Counter[tuple[int, int]] = Counter()
    colour = False
    for position in np.random.default_rng(0).permutation(len(paths))[:SURVEYED]:
        with suppress(DataError, LimitError):
            picture = open_picture(paths[position], side=2 * LARGEST_KEPT)
            sizes[picture.height, picture.width] += 1
            colour = colour or _has_colour(picture)
    channels = 3 if colour else 1
    for size, count in sizes.most_common(1):
        if 2 * count > sizes.total() and max(size) <= LARGEST_KEPT:
            return channels, *size
    return (3, 32, 32) if colour else (1, 28, 28)


def _has_colour(picture: Image.Image) -> bool:
    """Many programs save grey as RGB, and JPEG tints it a little."""
    return picture.mode == "RGB" and bool(np.ptp(resize(picture, (3, 32, 32)), axis=0).max() > 16)
