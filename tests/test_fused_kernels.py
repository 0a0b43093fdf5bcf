"""What the fused kernels take of a GPU, and the rule for when they are used."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
from emulator import nvrtc
from test_fused import CASES, LARGE_TABLE, LENET5, Case, check_steps, engines

from gpunet import networks
from gpunet.backend.cupy import kernels
from gpunet.backend.cupy.gpu import GpuBackend
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.base import Job
from gpunet.engines.fused import FusedEngine, fit, fusing_pays, source
from gpunet.engines.fused.layout import Layout
from gpunet.errors import LimitError, SettingError
from gpunet.layers import BUILT_IN, BatchNorm, Conv, Dense
from gpunet.layers.activations import ACTIVATIONS
from gpunet.losses import CrossEntropy, Map
from gpunet.optimizers import Adam, LevenbergMarquardt, Sgd
from gpunet.training.loop import _chunk_size

SHARED_BYTES = {"sm_75": 64 * 1024, "sm_90": 227 * 1024}
MNIST = {"stored_shape": (1, 28, 28), "dtype": np.uint8}
COMPILED = {
    **CASES,
    "a large table": LARGE_TABLE,
    "the paper's recipe": Case(networks.lenet5(), Map(), LevenbergMarquardt(), **MNIST),
    **{
        name: Case(networks.named(name), CrossEntropy(), Adam(), **MNIST)
        for name in ("lenet5-modern", "local", "mlp-300-100")
    },
}


def sources(case, shared_bytes):
    layout = Layout(case.network, shared_bytes)
    inputs = source.input_transform(layout, case.transform, case.dtype, case.job(1).warp_terms)
    loss = source.loss(layout, case.loss, case.classes)
    optimizer = source.optimizer(case.optimizer)
    for name, *definitions in [
        ("infer", source.input_transform(layout, case.transform, case.dtype)),
        ("differentiate", inputs, loss),
        ("update", optimizer),
        ("descend", inputs, loss, optimizer),
    ]:
        yield name, source.kernel_source(layout, name, *definitions)


@pytest.mark.parametrize("architecture", nvrtc.ARCHITECTURES)
@pytest.mark.parametrize("case", COMPILED.values(), ids=COMPILED)
def test_kernels_compile_with_no_warnings_or_atomics_and_no_spills_on_hopper(case, architecture):
    for name, text in sources(case, SHARED_BYTES[architecture]):
        compiled = nvrtc.compile_for(text, architecture)
        assert not compiled.warnings
        assert not re.search(r"\s(atom|red)\.", compiled.ptx)
        if architecture == "sm_90":
            assert (compiled.kernels[name].spills, compiled.kernels[name].stack) == (0, 0), name


@pytest.mark.parametrize(
    ("barrier", "batch_size"),
    [
        ("__syncthreads();  // The deltas overwrite the inputs.", 2),
        ("__syncthreads();\n            for_each<L::ELEMENTS", 2),
        ("__syncthreads();\n        last_to_first", 1),
    ],
    ids=["convolution", "update", "loss"],
)
def test_the_comparison_notices_a_missing_barrier(emulated, monkeypatch, barrier, batch_size):
    def faulty(text):
        without = barrier.removeprefix("__syncthreads();")
        return kernels.paste_includes(text).replace(barrier, without)

    monkeypatch.setattr(source, "paste_includes", faulty)
    with pytest.raises(AssertionError):
        check_steps(LENET5, engines(LENET5.network), np.random.default_rng(0), 4, batch_size)


def test_a_network_too_large_for_shared_memory_is_refused_with_both_sizes(emulated):
    network = Network((3, 64, 64), [Conv(32, 3, padding=1), Dense(10)])
    verdict = fit(network, GpuBackend())
    assert not verdict.fits and verdict.needed > 4 * 35 * 64 * 64
    with pytest.raises(LimitError, match=f"needs {verdict.needed:,} bytes.* has 232,448"):
        FusedEngine(network, GpuBackend())


def test_a_network_fits_exactly_the_bytes_it_is_said_to_need(emulated):
    case = CASES["local layers and trained centres"]
    emulated.shared_memory = fit(case.network, GpuBackend()).needed
    check_steps(case, engines(case.network), np.random.default_rng(0), 3, 1)
    emulated.shared_memory -= 1
    assert not fit(case.network, GpuBackend()).fits


def test_every_built_in_layer_and_activation_has_a_kernel_that_these_tests_compile():
    layers = [layer for case in COMPILED.values() for layer in case.network.layers]
    assert all(map(source.has_kernel, layers))
    assert set(map(type, layers)) == set(BUILT_IN) - {BatchNorm}
    assert {layer.activation for layer in layers} == {None, *ACTIVATIONS}


def test_users_own_layers_and_rules_are_never_fused(emulated):
    @dataclass(frozen=True)
    class Mine(Dense):
        pass

    class MyRule(Sgd):
        pass

    assert not fit(Network(4, [Mine(2)]), GpuBackend()).fits
    with pytest.raises(SettingError, match="no kernel for Mine1"):
        FusedEngine(Network(4, [Mine(2)]), GpuBackend())
    with pytest.raises(SettingError, match="no kernel for layer Mine1"):
        source.kernel_source(Layout(Network(4, [Mine(2)]), 1 << 16), "infer")
    engine = FusedEngine(Network(4, [Dense(2)]), GpuBackend())
    with pytest.raises(SettingError, match="no kernel for MyRule"):
        engine.trainer(Job(InputTransform((4, 1, 1)), CrossEntropy(), MyRule(), 1))


@pytest.mark.parametrize(
    ("name", "batch_size", "pays"),
    [
        ("lenet5", 1, True),
        ("lenet5", 60_000, True),
        ("linear", 60_000, True),
        ("mlp-300", 64, True),
        ("mlp-300", 4096, False),
        ("mlp-2000-2000", 1, False),
        ("mlp-2000-2000", 64, False),
    ],
)
def test_large_matrices_at_large_batches_are_left_to_cublas(emulated, name, batch_size, pays):
    assert fusing_pays(networks.named(name), GpuBackend(), batch_size) == pays


@pytest.mark.parametrize(("models", "batch_size"), [(133, 1), (5000, 1), (100, 32), (300, 1024)])
def test_more_models_do_not_put_off_the_next_look_at_ctrl_c(emulated, models, batch_size):
    engine = FusedEngine(LENET5.network, GpuBackend())
    alone = _chunk_size(engine, LENET5.job(1), 1, 0)
    assert _chunk_size(engine, LENET5.job(1), emulated.multiprocessors, 0) == alone
    samples = models * _chunk_size(engine, LENET5.job(batch_size), models, 0)
    assert alone / 3 < samples / emulated.multiprocessors <= alone


def test_l2_traffic_is_spread_over_the_convolutions(emulated):
    emulated.interpret = True
    pair, random = engines(LENET5.network), np.random.default_rng(0)
    case = replace(LENET5, optimizer=LevenbergMarquardt(), distortion=None)
    check_steps(case, pair, random, 2, 1)
    check_steps(case, pair, random, 2, 2)
    (descend,), (differentiate, _), _ = emulated.traces
    # Descend's last phase writes the weights back, once a launch.
    for phases in descend[:-1], differentiate:
        assert max(phase.global_bytes for phase in phases) < 4 * case.network.parameters / 2


def test_a_switch_prints_the_generated_source(monkeypatch, capsys):
    _, text = next(sources(LENET5, 65_536))
    assert not capsys.readouterr().err
    monkeypatch.setenv("GPUNET_SHOW_SOURCE", "1")
    next(sources(LENET5, 65_536))
    assert capsys.readouterr() == ("", text + "\n")
