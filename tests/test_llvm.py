"""The parts of the compiler: its arithmetic, its targets and its cache."""

import gc
import os
import re
from dataclasses import dataclass, replace

import llvmlite.binding as llvm
import numpy as np
import pytest
from comparison import EVERY_KIND
from graphs import every_operation
from guards import guarding

import gpunet
from gpunet.backend import tensor
from gpunet.backend.llvm import driver, ir, jit, pool
from gpunet.backend.llvm.loop import Loop
from gpunet.backend.llvm.program import Program
from gpunet.backend.llvm.target import Target, host
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.engines.compiled import CompiledEngine
from gpunet.engines.self_check import Trial
from gpunet.optimizers import Sgd


def evaluate(record, *arrays):
    given = {f"operand{n}": np.float32(array) for n, array in enumerate(arrays)}
    values = record(*(tensor.argument(name, array.shape) for name, array in given.items()))
    results = {f"result{n}": np.empty(value.shape, np.float32) for n, value in enumerate(values)}
    groups = [[(tensor.argument(n, x.shape), x)] for n, x in zip(results, values, strict=True)]
    with guarding():
        Program(Loop(1, 1, {}, groups), host(), 2).run(given | results, 1, 1)
    return list(results.values())


def assert_agree(record, *arrays, rtol=0):
    wanted = CpuBackend(1, np.float64).evaluate(record, *map(np.float32, arrays))
    for actual, expected in zip(evaluate(record, *arrays), wanted, strict=True):
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(actual, np.float32(expected), rtol)


def test_every_operation_on_every_pair_of_special_values():
    special = np.array([0, -0.0, 1, -1, 0.3, -7.5, 100, -200, 1e30, np.inf, -np.inf, np.nan])
    a, b = np.meshgrid(special, special)
    assert_agree(lambda a, b: every_operation(a, b)[:-1], a, b, rtol=4e-7)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (tensor.tanh, np.r_[np.linspace(-12, 12, 200_001), np.geomspace(1e-30, 1, 1000)]),
        (lambda x: 1.7159 * tensor.tanh(2 / 3 * x), np.linspace(-18, 18, 200_001)),
        (tensor.exp, np.linspace(-87, 88, 200_001)),
        (tensor.log, np.r_[np.geomspace(1e-37, 1e38, 100_000), np.linspace(0.5, 2, 100_001)]),
    ],
)
def test_functions_are_within_a_few_roundings(function, x):
    assert_agree(lambda x: [function(x)], x, rtol=6e-7)


def test_reductions_along_any_axes_hand_on_nan():
    a = np.random.default_rng(0).normal(-5, 1, (5, 19, 3, 37))
    a[1, 2, 0, 36] = np.nan
    axes = [(0,), (1,), (2,), (3,), (1, 3), (0, 2), (1, 2, 3), (0, 1, 2, 3)]
    assert_agree(lambda a: [how(*n) for how in (a.sum, a.max) for n in axes], a, rtol=1e-5)


@pytest.mark.parametrize("shape", [(3, 300, 5, 9, 32), (3, 90, 2, 1000, 1), (9000, 300, 1, 1, 1)])
def test_long_reductions_that_run_in_blocks(shape):
    a = np.random.default_rng(0).normal(-5, 1, shape)
    assert_agree(lambda a: [a.sum(1, 3), a.max(1, 3), a.sum(0), a.max(0)], a, rtol=1e-5)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 4, 32), r"fmla\s+v\d+\.4s"),
        (Target("x86_64-unknown-linux-gnu", "x86-64", "", 4, 16), r"mulps\s.*xmm"),
        (Target("x86_64-unknown-linux-gnu", "haswell", "", 8, 16), r"vfmadd\d+ps\s.*ymm"),
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "", 16, 32), r"vfmadd\d+ps\s.*zmm31"),
    ],
    ids=lambda value: getattr(value, "cpu", ""),
)
def test_a_step_compiles_to_each_processors_own_vector_instructions(
    target, instruction, monkeypatch
):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    texts, trial = [*pool.source(target).parts()], Trial(gpunet.networks.lenet5_modern((1, 16, 16)))
    monkeypatch.setattr(
        "gpunet.engines.compiled.engine.Program",
        lambda loop, *_: texts.extend(driver.source(loop, target)[0].parts()),
    )
    trial.trainer(CompiledEngine(trial.network, CpuBackend(), target), 32)
    assembly = "".join(jit.machine(target).emit_assembly(jit.optimised(t, target)) for t in texts)
    assert re.search(instruction, assembly)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """An empty cache, and a list that grows with each compilation."""
    pool.pool()
    done, source = [], driver.source
    monkeypatch.setenv("GPUNET_CACHE", str(tmp_path))
    monkeypatch.setattr(driver, "source", lambda *given: done.append(1) or source(*given))
    return done


