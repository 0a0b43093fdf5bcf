"""Finishing a `gpunet train` that began in the release that wrote format 1.

That release chose other networks, picture sizes and splits. A checkpoint holds only digests of the
data, and is written in the present format once it has been resumed. So such a run shows itself
only in that today's choices are refused, and that release's are not.
"""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from gpunet.errors import DataError, GpunetError, OtherRunError, SettingError
from gpunet.io.destination import unfinished
from gpunet.model import Model
from gpunet.sources import Material

T = TypeVar("T")


class EarlierRun:
    """What that release made of a command.

    `load` is `sources.for_training` with the command's arguments, and `name` the network that the
    command names, if it does.
    """

    def __init__(self, load: Callable[..., Material], name: str | None) -> None:
        self._load, self._name = load, name

    @cached_property
    def material(self) -> Material:
        return self._load(format_1=True)

    @property
    def name(self) -> str:
        if self._name:
            return self._name
        if len(shape := self.material.sample_shape) == 3 and (side := min(shape[1:])) >= 8:
            return "lenet5" if self.material.dataset.classes and side >= 16 else "lenet5-modern"
        return "mlp-300" if math.prod(shape) >= 32 else "mlp-64"

    def stem(self, today: str) -> str:
        """The name that the run's checkpoint has in this folder, where no --out gave it one."""
        if self._name or unfinished(today) or not any(Path().glob("*.checkpoint")):
            return today
        return self.name if unfinished(self.name) else today

    def resume(
        self,
        model_for: Callable[[Material, str], Model],
        fit: Callable[[Model, Material], T],
        refusal: OtherRunError,
    ) -> tuple[Model, T]:
        """Fit as that release would have, after `refusal` of today's choices.

        If its choices do not even suit the command, the run was never its own.
        """
        try:
            model = model_for(self.material, self.name)
        except GpunetError:
            raise refusal from None
        try:
            return model, fit(model, self.material)
        except OtherRunError as other:  # the shorter list of differences is the true one
            raise min(refusal, other, key=lambda error: len(str(error))) from None
        except (DataError, SettingError):
            raise refusal from None
