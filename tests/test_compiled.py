"""The CPU's compiled engine computes what NumPy computes, at every vector width."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import strategies
from comparison import CUSTOM, EVERY_KIND, check_passes, check_steps
from guards import guarding
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import Case

from gpunet import Distortion, Network, networks
from gpunet.backend.geometry import volume
from gpunet.backend.llvm import fusion, schedule, winograd
from gpunet.backend.llvm.target import host
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.scaling import InputTransform
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Job, Steps
from gpunet.engines.compiled import CompiledEngine, loops
from gpunet.engines.self_check import Trial
from gpunet.layers import Conv, Dense, Local, MaxPool, Subsample
from gpunet.losses import CrossEntropy, Map
from gpunet.optimizers import Adam, LevenbergMarquardt, Sgd

WIDTHS = {"NEON": (4, 32), "AVX2": (8, 16), "AVX-512": (16, 32)}
"""Lanes and registers. LLVM carries out any of them with the instructions that this machine has."""

every_width = pytest.mark.parametrize("width", WIDTHS)
cases = strategies.cases(samples=st.sampled_from([1, 2, 7, 19, 40]))
sides = st.booleans()


def engine_for(network, width=None, threads=2):
    lanes, registers = WIDTHS.get(width, (host().lanes, host().registers))
    target = replace(host(), lanes=lanes, registers=registers)
    return CompiledEngine(network, CpuBackend(threads), target)


@every_width
@settings(max_examples=15)
@given(cases, sides)
def test_outputs_gradients_and_curvature_of_random_networks(width, case, at_end):
    with guarding(at_end):
        check_passes(engine_for(case.network, width), case)


@every_width
@settings(max_examples=20)
@given(
    cases,
    strategies.optimizers | st.just(LevenbergMarquardt()),
    st.sampled_from([1, 2, 5, 12, 35]),
    st.sampled_from([None, Distortion(), Distortion(rotate=0.3, elastic=0.1, grid=3)]),
    st.sampled_from([np.uint8, np.float32]),
    st.sampled_from([16, loops.ROUND_SAMPLES]),
    sides,
)
def test_optimizer_steps_of_random_networks(
    width, case, optimizer, batch, distortion, stored, round_samples, at_end
):
    distortion = distortion if len(case.network.input_shape) == 3 else None
    with guarding(at_end), patch.object(loops, "ROUND_SAMPLES", round_samples):
        engine = engine_for(case.network, width)
        check_steps(engine, case, optimizer, batch, distortion, 2 * batch + 1, stored)


LARGER = {
    "every kind": EVERY_KIND,
    "ragged tiles": Network(
        (5, 23, 37), [Conv(17, 3, padding="same"), MaxPool(3), Dense(53), Dense(3)]
    ),
    "strides": Network(
        (2, 41, 39), [Conv(7, 5, 2), Conv(5, (2, 3), (1, 3)), Local(3, 3, 2), Dense(3)]
    ),
    "a signal": Network((3, 301), [Conv(9, 11), Subsample(7), Conv(4, 3), MaxPool(39), Dense(3)]),
    "an unread map": Network((1, 12, 12), [Conv(3, 3), Conv(2, 3, table=[[0], [0, 2]]), Dense(3)]),
    "dense": networks.mlp(301, (131, 67), 3),
}
"""Large enough for whole tiles, for blocks and for phases that workers share."""


@every_width
@pytest.mark.parametrize("batch", [1, 33])
@pytest.mark.parametrize("name", LARGER)
def test_larger_odd_shapes(name, batch, width):
    network = LARGER[name]
    case = Case(network, Map(0.1) if network.gives_distances else CrossEntropy(), 40, False, 0)
    with guarding():
        check_steps(engine_for(network, width), case, Sgd(momentum=0.9), batch, count=batch + 2)


WINOGRAD = [
    ((20, 11, 13), Conv(27, 3, padding="same"), "AVX2"),
    ((24, 12, 10), Conv(24, 3, padding=(0, 2)), "NEON"),
    ((30, 10, 11), Conv(33, (5, 4), padding=1), "AVX-512"),
    ((64, 3, 40), Conv(64, (2, 3), padding=1), "AVX2"),
    ((70, 61), Conv(65, 3), "AVX2"),
    ((130, 60), Conv(150, 5, padding="same"), "AVX-512"),
]


@pytest.mark.parametrize(("shape", "layer", "width"), WINOGRAD)
def test_winograds_form_of_a_convolution_and_of_both_its_gradients(shape, layer, width):
    network = Network(shape, [Subsample(1), layer, Dense(3)])
    case, engine = Case(network, CrossEntropy(), 19, False, 0), engine_for(network, width)
    descent = loops.Descent(InputTransform(volume(shape)), case.rows.dtype, case.loss, True, 32)
    graph = winograd.rewritten(descent.loop(network, WIDTHS[width][0]).each_micro_batch)
    assert [node.op for node in fusion.nodes(graph)].count("einsum") == 3
    with guarding():
        check_passes(engine, case, methods=["gradients"])


@pytest.mark.parametrize("batch", [1, 20])
def test_lenet5_with_distortions(batch):
    assert Trial(network := networks.lenet5(), batch).difference(engine_for(network)) < 2e-5


@pytest.mark.parametrize("batch", [1, 4, 40])
def test_a_users_layer_between_compiled_ones(batch):
    case = Case(CUSTOM, CrossEntropy(), batch, False, 0)
    with guarding():
        check_passes(engine_for(CUSTOM), case, methods=["gradients"])
        check_steps(engine_for(CUSTOM), case, Adam(), batch, count=2 * batch + 1)


@every_width
@settings(max_examples=12)
@given(cases, st.sampled_from([np.nan, np.inf, -np.inf]), st.data())
def test_nan_and_infinity_spread_as_in_numpy_and_stay_in_their_sample(width, case, bad, data):
    """NumPy multiplies a table's gaps by zero, and so spreads them further."""
    rows, transform = case.rows.copy(), InputTransform(volume(case.network.input_shape))
    sample, place = (data.draw(st.integers(0, n - 1)) for n in rows.shape)
    rows[sample, place], results = bad, []
    for engine in (engine_for(case.network, width), ArrayEngine(case.network, CpuBackend())):
        engine.load(case.vector)
        results.append(engine.outputs(transform, rows))
    if any(getattr(layer, "table", None) for layer in case.network.layers):
        results = [np.delete(each, sample, 0) for each in results]
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [1, 20])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_model_that_diverges_shows_it_and_leaves_its_neighbour_alone(bad, batch):
    trial = Trial(networks.lenet5_modern((1, 20, 20)), 20)
    engine, steps = engine_for(trial.network), trial.steps(2, batch, 1e-3)
    alone, broken = trial.trainer(engine, batch), trial.state.copy()
    job = Job(
        trial.transform, trial.recipe.loss, trial.recipe.optimizer, batch, steps.warps.shape[2]
    )
    both, broken[0, 0] = engine.trainer(job, 2), bad
    both.set_data(trial.inputs, trial.targets)
    both.set_state(0, broken)
    both.set_state(1, trial.state)
    lost, kept = both.run([steps, steps])
    assert not np.isfinite(lost)
    assert ([kept], both.state(1).tobytes()) == (alone.run([steps]), alone.state(0).tobytes())


