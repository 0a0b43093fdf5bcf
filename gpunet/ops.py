"""The convolution primitives, on (N, C, H, W) arrays of NumPy or CuPy.

`size`, `stride` and `padding` are one number or (down, across).
"""

from collections.abc import Callable, Sequence

import numpy as np

from gpunet.backend.base import Array, Backend, on_gpu
from gpunet.backend.geometry import Geometry, Shape
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.backend.tensor import Tensor, convolve
from gpunet.core.network import Network
from gpunet.core.samples import numeric
from gpunet.errors import DataError
from gpunet.layers import Conv

Setting = int | tuple[int, ...]


def im2col(x: Array, size: Setting, stride: Setting = 1, padding: Setting = 0) -> Array:
    """Every window as a column: (N, C * window height * window width, positions)."""
    x = numeric(x)
    geometry = _geometry(x.shape, Conv(1, size, stride, padding))

    def record(x: Tensor) -> Tensor:
        columns = Tensor(
            "im2col", (_padded(x, geometry),), _windows(geometry, len(x)), detail=geometry
        )
        return columns.reshape(geometry.window, -1, len(x))

    return _run(record, x)


def col2im(
    columns: Array, shape: Shape, size: Setting, stride: Setting = 1, padding: Setting = 0
) -> Array:
    """The transpose of `im2col` for an input of `shape`: each pixel gets the sum of its copies."""
    columns = numeric(columns)
    geometry = _geometry(tuple(shape), Conv(1, size, stride, padding))
    (down, across), (_, rows, width) = geometry.size, geometry.output
    _expect("The columns", columns, (shape[0], shape[1] * down * across, rows * width))

    def record(columns: Tensor) -> Tensor:
        windows = columns.transpose(1, 2, 0).reshape(*_windows(geometry, shape[0]))
        x = Tensor("col2im", (windows,), (shape[1], *geometry.padded, shape[0]), detail=geometry)
        return x[geometry.inside]

    return _run(record, columns)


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
    return _run(lambda x, kernels: convolve(_padded(x, geometry), kernels, geometry), x, kernels)


def _padded(x: Tensor, geometry: Geometry) -> Tensor:
    return x.transpose(1, 2, 3, 0).pad(*geometry.margins)


def _windows(geometry: Geometry, samples: int) -> Shape:
    return geometry.input[0], *geometry.size, *geometry.output[1:], samples


def _geometry(shape: Shape, layer: Conv) -> Geometry:
    if len(shape) != 4 or min(shape) < 1:
        raise DataError(f"The input has the shape {shape}, but must be (N, C, H, W).")
    Network(shape[1:], [layer]).check_size()
    return layer.geometry(shape[1:])


def _expect(what: str, array: Array, shape: Shape) -> None:
    if array.shape != shape:
        raise DataError(f"{what} must have the shape {shape}, not {array.shape}.")


def _run(record: Callable[..., Tensor], *arrays: Array) -> Array:
    """Run an operation on the first array's device, and move its result's samples to the front."""
    if on_gpu(arrays[0]):
        from gpunet.backend.cupy.gpu import GpuBackend

        backend: Backend = GpuBackend(arrays[0].device.id)
    else:
        backend = CpuBackend(dtype=np.result_type(np.float32, *(a.dtype for a in arrays)))

    def samples_first(*operands: Tensor) -> list[Tensor]:
        result = record(*operands)
        return [result.transpose(len(result.shape) - 1, *range(len(result.shape) - 1))]

    with backend.active():
        return backend.evaluate(samples_first, *arrays)[0]
