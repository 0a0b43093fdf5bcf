from dataclasses import replace

import numpy as np
import pytest

import gpunet
from gpunet.core import outliers
from gpunet.core.scaling import Pixels

SHAPE = (200, 28, 28)


@pytest.fixture(scope="module")
def digits():
    return gpunet.data.load("sample")


@pytest.fixture(scope="module")
def model(digits):
    model = gpunet.Model(gpunet.networks.lenet5())
    model.fit(digits.train.inputs, digits.train.labels, epochs=6)
    return model


def shaded_boxes(random):
    pictures = np.zeros(SHAPE)
    for picture in pictures:
        top, left = random.integers(0, 8, 2)
        picture[top : 28 - top, left : 28 - left] = random.uniform(60, 200)
    return pictures


JUNK = {
    "blank": lambda random: np.broadcast_to(random.integers(0, 256, (200, 1, 1)), SHAPE),
    "uniform noise": lambda random: random.integers(0, 256, SHAPE),
    "faint noise": lambda random: random.normal(0, 30, SHAPE).clip(0, 255),
    "specks": lambda random: 255 * (random.random(SHAPE) < 0.13),
    "shaded boxes": shaded_boxes,
}


@pytest.mark.parametrize("kind", JUNK)
def test_non_characters_are_rejected(kind, model):
    pictures = JUNK[kind](np.random.default_rng(0)).astype(np.uint8)
    assert model.classify(pictures).rejected.mean() >= 0.9


@pytest.mark.parametrize("binary", [False, True])
def test_digits_are_kept_even_in_pure_black_and_white(binary, model, digits):
    pictures = digits.test.inputs
    pictures = np.where(pictures > 127, 255, 0).astype(np.uint8) if binary else pictures
    assert model.classify(pictures).rejected.mean() <= 0.02


def test_the_least_sure_answers_hold_most_of_the_errors(model, digits):
    curve = model.evaluate(digits.test.inputs, digits.test.labels)["rejection"]
    assert curve[-1]["error"] < curve[0]["error"] / 4


def test_an_output_far_from_every_centre_is_rejected_though_one_class_wins(model, digits):
    weights = model.parameters
    weights["F6.weight"][:] = 0
    weights["F6.bias"][:] = 0.2 * weights["OUTPUT.centres"][3]
    faint = gpunet.Model(replace(model.state, detector=None))
    faint.set_parameters(weights)
    picture = digits.test.inputs[:1]
    assert faint.probabilities(picture)[0, 3] > 0.5
    assert faint.classify(picture).rejected.all()


def test_fine_tuning_on_a_few_pictures_keeps_the_earlier_range(model, digits):
    earlier = model.state.detector
    later = outliers.learn(Pixels((1, 28, 28)), digits.train.inputs[:2].reshape(2, -1), earlier)
    assert (np.array(later.low) <= earlier.low).all()
    assert (np.array(later.high) >= earlier.high).all()
