"""Every layer, loss, optimizer and warp as plain loops in float64.

Of gpunet it reads the layers' settings only. Parameters are {"layer.name": array}.
"""

import itertools
import math

import numpy as np

from gpunet.layers import (
    AvgPool,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    GlobalAvgPool,
    Local,
    MaxPool,
    Rbf,
    Subsample,
)
from gpunet.losses import CrossEntropy, Distance, Map
from gpunet.optimizers import Adam, Sgd

ACTIVATIONS = {
    None: (lambda a: a, np.ones_like),
    "scaled_tanh": (
        lambda a: 1.7159 * np.tanh(2 * a / 3),
        lambda a: 1.7159 * 2 / 3 / np.cosh(2 * a / 3) ** 2,
    ),
    "tanh": (np.tanh, lambda a: 1 / np.cosh(a) ** 2),
    "leaky_relu": (lambda a: np.where(a > 0, a, a / 100), lambda a: np.where(a > 0, 1, 0.01)),
    "sigmoid": (lambda a: 1 / (1 + np.exp(-a)), lambda a: 1 / (2 + 2 * np.cosh(a))),
    "relu": (lambda a: np.maximum(a, 0), lambda a: 1.0 * (a > 0)),
}
"""Each function, and its slope."""


def distance(got, wanted):
    """The norm of the difference, relative to the wanted values'. Takes arrays or dicts of them."""
    if isinstance(wanted, dict):
        assert {k: v.shape for k, v in got.items()} == {k: v.shape for k, v in wanted.items()}
        got, wanted = (np.concatenate([each[k].ravel() for k in wanted]) for each in (got, wanted))
    assert np.shape(got) == np.shape(wanted)
    return np.linalg.norm(np.subtract(got, wanted)) / max(np.linalg.norm(wanted), 1e-3)


def activations(network, parameters, inputs):
    """{layer: (samples, *shape)}"""
    trail = _forward(network, parameters, inputs)
    return {stage.name: y for stage, (_, y) in zip(network.stages, trail[1:], strict=True)}


def outputs(network, parameters, inputs):
    """(samples, outputs)"""
    return _forward(network, parameters, inputs)[-1][1].reshape(len(inputs), -1)


def gradients(network, parameters, loss, inputs, targets):
    """The mean loss, and {name: its gradient} for the trainable parameters."""
    return _backward(network, parameters, loss, inputs, targets, range(len(inputs)), power=1)[:2]


def curvature(network, parameters, loss, inputs, targets):
    """The mean Gauss-Newton diagonal: back-propagation with weights, inputs and slopes squared."""
    return _backward(network, parameters, loss, inputs, targets, range(len(inputs)), power=2)[1]


def sample_loss(loss, y, target):
    """The loss, its gradient by y, and what the Gauss-Newton pass starts from."""
    t = np.eye(len(y))[target] if np.ndim(target) == 0 else np.float64(target)
    if isinstance(loss, Map):
        d = loss.scale * y
        total = math.exp(-loss.j) + sum(math.exp(-each) for each in d)
        return d[target] + math.log(total), loss.scale * (t - np.exp(-d) / total), loss.scale * t
    if isinstance(loss, Distance):
        return loss.scale * y[target], loss.scale * t, loss.scale * t
    if isinstance(loss, CrossEntropy):
        p = np.exp(y) / sum(np.exp(y))
        return -math.log(p[target]), p - t, p * (1 - p)
    wanted = t if np.ndim(target) else np.where(t, 1, loss.low)
    return sum((y - wanted) ** 2) / 2, y - wanted, np.ones(len(y))


def update(optimizer, w, g, memory, rate, step):
    """The textbook's rule: w after step 0, 1, ... `memory` is a dict that starts empty."""
    if isinstance(optimizer, Sgd):
        memory["v"] = optimizer.momentum * memory.get("v", 0) + g
        return w - rate * memory["v"]
    assert isinstance(optimizer, Adam)
    memory["m"] = optimizer.beta1 * memory.get("m", 0) + (1 - optimizer.beta1) * g
    memory["v"] = optimizer.beta2 * memory.get("v", 0) + (1 - optimizer.beta2) * g**2
    m = memory["m"] / (1 - optimizer.beta1 ** (step + 1))
    v = memory["v"] / (1 - optimizer.beta2 ** (step + 1))
    return w - rate * (m / (np.sqrt(v) + optimizer.epsilon) + optimizer.decay * w)


def train(network, parameters, loss, optimizer, batches, rates):
    """The parameters after a step on each (inputs, targets, keys), and the summed sample losses."""
    parameters = {name: np.array(value, float) for name, value in parameters.items()}
    memory, total = {name: {} for name in parameters}, 0.0
    for step, (batch, rate) in enumerate(zip(batches, rates, strict=True)):
        mean, slopes, statistics = _backward(network, parameters, loss, *batch, power=1)
        total += mean * len(batch[0])
        for name, own in statistics.items():
            parameters[name] = 0.9 * parameters[name] + 0.1 * own
        for name, g in slopes.items():
            parameters[name] = update(optimizer, parameters[name], g, memory[name], rate, step)
    return parameters, total


