"""Preparing picture files: the clean-up, and the decision whether to do it."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pages
import pytest
from PIL import Image, ImageDraw

import gpunet
from gpunet import pictures, sources
from gpunet.errors import DataError, ModelFileError, SettingError


def digits(*wanted):
    """The first test sample of each digit."""
    test = pages.sample().test
    return [test.inputs[test.labels == digit][0] for digit in wanted]


def garments(count, seed=0):
    """Solid, textured shapes on black, like Fashion-MNIST's: (pictures, labels)."""
    random, (y, x) = np.random.default_rng(seed), np.indices((28, 28)) - 13.5
    labels = np.arange(count) % 2
    a, b = random.uniform(8, 13, (2, count, 1, 1))
    box, oval = (abs(y) < a) & (abs(x) < b), (y / a) ** 2 + (x / b) ** 2 < 1
    shapes = np.where(labels[:, None, None], box, oval)
    return (shapes * random.integers(90, 230, shapes.shape)).astype(np.uint8), labels


def folder(root, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        picture = image if isinstance(image, Image.Image) else Image.fromarray(image)
        picture.save(root / str(label) / f"{number}.png", compress_level=1)
    return str(root)


def fitted(inputs, labels, epochs=1):
    model = gpunet.Model(gpunet.networks.mlp(inputs[0].size, (64,), len(set(labels))))
    model.fit(inputs, labels, epochs=epochs)
    return model


def photos(count):
    train = pages.sample().train
    chosen = np.concatenate([np.flatnonzero(train.labels == d)[: count // 2] for d in (3, 4)])
    masks = (np.pad(pages.stroke(train.inputs[i], 70, 4), 15 + i % 9) for i in chosen)
    return [pages.photo(mask, (30, 40, 140), (220, 210, 150)) for mask in masks], train.labels[
        chosen
    ]


@pytest.mark.parametrize("kind", pages.KINDS)
def test_a_digit_is_recognised_however_it_was_drawn(kind, tmp_path):
    for name, digit in zip("37", digits(3, 7), strict=True):
        pages.KINDS[kind](digit).save(tmp_path / f"{name}.png", compress_level=1)
    answers = pictures.predict(pages.digit_model(), tmp_path)
    assert [(answer.label, answer.rejected) for answer in answers] == [(3, False), (7, False)]


@pytest.mark.parametrize("pen", [1, 8, 36])
def test_any_pen_is_redrawn_at_mnists_size_place_and_width(pen, tmp_path):
    page = Image.new("L", (400, 300), 255)
    ImageDraw.Draw(page).ellipse((220, 20, 340, 180), outline=0, width=pen)
    page.save(tmp_path / "ring.png")
    (ink,) = pictures.prepare(tmp_path / "ring.png", pages.digit_model().state) / 255
    assert (ink.max(1) > 0.1).sum() == 20
    centre = [(ink * axis).sum() / ink.sum() for axis in np.indices(ink.shape)]
    assert centre == pytest.approx([14, 14], abs=0.51)
    assert 2 < ink[14].sum() / 2 < 3.5


def test_a_one_with_an_upstroke_is_narrowed_but_a_seven_is_not(tmp_path):
    def width(start):
        page = Image.new("L", (200, 200), 255)
        ImageDraw.Draw(page).line([start, (120, 40), (110, 160)], 0, 4)
        page.save(tmp_path / "a.png")
        return (
            (pictures.prepare(tmp_path / "a.png", pages.digit_model().state)[0] > 99).any(0).sum()
        )

    assert width((65, 90)) <= 7 < 10 <= width((65, 42))


def test_exif_rotation_is_obeyed(tmp_path):
    upright, exif = pages.KINDS["pen on paper"](*digits(7)), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif)
    assert next(pictures.predict(pages.digit_model(), tmp_path)).label == 7


def test_mnist_files_reach_the_network_unchanged(tmp_path):
    test = pages.sample().test
    inputs, labels = test.inputs[:200], test.labels[:200]
    loaded = sources.for_testing(folder(tmp_path, inputs, labels), pages.digit_model().state)
    assert np.array_equal(loaded.inputs, inputs[np.argsort(labels, kind="stable")])


def test_fit_decides_from_the_arrays():
    train = pages.sample().train
    assert gpunet.Model(gpunet.networks.lenet5()).state.preparation is None
    assert pages.digit_model().state.preparation == "strokes"
    assert fitted(train.inputs[:99] / 127.5 - 1, train.labels[:99]).state.preparation == "strokes"
    assert fitted(*garments(60)).state.preparation == "plain"
    noise = np.random.default_rng(0).integers(0, 256, (60, 28, 28), np.uint8)
    assert fitted(noise, np.arange(60) % 2).state.preparation == "plain"


def test_deciding_imports_neither_pillow_nor_scipy():
    code = "import sys, gpunet.model, gpunet.sources; print(*{'PIL', 'scipy'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert result.stdout.split() == []


def shrunk(x):
    """As the UCI optical digits are: 8 x 8 counts from 0 to 16, filled from top to bottom."""
    small = (Image.fromarray(each).crop((4, 4, 24, 25)).resize((8, 8), Image.BOX) for each in x)
    return np.rint(np.stack(list(small)) / 255 * 16).astype(np.uint8)


@pytest.mark.parametrize(
    ("convert", "shape", "ground"),
    [
        (lambda x: x / 127.5 - 1, (1, 28, 28), -1),
        (lambda x: 255 - x, (1, 28, 28), 255),
        (lambda x: np.repeat(x[:, None], 3, 1), (3, 28, 28), 0),
        (lambda x: np.pad(x, ((0, 0), (0, 0), (6, 6))), (1, 28, 40), 0),
        (shrunk, (1, 8, 8), 0),
    ],
    ids=["-1..1", "dark ink", "colour", "oblong", "8x8 in 0..16"],
)
def test_a_photo_is_drawn_like_the_models_own_training_pictures(convert, shape, ground, tmp_path):
    train = pages.sample().train
    chosen = np.flatnonzero(np.isin(train.labels, (0, 1, 2)))[:600]
    model = fitted(convert(train.inputs[chosen]), train.labels[chosen], epochs=8)
    model.save(tmp_path / "m")
    state = gpunet.load(tmp_path / "m").record
    test, samples = pages.sample().test, []
    for digit in test.inputs[test.labels < 3][:12]:
        pages.photo(np.pad(pages.stroke(digit, 50), 12)).save(tmp_path / "a.bmp")
        samples.append(pictures.prepare(tmp_path / "a.bmp", state))
        assert samples[-1].shape == shape
        assert np.sort(abs(samples[-1].ravel() - float(ground)))[samples[-1].size // 4] == 0
    assert (model.predict(np.stack(samples)) == test.labels[test.labels < 3][:12]).sum() >= 10


def test_an_unnamed_folder_is_judged_by_its_pictures(tmp_path):
    train = pages.sample().train
    big = [Image.fromarray(x).resize((90 + i, 90)) for i, x in enumerate(garments(12)[0])]
    for name, images, labels, wanted, shape in [
        ("a", train.inputs[:60], train.labels[:60], "strokes", (1, 28, 28)),
        ("b", *garments(40), "plain", (1, 28, 28)),
        ("c", *photos(12), "strokes", (1, 28, 28)),
        ("d", big, garments(12)[1], "plain", (1, 45, 48)),
    ]:
        material = sources.for_training(folder(tmp_path / name, images, labels))
        assert (material.preparation, material.sample_shape) == (wanted, shape), name
        assert material.dataset.notes[-1].startswith(f"Preparation: {wanted},")
        other = "plain" if wanted == "strokes" else "strokes"
        assert sources.for_training(str(tmp_path / name), preparation=other).preparation == other


def test_strokes_keep_their_colour_where_it_is_the_class(tmp_path):
    mask, inks = np.pad(pages.stroke(*digits(0), 70, 5), 20), [(200, 30, 30), (30, 30, 200)]
    images = [pages.photo(mask, inks[i % 2]) for i in range(8)]
    material = sources.for_training(folder(tmp_path, images, ["red", "blue"] * 4))
    assert (material.preparation, material.sample_shape) == ("plain", (3, 48, 43))


def test_training_fine_tuning_eval_and_predict_prepare_alike(tmp_path):
    source = folder(tmp_path, *photos(10))
    train = pages.sample().train
    like = fitted(train.inputs[:99] / 127.5 - 1, train.labels[:99]).state
    files = sorted(tmp_path.glob("*/*"))
    for state, options in ((pages.digit_model().state, {}), (like, {"like": like})):
        predicted = {pictures.prepare(file, state).tobytes() for file in files}
        dataset = sources.for_training(source, **options).dataset
        assert {x.tobytes() for x in (*dataset.train.inputs, *dataset.test.inputs)} == predicted
        assert {x.tobytes() for x in sources.for_testing(source, state).inputs} == predicted


def test_a_folder_of_photos_can_be_the_test_set_of_arrays(tmp_path):
    train = pages.sample().train
    np.savez(tmp_path / "a.npz", x=train.inputs[:99] / 255, y=train.labels[:99])
    test = sources.for_training(str(tmp_path / "a.npz"), test=folder(tmp_path / "b", *photos(2)))
    assert test.preparation == "strokes"
    assert (np.median(test.dataset.test.inputs), test.dataset.test.inputs.max()) == (0, 1)


def test_what_cannot_be_prepared_is_refused_by_name(tmp_path):
    state = pages.digit_model().state
    Image.new("L", (9, 9)).save(path := tmp_path / "a.png")
    with pytest.raises(SettingError, match="fine-tuning keeps"):
        sources.for_training("sample", like=state, preparation="plain")
    with pytest.raises(ModelFileError, match="'sharpened' is unknown"):
        pictures.prepare(path, replace(state, preparation="sharpened"))
    with pytest.raises(DataError, match="not trained on pictures"):
        pictures.prepare(path, fitted(np.eye(3), [0, 1, 2]).state)
