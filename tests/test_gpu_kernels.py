"""Each array kernel computes what NumPy computes."""

import numpy as np
import pytest
import strategies
from emulator import build, nvrtc
from graphs import every_operation
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunet import networks, ops
from gpunet.backend import tensor
from gpunet.backend.base import to_host
from gpunet.backend.cupy import elementwise
from gpunet.backend.cupy.gpu import GpuBackend, rescale_source
from gpunet.backend.cupy.kernels import paste_includes
from gpunet.backend.cupy.launches import REDUCTIONS, TAKE, Launches, windows_source
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.backend.tensor import Tensor
from gpunet.engines import passes
from gpunet.engines.array import ArrayEngine
from gpunet.engines.self_check import Trial
from gpunet.errors import LimitError
from gpunet.layers import Conv
from gpunet.optimizers import Adam

pytestmark = pytest.mark.usefixtures("gpu")
SOURCES = windows_source(1), windows_source(4), REDUCTIONS, TAKE, rescale_source(np.dtype("u1"))

sample_counts = st.sampled_from([1, 3, 4, 8, 37])


@st.composite
def geometries(draw):
    shape = draw(strategies.shapes(side=9))
    return draw(strategies.layers(shape, [Conv])).geometry(shape)


def noise(seed, *shapes):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def assert_agree(record, arrays, device=None):
    """record(*tensors) gives tensors that the GPU computes as NumPy does in float64."""
    results = []
    for backend in (device or GpuBackend(), CpuBackend(1, np.float64)):
        results.append(list(map(to_host, backend.evaluate(record, *arrays))))
    for actual, expected in zip(*results, strict=True):
        scale = 1 + np.abs(np.nan_to_num(expected.astype(float), posinf=0, neginf=0)).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * scale)


@settings(max_examples=50)
@given(geometries(), sample_counts, strategies.seeds)
def test_im2col_and_col2im(geometry, samples, seed):
    padded = geometry.input[0], *geometry.padded, samples
    windows = geometry.input[0], *geometry.size, *geometry.output[1:], samples
    assert_agree(
        lambda x, columns: (
            Tensor("im2col", (x,), windows, detail=geometry),
            Tensor("col2im", (columns,), padded, detail=geometry),
        ),
        noise(seed, padded, windows),
    )


@settings(max_examples=80)
@given(geometries(), sample_counts, st.booleans(), st.booleans(), strategies.seeds)
def test_a_convolution_and_both_its_gradients(geometry, samples, room_for_windows, local, seed):
    def record(x, weight, dy):
        x = x.pad(*geometry.margins)
        return (
            tensor.convolve(x, weight, geometry),
            tensor.kernel_gradient(x, dy, geometry, weight.shape),
            tensor.input_gradient(weight, dy, geometry),
        )

    device, kernels = GpuBackend(), (*geometry.output[1:] * local, geometry.kernels, *geometry.size)
    device.micro_batch_units *= room_for_windows
    shapes = (*geometry.input, samples), kernels, (*geometry.output, samples)
    assert_agree(record, noise(seed, *shapes), device)


@given(st.lists(st.sampled_from([1, 2, 5, 33, 300]), min_size=2, max_size=2), st.data())
def test_sums_and_maxima_along_any_axes(sides, data):
    (a,) = noise(0, (*sides, 3, 2)[: data.draw(st.integers(2, 4))])
    axes = data.draw(st.sets(st.integers(0, a.ndim - 1), min_size=1))
    assert_agree(
        lambda a: [how(b, *axes) for how in (Tensor.sum, Tensor.max) for b in (a, a.T)], [a]
    )


def test_a_maximum_hands_on_nan_and_handles_negative_numbers():
    a = np.array([[-3.0, -2, -4], [np.nan, 1, 2], [1, 2, np.nan]])
    assert_agree(lambda a: (a.max(1), tensor.maximum(a, a.T)), [a])


def test_every_element_wise_operation_with_broadcasts_and_strides():
    a, b = noise(0, (3, 5, 8, 7), (5,))
    a[0, 0] = b[0] = 2
    assert_agree(
        lambda a, b: every_operation(a[::2, :, 1::2].transpose(2, 0, 1, 3), b[:, None]), [abs(a), b]
    )


def test_a_value_is_overwritten_only_after_its_last_reader():
    def record(a):
        twice = a + a
        return tensor.exp(twice) * twice.T, twice * 3, (twice - 1).T.reshape(-1) * 2

    assert_agree(record, noise(0, (4, 4)))


def test_one_value_goes_to_each_of_its_targets():
    assert_agree(lambda a: [a + a] * 2, noise(0, (4,)))


