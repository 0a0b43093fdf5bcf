"""The classic networks, built from the general layers."""

import math
import re
import runpy
import string
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpunet.backend.geometry import Shape, framed
from gpunet.codes import PRINTABLE
from gpunet.core.network import Network, is_shape
from gpunet.errors import GpunetError, NetworkError
from gpunet.keywords import explained
from gpunet.layers import (
    BatchNorm,
    Conv,
    Custom,
    Dense,
    Dropout,
    GlobalAvgPool,
    Layer,
    Local,
    MaxPool,
    Rbf,
    Subsample,
)
from gpunet.layers.settings import number

C3_TABLE = (
    *((0, 1, 2), (1, 2, 3), (2, 3, 4), (3, 4, 5), (0, 4, 5), (0, 1, 5)),
    *((0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 5), (0, 3, 4, 5), (0, 1, 4, 5), (0, 1, 2, 5)),
    *((0, 1, 3, 4), (1, 2, 4, 5), (0, 2, 3, 5)),
    (0, 1, 2, 3, 4, 5),
)
"""The S2 maps that each of C3's maps reads."""

GROUP = 16
"""How many samples `convnet` normalises together. They fill a vector, and fit the cache."""

NAMES = "lenet5, lenet5-modern, convnet, mlp, a name like mlp-300-100, linear, local or a .py file"
MNIST_SHAPE = (1, 28, 28)

Classes = int | Sequence[int] | Sequence[str]
"""How many classes there are, or the classes themselves."""


def lenet5(
    input_shape: Shape = (1, 32, 32),
    outputs: Classes = 10,
    *,
    code: str | None = None,
    train_centres: bool = False,
) -> Network:
    """LeNet-5 as published by LeCun, Bottou, Bengio and Haffner in 1998.

    Classes that are single printable characters get their bitmaps as centres, and any others an
    error-correcting code, unless `code` says otherwise.

    The initial weights are ours. Small ones at the top leave the layers below a low curvature, so
    that the paper's recipe gives them long steps.
    """
    characters = _characters(outputs)
    code = code or ("bitmap" if characters else "error-correcting")
    tanh = "scaled_tanh"
    front = [
        Conv(6, 5, gain=1.4, activation=tanh, name="C1"),
        Subsample(2, activation=tanh, name="S2"),
        Conv(16, 5, table=C3_TABLE, gain=1.4, activation=tanh, name="C3"),
        Subsample(2, activation=tanh, name="S4"),
    ]
    back = [
        Conv(
            120, Network(input_shape, front).output_shape[1:], gain=0.6, activation=tanh, name="C5"
        ),
        Dense(84, gain=0.3, activation=tanh, name="F6"),
        Rbf(_count(outputs), code, characters, train_centres, name="OUTPUT"),
    ]
    return Network(input_shape, front + back)


def lenet5_modern(input_shape: Shape = (1, 32, 32), outputs: Classes = 10) -> Network:
    """LeNet-5 as it is taught today: ReLU, max pooling, a full C3, and logits for a softmax."""
    front = [
        Conv(6, 5, activation="relu", name="C1"),
        MaxPool(2, name="S2"),
        Conv(16, 5, activation="relu", name="C3"),
        MaxPool(2, name="S4"),
    ]
    back = [
        Conv(120, Network(input_shape, front).output_shape[1:], activation="relu", name="C5"),
        Dense(84, activation="relu", name="F6"),
        Dense(_count(outputs), name="OUTPUT"),
    ]
    return Network(input_shape, front + back)


