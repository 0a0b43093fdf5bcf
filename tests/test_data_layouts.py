"""Where a folder's labels and halves come from, and what becomes of every file."""

import json
import sys
import zlib
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from examples import lenet, run
from PIL import Image, TiffImagePlugin
from test_pictures import digits

import gpunet
from gpunet import pictures
from gpunet.data import load, load_test
from gpunet.errors import DataError
from gpunet.preprocessing.image_files import open_pages, open_picture

HEIC = Path(__file__).parent / "fixtures" / "turned.heic"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names):
    """A name that ends in a slash is a folder of two pictures. All pictures differ."""
    for name in names:
        for file in [f"{name}{n}.png" for n in range(2)] if name[-1] == "/" else [name]:
            (path := Path("data", file)).parent.mkdir(parents=True, exist_ok=True)
            random = np.random.default_rng(zlib.crc32(file.encode()))
            Image.fromarray(random.integers(0, 256, (8, 8), np.uint8)).save(path)


def labelled(samples):
    return dict(zip(samples.names, samples.labels.tolist(), strict=True)) if samples else {}


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("training_set/{}/", None, "test_set/{}/"),
        ("seg_train/seg_train/{}/", None, "seg_test/seg_test/{}/"),
        ("train_set/{}/", None, "test/{}/"),
        ("train/{}/", "val/{}/", "test/{}/"),
        ("train_data/TrainingSet/{}/", None, "train_data/Validation/{}/"),
        ("{}/train/", None, "{}/test/"),
        ("pictures/{}/", None, "test/{}/"),
        ("train/{}/images/", None, "test/{}/images/"),
        ("train/{}.1.png train/{}.2.png", None, "test/{}_7.png"),
    ],
)
def test_each_folder_has_its_part(train, validation, test):
    halves = [(half or "").split() for half in (train, validation, test)]
    make(*(name.format(label) for half in halves for name in half for label in "01"))
    data = load("data")
    assert data.classes == (0, 1)
    for samples, names in zip((data.train, data.validation, data.test), halves, strict=True):
        files = [f"data/{name.format(label)}" for name in names for label in "01"]
        expected = {
            file + end: n % 2
            for n, file in enumerate(files)
            for end in (["0.png", "1.png"] if file[-1] == "/" else [""])
        }
        assert labelled(samples) == expected
    assert labelled(load_test("data")) == labelled(data.test)


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("digits/0/ digits/1/ letters/a/ letters/b/", "0 0 1 1 a a b b"),
        ("Set1/0/ Set1/1/ Set2/0/ Set2/1/", "0 0 1 1 0 0 1 1"),
        ("cat/ cat/more/ dog/", "cat cat cat cat dog dog"),
        ("car/ train/", "car car train train"),
        ("3_a.jpg 3_b.jpg 7_a.jpg 7_b.jpg", "3 3 7 7"),
        ("cat.12.jpg cat.13.jpg dog.12.jpg dog.13.jpg", "cat cat dog dog"),
        ("all/img_1_a.png all/img_2_a.png all/img_3_b.png all/img_4_b.png", "a a b b"),
    ],
)
def test_labels_come_from_the_innermost_folders_or_the_file_names(names, labels):
    make(*names.split())
    assert load_test("data").labels.astype(str).tolist() == labels.split()


def test_a_cameras_file_names_are_no_classes():
    make(*(f"IMG_2024010{n % 2}_12000{n}.jpg" for n in range(6)))
    with pytest.raises(DataError, match="has no class folders"):
        load("data")


