"""What only a full GPU does: blocks that take many samples, run at once, and reach far.

Each check is also shown a seeded fault, which it must find.
"""

import functools
import itertools

import numpy as np
import pytest
from emulator import KernelFault, cupy
from test_fused import ADAM, Case, assert_close, engines, train

from gpunet import Network, networks
from gpunet.backend.cupy.gpu import GpuBackend
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.engines import self_check
from gpunet.engines.array import ArrayEngine, ArrayTrainer
from gpunet.engines.base import Steps
from gpunet.engines.fused import FusedEngine
from gpunet.errors import DeviceError
from gpunet.layers import AvgPool, Conv, Dense, Dropout, Local, Subsample
from gpunet.losses import SquaredError

TANH = "scaled_tanh"
SMALL = Network(
    (2, 12),
    [
        Conv(2, 3, table=[[0], [0, 1]], activation=TANH),
        Subsample(2),
        Dropout(0.2),
        Local(2, 2),
        AvgPool(2),
        Dense(3),
    ],
)

FAULTS = {
    "a block forgets its earlier samples": (
        ("layers/convolution.cuh", "item * TAPS + k) += sum", "item * TAPS + k) = sum"),
        self_check.SAMPLES,
    ),
    "a warp forgets its earlier blocks": (
        ("kernels/update.cu", "total.at[k] += part.at[k]", "total.at[k] = part.at[k]"),
        self_check.SAMPLES,
    ),
    "every step has the first one's rate": (
        ("kernels/update.cu", "model * steps + step", "model * steps"),
        self_check.SAMPLES,
    ),
    "both models read one's records": (
        ("kernels/update.cu", "records + model * count * RECORD", "records"),
        self_check.SAMPLES,
    ),
    "every launch starts at the first step": (
        ("kernels/descend.cu", "model * length + first", "model * length"),
        1,
    ),
}


def verify(kind, samples, network=SMALL):
    return self_check.verify(kind(network, GpuBackend()), afresh=True, samples=samples)


@pytest.mark.parametrize(("fault", "samples"), FAULTS.values(), ids=FAULTS)
def test_the_first_use_check_finds_what_one_sample_a_block_hides(gpu, edit_kernel, fault, samples):
    edit_kernel(*fault)
    with pytest.raises(DeviceError, match="differs from NumPy"):
        verify(FusedEngine, samples)


def test_with_many_relus_only_the_last_step_moves_the_weights_but_the_first_is_checked(monkeypatch):
    network = Network(4, [Dense(12_000, activation="relu"), Dense(3)])
    engine, seen = ArrayEngine(network, CpuBackend(1, np.float64)), []
    assert self_check.Trial(network, 75).difference(engine, 36) < self_check.TOLERANCE

    def with_a_wrong_first_sample(trainer, steps, run=ArrayTrainer.run):
        seen.append(steps[0].coefficients[:, 0] > 0)
        losses = run(trainer, steps)
        steps[0].samples[0] = steps[0].samples[1]  # NumPy has had its turn
        return losses

    monkeypatch.setattr(ArrayTrainer, "run", with_a_wrong_first_sample)
    assert self_check.Trial(network, 75).difference(engine, 36) > 10 * self_check.TOLERANCE
    assert seen[0].tolist() == [False, False, True]


@pytest.mark.parametrize(("wrong_runs", "passes"), [({0}, False), ({0, 1}, True)])
def test_a_difference_is_excused_only_if_it_repeats_as_rounding_would(
    monkeypatch, wrong_runs, passes
):
    engine, runs = ArrayEngine(Network(2, [Dense(3)]), CpuBackend(1, np.float64)), itertools.count()

    def sometimes_wrong(trainer, steps, run=ArrayTrainer.run):
        if trainer._engine is engine and next(runs) in wrong_runs:
            steps[0].coefficients[:, 0] *= 2
        return run(trainer, steps)

    monkeypatch.setattr(ArrayTrainer, "run", sometimes_wrong)
    assert (self_check._measure(engine, self_check.SAMPLES) <= self_check.TOLERANCE) == passes


def test_a_small_fault_under_load_is_not_taken_for_tipped_units(monkeypatch):
    def a_little_too_fast(trainer, steps, run=ArrayTrainer.run):
        if trainer._backend.dtype is np.float64:
            steps[0].coefficients[:, 0] *= 1.01
        return run(trainer, steps)

    engine = ArrayEngine(
        Network(2, [Dense(3000, activation="relu"), Dense(3)]), CpuBackend(1, np.float64)
    )
    assert self_check._measure(engine, self_check.FULL_LOAD) < self_check.TOLERANCE
    monkeypatch.setattr(ArrayTrainer, "run", a_little_too_fast)
    assert self_check._measure(engine, self_check.FULL_LOAD) > self_check.TOLERANCE


