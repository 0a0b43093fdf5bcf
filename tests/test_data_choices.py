"""The network, the size and the augmentation that pictures and signals get."""

import json
from pathlib import Path

import numpy as np
import pytest
from examples import digits, refusal, run
from PIL import Image
from scipy.ndimage import gaussian_filter

import gpunet
from gpunet import Distortion, sources
from gpunet.errors import OtherRunError, SettingError
from gpunet.training import recipes
from gpunet.training.training_data import TrainingData

QUICK = ("--epochs", 1, "--engine", "array", "--out", "m")
LABELS = np.arange(60) % 3


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(*shape, blur=0):
    return gaussian_filter(np.random.default_rng(0).normal(size=(60, *shape)), blur, axes=(-2, -1))


def chosen(x, y=LABELS, **options):
    """The name of the default network, the network, and the default recipe."""
    np.savez("data.npz", x=x, y=y)
    material = sources.for_training("data.npz", holdout=0, **options)
    state = material.untrained(material.suited_network, 0)
    problem = TrainingData(state, material.dataset.train.inputs, y).problem
    return material.suited_network, state.network, recipes.resolve("fast", problem, {})


def save_photos(width, height, count=4):
    for number in range(count):
        Path(f"photos/{number % 2}").mkdir(parents=True, exist_ok=True)
        colours = np.random.default_rng(number).integers(0, 256, (6, 6, 3), np.uint8)
        Image.fromarray(colours).resize((width, height)).save(f"photos/{number % 2}/{number}.png")


def test_lenet_gets_digits_that_are_drawn_as_mnists_and_no_other_strokes():
    x, y = digits().train.inputs[:60], digits().train.labels[:60]
    assert chosen(x, y)[0] == "lenet5"
    assert chosen(x[:, 4:-4, 4:-4], y)[0] == "convnet"
    name, _, recipe = chosen(x, np.array(list("abcdefghij"))[y])
    assert name == "convnet"
    assert recipe.distort
    assert not (recipe.distortion.flip or recipe.distortion.brightness)


def test_photographs_get_a_convnet_and_changes_of_tone_but_no_mirror():
    name, _, recipe = chosen(noise(3, 16, 16, blur=2))
    ranges = recipe.distortion
    assert (name, ranges.flip) == ("convnet", False)
    assert min(recipe.distort, ranges.shift, ranges.scale, ranges.brightness, ranges.contrast) > 0


@pytest.mark.parametrize(
    ("x", "signal", "shape"),
    [
        *((noise(3, 100), None, (3, 100)), (noise(100, 3), None, (3, 100))),
        *((noise(12, 100), None, (12, 100)), (noise(12, 100, blur=2), None, (1, 12, 100))),
        *((noise(20, 20), None, (1, 20, 20)), (noise(20, 20), True, (20, 20))),
        *((noise(12, 100), False, (1, 12, 100)), (noise(100), True, (1, 100))),
        (noise(100), None, (100,)),
    ],
)
def test_an_array_is_a_signal_unless_it_looks_like_a_picture(x, signal, shape):
    assert chosen(x, signal=signal)[1].input_shape == shape


def test_signals_are_shifted_and_averaged_only_where_position_says_nothing():
    spectra = noise(1, 100)
    spectra[np.arange(60), 0, 40 + 10 * LABELS] += 5
    for x, free in ((noise(1, 100), True), (spectra, False)):
        name, network, recipe = chosen(x)
        assert name == "convnet"
        assert bool(recipe.distort) == (network.stages[-2].name == "MEAN") == free
        assert recipe.distortion == Distortion(shift=0.1, scale=0, squeeze=0, shear=0)


def test_a_tables_rows_train_as_signals_and_are_read_again_by_eval_and_fine_tuning():
    phases = np.arange(64) / (3 + 3 * LABELS[:, None]) + noise(1)
    header = ",".join([*(f"t{n}" for n in range(64)), "label"])
    table = np.c_[np.sin(2 * np.pi * phases), LABELS]
    np.savetxt("waves.csv", table, "%.3f", ",", header=header, comments="")
    result = run("train", "--data", "waves.csv", "--signal", *QUICK, "--epochs", 12)
    assert "signals: 1 channel(s) of 64 values" in result.stderr
    assert json.loads(run("eval", "m", "--data", "waves.csv", "--json").stdout)["test_error"] == 0
    tuning = "train", "--from", "m", "--data", "waves.csv", *QUICK
    assert "Rehearsal" in run(*tuning).stderr
    assert "Leave out --size and --signal" in refusal(*tuning, "--signal")


@pytest.mark.parametrize(
    ("own", "size", "shape"),
    [
        *(((200, 100), None, (24, 48)), ((20, 32), None, (32, 20))),
        *(((20, 32), 16, (16, 10)), ((200, 100), (30, 40), (40, 30)), ((900, 30), None, (8, 48))),
    ],
)
def test_photos_keep_their_proportions_unless_both_sides_are_given(own, size, shape):
    save_photos(*own)
    assert sources.for_training("photos", size=size).sample_shape == (3, *shape)


def test_size_and_flip_reach_the_model_and_are_refused_where_they_mean_nothing():
    save_photos(40, 30)
    command = "train", "--data", "photos", *QUICK
    assert "half mirrored" in run(*command, "--size", "12x10", "--flip").stderr
    assert gpunet.load("m").network.input_shape == (3, 10, 12)
    assert "such as 48" in refusal(*command, "--size", "big", status=2)
    assert "from 1 to 1,024" in refusal(*command, "--size", 5000)
    assert "These are pictures" in refusal(*command, "--signal")
    assert "picture files" in refusal("train", "--size", 20)
    assert "mirrored character" in refusal("train", "--flip")


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ((), "Batch normalisation would hold"),
        (("--network", "mlp-300"), "829,440,902 parameters"),  # 3 x 960 x 960 x 300 + 902
        (("--batch-size", 2), "being read"),
        (("--holdout", 0.8), "being read"),
    ],
)
def test_a_size_too_large_to_train_is_refused_before_the_pictures_are_read(
    options, outcome, monkeypatch
):
    def read(path):
        raise SettingError("The pictures are being read.")

    save_photos(40, 40, count=30)
    monkeypatch.setattr("gpunet.data.folders.open_pages", read)
    assert outcome in refusal("train", "--data", "photos", "--size", 960, *options)


def test_with_flip_a_class_is_learnt_from_its_mirror_image_and_a_run_remembers_it():
    x = np.zeros((40, 8, 8), np.uint8) + 100
    x[::2, :, :2] = 255
    settings = {"epochs": 20, "lr": 0.02, "checkpoint": "run"}
    plain, flipped = (gpunet.Model(gpunet.networks.linear(64, 2), engine="array") for _ in "ab")
    plain.fit(x, np.arange(40) % 2, **settings)
    with pytest.raises(OtherRunError, match="flip"):
        flipped.fit(x, np.arange(40) % 2, flip=True, resume=True, **settings)
    flipped.fit(x, np.arange(40) % 2, flip=True, **settings)
    assert [model.predict(x[:1, :, ::-1])[0] for model in (plain, flipped)] == [1, 0]


@pytest.mark.parametrize(("strokes", "share", "elastic"), [(False, 0.7, 0), (True, 0.8, 0.06)])
def test_the_best_recipe_leaves_some_photographs_sharp_and_bends_strokes(strokes, share, elastic):
    problem = recipes.Problem(gpunet.networks.convnet(), 4000, True, True, strokes)
    recipe = recipes.resolve("best", problem, {})
    assert (recipe.distort, recipe.distortion.elastic) == (share, elastic)
