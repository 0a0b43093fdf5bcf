"""Picture files as samples. `gpunet.data.layouts` finds them and their labels."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from gpunet.data.labels import from_text
from gpunet.data.limits import check_size
from gpunet.data.reading import Half, Listing, Part, Request, Shape, Size
from gpunet.data.samples import Samples
from gpunet.data.split import merged
from gpunet.errors import DataError, LimitError
from gpunet.preprocessing.image_files import LARGEST_KEPT, open_pages, open_picture, resize

SURVEYED = 128  # pictures that the common shape is chosen from
PHOTO_SIDE = 48


def read(source: Path, listing: Listing, half: Half, request: Request) -> Part | None:
    """One half's pictures, in one shape. Each page of a file is a sample."""
    if not (entries := [entry for entry in listing.entries if entry.half == half]):
        return None
    quantities = isinstance(entries[0].label, float)
    if request.task == "regress" and not quantities:
        raise DataError(f"{source}: folders give classes. Leave out --task regress.")
    files = [(str(entry.label), entry.path) for entry in entries]
    shape = _shape_of(request.shape, source) or (request.survey and request.survey(files))
    if not shape:
        shape = _common_shape([entry.path for entry in entries], request.size)
    elif not request.shape and request.size and request.size != "auto":
        shape = shape[0], *_sides(request.size, shape[2] / shape[1])
    check_size(source, len(entries) * shape[0] * shape[1] * shape[2])
    if request.preview and not request.shape:
        request.preview(shape, [entry.label for entry in entries])
    pixels, taken, origins, skipped = bytearray(), [], [], []
    for index, (path, *_) in enumerate(entries):
        try:
            pages = [(request.prepare or resize)(page, shape) for page in open_pages(path)]
        except (DataError, LimitError) as error:
            skipped.append(str(error) if str(path) in str(error) else f"{path}: {error}")
            continue
        pixels += np.array(pages, np.uint8).tobytes()
        check_size(source, len(pixels))
        taken += [index] * len(pages)
        origins += [f"{path}, page {n + 1}" if pages[1:] else str(path) for n in range(len(pages))]
    if not taken:
        raise DataError(f"{source}: no picture can be read. {skipped[0]}")
    names = [str(entries[index].label) for index in taken]
    labels = np.array(names, float) if quantities else from_text(names, source)
    if len(np.unique(labels)) < len(set(names)):  # folders 1 and 01 are two classes
        labels = np.array(names)
    inputs = np.frombuffer(pixels, np.uint8).reshape(-1, *shape[shape[0] == 1 :])
    groups = merged([np.array(taken), np.array([entries[index].group for index in taken])])
    kind = "grey" if shape[0] == 1 else "colour"
    notes = (*listing.notes, f"The pictures are read as {shape[2]}x{shape[1]} {kind}.")
    samples = Samples(inputs, labels, np.array(origins, object), "file", groups)
    return Part(samples, notes=notes, skipped=tuple(skipped))


def _shape_of(shape: tuple[int, ...] | None, source: Path) -> Shape | None:
    match shape:
        case None:
            return None
        case (height, width):
            return 1, height, width
        case (channels, height, width):
            return channels, height, width
    raise DataError(f"{source} holds pictures, but samples of shape {shape} are needed.")


def _common_shape(paths: list[Path], wanted: Size | None) -> Shape:
    """The size that most pictures have, if it is small and no other is wanted.

    Or else the wanted size in their median proportions; without one MNIST's, or CIFAR's for colour.
    """
    sizes: Counter[tuple[int, int]] = Counter()
    colour = False
    for position in np.random.default_rng(0).permutation(len(paths))[:SURVEYED]:
        with suppress(DataError, LimitError):
            picture = open_picture(paths[position], side=2 * LARGEST_KEPT)
            sizes[picture.height, picture.width] += 1
            colour = colour or _has_colour(picture)
    channels = 3 if colour else 1
    for size, count in sizes.most_common(1) if wanted in (None, "auto") else ():
        if 2 * count > sizes.total() and max(size) <= LARGEST_KEPT:
            return channels, *size
    if not wanted or not sizes:
        return (3, 32, 32) if colour else (1, 28, 28)
    heights, widths = np.array(list(sizes.elements())).T
    if wanted == "auto":
        wanted = min(PHOTO_SIDE, int(np.median(np.maximum(heights, widths))))
    return channels, *_sides(wanted, float(np.median(widths / heights)))


def _sides(size: int | tuple[int, int], aspect: float) -> tuple[int, int]:
    """(height, width). The shorter side keeps 8 pixels, for a network to work on."""
    if isinstance(size, tuple):
        return size[1], size[0]
    shorter = max(round(size * min(aspect, 1 / aspect)), min(size, 8))
    return (shorter, size) if aspect > 1 else (size, shorter)


def _has_colour(picture: Image.Image) -> bool:
    """Many programs save grey as RGB, and JPEG tints it a little."""
    return picture.mode == "RGB" and bool(np.ptp(resize(picture, (3, 32, 32)), axis=0).max() > 16)
