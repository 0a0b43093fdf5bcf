"""Picture files and folders of class folders."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from gpunet.data import load, load_test
from gpunet.errors import DataError, LimitError
from gpunet.preprocessing.image_files import open_picture, resize

GREY = np.random.default_rng(0).integers(0, 256, (28, 28), np.uint8)
BLACK, WHITE = np.zeros_like(GREY), np.full_like(GREY, 255)


def save(path, picture=GREY, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    picture.save(path, **options)
    return path


def fill(root, classes, count=3, picture=GREY):
    for name in classes:
        for i in range(count):
            save(root / name / f"{i}.png", picture)


STORED = {
    "grey.png": GREY,
    "grey.pgm": GREY,
    "rgb.bmp": np.dstack([GREY] * 3),
    "opaque.png": np.dstack([GREY] * 3 + [WHITE]),
    "unfilled alpha.png": np.dstack([GREY] * 3 + [BLACK]),
    "palette.png": Image.fromarray(GREY).convert("P"),
    "16-bit.png": GREY.astype(np.uint16) * 257,
    "16-bit.tif": GREY.astype(np.uint16) * 257,
    "float.tif": GREY.astype(np.float32) / 255,
    "black ink in alpha.png": np.dstack([BLACK] * 3 + [255 - GREY]),
    "white ink in alpha.png": np.dstack([WHITE, GREY]),
}


@pytest.mark.parametrize("name", STORED)
def test_every_way_to_store_a_picture_gives_its_grey_levels(tmp_path, name):
    picture = open_picture(save(tmp_path / name, STORED[name]))
    assert picture.mode in ("L", "RGB")
    assert np.array_equal(resize(picture, (1, 28, 28)), GREY[None])


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the stored picture must be turned clockwise
    path = save(tmp_path / "a.png", np.rot90(GREY[:20]), exif=exif)
    assert np.array_equal(open_picture(path), GREY[:20])


def test_a_large_jpeg_is_decoded_no_larger_than_needed(tmp_path):
    path = save(tmp_path / "a.jpg", Image.new("L", (1600, 1200), 90))
    sizes = [open_picture(path, side=side).size for side in (None, 512, 100)]
    assert sizes == [(1600, 1200), (800, 600), (200, 150)]


@pytest.mark.parametrize("side", [9500, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    content = bytearray(save(tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(LimitError, match="80,000,000 pixels"):
        open_picture(tmp_path / "a.png")


def test_what_is_no_picture_is_refused_with_its_cause(tmp_path):
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "cut.png").write_bytes(save(tmp_path / "a.png").read_bytes()[:300])
    save(tmp_path / "program.eps")
    causes = {"text.png": "not a picture", "program.eps": "not a picture", "cut.png": "cut short"}
    for name, cause in (causes | {"absent.png": "No such file"}).items():
        with pytest.raises(DataError, match=f"{name}.*{cause}"):
            open_picture(tmp_path / name)


def test_small_grey_pictures_stay_as_they_are_and_clutter_is_no_class(tmp_path):
    fill(tmp_path, ["10", "2", ".ipynb_checkpoints", "2/.ipynb_checkpoints", "__MACOSX"])
    (tmp_path / "2" / "._0.png").write_text("resource fork")
    (tmp_path / "README.txt").write_text("digits")
    data = load(tmp_path)
    assert data.classes == (2, 10)
    assert len(data.train) + len(data.test) == 6
    assert all(np.array_equal(picture, GREY) for picture in data.train.inputs)


@pytest.mark.parametrize("halves", [("train", "test"), ("set/Training", "set/val")])
def test_a_class_missing_from_the_test_half_shifts_no_label(tmp_path, halves):
    fill(tmp_path / halves[0], ["A", "10", "2"])
    fill(tmp_path / halves[1], ["10"], picture=GREY[:20])
    data = load(tmp_path)
    assert data.classes == ("2", "10", "A")
    assert data.test.inputs.shape == (3, 28, 28)
    assert data.test.labels.tolist() == ["10"] * 3


@pytest.mark.parametrize("names", [("car", "train"), ("01", "1")])
def test_misleading_folder_names_are_classes(tmp_path, names):
    fill(tmp_path, names)
    assert load(tmp_path).classes == names


def test_mixed_pictures_keep_their_colour_and_agree_with_single_files(tmp_path):
    paths = [
        save(tmp_path / "a" / "0.png", Image.new("RGB", (90, 70), (200, 10, 30))),
        save(tmp_path / "b" / "0.jpg", Image.fromarray(GREY).resize((1100, 1100))),
    ]
    inputs = load_test(tmp_path).inputs
    assert inputs[0].reshape(3, -1).T.tolist() == [[200, 10, 30]] * 32 * 32
    assert np.array_equal(inputs, [resize(open_picture(path), (3, 32, 32)) for path in paths])


def test_the_caller_can_choose_the_shape_and_the_preparation(tmp_path):
    fill(tmp_path, "ab", picture=WHITE)
    data = load(tmp_path, shape=(8, 6), prepare=lambda picture, shape: resize(picture, shape) // 5)
    assert np.array_equal(data.train.inputs, np.full((6, 8, 6), 51))


def test_an_unreadable_picture_is_never_left_out_silently(tmp_path):
    fill(tmp_path, "ab")
    (tmp_path / "a" / "1.png").write_text("hello")
    assert any("1.png is not a picture" in note for note in load(tmp_path).notes)
    notes = []
    assert load_test(tmp_path, report=notes.append).labels.tolist() == list("aabbb")
    assert "1.png is not a picture" in notes[-1]
    with pytest.raises(DataError, match="not a picture"):
        load_test(tmp_path)


def test_a_folder_without_classes_says_what_is_expected(tmp_path):
    save(tmp_path / "loose.png")
    with pytest.raises(DataError, match="one folder of pictures for each class"):
        load(tmp_path)
