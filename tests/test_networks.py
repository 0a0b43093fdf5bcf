"""The built-in networks, their counts, the output codes and the schedules."""

import itertools
import string

import numpy as np
import pytest
from examples import bars, blobs

import gpunet
from gpunet import Model, Network, codes, networks
from gpunet.errors import LimitError, NetworkError, SettingError
from gpunet.layers import Conv, Dense, Local, MaxPool, Rbf, Subsample
from gpunet.training.schedules import SCHEDULES


def least_distance(words):
    return min(int((a != b).sum()) for a, b in itertools.combinations(words, 2))


def test_lenet5_has_the_papers_table():
    network = networks.lenet5()
    keys = ("name", "shape", "parameters", "connections")
    assert [tuple(map(row.get, keys)) for row in network.summary()] == [
        ("C1", [6, 28, 28], 156, 122_304),
        ("S2", [6, 14, 14], 12, 5_880),
        ("C3", [16, 10, 10], 1_516, 151_600),
        ("S4", [16, 5, 5], 32, 2_000),
        ("C5", [120, 1, 1], 48_120, 48_120),
        ("F6", [84], 10_164, 10_164),
        ("OUTPUT", [10], 0, 840),
    ]
    assert (network.parameters, network.connections) == (60_000, 340_908)
    assert [layer.activation for layer in network.layers] == ["scaled_tanh"] * 6 + [None]
    assert " ".join("".join(map(str, row)) for row in network.layers[2].table) == (
        "012 123 234 345 045 015 0123 1234 2345 0345 0145 0125 0134 1245 0235 012345"
    )


def test_lenet5s_parameters_are_in_pytorchs_axis_order():
    weights = {
        **{"C1": (6, 1, 5, 5), "S2": (6,), "C3": (60, 5, 5), "S4": (16,)},
        **{"C5": (120, 16, 5, 5), "F6": (84, 120)},
    }
    assert {name: value.shape for name, value in Model(networks.lenet5()).parameters.items()} == {
        **{f"{name}.weight": shape for name, shape in weights.items()},
        **{f"{name}.bias": (n,) for name, n in zip(weights, (6, 6, 16, 16, 120, 84), strict=True)},
        "OUTPUT.centres": (10, 84),
    }


@pytest.mark.parametrize(
    ("layer", "weights", "biases"),
    [
        (Dense(10**6), 10**12, 10**6),
        (Local(1, 10, padding="same"), 10**8, 10**6),
        (Conv(1, 10, padding="same"), 100, 1),
        (Conv(100, 10, padding="same"), 10_000, 100),
    ],
)
def test_layers_on_a_million_pixels_are_counted_without_being_allocated(layer, weights, biases):
    network = Network((1, 1000, 1000), [layer])
    assert network.outputs == 10**6 * getattr(layer, "maps", 1)
    assert (network.summary()[0]["weights"], network.parameters) == (weights, weights + biases)


