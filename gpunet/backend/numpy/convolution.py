"""The convolution and its two gradients, in NumPy: the reference for every other form.

Each is a matrix product, once every window has been copied out as a column. In the formulas m is an
output map, c an input map, (r, q) a position, (i, j) a place in the window there, and s a sample.
A local layer has a matrix of weights for each position, and so a stack of such products.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpunet.backend.base import Array
from gpunet.backend.geometry import Geometry, Shape


def convolve(x: Array, weight: Array, geometry: Geometry) -> Array:
    """y[m, r, q] = sum over c, i, j of w[m, c, i, j] * x[c, r * stride + i, q * stride + j]"""
    w = _matrices(weight, geometry)
    columns = _stack(im2col(x, geometry), len(w))
    return _unstack(w @ columns, geometry.output)


def kernel_gradient(x: Array, dy: Array, geometry: Geometry, shape: Shape) -> Array:
    matrices = math.prod(shape[:-3])
    full = _stack(dy, matrices) @ _stack(im2col(x, geometry), matrices).mT
    pairs = full.reshape(*shape[:-3], geometry.maps, geometry.input[0], *geometry.size)
    return pairs[..., *geometry.links.T, :, :]


def input_gradient(weight: Array, dy: Array, geometry: Geometry) -> Array:
    w, shape = _matrices(weight, geometry), (geometry.input[0], *geometry.size, *dy.shape[1:3])
    return col2im(_unstack(w.mT @ _stack(dy, len(w)), shape), geometry)


def im2col(x: Array, geometry: Geometry) -> Array:
    """Every window of the padded x, as a view (c, i, j, r, q, s)."""
    down, across = geometry.stride
    windows = sliding_window_view(x, geometry.size, axis=(1, 2))[:, ::down, ::across]
    return windows.transpose(0, 4, 5, 1, 2, 3)


def col2im(windows: Array, geometry: Geometry) -> Array:
    """The transpose of `im2col`: each unit gets the sum of its copies."""
    (down, across), (maps, *_, rows, columns, samples) = geometry.stride, windows.shape
    x = np.zeros((maps, *geometry.padded, samples), windows.dtype)
    for i, j in np.ndindex(geometry.size):
        x[:, i : i + rows * down : down, j : j + columns * across : across] += windows[:, i, j]
    return x


def _matrices(weight: Array, geometry: Geometry) -> Array:
    """(matrices, m, c * i * j), with zeros for the pairs of maps that a table leaves out."""
    if geometry.table:
        shape = (*weight.shape[:-3], geometry.maps, geometry.input[0], *geometry.size)
        kernels, weight = weight, np.zeros(shape, weight.dtype)
        weight[..., *geometry.links.T, :, :] = kernels
    return weight.reshape(-1, geometry.maps, geometry.window)


def _stack(a: Array, matrices: int) -> Array:
    """(..., r, q, s) as one matrix with a column for each (r, q, s), or one for each (r, q)."""
    return a.reshape(math.prod(a.shape[:-3]), matrices, -1).swapaxes(0, 1)


def _unstack(stack: Array, shape: Shape) -> Array:
    return stack.swapaxes(0, 1).reshape(*shape, -1)