@explained()
def convnet(
    input_shape: Shape = MNIST_SHAPE,
    outputs: Classes = 10,
    *,
    maps: int | None = None,
    aligned: bool = False,
) -> Network:
    """A small modern network for pictures or signals, in blocks that each halve the sides.

    A block is two convolutions with batch normalisation and ReLU, or one while its input is large,
    and max pooling. The last block has `maps` maps, and each earlier one half of the next one's.
    A signal's last maps are averaged, so that a pattern counts alike wherever it lies,
    unless the signals are `aligned`, as spectra are.
    """
    if not is_shape(input_shape) or len(input_shape) == 1:
        raise NetworkError(
            f"convnet takes (maps, length) or (maps, height, width), not {input_shape}."
        )
    (channels, *sides), signal = input_shape, len(input_shape) == 2
    maps = number("maps", maps, 1, whole=True) if maps else 64 if signal or channels == 1 else 128
    blocks = max(1, math.ceil(math.log2(max(sides) / (32 if signal else 5))))
    layers: list[Layer] = []
    for block in range(1, blocks + 1):
        width = max(maps >> blocks - block, min(maps, 16))
        for part in "ab" if math.prod(sides) <= 1600 else "a":
            layers += [
                Conv(width, 5 if signal else 3, padding="same", name=f"C{block}{part}"),
                BatchNorm(group=GROUP, activation="relu", name=f"N{block}{part}"),
            ]
        layers.append(MaxPool(window := tuple(1 + (n > 2) for n in sides), name=f"P{block}"))
        sides = [n // step for n, step in zip(sides, window, strict=True)]
    layers += [GlobalAvgPool(name="MEAN")] * (signal and not aligned)
    return Network(input_shape, [*layers, Dense(_count(outputs), name="OUTPUT")])


@explained()
def mlp(
    inputs: int | Shape = 784,
    hidden: Iterable[int] = (300,),
    outputs: Classes = 10,
    *,
    activation: str | None = "scaled_tanh",
    output_activation: str | None = None,
) -> Network:
    """Fully connected layers H1, H2, ... and OUTPUT."""
    layers = [Dense(n, activation=activation, name=f"H{i}") for i, n in enumerate(hidden, 1)]
    last = Dense(_count(outputs), activation=output_activation, name="OUTPUT")
    return Network(math.prod(inputs) if isinstance(inputs, tuple) else inputs, [*layers, last])


def table_mlp(inputs: int, outputs: Classes, samples: int) -> Network:
    """Two ReLU layers of 64 to 256 units, about twice the root of the number of rows.

    Small initial weights make it start from a smooth function. The smallest has dropout too.
    """
    units = 2 ** min(max(round(math.log2(2 * math.sqrt(samples))), 6), 8)
    hidden: list[Layer] = []
    for n in (1, 2):
        hidden.append(Dense(units, gain=0.5, activation="relu", name=f"H{n}"))
        hidden += [Dropout(0.2, name=f"D{n}")] * (units == 64)
    return Network(inputs, [*hidden, Dense(_count(outputs), gain=0.5, name="OUTPUT")])


def linear(inputs: int | Shape = 784, outputs: Classes = 10) -> Network:
    return mlp(inputs, (), outputs)


def three_layer(inputs: int, hidden: int, outputs: int) -> Network:
    """The textbook back-propagation network: input, hidden and output layer, with sigmoids."""
    return mlp(inputs, (hidden,), outputs, activation="sigmoid", output_activation="sigmoid")


def teaching(squashed: bool = False) -> Network:
    """3071-5-4-1 with sigmoids. The output is linear, or a sigmoid too if `squashed`."""
    last = "sigmoid" if squashed else None
    return mlp(3071, (5, 4), 1, activation="sigmoid", output_activation=last)


def local(input_shape: Shape = MNIST_SHAPE, outputs: Classes = 10) -> Network:
    """Two layers with windows like a convolution's, but no shared weights."""
    return Network(
        input_shape,
        [
            Local(4, 5, stride=2, padding="same", activation="scaled_tanh", name="L1"),
            Local(8, 5, stride=2, padding="same", activation="scaled_tanh", name="L2"),
            Dense(_count(outputs), name="OUTPUT"),
        ],
    )


def named(
    name: str,
    sample_shape: Shape = MNIST_SHAPE,
    outputs: Classes = 10,
    samples: int = 60_000,
    aligned: bool = False,
) -> Network:
    """The network that `--network` means, fitted to the data's samples and classes.

    A Python file is run, and must define `network(input_shape, outputs)`.
    """
    if name.endswith(".py"):
        return _from_file(Path(name), sample_shape, _count(outputs))
    if name == "mlp":
        return table_mlp(math.prod(sample_shape), outputs, samples)
    if re.fullmatch(r"linear|mlp(-[0-9]+)+", name):
        return mlp(sample_shape, map(int, name.split("-")[1:]), outputs)
    if name not in ("lenet5", "lenet5-modern", "convnet", "local"):
        raise NetworkError(f"Unknown network {name!r}. Use {NAMES}.")
    if len(sample_shape) == 1:
        raise NetworkError(f"{name} is for pictures, but the data is plain features. Try mlp.")
    if name == "convnet":
        return convnet(sample_shape, outputs, aligned=aligned)
    if name == "local":
        return local(sample_shape, outputs)
    return (lenet5 if name == "lenet5" else lenet5_modern)(framed(sample_shape), outputs)


def suited(sample_shape: Shape, mnist_digits: bool = False) -> str:
    """The name of a network that suits such data. LeNet-5 gets the digits it was designed for."""
    if len(sample_shape) == 1 or min(sample_shape[1:]) < 8:
        return "mlp"
    return "lenet5" if mnist_digits and min(sample_shape[1:]) >= 16 else "convnet"


def custom_layers(path: Path) -> list[type[Custom]]:
    """Run a Python file, and return the custom layers that it defines or imports."""
    classes = (value for value in _run(path).values() if isinstance(value, type))
    return [kind for kind in classes if issubclass(kind, Custom)]


def _run(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise NetworkError(f"There is no Python file {path}.")
    with _blaming(path):
        return runpy.run_path(str(path))


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Report a slip in the user's own code by its file and line."""
    try:
        yield
    except GpunetError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        place = lines[-1] if lines else ""
        raise NetworkError(f"{path}{place}: {type(error).__name__}: {error}") from error


def _from_file(path: Path, sample_shape: Shape, outputs: int) -> Network:
    build = _run(path).get("network")
    with _blaming(path):
        network = build(sample_shape, outputs) if callable(build) else None
    if not isinstance(network, Network):
        raise NetworkError(
            f"{path} must define network(input_shape, outputs), returning a gpunet.Network."
        )
    return network


def _count(outputs: Classes) -> int:
    return len(outputs) if isinstance(outputs, Iterable) else outputs


def _characters(outputs: Classes) -> str | None:
    """The classes as one string, if each is a printable character."""
    if not isinstance(outputs, Iterable):
        return string.digits[:outputs] if outputs <= 10 else PRINTABLE if outputs == 95 else None
    names = [str(name) for name in outputs]
    return "".join(names) if all(len(name) == 1 and name in PRINTABLE for name in names) else None
