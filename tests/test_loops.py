"""With Numba, Adam's passes become one loop, and no bit of the result changes."""

import sys

import numba
import numpy as np
import pytest

import gpunet
from gpunet.backend.numpy import loops
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.engines import array
from gpunet.layers import Dense, Local
from gpunet.optimizers import Adam, Sgd


def adam_steps(join):
    """The calls, and the bytes after three steps on gradients of every size that float32 has."""
    plan, random = CpuBackend().plan(), np.random.default_rng(0)
    w, g, m, v = arrays = plan.zeros(4, 1003)
    Adam(decay=0.1).plan(plan, w, g, (m, v), plan.constant([0.01, 1e-8, 0.999]))
    plan.calls = join(plan.calls)
    w[:] = random.normal(size=len(w))
    with np.errstate(all="ignore"):
        for _ in range(3):
            g[:] = random.normal(size=len(g)) * 10 ** random.uniform(-50, 30, len(g))
            plan.run()
    return plan.calls, arrays.tobytes()


def test_adam_becomes_one_call_with_the_same_bits():
    calls, result = adam_steps(loops.joined)
    assert len(calls) == 1
    assert result == adam_steps(list)[1]


def test_calls_on_overlapping_arrays_keep_their_order():
    plan = CpuBackend().plan()
    x = plan.constant([1, 2, 3, 4])
    plan.multiply(x[1:], 10.0, out=x[1:])
    shifted = plan.add(x[:-1], x[1:])
    plan.multiply(x[:-1], 2.0, out=x[:-1])
    plan.calls = loops.joined(plan.calls)
    plan.run()
    assert (shifted.tolist(), x.tolist()) == ([21, 50, 70], [2, 40, 60, 40])


@pytest.mark.parametrize("fault", ["broken", "switched off"])
def test_without_a_working_numba_the_calls_stay(fault, monkeypatch):
    if fault == "broken":
        monkeypatch.setitem(sys.modules, "numba", None)
    else:
        monkeypatch.setattr(numba.config, "DISABLE_JIT", True)
    assert len(adam_steps(loops.joined)[0]) == len(adam_steps(list)[0])


@pytest.mark.parametrize(("name", "batch_size"), [("mlp-300-100", 64), ("local", 130)])
def test_a_long_run_joins_and_ends_in_the_same_weights(name, batch_size, monkeypatch):
    train, joins, join = gpunet.data.load("sample").train, [], loops.joined
    monkeypatch.setattr(loops, "joined", lambda calls: joins.append(name) or join(calls))

    def weights():
        model = gpunet.Model(gpunet.networks.named(name), device="cpu")
        model.fit(train.inputs[:300], train.labels[:300], epochs=2, batch_size=batch_size)
        return model.state.vector.tobytes()

    plain = weights()
    assert not joins
    monkeypatch.setattr(array, "JOINED_UPDATES", 100_000)
    assert weights() == plain
    assert joins


def test_many_blocks_share_one_loop(monkeypatch):
    monkeypatch.setattr(array, "JOINED_UPDATES", 0)
    loops._compiled.cache_clear()
    model = gpunet.Model(gpunet.Network((1, 40, 40), [Local(8, 7), Dense(2)]), device="cpu")
    model.engines.backend.threads = 1
    model.fit(np.zeros((2, 40, 40), np.uint8), [0, 1], epochs=1, batch_size=1)
    assert loops._compiled.cache_info().currsize == 1
    assert loops._compiled.cache_info().hits > 10


def test_numba_is_left_alone_where_it_would_gain_little():
    mlp, lenet = gpunet.networks.named("mlp-1000"), gpunet.networks.lenet5()
    assert array.joining_pays(mlp, Adam(), 64, 15_000)
    assert not array.joining_pays(mlp, Adam(), 64, 1000)
    assert not array.joining_pays(mlp, Sgd(), 64, 15_000)
    assert not array.joining_pays(lenet, Adam(), 64, 10**6)
