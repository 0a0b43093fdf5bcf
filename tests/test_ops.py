"""The convolution primitives, and networks slid along wider pictures."""

import gc
import tracemalloc

import numpy as np
import pytest
import reference
import strategies
from examples import digits, lenet
from hypothesis import given
from hypothesis import strategies as st
from reference import distance

from gpunet import Model, Network, networks, ops
from gpunet.errors import DataError, LimitError, NetworkError
from gpunet.layers import Conv, Dense, MaxPool


@given(st.data(), strategies.shapes(axes=(2,)), strategies.seeds)
def test_conv2d_matches_plain_loops(data, shape, seed):
    drawn = data.draw(strategies.layers(shape, (Conv,)))
    layer = Conv(drawn.maps, drawn.size, drawn.stride, drawn.padding, drawn.table, name="C")
    network, random = Network(shape, [layer]), np.random.default_rng(seed)
    x, weight = random.normal(size=(3, *shape)), random.normal(size=network.slots["C.weight"].shape)
    wanted = reference.activations(network, {"C.weight": weight, "C.bias": [0] * layer.maps}, x)
    for spelling in (x, np.asfortranarray(x)):
        got = ops.conv2d(spelling, weight, layer.table, layer.stride, layer.padding)
        assert distance(got, wanted["C"]) < 1e-12


def test_a_convolution_frees_its_buffers_without_the_garbage_collector():
    x, weight = np.ones((8, 3, 64, 64), np.float32), np.ones((4, 3, 3, 3), np.float32)
    ops.conv2d(x, weight)
    gc.disable()
    tracemalloc.start()
    try:
        ops.conv2d(x, weight)
        assert tracemalloc.get_traced_memory()[0] < x.nbytes
    finally:
        tracemalloc.stop()
        gc.enable()


def test_im2col_puts_each_window_in_a_column():
    columns = ops.im2col(np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3), 2)
    assert columns.dtype == np.float32
    assert columns[0].T.tolist() == [[0, 1, 3, 4], [1, 2, 4, 5], [3, 4, 6, 7], [4, 5, 7, 8]]


@given(st.data(), strategies.shapes(axes=(2,)), strategies.seeds)
def test_col2im_is_the_transpose_of_im2col(data, shape, seed):
    layer, random = data.draw(strategies.layers(shape, (Conv,))), np.random.default_rng(seed)
    window, x = (layer.size, layer.stride, layer.padding), random.normal(size=(2, *shape))
    columns = ops.im2col(x, *window)
    other = random.normal(size=columns.shape)
    sums = ops.col2im(other, x.shape, *window)
    assert (sums * x).sum() == pytest.approx((columns * other).sum())


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: ops.im2col(x[0], 2), DataError),
        (lambda x: ops.im2col(x, 5), NetworkError),
        (lambda x: ops.im2col(x, 2, padding=10**6), LimitError),
        (lambda x: ops.col2im(x, x.shape, 2), DataError),
        (lambda x: ops.conv2d(x, np.ones((1, 3, 2, 2))), DataError),
        (lambda x: ops.conv2d(x, np.ones((2, 2, 2)), table=[[0]]), DataError),
    ],
)
def test_ops_refuse_shapes_that_do_not_fit(call, error):
    with pytest.raises(error):
        call(np.ones((1, 2, 4, 4)))


@pytest.mark.parametrize("width", [28, 31, 32, 70])
def test_lenet5_gives_each_windows_outputs_every_4_pixels(width):
    strips = digits().test.inputs[:9].reshape(3, 3, 28, 28).transpose(0, 2, 1, 3)
    strips, model = strips.reshape(3, 28, 84)[..., :width], lenet()
    scanned = model.scan(strips)
    assert scanned.shape == (3, (width - 28) // 4 + 1, 10)

    alone = Model(networks.lenet5(), scaling="none")
    alone.set_parameters(model.parameters)
    padded = np.pad(strips, [(0, 0), (2, 2), (2, 2)]) / 255 * 1.275 - 0.1
    for k in range(scanned.shape[1]):
        assert distance(scanned[:, k], alone.outputs(padded[..., 4 * k : 4 * k + 32])) < 1e-5
    assert distance(alone.scan(padded), scanned) < 1e-5
    assert distance(model.scan(strips[0]), scanned[:1]) < 1e-5
    assert distance(model.scan(strips[..., None]), scanned) < 1e-5


def test_a_scan_follows_strides_ragged_pools_and_colour():
    layers = [Conv(2, (2, 3), (1, 2), activation="relu"), MaxPool((1, 3)), Conv(2, 3, 1, 1)]
    model = Model(Network((3, 4, 16), [*layers, Dense(2)]), scaling="none")
    pictures = np.random.default_rng(0).normal(size=(2, 3, 4, 41))
    windows = [model.outputs(pictures[..., left : left + 16]) for left in range(0, 26, 6)]
    assert distance(model.scan(pictures), np.stack(windows, 1)) < 1e-5


@pytest.mark.parametrize("shape", [(1, 28, 27), (1, 30, 60), (60,), (1, 3, 28, 60)])
def test_a_scan_refuses_pictures_that_hold_no_window(shape):
    with pytest.raises(DataError, match="The pictures"):
        lenet().scan(np.zeros(shape, np.uint8))


def test_a_dense_network_cannot_scan():
    with pytest.raises(NetworkError, match="convolutions"):
        Model(networks.mlp()).scan(np.zeros((1, 28, 60)))
