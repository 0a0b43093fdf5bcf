"""The connected components that a pen has left on a picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image
from scipy import ndimage

from gpunet.backend.base import Array
from gpunet.preprocessing import background, ruling
from gpunet.preprocessing.preparation import pen_width

MAX_COMPONENTS = 5000
_TOUCHING = np.ones((3, 3), bool)


@dataclass(frozen=True, eq=False)
class Component:
    """Ink from 0 to 1, cut to its box, and where that box lies in the picture."""

    ink: Array
    top: int = 0
    left: int = 0
    stray: bool = False
    """A dot with no stroke close by."""
    at_edge: bool = False

    @property
    def height(self) -> int:
        return len(self.ink)

    @property
    def width(self) -> int:
        return len(self.ink[0])

    @property
    def bottom(self) -> int:
        return self.top + self.height

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.right, self.bottom

    @property
    def size(self) -> int:
        return max(self.height, self.width)

    @cached_property
    def pen(self) -> float:
        """The width of its strokes. A round dot gives half its own."""
        return float(pen_width(self.ink > 0.4))

    @cached_property
    def length(self) -> float:
        """Of all its strokes, end to end."""
        return max(float((self.ink > 0.4).sum()) / self.pen - self.pen, 1)

    def gaps(self, other: "Component") -> tuple[int, int]:
        """The room between the boxes, down and across. It is negative where they overlap."""
        down = max(self.top, other.top) - min(self.bottom, other.bottom)
        return down, max(self.left, other.left) - min(self.right, other.right)

    def only(self, where: Array) -> "Component | None":
        """The part of the component under a mask."""
        for rows, columns in ndimage.find_objects((where & (self.ink > 0.4)).astype(np.uint8)):
            ink = (self.ink * where)[rows, columns]
            return Component(ink, self.top + rows.start, self.left + columns.start)
        return None


def join(components: Sequence[Component]) -> Component:
    if len(components) == 1:
        return components[0]
    top, left = (
        min(component.top for component in components),
        min(component.left for component in components),
    )
    bottom, right = (
        max(component.bottom for component in components),
        max(component.right for component in components),
    )
    ink = np.zeros((bottom - top, right - left), np.float32)
    for component in components:
        part = ink[
            component.top - top : component.bottom - top,
            component.left - left : component.right - left,
        ]
        np.maximum(part, component.ink, out=part)
    return Component(ink, top, left)


def find(picture: Image.Image) -> list[Component]:
    """The connected components of a picture of one character, without its frame."""
    picture = background.reduced(picture, 1_000_000)
    found = connected(*background.darkness(*background.dark_on_light(picture)))
    return _without_frame(found, (picture.height, picture.width))


def connected(darkness: Array, noise: float) -> list[Component]:
    """The connected components, the largest first; none on a blank page."""
    darkness = ruling.erase(darkness, noise)
    level, pen = _main_stroke(darkness, noise)
    if level < 1.6 * noise:
        return []
    # A stroke ends where it is half as dark as its own middle, so faint parts keep their width.
    reach = 2 * round(pen) + 1
    ink = darkness / np.maximum(ndimage.maximum_filter(darkness, reach), 0.5 * level)
    marked = (ink > 0.4) & (darkness > 0.8 * noise)
    labels, count = ndimage.label(marked, _TOUCHING)
    if count > 300 and marked.mean() > 0.3:  # noise or a pattern, and no writing
        return []
    boxes = ndimage.find_objects(labels)

    # Components are judged with their close neighbours: a broken stroke is many specks in a row.
    groups, _ = ndimage.label(ndimage.maximum_filter(marked, reach))
    group_sizes = np.array([0, *map(_size, ndimage.find_objects(groups))]) - reach + 1
    group_of = np.zeros(count + 1, int)
    group_of[labels[marked]] = groups[marked]
    strong = np.zeros(len(group_sizes), bool)
    strong[groups[darkness > max(0.55 * level, 1.3 * noise)]] = True
    peaks = np.zeros(count + 1, np.float32)
    np.maximum.at(peaks, labels[marked], darkness[marked])
    kept = np.flatnonzero(strong[group_of] & (peaks > 0.35 * level))

    components = []
    for number in sorted(kept, key=lambda number: -_size(boxes[number - 1]))[:MAX_COMPONENTS]:
        box = boxes[number - 1]
        own = (labels[box] == number) | (labels[box] == 0) & (ink[box] <= 0.4)
        own &= ndimage.maximum_filter(labels[box] == number, 3)
        stray = bool(group_sizes[group_of[number]] < 2.5 * pen + 2)
        components.append(
            Component(ink[box] * own, box[0].start, box[1].start, stray, _at_edge(box, ink))
        )
    return components


def _main_stroke(darkness: Array, noise: float) -> tuple[float, float]:
    """The darkness and the width of the longest and darkest stroke."""
    labels, _ = ndimage.label(darkness > max(noise, 0.15 * darkness.max()), _TOUCHING)
    boxes = sorted(enumerate(ndimage.find_objects(labels), 1), key=lambda each: -_size(each[1]))
    best, found = 0.0, (0.0, 1.0)
    for number, box in boxes[:32]:
        own = labels[box] == number
        level = float(np.quantile(darkness[box][own], 0.9))
        weight = _size(box) * level**2 * (0.3 if _at_edge(box, darkness) else 1)
        framing = _frames(Component(own, box[0].start, box[1].start), darkness.shape)
        if weight > best and _size(box) >= 4 and not framing:
            best, found = weight, (level, float(pen_width(own & (darkness[box] > 0.5 * level))))
    return found


def _without_frame(components: list[Component], shape: tuple[int, ...]) -> list[Component]:
    """Leave out a border and the edges of the page, but not a 1 at the end of a tight crop."""
    frame = {component for component in components if _frames(component, shape)}
    hairs = {
        component
        for component in components
        if component.height > 1.5 * component.width and _on_rim(component, shape)
    }
    inner = [
        component for component in components if component not in frame and component not in hairs
    ][:256]
    if any(not component.stray for component in inner):
        frame |= hairs

    def in_line(component: Component, other: Component) -> bool:
        down, across = component.gaps(other)
        return -down > 0.6 * max(component.size, other.height) and across < 1.5 * other.height

    return [m for m in components if m not in frame or any(in_line(m, other) for other in inner)]


def _frames(component: Component, shape: tuple[int, ...]) -> bool:
    touches = (
        min(component.top, component.left, shape[0] - component.bottom, shape[1] - component.right)
        <= 1
    )
    return (touches or component.size > 0.5 * min(shape)) and _on_rim(component, shape)


def _on_rim(component: Component, shape: tuple[int, ...]) -> bool:
    """Whether nearly all of a component lies along the picture's edges."""
    down, across = shape[0] // 16, shape[1] // 16
    rows = slice(max(down - component.top, 0), max(shape[0] - down - component.top, 0))
    columns = slice(max(across - component.left, 0), max(shape[1] - across - component.left, 0))
    return bool(component.ink[rows, columns].sum() < 0.15 * component.ink.sum())


