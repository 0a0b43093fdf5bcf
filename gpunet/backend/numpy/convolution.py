"""The convolution and its two gradients, in NumPy: the reference for every other form.

In the formulas m is an output map, c an input map, (r, q) a position, (i, j) a place in the window
there, and s a sample. A local layer's weights have a position too.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpunet.backend.base import Array
from gpunet.backend.geometry import Geometry


def convolve(x: Array, weight: Array, geometry: Geometry) -> Array:
    """y[m, r, q] = sum over c, i, j of w[m, c, i, j] * x[c, r * stride + i, q * stride + j]"""
    w, axes = _all_pairs(weight, geometry), _weight_axes(weight.ndim)
    return np.einsum(f"{axes},cijrqs->mrqs", w, im2col(x, geometry), optimize=True)


def kernel_gradient(x: Array, dy: Array, geometry: Geometry, dimensions: int) -> Array:
    axes = _weight_axes(dimensions)
    full = np.einsum(f"mrqs,cijrqs->{axes}", dy, im2col(x, geometry), optimize=True)
    return full[..., *geometry.links.T, :, :]


def input_gradient(weight: Array, dy: Array, geometry: Geometry) -> Array:
    w, axes = _all_pairs(weight, geometry), _weight_axes(weight.ndim)
    return col2im(np.einsum(f"{axes},mrqs->cijrqs", w, dy, optimize=True), geometry)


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


def _all_pairs(weight: Array, geometry: Geometry) -> Array:
    """(..., m, c, i, j), with zeros for the pairs of maps that a table leaves out."""
    shape = (*weight.shape[:-3], geometry.maps, geometry.input[0], *geometry.size)
    if geometry.table is None:
        return weight.reshape(shape)
    full = np.zeros(shape, weight.dtype)
    full[..., *geometry.links.T, :, :] = weight
    return full


def _weight_axes(dimensions: int) -> str:
    return "mcij" if dimensions == 3 else "rqmcij"
