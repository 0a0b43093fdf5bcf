"""A graph that holds every element-wise operation."""

import numpy as np

from gpunet.backend import tensor


def every_operation(a, b):
    names = sorted(
        tensor.ELEMENTWISE - {"astype", "where", "bitwise_and", "bitwise_xor", "right_shift"}
    )
    results = [tensor.elementwise(name, *(a, b)[: getattr(np, name).nin]) for name in names]
    whole = a.astype("int32") * 3 + 1
    return [*results, tensor.where(a > b, a, b), (whole ^ (whole >> 1 & 5)).astype("float")]
