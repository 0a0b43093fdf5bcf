"""The fused engine of a CPU: the layers' array code, compiled into one loop over whole steps."""

from gpunet.engines.compiled.engine import CompiledEngine

__all__ = ["CompiledEngine"]