def trained(optimizer=Sgd(), target=None):  # noqa: B008
    """As a new process would."""
    jit._loaded.clear()
    trial = Trial(gpunet.networks.linear(5, 3))
    trial.recipe, trial.state = replace(trial.recipe, optimizer=optimizer), trial.state[:1]
    trainer = trial.trainer(CompiledEngine(trial.network, CpuBackend(), target), 4)
    trainer.run([trial.steps(2, 4, 0.1)])
    return trainer.state(0).tobytes()


def test_code_is_compiled_once_and_again_for_another_formula_target_or_compiler(
    compilations, monkeypatch
):
    def halved(factor):
        @dataclass(frozen=True)
        class Damped(Sgd):
            def update(self, w, g, state, c):
                return [w - factor * c[0] * g]

        return Damped()

    assert trained() == trained() and len(compilations) == 1
    assert len({trained(), trained(halved(0.5)), trained(halved(0.25))}) == 3
    trained(target=replace(host(), registers=15))
    assert len(compilations) == 4
    monkeypatch.setattr(jit, "_compiler", lambda: "edited")
    trained()
    assert len(compilations) == 5


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-99] + bytes([b[-99] ^ 1]) + b[-98:]],
)
def test_a_damaged_cache_costs_one_compilation(damage, compilations, tmp_path):
    wanted, (file,) = trained(), tmp_path.glob("compiled/*")
    file.write_bytes(damage(file.read_bytes()))
    assert trained() == trained() == wanted
    assert len(compilations) == 2


def test_code_from_another_users_file_is_not_run(compilations, monkeypatch):
    trained()
    monkeypatch.setattr(os, "getuid", lambda: 12345)
    trained()
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_costs_a_compilation_each_time(compilations, tmp_path):
    (tmp_path / "compiled").write_text("a file in the folder's way")
    assert trained() == trained() and len(compilations) == 2


def test_the_cache_is_bounded_and_code_is_freed_with_its_model(compilations, tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "CACHED_FILES", 3)
    jit._loaded.clear()
    for inputs in range(2, 9):
        gpunet.Model(gpunet.networks.linear(inputs, 2)).outputs(np.ones((1, inputs)))
    gc.collect()
    assert len(compilations) == 7 and 0 < len(list(tmp_path.glob("compiled/*"))) <= 3
    assert not jit._loaded


def test_a_user_without_a_home_folder_only_has_no_cache(compilations, monkeypatch):
    monkeypatch.setenv("GPUNET_CACHE", "~no-such-user/cache")
    assert trained() == trained() and len(compilations) == 2


def test_a_program_that_is_compiled_in_parts_is_the_same_program(compilations, monkeypatch):
    """Ctrl-C is seen between them."""

    def difference():
        jit._loaded.clear()
        return Trial(EVERY_KIND, 9).difference(CompiledEngine(EVERY_KIND, CpuBackend()))

    monkeypatch.setattr(jit, "_read", lambda key: None)
    whole, parts, optimised = difference(), [], jit.optimised
    monkeypatch.setattr(ir, "_PART", 5000)
    monkeypatch.setattr(jit, "optimised", lambda *given: parts.append(1) or optimised(*given))
    assert difference() == whole < 1e-4 and len(parts) > 10


def test_the_pictures_size_does_not_swell_the_cached_code(compilations, tmp_path):
    model = gpunet.Model(gpunet.networks.linear(200 * 200, 2), scaling="pictures")
    model.fit(np.ones((2, 200, 200), np.uint8), [0, 1], recipe="best", epochs=1)
    assert 0 < max(file.stat().st_size for file in tmp_path.glob("compiled/*")) < 100_000
