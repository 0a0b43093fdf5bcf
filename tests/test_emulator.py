"""The emulator catches seeded faults, and the stand-in is no more lenient than CuPy."""

import importlib
import inspect
import re
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from emulator import KernelFault, arrays, cublas, nvrtc, streams
from emulator import cupy as stand_in

from gpunet.backend.cupy import devices, kernels
from gpunet.backend.cupy.kernels import Kernel

SOURCE = """
extern "C" __global__ void reverse(const float* x, float* y, int barrier) {
    __shared__ float tile[64];
    tile[threadIdx.x] = x[threadIdx.x];
    if (barrier) __syncthreads();
    y[threadIdx.x] = tile[63 - threadIdx.x];
}
extern "C" __global__ void last_writer(int* who) {
    who[0] = threadIdx.x;
    who[1] = blockIdx.x;
}
extern "C" __global__ void warp_sum(const float* x, float* y, int lanes) {
    float sum = x[threadIdx.x];
    if (threadIdx.x % 32 < lanes)
        for (int bit = 16; bit; bit /= 2) sum += __shfl_xor_sync(~0u, sum, bit);
    y[threadIdx.x] = sum;
}
extern "C" __global__ void partial_barrier(int threads) {
    if (threadIdx.x < threads) __syncthreads();
}
extern "C" __global__ void move(float* x, int from, int to) { x[to] = x[from]; }
extern "C" __global__ void move_four(float* x, int from) { *(float4*)x = *(float4*)(x + from); }
extern "C" __global__ void __launch_bounds__(32) through_shared(float* x, int write, int read) {
    extern __shared__ float memory[];
    if (blockIdx.x == 0) memory[write] = 1;
    x[blockIdx.x] = memory[read];
}
extern "C" __global__ void fill(float* x, float value) { x[threadIdx.x] = value; }
"""


def run(name, grid, block, *arguments, shared=0):
    Kernel(SOURCE, name, shared)(grid, block, *arguments)


def test_barriers_and_shuffles_give_cudas_results(gpu):
    x, y = gpu.arange(64, dtype=np.float32), gpu.empty(64, np.float32)
    run("reverse", 1, 64, x, y, 1)
    assert y.tolist() == list(range(63, -1, -1))
    run("warp_sum", 1, 64, x, y, 32)
    assert y.tolist() == [496] * 32 + [1520] * 32


def test_a_missing_barrier_reads_poison(emulated):
    x, y = stand_in.ones(64, np.float32), stand_in.zeros(64, np.float32)
    run("reverse", 1, 64, x, y, 0)
    assert np.isnan(y.get()).sum() == 32


def test_threads_and_blocks_run_in_varying_order(emulated):
    who, last = stand_in.zeros(2, np.int32), []
    for _ in range(30):
        run("last_writer", 4, 64, who)
        last.append(who.tolist())
    threads, blocks = np.transpose(last)
    assert set(blocks) == {0, 1, 2, 3}
    assert set(threads // 32) == {0, 1} and len(set(threads % 32)) > 10


def test_shared_memory_is_poisoned_for_each_block(emulated):
    x = stand_in.zeros(8, np.float32)
    run("through_shared", 8, 1, x, 0, 0, shared=16)
    np.testing.assert_array_equal(x.get(), [1] + [np.nan] * 7)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("move", (0, 8), "access outside"),
        ("move", (8, 0), "access outside"),
        ("move", (0, 7), "write outside"),
        ("move", (0, -1), "write outside"),
        ("move_four", (1,), "misaligned"),
        ("through_shared", (4, 0), "access outside"),
        ("through_shared", (0, 4), "access outside"),
        ("through_shared", (3, 0), "outside a shared array"),
        ("through_shared", (-1, 0), "outside a shared array"),
    ],
)
def test_a_bad_address_is_a_fault(emulated, name, arguments, message):
    with pytest.raises(KernelFault, match=message):
        run(name, 1, 1, stand_in.zeros(7, np.float32), *arguments, shared=12)


@pytest.mark.parametrize(
    ("read", "write", "conflict"),
    [
        (0, 1, None),
        (1, 0, "two blocks write the same element"),
        (2, 1, "one block writes what another reads"),
    ],
)
def test_blocks_may_share_only_what_none_of_them_writes(emulated, read, write, conflict):
    source = """extern "C" __global__ void share(const float* x, float* y, int read, int write) {
        y[blockIdx.x * write] = x[blockIdx.x * read / 2];
    }"""
    emulated.watch, x = True, stand_in.ones(4, np.float32)
    for _ in range(4):  # in either order of the blocks
        with pytest.raises(KernelFault, match=conflict) if conflict else nullcontext():
            Kernel(source, "share")(2, 1, x, x[1:], read, write)


