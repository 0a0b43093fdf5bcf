"""Pictures of a model and of its answers. Each function returns a Matplotlib figure."""

from gpunet import extras

extras.require("matplotlib", "plot", "Plotting")

from gpunet.plots.drawing import save  # noqa: E402
from gpunet.plots.insides import kernels, layers  # noqa: E402
from gpunet.plots.learning import curves  # noqa: E402
from gpunet.plots.results import confusion, mistakes  # noqa: E402

__all__ = ["confusion", "curves", "kernels", "layers", "mistakes", "save"]
