"""LeNet-5 and the classic neural networks, on hand-written CUDA kernels or a CPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpunet import (
        codes,
        data,
        errors,
        layers,
        losses,
        networks,
        ops,
        optimizers,
        pictures,
        plots,
        reader,
    )
    from gpunet.core.network import Network
    from gpunet.ensemble import Ensemble
    from gpunet.io.onnx_export import export_onnx
    from gpunet.model import Model, load
    from gpunet.sweeps.sweep import sweep
    from gpunet.tools.gradient_check import check_gradients
    from gpunet.training.augmentation import Distortion
    from gpunet.training.recipes import Recipe

__all__ = [
    "Distortion",
    "Ensemble",
    "Model",
    "Network",
    "Recipe",
    "check_gradients",
    "codes",
    "data",
    "errors",
    "export_onnx",
    "layers",
    "load",
    "losses",
    "networks",
    "ops",
    "optimizers",
    "pictures",
    "plots",
    "reader",
    "sweep",
]

_HOMES = {
    "Distortion": "training.augmentation",
    "Ensemble": "ensemble",
    "Model": "model",
    "Network": "core.network",
    "Recipe": "training.recipes",
    "check_gradients": "tools.gradient_check",
    "export_onnx": "io.onnx_export",
    "load": "model",
    "sweep": "sweeps.sweep",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `gpunet --help` does not wait for NumPy."""
    if name in _HOMES:
        return getattr(import_module(f"gpunet.{_HOMES[name]}"), name)
    if name in __all__ or name == "sklearn":  # which `import *` must not ask for
        return import_module(f"gpunet.{name}")
    raise AttributeError(f"module 'gpunet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