def test_a_convolution_follows_weights_that_are_computed_and_transposed():
    geometry = Conv(2, 2).geometry((3, 4, 4))

    def record(x, weight, dy):
        weight = (2 * weight).transpose(0, 2, 1)
        return tensor.convolve(x, weight, geometry), tensor.input_gradient(weight, dy, geometry)

    assert_agree(record, noise(0, (3, 4, 4, 2), (6, 2, 2), (2, 3, 3, 2)))


views = st.sampled_from(
    [np.s_[:4, :4], np.s_[1:5, :4], np.s_[:4, 2:6], np.s_[::2, ::2], np.s_[4:, 4:], np.s_[4:, :4]]
)


@settings(max_examples=12)
@given(st.lists(st.tuples(views, views, views, st.integers(0, 1)), min_size=2, max_size=4))
def test_joined_operations_see_each_others_results_however_they_overlap(steps):
    launches, arrays = Launches(GpuBackend()), noise(0, (8, 8), (8, 8))
    on_device = list(map(launches.backend.put, arrays))
    for first, second, out, side in steps:
        a, b = on_device[side], on_device[1 - side]
        launches.apply("subtract", a[first], a[second].T, out=b[out])
        arrays[1 - side][out] = arrays[side][first] - arrays[side][second].T
    launches.run()
    np.testing.assert_array_equal(list(map(to_host, on_device)), arrays)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(2, 4), st.integers(-9, 30)), max_size=3), st.integers(0, 40))
def test_views_that_share_an_element_clash(axes, apart):
    shape, strides = (tuple(axis[n] for axis in axes) for n in range(2))
    places = {sum(np.multiply(index, strides)) for index in np.ndindex(shape)}
    one, other = (elementwise.View(4 * n, np.dtype("f"), shape, strides, None) for n in (0, apart))
    if apart and places & {place + apart for place in places}:
        assert one.clashes(other) and other.clashes(one)


def test_parts_that_interleave_are_written_in_one_launch(emulated):
    plan = Launches(GpuBackend())
    x, dx = plan.constant(np.arange(12).reshape(2, 2, 3), "float"), plan.zeros((4, 5, 3))
    for row, column in np.ndindex(2, 2):
        plan.apply("add", x, 2.0 * row + column, out=dx[row::2, column:4:2])
    emulated.reset()
    plan.run()
    assert emulated.launches == 1
    assert dx.get()[..., 0].tolist() == [
        [0, 1, 3, 4, 0],
        [2, 3, 5, 6, 0],
        [6, 7, 9, 10, 0],
        [8, 9, 11, 12, 0],
    ]


def test_adams_update_is_one_launch(emulated):
    backend = GpuBackend()
    arrays = {name: backend.zeros((1000,)) for name in ("state0", "state1", "state2", "g")}
    step = passes.update(Adam(decay=0.1), tensor.argument("g", (1000,)), 0)
    plan = backend.plan(step, arrays | {"coefficients": backend.put(np.ones(3, np.float32))})
    plan()
    emulated.reset()
    plan()
    assert (emulated.launches, emulated.transfers) == (1, 0)


def test_a_buffer_that_32_bits_cannot_count_is_refused():
    with pytest.raises(LimitError, match=r"4,294,967,296 values .* Lower the batch size"):
        Launches(GpuBackend()).zeros((1 << 16, 1 << 16))


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
def test_nvrtc_compiles_the_array_kernels_with_no_local_memory(architecture, emulated, monkeypatch):
    sources, load = set(map(paste_includes, SOURCES)), build.load
    monkeypatch.setattr(build, "load", lambda text, *how: sources.add(text) or load(text, *how))
    network = networks.lenet5_modern((1, 20, 20))
    Trial(network).difference(ArrayEngine(network, GpuBackend()))
    GpuBackend().evaluate(every_operation, np.ones(4), np.ones(4))
    assert len(sources) > 10
    for source in sources:
        compiled = nvrtc.compile_for(source, architecture)
        assert not compiled.warnings and "atom." not in compiled.ptx
        assert all(usage.spills == usage.stack == 0 for usage in compiled.kernels.values())


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_ops_take_and_give_cupy_arrays(gpu, dtype):
    x, full, sparse, columns = noise(0, (4, 3, 7, 12), (2, 3, 3, 2), (3, 3, 2), (4, 18, 28))
    x, table = (50 * abs(x)).astype(dtype), [[0, 2], [1]]

    def results(xp):
        strided = xp.asarray(x)[..., ::2]
        yield ops.im2col(strided, (3, 2), (2, 1), 1)
        yield ops.col2im(xp.asarray(columns), strided.shape, (3, 2), (2, 1), 1)
        yield ops.conv2d(strided, xp.asarray(full), stride=2)
        yield ops.conv2d(strided, sparse, table, padding=1)

    for actual, expected in zip(results(gpu), results(np), strict=True):
        assert isinstance(actual, gpu.ndarray) and actual.flags.c_contiguous
        np.testing.assert_allclose(actual.get(), expected, atol=1e-5 * abs(expected).max())
