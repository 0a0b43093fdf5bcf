"""The processor that code is compiled for."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int
    """Floats in a vector."""
    registers: int
    """Of that width."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


@cache
def host() -> Target:
    """This machine. GPUNET_AVX512=0 holds it to AVX2."""
    triple = llvm.get_process_triple()
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every system, and then goes by the name
        features = {}
    if os.environ.get("GPUNET_AVX512") == "0":
        features |= {name: False for name in features if name.startswith(("avx512", "avx10"))}
    if features.get("avx512f"):
        lanes, registers = 16, 32
    elif features.get("avx"):
        lanes, registers = 8, 16
    else:
        lanes, registers = 4, 16 if triple.startswith("x86_64") else 32
    if (cpu := llvm.get_host_cpu_name()) in ("znver3", "znver4", "znver5"):
        features["fast-gather"] = True  # LLVM would load lane by lane, which warps 40% more slowly
    listed = ",".join("-+"[present] + name for name, present in sorted(features.items()))
    return Target(triple, cpu, listed, lanes, registers)
