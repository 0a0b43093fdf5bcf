"""The NumPy path against plain loops and finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import reference
import strategies
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import distance
from strategies import Case, cases, networks

import gpunet
from gpunet.backend.geometry import volume
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.backend.tensor import argument
from gpunet.core.scaling import InputTransform
from gpunet.engines import passes
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Job, Steps
from gpunet.layers import Conv, Dense, MaxPool
from gpunet.losses import Map, SquaredError
from gpunet.optimizers import Adam, LevenbergMarquardt, Sgd

EXACT = 1e-9
"""Of float64 against float64."""
ROUNDED = 2e-5
"""Of float32 against float64."""

micro_batches = st.sampled_from([1, 2, None])


def engine_for(case, micro_batch=None, dtype=np.float64):
    engine = ArrayEngine(case.network, CpuBackend(dtype=dtype))
    if micro_batch:
        engine.micro_batch = lambda samples: min(samples, micro_batch)
    engine.load(case.vector)
    return engine


def transform_for(case):
    return InputTransform(volume(case.network.input_shape))


def trained(engine, case, job, order, rates, warps=None, calls=1, rows=None):
    """The state after the steps, and the summed losses."""
    trainer = engine.trainer(job)
    trainer.set_data(case.rows if rows is None else rows, case.targets)
    state = np.zeros((1 + job.optimizer.slots, case.network.size))
    state[0] = case.vector
    trainer.set_state(0, state)
    table, total = job.optimizer.coefficients(rates, np.arange(len(rates))), 0.0
    for steps in filter(len, np.array_split(np.arange(len(rates)), calls)):
        part = slice(steps[0] * job.batch_size, (steps[-1] + 1) * job.batch_size)
        chunk = Steps(order[part], table[steps], None if warps is None else warps[part])
        total += trainer.run([chunk])[0]
    return trainer.state(0), total


def expected(function, case):
    return function(case.network, case.parameters, case.loss, case.inputs, case.targets)


@pytest.mark.parametrize("kind", [*strategies.SPATIAL, None])
@settings(max_examples=30)
@given(data=st.data(), micro_batch=micro_batches)
def test_outputs_gradients_and_curvature_match_plain_loops(kind, data, micro_batch):
    case = data.draw(cases(networks((kind,), axes=(1, 2, 2), depth=2) if kind else networks()))
    engine, transform, network = engine_for(case, micro_batch), transform_for(case), case.network

    wanted = reference.activations(network, case.parameters, case.inputs)
    got = dict(zip(wanted, engine.activations(transform, case.rows), strict=True))
    assert distance(got, wanted) < EXACT

    loss, gradient = engine.gradients(transform, case.loss, case.rows, case.targets)
    wanted_loss, wanted = expected(reference.gradients, case)
    assert loss == pytest.approx(wanted_loss, EXACT)
    assert distance(network.views(gradient), wanted) < EXACT

    curvature = engine.curvature(transform, case.loss, case.rows, case.targets)
    assert distance(network.views(curvature), expected(reference.curvature, case)) < EXACT


@settings(max_examples=40)
@given(cases())
def test_gradients_match_finite_differences(case):
    engine, batch = engine_for(case), (transform_for(case), case.loss, case.rows, case.targets)
    gradient = engine.gradients(*batch)[1]
    for name, view in case.network.views(gradient).items():
        direction, ends = np.zeros(case.network.size), []
        part = case.network.views(direction)[name]
        part[...] = np.random.default_rng(case.seed).standard_normal(part.shape)
        for nudge in (1e-7, -1e-7):
            engine.load(case.vector + nudge * direction)
            ends.append(engine.gradients(*batch)[0])
        assert (view * part).sum() == pytest.approx((ends[0] - ends[1]) / 2e-7, 1e-5, 1e-6)


@settings(max_examples=30)
@given(cases())
def test_a_model_matches_plain_loops_in_float32(case):
    model = gpunet.Model(case.network, scaling="none")
    model.set_parameters(case.parameters)
    wanted = reference.activations(case.network, case.parameters, case.inputs)
    assert distance(model.activations(case.inputs), wanted) < ROUNDED
    assert distance(model.outputs(case.inputs), list(wanted.values())[-1]) < ROUNDED

    loss, gradients = model.gradients(case.inputs, case.targets, loss=case.loss)
    wanted_loss, wanted = expected(reference.gradients, case)
    assert loss == pytest.approx(wanted_loss, ROUNDED, ROUNDED)
    assert distance(gradients, wanted) < ROUNDED


def test_lenet5_matches_plain_loops():
    case = Case(gpunet.networks.lenet5(), Map(0.1), 1, False, 0)
    engine = engine_for(case, dtype=np.float32)
    loss, gradient = engine.gradients(transform_for(case), case.loss, case.rows, case.targets)
    wanted_loss, wanted = expected(reference.gradients, case)
    assert loss == pytest.approx(wanted_loss, ROUNDED)
    for name, got in case.network.views(gradient).items():
        assert distance(got, wanted[name]) < ROUNDED, name


def test_a_linear_layers_curvature_is_the_hessians_diagonal():
    case = Case(gpunet.networks.linear(3, 2), SquaredError(), 5, True, 0)
    h = engine_for(case).curvature(transform_for(case), case.loss, case.rows, case.targets)
    mean_squares = (np.float64(case.rows) ** 2).mean(0)
    assert h == pytest.approx([*mean_squares, *mean_squares, 1, 1])


def test_max_pooling_hands_a_tied_gradient_to_one_unit():
    model = gpunet.Model(gpunet.Network((1, 2, 2), [Conv(1, 1), MaxPool(2)]), scaling="none")
    model.set_parameters({"Conv1.weight": np.ones((1, 1, 1, 1)), "Conv1.bias": np.zeros(1)})
    _, gradients = model.gradients(np.full((1, 1, 2, 2), 3.0), [1.0])
    assert (gradients["Conv1.bias"].item(), gradients["Conv1.weight"].item()) == (2, 6)


@pytest.mark.parametrize(
    "optimizer",
    [Sgd(), Sgd(momentum=0.9), Adam(), Adam(beta1=0.5, beta2=0.999, epsilon=1e-4, decay=0.3)],
    ids=repr,
)
def test_optimizers_follow_the_textbook_on_given_gradients(optimizer):
    random = np.random.default_rng(0)
    rates = random.uniform(0.01, 0.1, 30)
    table = optimizer.coefficients(rates, np.arange(30))
    arrays = {f"state{n}": np.zeros(50, np.float32) for n in range(1 + optimizer.slots)}
    w, g, coefficients = arrays["state0"], np.zeros(50, np.float32), np.float32(table[0])
    arrays |= {"g": g, "coefficients": coefficients}
    plan = CpuBackend().plan(passes.update(optimizer, argument("g", (50,)), 0), arrays)
    w[:] = random.standard_normal(50)
    wanted, memory = np.float64(w), {}
    for step, rate in enumerate(rates):
        g[:] = random.standard_normal(50) * np.r_[0, np.logspace(-10, 1, 49)]
        wanted = reference.update(optimizer, wanted, np.float64(g), memory, rate, step)
        coefficients[:] = table[step]
        plan()
    assert w == pytest.approx(wanted, abs=ROUNDED)


@settings(max_examples=40)
@given(
    cases(networks(depth=2), st.sampled_from([3, 7, 11])),
    strategies.optimizers,
    st.sampled_from([1, 2, 3, 5, 9]),
    micro_batches,
)
def test_several_steps_match_plain_loops(case, optimizer, batch, micro_batch):
    order = np.random.default_rng(case.seed).permutation(case.samples).astype(np.int32)
    batches = [order[i : i + batch] for i in range(0, case.samples, batch)]
    rates = np.linspace(0.01, 0.002, len(batches))
    job = Job(transform_for(case), case.loss, optimizer, batch)
    state, total = trained(engine_for(case, micro_batch), case, job, order, rates, calls=2)

    batches = [(case.inputs[rows], case.targets[rows], rows) for rows in batches]
    wanted, wanted_total = reference.train(
        case.network, case.parameters, case.loss, optimizer, batches, rates
    )
    assert total == pytest.approx(wanted_total, EXACT)
    assert distance(case.network.views(state[0]), wanted) < EXACT


@given(cases())
def test_outputs_follow_each_change_of_the_parameters(case):
    engine = engine_for(case, 1)
    for now in (case, replace(case, seed=case.seed + 1), case):
        engine.load(now.vector)
        wanted = reference.outputs(now.network, now.parameters, now.inputs)
        assert distance(engine.outputs(transform_for(now), now.rows), wanted) < EXACT


def test_a_large_batchs_step_is_the_mean_of_its_samples_gradients():
    case = Case(gpunet.networks.lenet5(), Map(0.1), 75, False, 0)
    engine, transform, order = engine_for(case), transform_for(case), np.arange(75, dtype=np.int32)
    state, _ = trained(engine, case, Job(transform, case.loss, Sgd(), 75), order, np.ones(1))
    rows, targets = case.rows, case.targets
    alone = [engine.gradients(transform, case.loss, rows[[i]], targets[[i]])[1] for i in order]
    assert distance((case.vector - state[0])[:60_000], np.mean(alone, 0)) < EXACT
    assert (state[0, 60_000:] == case.vector[60_000:]).all()


@given(
    strategies.shapes(axes=(2,)),
    st.sampled_from([3, 7, 12]),
    st.sampled_from([None, 0, 3, 4]),
    st.sampled_from([np.uint8, np.float32]),
    micro_batches,
    strategies.seeds,
)
def test_samples_are_warped_then_padded_then_scaled(
    shape, terms, margin, stored, micro_batch, seed
):
    """A margin of None stands for a network with a flat input."""
    padded = (shape[0], shape[1] + (margin or 0), shape[2] + (margin or 0))
    network = gpunet.Network(np.prod(shape) if margin is None else padded, [Dense(2)])
    case, random = Case(network, SquaredError(), 5, False, seed), np.random.default_rng(seed)
    pictures = random.uniform(0, 255, (5, *shape)).astype(stored)
    warps = random.normal(0, [0.1, 0.3, 0, 1, 5], (terms, 2, 5)).T.astype(np.float32, order="C")
    job = Job(InputTransform(shape, 0.005, -0.1), case.loss, Sgd(), 5, terms)
    order, rows = np.array([3, 0, 4, 1, 2], np.int32), pictures.reshape(5, -1)
    state, _ = trained(
        engine_for(case, micro_batch), case, job, order, np.ones(1), warps, rows=rows
    )

    sides = [(0, 0), *[((margin or 0) // 2, -((margin or 0) // -2))] * 2]
    warped = map(reference.warp, pictures[order], warps)
    batch = [0.005 * np.pad(picture, sides) - 0.1 for picture in warped], case.targets[order], order
    wanted, _ = reference.train(network, case.parameters, case.loss, Sgd(), [batch], [1])
    assert distance(network.views(state[0]), wanted) < EXACT


def test_levenberg_marquardt_divides_each_step_by_the_curvature():
    network = gpunet.networks.lenet5((1, 16, 16)).layers[:2]
    network = gpunet.Network((1, 6, 6), [*network, gpunet.layers.Rbf(3, "random")])
    case = Case(network, Map(0.5), 6, False, 1)
    model = gpunet.Model(network, scaling="none")
    model.set_parameters(case.parameters)
    optimizer = LevenbergMarquardt(mu=0.02, samples=500)
    model.fit(
        case.inputs, case.targets, recipe=gpunet.Recipe(2, 6, 0.1, optimizer, case.loss, "constant")
    )

    wanted = {name: np.float64(value) for name, value in case.parameters.items()}
    for _ in range(2):
        now = network, wanted, case.loss, case.inputs, case.targets
        h, (_, g) = reference.curvature(*now), reference.gradients(*now)
        wanted |= {name: wanted[name] - 0.1 / (0.02 + h[name]) * g[name] for name in g}
    assert distance(model.parameters, wanted) < ROUNDED


def test_models_side_by_side_train_as_they_do_alone_though_one_diverges():
    case = Case(gpunet.networks.mlp(5, (4,), 3), SquaredError(), 9, False, 0)
    job, order = Job(transform_for(case), case.loss, Sgd(), 2), np.arange(9, dtype=np.int32)
    engine, rates = engine_for(case, dtype=np.float32), [1e30, 0.1]
    trainer = engine.trainer(job, 2)
    trainer.set_data(case.rows, case.targets)
    for model in range(2):
        trainer.set_state(model, case.vector[None])
    losses = trainer.run([Steps(order, np.full((5, 1), rate, np.float32)) for rate in rates])
    alone, loss = trained(engine, case, job, order, np.full(5, 0.1, np.float32))
    assert not np.isfinite(losses[0])
    assert (losses[1], trainer.state(1).tobytes()) == (loss, alone.tobytes())