@pytest.mark.parametrize("source", ["data", "data/labels.csv"])
@pytest.mark.parametrize("spelling", ["{}.png", "images/{}.png", "C:\\photos\\{}.png"])
def test_a_table_labels_the_files_that_it_names(source, spelling):
    make(*(f"images/p{n}.png" for n in range(20)))
    rows = [f"{spelling.format(f'p{n}')},{'ab'[n % 2]},w{n // 4}\n" for n in range(21)]
    Path("data/labels.csv").write_text("file,label,writer\n" + "".join(rows))
    data = load(source)
    assert labelled(data.train) | labelled(data.test) == {
        f"data/images/p{n}.png": "ab"[n % 2] for n in range(20)
    }
    assert len({int(Path(name).stem[1:]) // 4 for name in data.test.names}) == len(data.test) / 4
    assert "1 row(s), as their pictures are lost (22)" in " ".join(data.notes)


@pytest.mark.parametrize("source", ["data", "data/labels.csv"])
def test_one_table_for_all_pictures_leaves_the_test_folder_its_part(source):
    names = [f"{half}/{n}.png" for half in ("train", "test") for n in range(4)]
    make(*names)
    rows = (f"{name},{'ab'[n % 2]}\n" for n, name in enumerate(names))
    Path("data/labels.csv").write_text("file,label\n" + "".join(rows))
    data = load(source)
    assert labelled(data.train) == {f"data/train/{n}.png": "ab"[n % 2] for n in range(4)}
    assert labelled(data.test) == {f"data/test/{n}.png": "ab"[n % 2] for n in range(4)}


def test_tables_named_as_halves_may_give_bare_numbers_and_quantities():
    make(*(f"{half}/{n}.png" for half in ("train", "test") for n in range(4)))
    for half, start in (("train", 0.5), ("test", 9.5)):
        Path(f"data/{half}.csv").write_text(
            "id,age\n" + "".join(f"{n},{start + n}\n" for n in range(4))
        )
    data = load("data")
    assert labelled(data.train) == {f"data/train/{n}.png": 0.5 + n for n in range(4)}
    assert labelled(data.test) == {f"data/test/{n}.png": 9.5 + n for n in range(4)}
    Path("data/test.csv").write_text("id,weight\n0,1.5\n1,2.5\n2,3.5\n3,4.5\n")
    assert all(name.startswith("data/train/") for name in load("data").test.names)


def test_label_prefers_a_table_to_the_folders_and_a_faulty_table_is_named():
    make("part1/a.png", "part1/b.png", "part2/c.png", "part2/d.png")
    Path("data/about.csv").write_text("image_id,dx,age\na,x,1\nb,y,2\nc,x,3\nd,y,4\n")
    assert load("data").classes == ("part1", "part2")
    assert load_test("data", label="dx").labels.tolist() == [*"xyxy"]
    Path("data/about.csv").write_text("image_id,dx,age\na,x,1\nb,y\nc,x,3\nd,y,4\n")
    with pytest.raises(DataError, match=r"about\.csv, row 3"):
        load("data", label="dx")


def test_a_tiffs_thumbnail_is_no_page():
    with TiffImagePlugin.AppendingTiffWriter("a.tif", new=True) as file:
        for side, kind in ((40, 0), (10, 1), (30, 2)):
            Image.new("L", (side, side)).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    assert [page.width for page in open_pages("a.tif")] == [40, 30]


def test_train_accounts_for_every_file():
    make(
        *(f"{half}/{name}/" for half in ("train", "val", "test") for name in "ab"), "train/a/2.png"
    )
    make("pred/1.png", "train/loose.png")
    for name in ("README.txt", ".DS_Store", "val/a/broken.png"):
        Path("data", name).write_text("text")
    result = run("train", "--data", "data", "--epochs", 1, "--out", "m", "--json")
    for line in (
        "5 samples to train on, 4 to validate and 4 to test",
        "Classes, with their training samples: a (3), b (2)",
        "1 file(s), as hidden, or the system's (.DS_Store)",
        "1 file(s), as no pictures (README.txt)",
        "1 file(s), as outside the training and test folders (pred/1.png)",
        "1 file(s), as without a label (train/loose.png)",
        "Left out: data/val/a/broken.png is not a picture",
        "validation error",
    ):
        assert result.stderr.count(line) == 1, line
    scored = json.loads(run("eval", "m", "--data", "data", "--json").stdout)
    assert scored["per_class"] == json.loads(result.stdout)["per_class"]


def test_eval_and_plot_name_the_mistakes_among_the_held_out_files():
    make(*(f"{name}/{n}.png" for name in "ab" for n in range(15)))
    run("train", "--data", "data", "--epochs", 1, "--seed", 2, "--out", "m")
    held = labelled(load("data", seed=2).test)
    wrong = {
        each.file
        for each in pictures.predict(gpunet.load("m"), held)
        if each.label != held[each.file]
    }
    scored = json.loads(run("eval", "m", "--data", "data", "--json").stdout)
    assert {each["sample"] for each in scored["mistakes"]} == wrong != set()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        run("plot", "m", "mistakes", "--data", "data", "--out", "m.svg")
    assert all(name in Path("m.svg").read_text("utf-8") for name in wrong)


def test_a_sweep_ranks_by_the_validation_folder():
    make(*(f"{half}/{name}/" for half in ("train", "val", "test") for name in "ab"), "val/a/2.png")
    lines = []
    gpunet.sweep("data", epochs=1, seeds=[0], workers=1, report=lines.append)
    assert "Data: 4 samples to train on, 5 to rank by" in lines


def test_a_link_that_loops_is_followed_once():
    make("a/", "b/")
    Path("data/a/again").symlink_to("..")
    assert len(load_test("data")) == 4


def test_each_page_of_a_file_is_a_sample_and_gets_an_answer():
    three, seven = map(Image.fromarray, digits(3, 7))
    Path("data/a").mkdir(parents=True)
    three.save("data/a/two.tif", save_all=True, append_images=[seven])
    three.save("one.tif")
    lenet().save("m")
    answers = json.loads(run("predict", "m", "one.tif", "data", "--json").stdout)
    assert [(each["page"], each["label"]) for each in answers] == [(None, 3), (1, 3), (2, 7)]
    assert "two.tif, page 2  7" in run("predict", "m", "data").stdout
    assert pictures.read(lenet(), "data/a/two.tif") == "3\n7"
    assert load_test("data").names == ["data/a/two.tif, page 1", "data/a/two.tif, page 2"]


def test_a_heic_photo_opens_upright_or_names_its_extra(monkeypatch):
    """The file is stored 64 wide and 32 high with its left half white, to be turned clockwise."""
    grey = np.array(open_picture(HEIC).convert("L"))
    assert grey.shape == (64, 32)
    assert (grey[:30].min() > 240, grey[34:].max() < 15) == (True, True)
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(DataError, match=r"turned\.heic.*\[heic\]"):
        open_picture(HEIC)
