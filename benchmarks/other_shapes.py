"""Networks and batch sizes that are not in the suite, to show what its tuning does not reach.

python benchmarks/other_shapes.py [NAME ...]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import gpunet
from gpunet import Network
from gpunet.layers import Conv, Dense, Local, MaxPool, Subsample
from gpunet.networks import lenet5, mlp


def conv(maps: int, size: int, stride: int = 1, same: bool = False) -> Conv:
    return Conv(maps, size, stride, "same" if same else 0, activation="relu")


PHOTO = [conv(32, 3, same=True), conv(32, 3), MaxPool(2), conv(64, 3, same=True), MaxPool(2)]
LARGE = [conv(8, 5), MaxPool(4), conv(16, 3), MaxPool(4), Dense(4)]
SIGNAL = [conv(16, 9), MaxPool(4), conv(32, 7), MaxPool(4), Dense(5)]
SHAPES = {
    "photo": (Network((3, 32, 32), [*PHOTO, Dense(256, activation="relu"), Dense(10)]), (5, 50)),
    "large": (Network((3, 256, 256), LARGE), (1, 8)),
    "strided": (
        Network((3, 96, 96), [conv(24, 7, 2), conv(48, 3, 2), MaxPool(3), Dense(20)]),
        (1, 16),
    ),
    "deep": (
        Network((64, 8, 8), [conv(128, 1), conv(128, 3, same=True), MaxPool(8), Dense(10)]),
        (1, 48),
    ),
    "signal": (Network((4, 1000), SIGNAL), (1, 24)),
    "local": (Network((3, 24, 24), [Local(6, 4, 2), Subsample(2), Dense(10)]), (1, 17)),
    "lenet5-95": (lenet5((1, 32, 32), 95), (4, 20)),
    "iris": (mlp(4, (64,), 3), (1, 8)),
    "table": (mlp(57, (256, 256), 26), (3, 100)),
    "narrow": (mlp(3071, (5, 4), 2), (1, 16)),
    "mlp-2048": (mlp(1024, (2048, 2048), 1000), (10, 64)),
    "lenet5": (lenet5(), (12, 5000)),
}


def seconds(call: Callable[[], object]) -> float:
    """The median of five turns of about 0.05 s."""
    call()
    turns = []
    for _ in range(5):
        start, calls = time.perf_counter(), 0
        while (taken := time.perf_counter() - start) < 0.05:
            call()
            calls += 1
        turns.append(taken / calls)
    time.sleep(0.1)  # for its threads to stop spinning
    return float(np.median(turns))


def row(name: str, network: Network, batch: int) -> list[str]:
    random = np.random.default_rng(0)
    count = batch * max(
        12, int(2e9 / (batch * network.connections + 10 * network.parameters + 1e4))
    )
    x = random.integers(0, 256, (count, *network.input_shape), np.uint8)
    model, clock = gpunet.Model(network, device="cpu", scaling="pictures"), []
    settings = {"epochs": 1, "batch_size": batch, "distort": 0, "lr": 1e-4}
    for _ in range(2):  # the first compiles
        model.fit(x, np.arange(count) % 2, **settings, progress=lambda p: clock.append(p.seconds))
    with tempfile.TemporaryDirectory() as folder:
        whole, cut = (str(Path(folder, file)) for file in ("whole.onnx", "cut.onnx"))
        gpunet.export_onnx(model, whole)
        onnx.utils.extract_model(whole, cut, ["input"], ["outputs"])  # without the softmax
        session = onnxruntime.InferenceSession(cut)
    given = {
        "input": x[:batch].astype(np.float32).reshape(batch, *session.get_inputs()[0].shape[1:])
    }
    ours, theirs = (lambda: model.outputs(x[:batch])), (lambda: session.run(None, given)[0])
    np.testing.assert_allclose(ours(), theirs(), rtol=1e-3, atol=1e-3)
    own, peer = seconds(ours), seconds(theirs)
    flops = (6 * network.connections - 2 * network.stages[0].connections) * count / clock[-1]
    speeds = f"{count / clock[-1]:,.0f}", f"{flops / 1e9:.0f}", f"{batch / own:,.0f}"
    return [f"{name}, {batch}", *speeds, f"{peer / own:.2f}x"]


if __name__ == "__main__":
    print("| network, batch | training/s | GFLOP/s | inference/s | against onnxruntime |")
    print("|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or SHAPES:
        for batch in SHAPES[name][1]:
            print(f"| {' | '.join(row(name, SHAPES[name][0], batch))} |", flush=True)
