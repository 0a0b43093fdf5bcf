"""Lines of any width through a network of one width, so that no width is compiled twice."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpunet.backend.base import Array, to_host
from gpunet.engines.base import Engine
from gpunet.reader.network import HEIGHT, REACH, STRIDE, unscaled

WINDOW = 512
_STEP = WINDOW - 2 * REACH
_STRIP = 64 * _STEP
"""About the most columns that are in memory at once."""


def slide(engine: Engine, lines: Sequence[Array]) -> Iterator[Array]:
    """Each normalised line's outputs, (rows, frames), as if it lay alone on endless paper."""
    strip, columns = [], 0
    for line in lines:
        strip.append(line)
        if (columns := columns + line.shape[1] + REACH) >= _STRIP:
            yield from _along_strip(engine, strip)
            strip, columns = [], 0
    if strip:
        yield from _along_strip(engine, strip)


def _along_strip(engine: Engine, lines: Sequence[Array]) -> list[Array]:
    """The lines are laid end to end, out of each other's reach, and cut into windows that overlap.
    The frames at a window's ends, which would see beyond it, are dropped."""
    margin = REACH // STRIDE
    frames = [-(-line.shape[1] // STRIDE) for line in lines]
    starts = np.cumsum([0, *(count + margin for count in frames)]).tolist()
    count = -(-(starts[-1] - margin) * STRIDE // _STEP)
    strip = np.zeros((HEIGHT, count * _STEP + 2 * REACH), np.float32)
    for line, start in zip(lines, starts, strict=False):
        strip[:, REACH + STRIDE * start :][:, : line.shape[1]] = line
    windows = sliding_window_view(strip, WINDOW, 1)[:, ::_STEP].swapaxes(0, 1)
    inputs = np.ascontiguousarray(windows).reshape(count, -1)
    y = to_host(engine.outputs(unscaled(engine.network), inputs))
    y = np.hstack(y.reshape(count, -1, WINDOW // STRIDE)[:, :, margin:-margin])
    return [y[:, start : start + count] for start, count in zip(starts, frames, strict=False)]
