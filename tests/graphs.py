"""Runs a few tensor operations by themselves."""

import numpy as np

from gpunet.backend import tensor


def assignments(record, arrays):
    """record(*tensors) as assignments to "result0", "result1", ... from "0", "1", ..."""
    values = record(*(tensor.argument(str(n), array.shape) for n, array in enumerate(arrays)))
    return [(tensor.argument(f"result{n}", value.shape), value) for n, value in enumerate(values)]


def evaluate(backend, record, *arrays):
    """What record(*tensors) gives for these arrays, on NumPy or CuPy."""
    wanted = assignments(record, arrays)
    results = {target.detail[0]: backend.zeros(target.shape) for target, _ in wanted}
    given = {str(n): backend.put(array.astype(backend.dtype)) for n, array in enumerate(arrays)}
    backend.plan(wanted, given | results)()
    return list(results.values())


def every_operation(a, b):
    names = sorted(tensor.ELEMENTWISE - {"astype", "where"})
    results = [tensor.elementwise(name, *(a, b)[: getattr(np, name).nin]) for name in names]
    return [*results, tensor.where(a > b, a, b), (a.astype("int32") * 3 + 1).astype("float")]
