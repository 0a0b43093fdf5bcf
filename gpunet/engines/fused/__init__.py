"""The fused engine, and the rule for when to use it."""

from gpunet.engines.fused.engine import FusedEngine
from gpunet.engines.fused.rule import Fit, fit, fusing_pays

__all__ = ["Fit", "FusedEngine", "fit", "fusing_pays"]