@pytest.mark.parametrize(("batch", "count"), [(1, 6), (7, 20), (64, 150), (600, 1300)])
@pytest.mark.parametrize("name", ["lenet5", "mlp-300"])
def test_results_do_not_depend_on_the_workers_or_the_calls(name, batch, count):
    trial, results = Trial(networks.named(name), count), set()
    whole = trial.steps(steps := -(-count // batch), batch, 0.003)
    for threads in (1, 2, 3, 8):
        engine = engine_for(trial.network, threads=threads)
        trainer = trial.trainer(engine, batch)
        for part in filter(len, np.array_split(np.arange(steps), threads)):
            rows = slice(part[0] * batch, min(count, (part[-1] + 1) * batch))
            warps = None if whole.warps is None else whole.warps[rows]
            trainer.run([Steps(whole.samples[rows], whole.coefficients[part], warps)])
        engine.load(trainer.state(0)[0])
        outputs = engine.outputs(trial.transform, trial.inputs[:batch])
        results.add((trainer.state(0).tobytes(), outputs.tobytes()))
    assert len(results) == 1


def test_arrays_that_are_too_short_or_of_another_type_never_reach_the_code():
    trial = Trial(networks.linear(9, 2))
    engine = engine_for(trial.network)
    engine.load(trial.state[0])
    for inputs in (trial.inputs[:, :8].copy(), trial.inputs[:, ::-1], trial.inputs.astype(int)):
        with pytest.raises(ValueError, match="does not suit"):
            engine.outputs(trial.transform, inputs)
    steps = trial.steps(1, 2, 0.1)
    for row in (-1, len(trial.inputs)):
        with pytest.raises(IndexError, match="row outside"):
            trial.trainer(engine, 2).run([replace(steps, samples=np.array([0, row]))])


def test_a_kernel_that_would_leave_its_buffer_is_not_compiled(monkeypatch, tmp_path):
    def one_turn_more(kernel, target):
        kernel.axes = {axis: extent + 1 for axis, extent in kernel.axes.items()}
        return schedule.schedule(kernel, target)

    monkeypatch.setattr("gpunet.backend.llvm.phases.schedule", one_turn_more)
    monkeypatch.setenv("GPUNET_CACHE", str(tmp_path))
    trial = Trial(networks.linear(11, 7))
    with pytest.raises(IndexError, match="A kernel reaches"):
        trial.trainer(engine_for(trial.network), 4)
