"""The convolution primitives, on (N, C, H, W) arrays of NumPy or CuPy.

`size`, `stride` and `padding` are one number or (down, across).
"""

from collections.abc import Callable, Sequence

import numpy as np

from gpunet.backend.base import Array, Plan, on_gpu, samples_first, samples_last
from gpunet.backend.geometry import Geometry, Shape
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.network import Network
from gpunet.core.samples import numeric
from gpunet.errors import DataError
from gpunet.layers import Conv

Setting = int | tuple[int, ...]


def im2col(x: Array, size: Setting, stride: Setting = 1, padding: Setting = 0) -> Array:
    """Every window as a column: (N, C * window height * window width, positions)."""
    x = numeric(x)
    geometry = _geometry(x.shape, Conv(1, size, stride, padding))
    columns = _run(lambda plan, x: plan.im2col(x, geometry), samples_last(x))
    return columns.transpose(2, 0, 1).copy()


def col2im(
    columns: Array, shape: Shape, size: Setting, stride: Setting = 1, padding: Setting = 0
) -> Array:
    """The transpose of `im2col` for an input of `shape`: each pixel gets the sum of its copies."""
    columns = numeric(columns)
    geometry = _geometry(tuple(shape), Conv(1, size, stride, padding))
    (down, across), (_, rows, width) = geometry.size, geometry.output
    _expect("The columns", columns, (shape[0], shape[1] * down * across, rows * width))
    x = _run(lambda plan, columns: plan.col2im(columns, geometry), columns.transpose(1, 2, 0))
    return samples_first(x, geometry.input).copy()


def conv2d(
    x: Array,
    weight: Array,
    table: Sequence[Sequence[int]] | None = None,
    stride: Setting = 1,
    padding: Setting = 0,
) -> Array:
    """(N, maps, rows, columns). `weight` is (maps, C, height, width) or, with a table of the
    input maps that each output map reads, (kernels, height, width)."""
    x, weight = numeric(x), numeric(weight)
    layer = Conv(len(weight if table is None else table), weight.shape[-2:], stride, padding, table)
    geometry = _geometry(x.shape, layer)
    _expect("The weight", weight, layer.parameter_shapes(x.shape[1:])["weight"])
    kernels = weight.reshape(-1, *geometry.size)
    y = _run(
        lambda plan, x, kernels: plan.convolve(x, kernels, geometry)[0], samples_last(x), kernels
    )
    return samples_first(y, geometry.output).copy()


def _geometry(shape: Shape, layer: Conv) -> Geometry:
    if len(shape) != 4 or min(shape) < 1:
        raise DataError(f"The input has the shape {shape}, but must be (N, C, H, W).")
    Network(shape[1:], [layer]).check_size()
    return layer.geometry(shape[1:])


def _expect(what: str, array: Array, shape: Shape) -> None:
    if array.shape != shape:
        raise DataError(f"{what} must have the shape {shape}, not {array.shape}.")


def _run(record: Callable[..., Array], *arrays: Array) -> Array:
    """Plan an operation on the first array's device, and run it once."""
    if on_gpu(arrays[0]):
        from gpunet.backend.cupy.gpu import GpuBackend

        plan: Plan = GpuBackend(arrays[0].device.id).plan()
    else:
        plan = CpuBackend(dtype=np.result_type(np.float32, *(a.dtype for a in arrays))).plan()
    backend = plan.backend
    with backend.active():
        result = record(plan, *(backend.put(array.astype(backend.dtype)) for array in arrays))
        plan.run()
        return result