def test_divergent_barriers_and_shuffles_are_faults(emulated):
    x = stand_in.zeros(64, np.float32)
    with pytest.raises(KernelFault, match="divergent barrier"):
        run("partial_barrier", 1, 64, 32)
    with pytest.raises(KernelFault, match="divergent shuffle"):
        run("warp_sum", 1, 64, x, x, 16)
    with pytest.raises(KernelFault, match="divergent shuffle"):
        run("warp_sum", 1, 48, x, x, 32)


def test_large_shared_memory_needs_an_opt_in_and_a_device_that_has_it(emulated):
    x, raw = stand_in.zeros(1, np.float32), stand_in.RawKernel(SOURCE, "through_shared")
    with pytest.raises(KernelFault, match="opt-in"):
        raw((1,), (1,), (x, np.int32(0), np.int32(0)), shared_mem=60_000)
    run("through_shared", 1, 1, x, 14_999, 14_999, shared=60_000)
    assert x.tolist() == [1]
    emulated.shared_memory = 48 * 1024
    with pytest.raises(KernelFault, match="no 60000 bytes"):
        run("through_shared", 1, 1, x, 0, 0, shared=60_000)


def test_a_python_float_is_garbage_to_a_raw_kernel_but_not_through_the_wrapper(gpu):
    x = gpu.ones(1, np.float32)
    gpu.RawKernel(SOURCE, "fill")((1,), (1,), (x, 1.5))
    assert x.tolist() == [0]  # The low half of the double.
    Kernel(SOURCE, "fill").bind(x)(1, 1, 1.5)
    assert x.tolist() == [1.5]


def test_the_wrapper_refuses_what_the_signature_does_not_take(gpu):
    x = gpu.zeros(8, np.float32)
    for arguments, message in [
        ((x, 0), "lacks to"),
        ((x, 0, 0, 0), "too many"),
        ((x.get(), 0, 0), "device array of float32"),
        ((x.astype(np.float64), 0, 0), "device array of float32"),
        ((x[::2], 0, 0), "contiguous"),
        ((x, 0.5, 0), "integer"),
        ((x, 2**31, 0), "out of bounds"),
    ]:
        with pytest.raises((TypeError, OverflowError), match=message):
            run("move", 1, 1, *arguments)


def test_an_empty_grid_runs_nothing(gpu):
    x = gpu.zeros(1, np.float32)
    run("fill", 0, 1, x, 1)
    assert x.tolist() == [0]


def test_each_header_is_pasted_once(tmp_path, monkeypatch):
    (tmp_path / "a.cuh").write_text("#pragma once\nint a;\n")
    (tmp_path / "b.cu").write_text('#include "a.cuh"\n#include "a.cuh"\nint b;\n')
    monkeypatch.setattr(kernels, "import_module", lambda _: SimpleNamespace(__path__=[tmp_path]))
    pasted = kernels.paste_includes('#include "b.cu"')
    assert re.sub("#line.*", "", pasted).split() == ["int", "a;", "int", "b;"]


def test_launches_transfers_and_synchronisations_are_counted(emulated):
    x = stand_in.asarray(np.ones((2, 2), np.float32))
    run("fill", 1, 1, x.reshape(4)[1:], 2)
    stand_in.add(x, x.T, out=x)
    assert (emulated.launches, emulated.transfers, emulated.synchronisations) == (2, 1, 0)
    assert float(x.sum()) == 10
    assert (emulated.launches, emulated.transfers, emulated.synchronisations) == (3, 2, 1)
    assert emulated.kernels == {"fill": 1}


def captured(gpu, work):
    with gpu.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            work()
        finally:
            graph = stream.end_capture()
    return graph


def test_a_capture_runs_nothing_and_its_graph_runs_each_time(gpu):
    x = gpu.zeros(1, np.float32)
    graph = captured(gpu, lambda: run("fill", 1, 1, x, 7))
    for _ in range(2):
        assert x.tolist() == [0]
        graph.launch()
        assert x.tolist() == [7]
        x.fill(0)


def test_a_capture_refuses_transfers_waits_and_cupys_products(gpu):
    x = gpu.ones((2, 2), np.float32)
    for work in [
        x.get,
        lambda: gpu.asarray(np.ones(2)),
        lambda: gpu.cuda.get_current_stream().synchronize(),
        lambda: gpu.matmul(x, x, out=x),
    ]:
        with pytest.raises(RuntimeError, match=r"(?i)captur"):
            captured(gpu, work)
    with pytest.raises(RuntimeError, match="default"):
        gpu.cuda.get_current_stream().begin_capture()


def test_a_graph_keeps_no_array_alive(emulated):
    arrays = [stand_in.zeros(1, np.float32)]
    graph = captured(stand_in, lambda: run("fill", 1, 1, arrays[0], 7))
    arrays.clear()
    with pytest.raises(KernelFault, match="freed"):
        graph.launch()


