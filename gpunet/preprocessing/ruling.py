"""Erase the lines of ruled and squared paper, and keep the strokes that cross them."""

import numpy as np
from scipy import ndimage

from gpunet.backend.base import Array


def erase(darkness: Array, noise: float) -> Array:
    """The darkness without its rules. They may be tilted by a few degrees, or bent."""
    if min(darkness.shape) < 48:
        return darkness
    darkness, ruled = _erase_level(darkness, noise, upright=False, squared=False)
    return _erase_level(darkness.T, noise, upright=True, squared=ruled)[0].T


def _erase_level(darkness: Array, noise: float, upright: bool, squared: bool) -> tuple[Array, bool]:
    """Erase the rules that run from left to right, and say whether there were any."""
    marked = darkness > max(0.7 * noise, 0.06 * darkness.max())
    bands, spans = _long_bands(marked)
    lines = bands & marked
    if not lines.any():
        return darkness, False
    thickness = float(np.median(lines.sum(0))) / len(spans)
    if not 0 < thickness < darkness.shape[1] / 25:
        return darkness, False
    level = float(np.median((darkness * lines).max(0)[lines.any(0)]))
    crossing = ndimage.grey_opening(darkness > 0.5 * level, (int(1.2 * thickness) + 3, 1))
    rest = np.where(bands & ~crossing & (darkness < 1.8 * level), 0, darkness)

    # In a tight crop, the bar of a 7 or a whole 1 also runs from edge to edge.
    strong = rest > 0.5 * darkness.max()
    faint = level < 0.5 * darkness.max()
    clear = strong.any() and not (strong[[0, -1]].any() or strong[:, [0, -1]].any())
    through = max(spans) > 0.97
    if upright:
        ruled = (squared and len(spans) >= 2) or (faint and through)
    else:
        ruled = (len(spans) >= 3 and thickness < len(darkness) / 30) or (
            through and (faint or clear)
        )
    return (rest, True) if ruled else (darkness, False)


def _long_bands(marked: Array) -> tuple[Array, list[float]]:
    """Where components run level across most of the picture, and the share that each run spans."""
    width = marked.shape[1]
    length = max(width // 16, 12)
    thick = ndimage.maximum_filter(marked, (length // 10 + 2 | 1, 3))
    labels, _ = ndimage.label(ndimage.grey_opening(thick, (1, length)))
    boxes = ndimage.find_objects(labels)
    spans = np.array([0, *((columns.stop - columns.start) / width for _, columns in boxes)])
    long = spans > 0.6
    return long[labels], spans[long].tolist()