def warp(picture, numbers):
    """A (maps, height, width) picture under a (2, terms) warp, as `gpunet.engines.warp` has it."""
    _, height, width = picture.shape
    grid, warped = math.isqrt(numbers.shape[1] - 3), np.zeros(picture.shape)
    for row, column in np.ndindex(height, width):
        terms = [1, row - (height - 1) / 2, column - (width - 1) / 2]
        v, u = row * (grid - 1) / max(height - 1, 1), column * (grid - 1) / max(width - 1, 1)
        terms += [_tent(v - i) * _tent(u - j) for i, j in np.ndindex(grid, grid)]
        down, right = np.float64(numbers) @ terms
        y, x = min(max(row + down, 0), height - 1), min(max(column + right, 0), width - 1)
        for i, j in itertools.product({math.floor(y), math.ceil(y)}, {math.floor(x), math.ceil(x)}):
            warped[:, row, column] += _tent(y - i) * _tent(x - j) * picture[:, i, j]
    return warped


def _tent(offset):
    return max(0.0, 1 - abs(offset))


def _own(stage, parameters):
    prefix = f"{stage.name}."
    return {
        k.removeprefix(prefix): np.asarray(v, float)
        for k, v in parameters.items()
        if k.startswith(prefix)
    }


def _forward(network, parameters, inputs, keys=None):
    """For the input and then each layer, all samples' values before and after the activation.

    With the samples' keys it is training.
    """
    trail = [(None, np.asarray(inputs, float).reshape(-1, *network.input_shape))]
    for number, stage in enumerate(network.stages):
        layer, own, x = stage.layer, _own(stage, parameters), trail[-1][1]
        if isinstance(layer, BatchNorm):
            a = _normalised(layer, own, x, training=keys is not None)
        elif isinstance(layer, Dropout):
            a = x if keys is None else x * _mask(layer, number, keys, x.shape)
        else:
            a = np.array([_layer_forward(layer, own, sample) for sample in x])
        trail.append((a, ACTIVATIONS[layer.activation][0](a)))
    return trail


def _layer_forward(layer, own, x):
    if isinstance(layer, Rbf):
        return np.array([sum((x.ravel() - centre) ** 2) for centre in own["centres"]])
    shape, units = _wiring(layer, x)
    a = np.zeros(shape)
    for unit, bias, links in units:
        a[unit] = own["bias"][bias] if own else 0
        for weight, sources in links:
            a[unit] += (own["weight"][weight] if own else 1 / len(sources)) * sum(
                x[s] for s in sources
            )
    return a


def _backward(network, parameters, loss, inputs, targets, keys, power):
    """The mean loss, the gradients or curvatures, and the batch's statistics."""
    trail, totals, statistics = _forward(network, parameters, inputs, keys), {}, {}
    y = trail[-1][1]
    each = [sample_loss(loss, row.ravel(), t) for row, t in zip(y, targets, strict=True)]
    dy = np.reshape([own[power] for own in each], y.shape) / len(y)
    for i, stage in reversed(list(enumerate(network.stages))):
        layer, own, x = stage.layer, _own(stage, parameters), trail[i][1]
        da = dy * ACTIVATIONS[layer.activation][1](trail[i + 1][0]) ** power
        if isinstance(layer, BatchNorm):
            dy, slopes = _normalised_back(layer, own, x, da, power)
            statistics |= {f"{stage.name}.{k}": v for k, v in _statistics(layer, own, x).items()}
        elif isinstance(layer, Dropout):
            dy, slopes = da * _mask(layer, i, keys, x.shape) ** power, {}
        else:
            dy, parts = zip(
                *(_layer_back(layer, own, *pair, power) for pair in zip(x, da, strict=True)),
                strict=True,
            )
            dy, slopes = (
                np.array(dy),
                {name: sum(part[name] for part in parts) for name in parts[0]},
            )
        totals |= {f"{stage.name}.{name}": slope for name, slope in slopes.items()}
    return np.mean([own[0] for own in each]), totals, statistics


def _mask(layer, number, keys, shape):
    mask = np.zeros((shape[0], math.prod(shape[1:])))
    for sample, unit in np.ndindex(mask.shape):
        h = (int(keys[sample]) + unit * 0x9E3779B9 + number * 0x632BE5AB) % 2**32
        h = (h ^ h >> 16) * 0x7FEB352D % 2**32
        h = (h ^ h >> 15) * 0x846CA68B % 2**32
        mask[sample, unit] = ((h ^ 2**31) / 2**32 > layer.rate) / (1 - layer.rate)
    return mask.reshape(shape)


def _groups(layer, x):
    """Each map, with the index of one group's values in it."""
    size = layer.group or len(x)
    starts = range(0, len(x), size)
    return [(m, (slice(start, start + size), m)) for start in starts for m in range(x.shape[1])]