@pytest.mark.parametrize("kind", [ArrayEngine, FusedEngine])
def test_two_models_at_full_load_equal_numpy(gpu, kind):
    assert 2 * gpu.cuda.Device().attributes["MultiProcessorCount"] < self_check.FULL_LOAD
    network = SMALL if "emulator" in gpu.__version__ else networks.lenet5()
    assert verify(kind, self_check.FULL_LOAD, network) < 1e-4


@pytest.mark.parametrize(
    ("kind", "samples"),
    [(ArrayEngine, self_check.SAMPLES), (FusedEngine, self_check.SAMPLES), (FusedEngine, 1)],
)
def test_no_block_touches_what_another_writes(emulated, kind, samples):
    emulated.watch = True
    assert verify(kind, samples) < 1e-4


def test_two_models_that_share_a_record_conflict(emulated, edit_kernel):
    edit_kernel("kernels/descend.cu", "records + model * RECORD", "records")
    emulated.watch = True
    with pytest.raises(DeviceError, match="descend: conflict"):
        verify(FusedEngine, 1)


WIDTH, ROWS = 4096, (1 << 19) + 3
"""The last rows start past 2^31 elements. Only they are ever touched, so only they take memory."""

FAR = Case(networks.mlp(WIDTH, (2,), WIDTH), SquaredError(), ADAM, dtype=np.uint8)


def at_the_far_end(xp, rows):
    array = xp.empty((ROWS, *rows.shape[1:]), rows.dtype)
    array[-len(rows) :] = xp.asarray(rows)
    return array


def check_far_steps(xp, kind, batch_size, case=FAR):
    random, network = np.random.default_rng(0), case.network
    data, start, steps = case.data(random, 3), case.state(random), case.steps(random, 3, batch_size)
    near = Steps(np.arange(3, dtype=np.int32), steps.coefficients)
    far = Steps(near.samples + (ROWS - 3), steps.coefficients)
    far_data = [at_the_far_end(xp, rows) for rows in data]
    actual, _ = train(kind(network, GpuBackend()), case, batch_size, far_data, [start], [far])
    expected, _ = train(ArrayEngine(network, CpuBackend()), case, batch_size, data, [start], [near])
    assert_close(network, actual[0, 1], expected[0, 1])


@pytest.mark.parametrize(
    ("kind", "batch_size"), [(ArrayEngine, 3), (FusedEngine, 3), (FusedEngine, 1)]
)
def test_samples_past_2_to_the_31(gpu, kind, batch_size):
    check_far_steps(gpu, kind, batch_size)


def check_far_targets(monkeypatch):
    case = Case(FAR.network, FAR.loss, ADAM, dtype=np.uint8, classes=False)
    check_far_steps(cupy, FusedEngine, 3, case)


def check_far_outputs(monkeypatch):
    """Only the last launch runs, and it has three samples."""
    random, (fused, reference) = np.random.default_rng(0), engines(FAR.network)
    (rows, _), parameters = FAR.data(random, 3), FAR.state(random)[0]
    fused, launches, launch = fused.limited(2, 1 << 17), [], cupy.launch
    fused.load(parameters), reference.load(parameters)
    monkeypatch.setattr(
        cupy, "launch", lambda *how: launches.append(functools.partial(launch, *how))
    )
    outputs = fused.outputs(FAR.transform, at_the_far_end(cupy, rows))
    launches[-1]()
    expected = reference.outputs(FAR.transform, rows)
    np.testing.assert_allclose(outputs[-3:].get(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("check", "fault"),
    [
        (check_far_targets, ("inputs.cuh", "size_t sample,", "int sample,")),
        (
            check_far_outputs,
            ("kernels/infer.cu", "(first + n) * Output", "int(first + n) * Output"),
        ),
    ],
)
def test_targets_and_outputs_past_2_to_the_31(emulated, monkeypatch, edit_kernel, check, fault):
    emulated.memory = 32 << 30
    with monkeypatch.context() as patch:
        check(patch)
    edit_kernel(*fault)
    with pytest.raises((KernelFault, AssertionError)):
        check(monkeypatch)
