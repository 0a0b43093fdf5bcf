"""What the readers of all formats share: the request they get and the part they return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from gpunet.data.samples import Array, Classes, Samples

if TYPE_CHECKING:
    from PIL.Image import Image

    from gpunet.data.columns import Layout

Half = Literal["train", "test"]
Shape = tuple[int, int, int]
Prepare = Callable[["Image", Shape], Array]
Report = Callable[[str], object]


@dataclass(frozen=True)
class Request:
    """How to read a source. `gpunet.data.load` describes the fields."""

    label: str | int | None = None
    task: str | None = None
    shape: tuple[int, ...] | None = None
    prepare: Prepare | None = None
    columns: tuple[str, ...] | None = None
    report: Report | None = None
    layout: Layout | None = None  # of the training table, for a test table to follow


@dataclass(frozen=True)
class Part:
    """One half of a source, with what was learnt while reading it."""

    samples: Samples
    classes: Classes | None = None  # only where the source has its own order
    layout: Layout | None = None
    notes: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # why each unreadable picture was left out
    whole: bool = False  # it stands in for a test half that the source lacks
