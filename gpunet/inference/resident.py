"""Outputs for samples that lie on the model's GPU already: no transfer, and no wait."""

import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpunet.backend.base import Array, on_gpu
from gpunet.core.samples import arrange, numeric
from gpunet.core.scaling import Range, Scaling, valid_range
from gpunet.core.state import ModelState
from gpunet.engines.base import Engine
from gpunet.engines.choice import Engines
from gpunet.inference import prediction

if TYPE_CHECKING:
    from gpunet.backend.cupy.gpu import GpuBackend

_KEPT_ROUTES = 1024


class _Route(NamedTuple):
    """All that follows from an array's shape, strides and dtype."""

    engine: Engine
    arranged: bool
    """Whether it is laid out as the engine's rows are."""
    convert: Callable[[Array], Array] | None
    parts: list[slice]


class Resident:
    """To look at a value is to wait for the GPU. Wrong units and diverged weights show in any
    call, so only the first with each dtype and range is checked."""

    def __init__(self, state: ModelState, engines: Engines) -> None:
        self.state, self._engines = state, engines
        self._routes: dict[tuple[Any, ...], _Route] = {}
        self._checked: set[tuple[Any, Range | None]] = set()
        self._conversion = cache(_conversion)

    def outputs(self, samples: Any, stated: Range | None) -> Array | None:
        """None if the samples lie elsewhere, or if it is their values that decide the scaling."""
        if not (on_gpu(samples) and (scaling := self.state.scaling)):
            return None
        kind = samples.dtype, valid_range(stated)
        layout = kind, samples.shape, samples.strides, samples.data.device_id
        known = self._routes.get(layout)
        if not (route := known or self._route(scaling, samples, kind[1])):
            return None
        engine, arranged, convert, parts = route
        with engine.backend.active():
            if first := not known and kind not in self._checked:
                prediction.Inputs.of(self.state, samples, stated)
            engine.load(self.state.folded_vector)
            samples = samples if arranged else arrange(samples, scaling.shape)

            def forward(given: Array) -> Array:
                return engine.outputs(scaling.transform, convert(given) if convert else given)

            if len(parts) == 1:
                y = forward(samples)
            else:
                y = engine.backend.xp.concatenate([forward(samples[part]) for part in parts])
            if first:
                prediction.require_finite(y.get())
                self._checked.add(kind)
        if not known and len(self._routes) < _KEPT_ROUTES:
            self._routes[layout] = route
        return y

    def _route(self, scaling: Scaling, given: Array, stated: Range | None) -> _Route | None:
        engine = self._engines.for_outputs(max(1, given.size // math.prod(scaling.shape)))
        if not (backend := engine.backend).holds(given):
            return None
        with backend.active():
            samples = arrange(numeric(given), scaling.shape)
            convert = self._conversion(backend, scaling, given.dtype, stated)
        in_order = given.flags.c_contiguous and samples.flags.c_contiguous
        parts = prediction.parts(self.state, backend, samples)
        return _Route(engine, in_order and len(given) == len(samples), convert, parts)


def _conversion(
    backend: "GpuBackend", scaling: Scaling, dtype: np.dtype[Any], stated: Range | None
) -> Callable[[Array], Array] | None:
    """What stands for `Scaling.store`, if anything is to be done."""
    affine = scaling.affine(stated)
    if not affine and dtype in (np.uint8, np.float32):
        return None
    origin, factor = affine or (0, 1)
    return backend.rescaling(origin, factor, math.prod(scaling.shape), dtype)