@pytest.mark.parametrize("squashed", [False, True])
def test_the_teaching_network_is_3071_5_4_1(squashed):
    model = Model(networks.teaching(squashed))
    x, p = np.random.default_rng(0).normal(size=3071), model.parameters
    y = x
    for name in ("H1", "H2", "OUTPUT"):
        y = p[f"{name}.weight"] @ y + p[f"{name}.bias"]
        y = 1 / (1 + np.exp(-y)) if squashed or name != "OUTPUT" else y
    assert model.network.parameters == 15_389
    assert model.predict(x) == pytest.approx(y, abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_three_layers_learn_xor(seed):
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    model = Model(networks.three_layer(2, 4, 1), seed=seed)
    model.fit(x, y, recipe="backprop", epochs=400, lr=2.0)
    assert model.predict(x) == pytest.approx(y, abs=0.2)


def test_one_step_of_back_propagation_matches_a_worked_example():
    """The numbers are those of Matt Mazur's "A Step by Step Backpropagation Example"."""
    model = Model(networks.three_layer(2, 2, 2), scaling="none")
    model.set_parameters(
        {
            **{"H1.weight": [[0.15, 0.20], [0.25, 0.30]], "H1.bias": [0.35, 0.35]},
            **{"OUTPUT.weight": [[0.40, 0.45], [0.50, 0.55]], "OUTPUT.bias": [0.60, 0.60]},
        }
    )
    history = model.fit([[0.05, 0.10]], [[0.01, 0.99]], recipe="backprop", epochs=1, lr=0.5)
    assert history[0]["loss"] == pytest.approx(0.298371109, abs=1e-7)
    assert [*model.parameters["H1.weight"].flat, *model.parameters["OUTPUT.weight"].flat] == (
        pytest.approx(
            [
                *(0.149780716, 0.19956143, 0.24975114, 0.29950229),
                *(0.35891648, 0.408666186, 0.511301270, 0.561370121),
            ],
            abs=1e-7,
        )
    )


@pytest.mark.parametrize("name", ["lenet5", "lenet5-modern", "linear", "local", "mlp-12-8"])
def test_named_networks_fit_themselves_to_the_data_and_learn(name):
    model = Model(networks.named(name, (1, 8, 8), 3))
    model.fit(*bars(), epochs=15, distort=0, lr=0.01)
    assert model.evaluate(*bars(seed=1))["test_error"] == 0


def test_a_network_of_one_dimensional_layers_learns_signals():
    random, labels = np.random.default_rng(0), np.arange(80) % 2
    phases = random.uniform(0, 6, (80, 2, 1))
    signals = np.sin(np.arange(24) * (0.4 + labels[:, None, None]) + phases)
    layers = [Conv(4, 5, activation="relu"), MaxPool(2), Local(2, 3, 2), Subsample(2), Dense(2)]
    model = Model(Network((2, 24), layers))
    model.fit(signals, labels, epochs=30, lr=0.02)
    assert (model.predict(signals) == labels).all()
    assert (model.outputs(signals.transpose(0, 2, 1)) == model.outputs(signals)).all()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Dense(0), "units must be a whole number"),
        (lambda: Dense(2.5), "units must be a whole number"),
        (lambda: Dense(2, activation="swish"), "Unknown activation"),
        (lambda: Conv(2, 3, padding="full"), "padding"),
        (lambda: Conv(2, 3, table=[[0]]), "1 rows for 2 maps"),
        (lambda: Conv(1, 3, table=[[0, 0]]), "each once"),
        (lambda: Network((2, 5, 5), [Conv(1, 3, table=[[2]])]), "reads map 2"),
        (lambda: Network((1, 4, 4), [Conv(1, 5, name="C")]), "Layer C: its window is larger"),
        (lambda: Network((1, 4), [Conv(1, (2, 2))]), "1-D"),
        (lambda: Network(4, [MaxPool()]), "a window needs"),
        (lambda: Network((1, 2, 3, 4), [Dense(1)]), "input shape"),
        (lambda: Network(0, [Dense(1)]), "input shape"),
        (lambda: Network(4, []), "at least one layer"),
        (lambda: Network(4, Dense(1)), "a list"),
        (lambda: Network(4, [Dense]), "not one of gpunet.layers"),
        (lambda: Network(4, [Dense(1, name="A"), Dense(1, name="A")]), "named A"),
        (lambda: Network(4, [Dense(1, name="\x1b[2J")]), "plain text"),
        (lambda: Network(4, [Rbf(3, "bitmap")]), "84 inputs"),
        (lambda: Network(2, [Rbf(5)]), "too few"),
        (lambda: Network(4, [Rbf(3, "random", "ab")]), "3 different characters"),
        (lambda: networks.named("resnet"), "Unknown network"),
        (lambda: networks.named("lenet5", (12,)), "plain features"),
        (lambda: codes.bitmaps("é"), "no bitmap"),
    ],
)
def test_layers_that_do_not_fit_are_refused_with_the_cause(build, cause):
    with pytest.raises(NetworkError, match=cause):
        build()


