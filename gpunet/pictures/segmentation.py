"""Where a component of touching characters could be cut."""

from itertools import pairwise

import numpy as np
from PIL import Image

from gpunet.backend.base import Array
from gpunet.errors import NetworkError
from gpunet.inference import prediction, scanning
from gpunet.model import Model
from gpunet.preprocessing import drawing
from gpunet.preprocessing.components import Component
from gpunet.preprocessing.preparation import Style, in_units, picture_shape

_ROWS = 32  # seams are sought at this height


def cut(component: Component, model: Model, style: Style) -> list[tuple[Component, float]]:
    """Slices from left to right, each with the price of beginning a character there.

    A cut is dear if it crosses much ink, or if the sliding network sees a character centred on it.
    It is cheap where there is too much ink for one character.
    """
    small = drawing.resized(component.ink, _ROWS / component.height, Image.Resampling.BILINEAR)
    seams, crossed = _seams(small)
    middles = (seams.mean(1) + 0.5) / small.shape[1]
    prices = 1 + 0.2 * crossed + 2 * _centred(component, model, style, middles)
    prices -= np.interp(component.length / component.height, (3, 4.5), (0, 3.5))
    chosen: list[int] = []
    for i in np.argsort(prices, kind="stable"):
        margin = min(middles[i], 1 - middles[i]) * small.shape[1]
        if margin > 0.08 * _ROWS and all(abs(seams[i] - seams[j]).mean() > 4 for j in chosen):
            chosen.append(int(i))
    chosen.sort(key=lambda i: middles[i])
    rows = np.arange(component.height) * len(small) // component.height
    inner = (seams[chosen][:, rows] + 0.5) * component.width / small.shape[1]
    borders = np.maximum.accumulate([0 * rows, *inner, 0 * rows + component.width])[..., None]
    columns = np.arange(component.width)
    parts = (
        component.only((left <= columns) & (columns < right)) for left, right in pairwise(borders)
    )
    slices = [
        (part, price) for part, price in zip(parts, [0, *prices[chosen]], strict=True) if part
    ]
    return [(slices[0][0], 0.0), *slices[1:]]


def _seams(ink: Array) -> tuple[Array, Array]:
    """Paths from top to bottom that avoid ink: their columns (seams, rows), and the ink on each.

    Each stays near a straight line, upright or leaning like handwriting.
    """
    height, width = ink.shape
    lean = (np.arange(height) - height / 2) * np.array([0, -0.35])[:, None, None]
    straight = (np.arange(2, width, 3)[:, None] + lean).reshape(-1, height)
    offsets = np.arange(-6, 7)
    columns = (np.rint(straight).astype(int)[..., None] + offsets).clip(0, width - 1)
    met = ink[np.arange(height)[:, None], columns]  # (seams, rows, offsets)
    totals = np.pad(met + 0.004 * offsets**2, ((0, 0), (0, 0), (1, 1)), constant_values=np.inf)
    for row in range(1, height):
        above = totals[:, row - 1]
        totals[:, row, 1:-1] += np.minimum(np.minimum(above[:, :-2], above[:, 2:]), above[:, 1:-1])
    each = np.arange(len(straight))
    path = [totals[:, -1].argmin(1)]
    for row in range(height - 2, -1, -1):
        near = path[-1][:, None] + np.array([0, -1, 1])
        path.append(near[each, totals[each[:, None], row, near].argmin(1)])
    taken = each[:, None], np.arange(height), np.array(path[::-1]).T - 1
    return columns[taken], met[taken].sum(1)


def _centred(component: Component, model: Model, style: Style, places: Array) -> Array:
    """How surely the network sees a character centred at each place, given as a share of the width.

    One pass over the whole component gives all its windows.
    A network that cannot slide gets the usual value.
    """
    state = model.state
    channels, height, width = picture_shape(state)
    strokes = drawing.with_pen(component.ink, style.pen, component.height)
    small = drawing.resized(strokes, style.size * height / len(strokes), Image.Resampling.HAMMING)
    above = (height - len(small)) // 2
    strip = np.pad(small, ((above, height - len(small) - above), (width // 2, width // 2 + 1)))
    try:
        y = model.scan(in_units(drawing.as_sample(strip, channels, style)[None], state.scaling))[0]
    except NetworkError:
        return np.full(len(places), 0.8)
    _, sure = prediction.judgement(state, y)
    centres = np.arange(len(y)) * scanning.step(model.network)
    return np.interp(places * small.shape[1], centres, sure.max(1))
