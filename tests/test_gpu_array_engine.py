"""The array engine computes on CuPy what it computes on NumPy."""

import numpy as np
import pytest
import strategies
from comparison import CUSTOM, EVERY_KIND, check_passes, check_steps
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunet import Distortion, networks
from gpunet.backend.cupy.gpu import GpuBackend
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.scaling import InputTransform
from gpunet.engines.array import ArrayEngine
from gpunet.engines.self_check import Trial
from gpunet.losses import CrossEntropy, Map
from gpunet.optimizers import Adam, LevenbergMarquardt

pytestmark = pytest.mark.usefixtures("gpu")


def engine_for(network, micro_batch=None):
    return engines(network, micro_batch)[0]


def engines(network, micro_batch=None):
    """On the GPU, with room for `micro_batch` samples at a time, and on the CPU."""
    device = GpuBackend()
    device.micro_batch_units = (
        micro_batch * network.units if micro_batch else device.micro_batch_units
    )
    return ArrayEngine(network, device), ArrayEngine(network, CpuBackend(threads=1))


cases = strategies.cases(samples=st.sampled_from([1, 3, 4, 7]))
micro_batches = st.sampled_from([None, 2, 4])


@settings(max_examples=20)
@given(cases, micro_batches)
def test_outputs_gradients_and_curvature_of_random_networks(case, micro_batch):
    check_passes(engine_for(case.network, micro_batch), case)


@settings(max_examples=15)
@given(
    cases,
    strategies.optimizers | st.just(LevenbergMarquardt()),
    st.sampled_from([1, 3, 4, 8]),
    st.sampled_from([None, Distortion(), Distortion(rotate=0.3, elastic=0.1, grid=3)]),
    micro_batches,
)
def test_optimizer_steps_of_random_networks(case, optimizer, batch_size, distortion, micro_batch):
    pictures = len(case.network.input_shape) == 3
    engine = engine_for(case.network, micro_batch)
    check_steps(engine, case, optimizer, batch_size, distortion if pictures else None)


@pytest.mark.parametrize(
    ("samples", "distortion"), [(3, Distortion()), (4, Distortion(elastic=0.1))]
)
def test_every_kind_of_layer_in_one_network(samples, distortion):
    case = strategies.Case(EVERY_KIND, Map(0.1), samples, False, 0)
    check_passes(engine_for(case.network), case)
    check_steps(engine_for(case.network), case, Adam(decay=0.1), samples, distortion)


def test_a_users_layer_written_with_numpy_functions():
    case = strategies.Case(CUSTOM, CrossEntropy(), 5, False, 0)
    check_passes(engine_for(case.network), case, methods=["gradients"])
    check_steps(engine_for(case.network), case, Adam(), 4)


def test_a_second_curvature_replays_the_first_plan_on_new_weights_and_data(monkeypatch):
    first, second = (strategies.Case(EVERY_KIND, Map(0.1), 7, False, seed) for seed in (0, 1))

    def curvature(engine, case):
        engine.load(case.vector)
        return engine.curvature(
            InputTransform(EVERY_KIND.input_shape), case.loss, case.rows, case.targets
        )

    used, fresh = engines(EVERY_KIND, micro_batch=4), engines(EVERY_KIND, micro_batch=4)
    expected = [curvature(engine, second) for engine in fresh]
    earlier = [curvature(engine, first) for engine in used]
    for kind in (GpuBackend, CpuBackend):
        monkeypatch.delattr(kind, "plan")
    for engine, before, wanted in zip(used, earlier, expected, strict=True):
        assert np.array_equal(curvature(engine, second), wanted)
        assert not np.array_equal(before, wanted)


def test_a_step_of_lenet5_only_launches(emulated):
    trial = Trial(networks.lenet5())
    trainer = trial.trainer(ArrayEngine(trial.network, GpuBackend()), 1)

    def cost(steps):
        emulated.reset()
        trainer.run([trial.steps(steps, 1, 1e-3)])
        return np.array([emulated.transfers, emulated.synchronisations, emulated.kernels.total()])

    cost(1)
    transfers, synchronisations, launches = cost(2) - cost(1)
    assert transfers == synchronisations == 0
    assert launches <= 100