def test_an_endless_list_of_layers_is_refused():
    with pytest.raises(LimitError, match="1,000 layers"):
        Network(2, itertools.repeat(Dense(2)))


def test_every_printable_character_has_a_bitmap_of_its_own():
    bitmaps = codes.bitmaps("".join(sorted(set(string.printable) - set("\t\n\r\v\f"))))
    assert bitmaps.shape == (95, 12, 7)
    assert set(bitmaps.flat) == {-1, 1}
    assert len(np.unique(bitmaps, axis=0)) == 95


@pytest.mark.parametrize("pair", ["O0", "Oo", "l1", "Il", "5S", ",.", "8B"])
def test_look_alikes_lie_closer_than_most_characters(pair):
    words = codes.bitmaps(codes.PRINTABLE).reshape(95, -1)
    distances = (words[:, None] != words).sum(2)[np.triu_indices(95, 1)]
    assert least_distance(codes.bitmaps(pair)) < np.median(distances)


@pytest.mark.parametrize(
    ("count", "length", "distance"),
    [(10, 84, 42), (95, 84, 42), (166, 84, 42), (300, 84, 30), (2, 9, 9), (8, 7, 3), (4, 2, 1)],
)
def test_error_correcting_words_lie_far_apart(count, length, distance):
    words = codes.error_correcting(count, length)
    assert words.shape == (count, length)
    assert set(words.flat) == {-1, 1}
    assert least_distance(words) >= distance


def test_the_most_classes_still_get_different_words():
    words = codes.error_correcting(65_536, 84)
    assert (words[1:] != words[0]).sum(1).min() >= 20


@pytest.mark.parametrize("code", codes.CODES)
def test_each_code_gives_different_centres(code):
    centres = Model(networks.lenet5(code=code)).parameters["OUTPUT.centres"]
    assert set(centres.flat) == {-1, 1}
    assert least_distance(centres) >= 2


def test_classes_that_are_characters_get_their_bitmaps():
    model = Model(networks.lenet5(outputs=["x", "7", "%"]))
    assert model.classes == ("x", "7", "%")
    assert (model.parameters["OUTPUT.centres"] == codes.bitmaps("x7%").reshape(3, 84)).all()


@pytest.mark.parametrize("trainable", [False, True])
def test_centres_move_only_if_they_are_trainable(trainable):
    model = Model(Network(4, [Dense(8, activation="scaled_tanh"), Rbf(3, trainable=trainable)]))
    before = model.parameters["Rbf2.centres"]
    model.fit(*blobs(), epochs=10, lr=0.05)
    assert (model.parameters["Rbf2.centres"] != before).any() == trainable
    assert model.evaluate(*blobs(seed=1))["test_error"] == 0


def test_trainable_centres_refuse_the_loss_that_would_collapse_them():
    with pytest.raises(SettingError, match="collapse"):
        Model(Network(4, [Dense(8), Rbf(3, trainable=True)])).fit(*blobs(), loss="distance")


def test_the_papers_schedule_steps_after_2_5_8_and_12_passes():
    wanted = [5e-4] * 2 + [2e-4] * 3 + [1e-4] * 3 + [5e-5] * 4 + [1e-5] * 8
    for step in (0, 59_999):
        done = (np.arange(20) * 60_000 + step) / 1_200_000
        assert 5e-4 * SCHEDULES["paper"](done) == pytest.approx(wanted)


def test_one_cycle_rises_to_the_rate_and_then_falls_to_zero():
    factors = SCHEDULES["one-cycle"](np.linspace(0, 1, 1001))
    peak = factors.argmax()
    assert (np.diff(factors[: peak + 1]) > 0).all()
    assert (np.diff(factors[peak:]) < 0).all()
    assert 0 < factors[0] < 0.2
    assert (factors[peak], factors[-1]) == pytest.approx((1, 0), abs=0.01)


def test_every_public_name_exists():
    assert all(getattr(gpunet, name) for name in gpunet.__all__)
    assert {"Model", "Network", "load", "networks", "layers", "ops"} <= set(dir(gpunet))