def test_device_arrays_do_not_mix_with_host_arrays(gpu):
    device, host = gpu.ones(3, np.float32), np.ones(3, np.float32)
    for mix in [
        lambda: device + host,
        lambda: host * device,
        lambda: gpu.add(device, [1, 2, 3]),
        lambda: gpu.exp(device, out=host),
        lambda: gpu.exp(device, where=True),
        lambda: gpu.take(device, gpu.arange(2), mode="clip"),
        lambda: np.asarray(device),
    ]:
        with pytest.raises(TypeError):
            mix()
    assert (np.float32(2) * device - 1).dtype == np.float32
    assert isinstance(device.sum(), gpu.ndarray) and isinstance(device[0], gpu.ndarray)


@pytest.mark.parametrize(
    ("stride", "turns", "sectors"), [(0, 1, 1), (1, 1, 4), (2, 2, 8), (32, 32, 32), (33, 1, 32)]
)
def test_the_interpreter_counts_bank_conflicts_and_sectors(emulated, stride, turns, sectors):
    strided = """
    extern "C" __global__ void strided(const float* x, int stride) {
        extern __shared__ float memory[];
        memory[threadIdx.x * stride] = x[threadIdx.x * stride];
    }"""
    emulated.interpret = True
    Kernel(strided, "strided", 8192)(1, 32, stand_in.zeros(2048, np.float32), stride)
    (((phase,),),) = emulated.traces
    assert (phase.wavefronts, phase.conflicts, phase.global_bytes) == (
        turns,
        turns - 1,
        32 * sectors,
    )


def test_the_interpreter_faults_on_stale_misaligned_and_stray_loads(emulated):
    stale = 'extern "C" __global__ void stale(float* x) { x[1] = __ldg(x); }'
    emulated.interpret, x = True, stand_in.zeros(8, np.float32)
    with pytest.raises(AssertionError, match="read-only cache"):
        Kernel(stale, "stale")(1, 32, x)
    with pytest.raises(AssertionError, match="misaligned"):
        run("move_four", 1, 32, x, 1)
    with pytest.raises(AssertionError, match="outside"):
        run("move", 1, 32, x, 8, 0)


def test_a_test_without_the_fixture_sees_no_gpu():
    assert devices.driver_version() == 0


def parameters_of(function):
    """A function's positional parameters. Cython keeps some in the docstring's first line."""
    try:
        parameters = inspect.signature(function).parameters.values()
        return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except ValueError:
        return re.findall(r"(?:\(|, )(?:\w+ )?(\w+)(?=[=,):])", function.__doc__.splitlines()[0])


def assert_within(ours, real):
    """Each public name of ours is CuPy's too, and so are the parameters we spell out."""
    names = getattr(ours, "__all__", None) or [name for name in vars(ours) if name[0] != "_"]
    for name in names:
        mine, theirs = getattr(ours, name), getattr(real, name)
        if isinstance(mine, ModuleType | SimpleNamespace | type):
            assert_within(mine, theirs)
        elif inspect.isfunction(mine):
            expected = [name for name in parameters_of(mine) if name != "self"]
            actual = [name for name in parameters_of(theirs) if name != "self"] if expected else []
            assert actual[: len(expected)] == expected, name


def test_the_stand_in_has_only_cupys_names_and_signatures():
    real = importlib.import_module("cupy")
    assert real is not stand_in
    assert_within(stand_in, real)
    assert_within(cublas, importlib.import_module("nvmath.bindings.cublas"))
    assert_within(streams.Graph, real.cuda.Graph)
    assert_within(arrays.MemoryPointer, real.cuda.MemoryPointer)
    assert all(getattr(real, name) is getattr(np, name) for name in stand_in.DTYPES)
    for name in set(stand_in.UFUNCS) - {"matmul"}:
        assert getattr(real, name).nin == getattr(np, name).nin
    for name, parameters in stand_in.FUNCTIONS.items():
        assert " ".join(parameters_of(getattr(real, name))).startswith(parameters), name
    for name, parameters in arrays.METHODS.items():
        actual = " ".join(parameters_of(getattr(real.ndarray, name)))
        assert actual.startswith(f"self {parameters}"), name


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
def test_nvrtc_reports_registers_shared_memory_and_spills(architecture):
    hungry = """
    extern "C" __global__ void __launch_bounds__(1024) hungry(volatile float* x) {
        float kept[100];
        #pragma unroll
        for (int i = 0; i < 100; i++) kept[i] = x[i];
        #pragma unroll
        for (int i = 0; i < 100; i++) x[i] = kept[99 - i];
    }"""
    usage = nvrtc.compile_for(SOURCE + hungry, architecture).kernels
    assert (usage["reverse"].static_shared, usage["reverse"].spills) == (256, 0)
    assert usage["hungry"].spills > 0 and 0 < usage["hungry"].registers <= 64
    with pytest.raises(AssertionError, match="INFINITY"):
        nvrtc.compile_for("__device__ float x = INFINITY;", architecture)
