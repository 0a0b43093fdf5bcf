"""The CTC loss, against a sum over every path, PyTorch and finite differences."""

from itertools import groupby, product

import numpy as np
import pytest

from gpunet.backend.cupy.gpu import GpuBackend
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.network import Network
from gpunet.core.scaling import InputTransform
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Job, Steps
from gpunet.engines.choice import Engines
from gpunet.layers import Conv
from gpunet.optimizers import Adam
from gpunet.reader import loss
from gpunet.reader.ctc import ctc
from gpunet.reader.loss import LineLoss

CLASSES, FRAMES, ROWS = 3, 5, 7


def log_softmax(scores):
    return scores - np.logaddexp.reduce(scores, 0)


def padded(texts, length):
    return np.array([[*text, *[0] * (length - len(text))] for text in texts]).T


def over_every_path(log_p, text):
    """The text's probability, and the part of it that passes through each class and frame."""
    through, frames = np.zeros_like(log_p), range(log_p.shape[1])
    for path in product(range(len(log_p)), repeat=len(frames)):
        if tuple(label for label, _ in groupby(path) if label) == text:
            through[path, frames] += np.exp(log_p[path, frames].sum())
    return through[:, 0].sum(), through


def test_loss_and_shares_are_sums_over_every_path():
    texts = [text for length in range(5) for text in product((1, 2), repeat=length)]
    log_p = log_softmax(2 * np.random.default_rng(0).normal(size=(CLASSES, FRAMES, len(texts))))
    losses, shares = ctc(log_p, padded(texts, FRAMES))
    impossible = 0
    for n, text in enumerate(texts):
        total, through = over_every_path(log_p[..., n], text)
        impossible += not total
        assert losses[n] == pytest.approx(-np.log(total) if total else 0)
        np.testing.assert_allclose(shares[..., n], through / (total or 1), atol=1e-12)
    assert impossible == 8  # four characters with two or three repeats need six frames or more


def line_loss(y, t):
    flat = (x.reshape(-1, x.shape[-1]) for x in (y, t))
    rule = LineLoss(len(y) - 4)
    losses, dy = CpuBackend(dtype=np.float64).evaluate(rule.value_and_gradient, *flat)
    return losses, dy.reshape(y.shape)


def test_long_lines_agree_with_pytorch():
    torch = pytest.importorskip("torch")
    random, lengths = np.random.default_rng(1), [0, 1, 40, 130]
    texts = [random.integers(1, 6, length) for length in lengths]
    y, t = 4 * random.normal(size=(10, 300, 4)), np.zeros((10, 300, 4))
    t[loss.LABELS], t[loss.ALLOWED] = padded(texts, 300), loss.ANY
    losses, dy = line_loss(y, t)

    scores = torch.tensor(y[:6], requires_grad=True)
    log_p, labels = scores.log_softmax(0).permute(1, 2, 0), torch.tensor(np.concatenate(texts))
    theirs = torch.nn.functional.ctc_loss(log_p, labels, [300] * 4, lengths, reduction="none")
    theirs.sum().backward()
    np.testing.assert_allclose(losses, theirs.detach(), rtol=1e-10)
    np.testing.assert_allclose(dy[:6], scores.grad, atol=1e-9)
    assert not dy[6:].any()


def marked_targets(samples):
    random, t = np.random.default_rng(2), np.zeros((ROWS, FRAMES, samples))
    t[loss.LABELS, :2] = [[2], [1]]
    t[loss.ALLOWED] = [[2], [2], [0], [1], [loss.ANY]]
    t[loss.BOX_WEIGHTS], t[loss.BOXES] = random.random(t.shape[1:]), random.normal(size=t[3:].shape)
    return t


def test_known_places_rule_paths_out():
    y, t = np.random.default_rng(3).normal(size=(ROWS, FRAMES, 1)), marked_targets(1)
    t[loss.BOX_WEIGHTS] = 0
    log_p = log_softmax(y[:CLASSES, :, 0])
    log_p[1, :3] = log_p[2, 2:4] = -np.inf
    assert line_loss(y, t)[0] == pytest.approx(-np.log(over_every_path(log_p, (2, 1))[0]))


def test_the_gradient_with_boxes_matches_finite_differences():
    y, t = np.random.default_rng(4).normal(size=(ROWS, FRAMES, 1)), marked_targets(1)
    steps = 1e-6 * np.eye(y.size).reshape(ROWS, FRAMES, -1)
    up, down = (line_loss(y + each, t.repeat(y.size, 2))[0] for each in (steps, -steps))
    np.testing.assert_allclose(line_loss(y, t)[1].ravel(), (up - down) / 2e-6, atol=1e-7)


NETWORK = Network((1, 2, FRAMES), [Conv(3, (2, 3), 1, (0, 1), activation="relu"), Conv(ROWS, 1)])


def trained(engine):
    random, adam = np.random.default_rng(5), Adam()
    state = np.pad(NETWORK.initial(random)[None], ((0, 2), (0, 0)))
    inputs = random.normal(size=(18, 2 * FRAMES)).astype(np.float32)
    targets = np.ascontiguousarray(marked_targets(18).reshape(-1, 18).T, np.float32)
    coefficients = adam.coefficients(np.full(2, 0.01), np.arange(2)).astype(np.float32)
    with engine.backend.active():
        trainer = engine.trainer(Job(InputTransform((1, 2, FRAMES)), LineLoss(CLASSES), adam, 10))
        trainer.set_state(0, state)
        trainer.set_data(inputs, targets)
        return trainer.run([Steps(np.arange(18, dtype=np.int32), coefficients)]), trainer.state(0)


def check_against_numpy(engine):
    for ours, numpy in zip(
        trained(engine), trained(ArrayEngine(NETWORK, CpuBackend())), strict=True
    ):
        np.testing.assert_allclose(ours, numpy, rtol=1e-4, atol=1e-5)


def test_the_compiled_engine_trains_as_numpy_does():
    pytest.importorskip("llvmlite")
    check_against_numpy(Engines(NETWORK, "cpu", "fused").pick(10))


def test_the_gpu_trains_as_numpy_does(gpu):
    check_against_numpy(ArrayEngine(NETWORK, GpuBackend()))
