"""Each array kernel computes what NumPy computes."""

import math

import numpy as np
import pytest
import strategies
from emulator import build, nvrtc
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunet import networks, ops
from gpunet.backend.base import to_host
from gpunet.backend.cupy import elementwise
from gpunet.backend.cupy.gpu import REDUCTIONS, GpuBackend, windows_source
from gpunet.backend.cupy.kernels import paste_includes
from gpunet.backend.geometry import volume
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.engines.array import ArrayEngine
from gpunet.engines.self_check import Trial
from gpunet.errors import LimitError
from gpunet.layers import Conv
from gpunet.optimizers import Adam

pytestmark = pytest.mark.usefixtures("gpu")
SOURCES = windows_source(1), windows_source(4), REDUCTIONS

sample_counts = st.sampled_from([1, 3, 4, 8, 37])


@st.composite
def geometries(draw):
    shape = draw(strategies.shapes(side=9))
    return draw(strategies.layers(shape, [Conv])).geometry(shape)


def noise(seed, *shapes):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def maps(shape, samples):
    count, height, width = volume(shape)
    return height, count, width, samples


def assert_agree(record, arrays, device=None):
    """record(plan, *arrays) returns buffers that the GPU fills as NumPy does in float64."""
    results = []
    for backend in (device or GpuBackend(), CpuBackend(1, np.float64)):
        plan = backend.plan()
        buffers = record(plan, *(backend.put(array.astype(backend.dtype)) for array in arrays))
        plan.run()
        results.append([to_host(buffer) for buffer in buffers])
    for actual, expected in zip(*results, strict=True):
        scale = 1 + np.abs(np.nan_to_num(expected.astype(float), posinf=0, neginf=0)).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * scale)


@settings(max_examples=50)
@given(geometries(), sample_counts, strategies.seeds)
def test_im2col_and_col2im(geometry, samples, seed):
    windows = geometry.input[0] * math.prod(geometry.size), math.prod(geometry.output[1:]), samples
    assert_agree(
        lambda plan, x, columns: (plan.im2col(x, geometry), plan.col2im(columns, geometry)),
        noise(seed, maps(geometry.input, samples), windows),
    )


@settings(max_examples=80)
@given(geometries(), sample_counts, st.booleans(), strategies.seeds)
def test_a_convolution_and_both_its_gradients(geometry, samples, room_for_windows, seed):
    def record(plan, x, weight, dy):
        y, saved = plan.convolve(x, weight, geometry)
        plan.kernel_gradient(saved, dy, geometry, by_weight := plan.zeros(*weight.shape))
        return y, by_weight, plan.input_gradient(weight, dy, geometry)

    device, kernels = GpuBackend(), (geometry.kernels, *geometry.size)
    device.tile_units *= room_for_windows
    shapes = maps(geometry.input, samples), kernels, maps(geometry.output, samples)
    assert_agree(record, noise(seed, *shapes), device)


@given(st.lists(st.sampled_from([1, 2, 5, 33, 300]), min_size=2, max_size=2), st.data())
def test_sums_and_maxima_along_any_axis(sides, data):
    (a,) = noise(0, (*sides, 3)[: data.draw(st.integers(2, 3))])
    axis = data.draw(st.integers(0, a.ndim - 1))
    assert_agree(
        lambda plan, a: [plan.reduce(how, b, axis) for how in ("sum", "max") for b in (a, a.T)],
        [a],
    )


def test_a_maximum_hands_on_nan_and_handles_negative_numbers():
    a = np.array([[-3.0, -2, -4], [np.nan, 1, 2], [1, 2, np.nan]])
    assert_agree(lambda plan, a: (plan.reduce("max", a, 1), plan.apply("maximum", a, a.T)), [a])


def test_every_element_wise_operation_with_broadcasts_and_strides():
    def record(plan, a, b):
        operands = a[::-1, :, 1::2].transpose(2, 0, 1, 3), b[:, None]
        names = sorted(elementwise.OPERATIONS - {"copy"} | {"sign"})  # which is left to CuPy
        return [plan.apply(name, *operands[: getattr(np, name).nin]) for name in names]

    a, b = noise(0, (3, 5, 8, 7), (5,))
    a[0, 0] = b[0] = 2
    assert_agree(record, [abs(a), b])


views = st.sampled_from(
    [np.s_[:4, :4], np.s_[1:5, :4], np.s_[:4, 2:6], np.s_[::2, ::2], np.s_[4:, 4:], np.s_[4:, :4]]
)


@settings(max_examples=12)
@given(st.lists(st.tuples(views, views, views, st.integers(0, 1)), min_size=2, max_size=4))
def test_joined_operations_see_each_others_results_however_they_overlap(steps):
    def record(plan, *arrays):
        for first, second, out, side in steps:
            plan.subtract(arrays[side][first], arrays[side][second].T, out=arrays[1 - side][out])
        return arrays

    assert_agree(record, noise(0, (8, 8), (8, 8)))


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(2, 4), st.integers(-9, 30)), max_size=3), st.integers(0, 40))
def test_views_that_share_an_element_clash(axes, apart):
    shape, strides = (tuple(axis[n] for axis in axes) for n in range(2))
    places = {sum(np.multiply(index, strides)) for index in np.ndindex(shape)}
    one, other = (elementwise.View(4 * n, np.dtype("f"), shape, strides, None) for n in (0, apart))
    if apart and places & {place + apart for place in places}:
        assert one.clashes(other) and other.clashes(one)


def test_the_parts_of_pooling_windows_are_written_in_one_launch(emulated):
    plan = GpuBackend().plan()
    x, dx = plan.constant(np.arange(12).reshape(2, 2, 3)), plan.zeros(4, 5, 3)
    for row, column in np.ndindex(2, 2):
        plan.add(x, 2 * row + column, out=dx[row::2, column:4:2])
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
    plan = GpuBackend().plan()
    w, g, m, v = (plan.zeros(1000) for _ in range(4))
    Adam(decay=0.1).plan(plan, w, g, (m, v), plan.constant([1, 1, 1]))
    plan.run()
    emulated.reset()
    plan.run()
    assert (emulated.launches, emulated.transfers) == (1, 0)


def test_a_buffer_that_32_bits_cannot_count_is_refused():
    with pytest.raises(LimitError, match=r"4,294,967,296 values .* Lower the batch size"):
        GpuBackend().plan().zeros(1 << 16, 1 << 16)


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
def test_nvrtc_compiles_the_array_kernels_with_no_local_memory(architecture, emulated, monkeypatch):
    sources, load = set(map(paste_includes, SOURCES)), build.load
    monkeypatch.setattr(build, "load", lambda source: sources.add(source) or load(source))
    network = networks.lenet5_modern((1, 20, 20))
    Trial(network).difference(ArrayEngine(network, GpuBackend()))
    plan = GpuBackend().plan()
    x = plan.zeros(4)
    for name in sorted(elementwise.OPERATIONS - {"copy"}):
        plan.apply(name, *[x] * getattr(np, name).nin, out=x)
    plan.run()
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
