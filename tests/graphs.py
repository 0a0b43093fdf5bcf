"""A graph that holds every element-wise operation."""

import numpy as np

from gpunet.backend import tensor


def every_operation(a, b):
    names = sorted(tensor.ELEMENTWISE - {"astype", "where"})
    results = [tensor.elementwise(name, *(a, b)[: getattr(np, name).nin]) for name in names]
    return [*results, tensor.where(a > b, a, b), (a.astype("int32") * 3 + 1).astype("float")]