def _normalised(layer, own, x, training):
    a = np.zeros(x.shape)
    for m, at in _groups(layer, x):
        running = own["running_mean"][m], own["running_var"][m]
        mean, variance = (x[at].mean(), x[at].var()) if training else running
        a[at] = own["weight"][m] * (x[at] - mean) / math.sqrt(variance + 1e-5) + own["bias"][m]
    return a


def _normalised_back(layer, own, x, da, power):
    """Through the whole Jacobian. The curvature takes the statistics as constants."""
    dx, slopes = np.zeros(x.shape), {name: np.zeros(x.shape[1]) for name in ("weight", "bias")}
    for m, at in _groups(layer, x):
        deviation, n = math.sqrt(x[at].var() + 1e-5), x[at].size
        normal, d = ((x[at] - x[at].mean()) / deviation).ravel(), da[at].ravel()
        jacobian = np.eye(n) - (1 + np.outer(normal, normal)) / n * (power == 1)
        dx[at] = ((own["weight"][m] / deviation) ** power * jacobian @ d).reshape(x[at].shape)
        slopes["weight"][m] += d @ normal**power
        slopes["bias"][m] += d.sum()
    return dx, slopes


def _statistics(layer, own, x):
    means, variances = np.zeros((2, x.shape[1]))
    for m, at in _groups(layer, x):
        share = len(x[at]) / len(x)
        means[m] += share * (x[at].mean() if x[at].size > 1 else own["running_mean"][m])
        variances[m] += share * (x[at].var(ddof=1) if x[at].size > 1 else own["running_var"][m])
    return {"running_mean": means, "running_var": variances}


def _layer_back(layer, own, x, da, power):
    dx, slopes = np.zeros(x.shape), {name: np.zeros(value.shape) for name, value in own.items()}
    if isinstance(layer, Rbf):
        for unit, centre in enumerate(own["centres"]):
            pull = 2 * da[unit] * (x.ravel() - centre) ** (2 - power)
            dx += pull.reshape(x.shape)
            slopes["centres"][unit] = (-1) ** power * pull
        return dx, slopes if layer.trainable else {}
    for unit, bias, links in _wiring(layer, x)[1]:
        if own:
            slopes["bias"][bias] += da[unit]
        for weight, sources in links:
            if own:
                slopes["weight"][weight] += da[unit] * sum(x[s] for s in sources) ** power
            for source in sources:
                dx[source] += (
                    da[unit] * (own["weight"][weight] if own else 1 / len(sources)) ** power
                )
    return dx, slopes


def _wiring(layer, x):
    """The output's shape, and for each unit: its index, its bias's, and its links.

    A link is the index of a weight, and those of the inputs whose sum that weight multiplies.
    """
    if isinstance(layer, Dense):
        sources = list(enumerate(np.ndindex(x.shape)))
        units = [(u, u, [((u, i), [s]) for i, s in sources]) for u in range(layer.units)]
        return (layer.units,), units
    return (_windows if isinstance(layer, Conv | Local) else _pools)(layer, x)


def _pools(layer, x):
    if isinstance(layer, GlobalAvgPool):
        maps = [[(m, *at) for at in np.ndindex(x.shape[1:])] for m in range(len(x))]
        return x.shape[:1], [(m, m, [(m, sources)]) for m, sources in enumerate(maps)]
    size = np.broadcast_to(layer.size, x.ndim - 1)
    shape, units = (len(x), *(x.shape[1:] // size)), []
    for m, *at in np.ndindex(shape):
        window = [(m, *(at * size + step[::-1])) for step in np.ndindex(*size[::-1])]
        assert isinstance(layer, Subsample | MaxPool | AvgPool)
        sources = [max(window, key=x.__getitem__)] if isinstance(layer, MaxPool) else window
        units.append(((m, *at), m, [(m, sources)]))
    return shape, units


def _windows(layer, x):
    sides = np.array(x.shape[1:])
    size, stride = (np.broadcast_to(each, len(sides)) for each in (layer.size, layer.stride))
    if layer.padding == "same":
        positions = -(-sides // stride)
        before = np.maximum((positions - 1) * stride + size - sides, 0) // 2
    else:
        before = np.broadcast_to(layer.padding, len(sides))
        positions = (sides + 2 * before - size) // stride + 1
    table = layer.table or [range(len(x))] * layer.maps
    pairs = [(m, source) for m in range(layer.maps) for source in table[m]]
    shared, units = isinstance(layer, Conv), []
    for at in np.ndindex(*positions):
        corner, links = (at * stride - before).tolist(), [[] for _ in range(layer.maps)]
        for step in np.ndindex(*size):
            pixel = [c + s for c, s in zip(corner, step, strict=True)]
            if all(0 <= p < n for p, n in zip(pixel, x.shape[1:], strict=True)):
                for number, (m, source) in enumerate(pairs):
                    kernel = (number,) if layer.table else (m, source)
                    links[m].append(((*(() if shared else at), *kernel, *step), [(source, *pixel)]))
        units += [((m, *at), m if shared else (m, *at), links[m]) for m in range(layer.maps)]
    return (layer.maps, *positions), units