def _at_edge(box: tuple[slice, slice], picture: Array) -> bool:
    ends = zip(box, picture.shape, strict=True)
    return any(side.start == 0 or side.stop == length for side, length in ends)


def _size(box: tuple[slice, slice]) -> int:
    return max(int(side.stop - side.start) for side in box)


def main_character(components: Sequence[Component]) -> tuple[list[Component], list[Component]]:
    """The most prominent component with those that belong to it, and the rest."""
    whole = max(
        components, key=lambda component: component.size * (0.5 if component.at_edge else 1)
    )
    first, parts = whole, [whole]
    rest = [component for component in components if component is not first]
    for _ in range(16):
        close = {component for component in rest if _belongs(component, whole, first)}
        if not close:
            break
        parts += [component for component in rest if component in close]
        rest = [component for component in rest if component not in close]
        whole = join(parts)
    return parts, rest


def _belongs(component: Component, whole: Component, first: Component) -> bool:
    down, across = component.gaps(whole)
    if component.stray:  # unless it is the dot of an i or an exclamation mark
        narrow = whole.width < 0.35 * whole.height and whole is first
        return narrow and across < 0 < down < 0.4 * whole.height
    # Small things, and things that the picture's edge cuts off, have to be closer.
    doubtful = component.size < 0.15 * whole.size or (component.at_edge and not first.at_edge)
    return max(down, across) <= (0.08 if doubtful else 0.3) * min(whole.size, 3 * first.size)
