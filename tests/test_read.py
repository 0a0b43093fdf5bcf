"""gpunet read: whole numbers and lines of text."""

import json

import numpy as np
import pages
import pytest
from PIL import Image, ImageDraw, ImageFont
from test_pictures import digits, fitted, garments
from test_predict import run

import gpunet
from gpunet import pictures
from gpunet.errors import LimitError, SettingError
from gpunet.preprocessing import drawing, preparation


def written(text, gap=14, pen=None):
    return pages.row([pages.stroke(digit, 60, pen) for digit in digits(*map(int, text))], gap)


@pytest.fixture
def read(tmp_path):
    def read(picture, model=None, **options):
        picture.save(tmp_path / "a.bmp")
        return pictures.read(model or pages.digit_model(), tmp_path / "a.bmp", **options)

    return read


@pytest.mark.parametrize("tilt", [0, 7])
def test_lines_spaces_and_leading_zeros_are_kept(read, tilt):
    words = (written("007"), 60, 50), (written("31"), 60, 400), (written("4026"), 170, 50)
    mask = np.array(Image.fromarray(pages.placed((300, 600), *words)).rotate(tilt))
    assert read(pages.photo(mask, light=pages.shadow(mask.shape, 20))) == "007 31\n4026"


def test_evenly_spread_digits_are_one_number(read):
    assert read(pages.photo(np.pad(written("7310", gap=50), 30))) == "7310"


def test_rules_dots_and_an_underline_are_not_characters(read):
    dot, bar = np.ones((4, 4), bool), np.ones((3, 230), bool)
    items = (written("7304", 22, 4), 60, 50), (dot, 75, 106), (dot, 20, 300), (bar, 135, 50)
    rules = pages.ruled((200, 440), 50), (140, 160, 210)
    assert read(pages.photo(pages.placed((200, 440), *items), rules=rules)) == "7304"


def sign(*boxes, width=6):
    """A mask as high as a digit, filled between each (top, bottom)."""
    mask = np.zeros((60, width), bool)
    for top, bottom in boxes:
        mask[top:bottom] = True
    return mask


SIGNS = {
    "-": sign((28, 32), width=24),
    ".": sign((54, 60)),
    ",": sign((47, 60), width=4),
    ":": sign((20, 26), (54, 60)),
    "'": sign((12, 18)),  # a stray dot, high in the line
}


@pytest.mark.parametrize("gap", [7, 16])
@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        *(("-3.70", "?3?70"), ("2,70", "2?70"), ("20:30", "20?30"), ("7-2", "7?2")),
        *((".73", "?73"), ("73.", "73"), ("2'30", "230")),
    ],
)
def test_a_sign_that_the_model_has_no_class_for_is_a_question_mark(read, text, wanted, gap):
    masks = [SIGNS[each] if each in SIGNS else written(each, pen=4) for each in text]
    assert read(pages.photo(np.pad(pages.row(masks, gap), 30)), reject_below=0) == wanted


def test_a_digit_in_two_strokes_is_one_digit(read):
    page = Image.new("L", (330, 140), 255)
    pen = ImageDraw.Draw(page)
    pen.line([(40, 30), (32, 72), (66, 72)], 0, 4)  # a 4, and its stem
    pen.line([(74, 30), (70, 110)], 0, 4)
    pen.line([(118, 34), (112, 64), (138, 64), (148, 84), (138, 106), (108, 106)], 0, 4)  # a 5
    pen.line([(126, 32), (160, 28)], 0, 4)
    pen.arc((190, 30, 240, 110), 97, 263, 0, 4)  # a 0 in halves
    pen.arc((190, 30, 240, 110), 277, 83, 0, 4)
    assert read(page) == "450"


@pytest.mark.parametrize("slides", [True, False])
def test_most_touching_pairs_are_cut_apart_and_read(read, slides):
    train = pages.sample().train
    model = None if slides else fitted(train.inputs, train.labels, epochs=4)
    pairs = ["20", "34", "67", "05", "73", "48", "92", "56", "89", "30", "42", "06"]
    texts = [read(pages.photo(np.pad(written(pair, gap=None), 30)), model) for pair in pairs]
    assert sum(text == pair for text, pair in zip(texts, pairs, strict=True)) > len(pairs) / 2


def test_a_rejected_character_is_a_question_mark(read):
    picture = pages.photo(np.pad(written("73"), 30))
    assert (read(picture), read(picture, reject_below=1)) == ("73", "??")
    assert read(pages.photo(np.zeros((90, 200), bool))) == ""


def test_size_and_place_tell_case_and_punctuation(read):
    classes = list("CHOScdios,'.-_:")

    def page(text, size=56):
        picture = Image.new("L", (640, 110))
        ImageDraw.Draw(picture).text((20, 15), text, 255, ImageFont.load_default(size))
        return picture

    glyphs = (page(name, size) for size in (30, 40, 50, 60, 70) for name in classes)
    inks = (np.float32(glyph.crop(glyph.getbbox())) / 255 for glyph in glyphs)
    samples = np.stack([drawing.draw(ink, (1, 28, 28), preparation.MNIST) for ink in inks])
    model = gpunet.Model(gpunet.networks.lenet5(outputs=classes), classes=classes)
    model.fit(np.tile(samples, (4, 1, 1, 1)), classes * 20, epochs=20)
    text = "Hi, Sod's Co-Oc: d_dos."
    assert read(page(text), model) == text


def test_a_model_of_other_pictures_and_too_many_components_are_refused(read):
    with pytest.raises(SettingError, match="pen strokes"):
        read(Image.new("L", (40, 40)), fitted(*garments(20)))
    dashes = np.tile(np.pad(np.ones((6, 2), bool), ((3, 3), (4, 4))), (80, 80))
    with pytest.raises(LimitError, match="5,000 connected components"):
        read(Image.fromarray(~np.pad(dashes, 70)))


def test_the_command_answers_the_good_files_and_names_the_bad(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.digit_model().save("m")
    pages.photo(np.pad(written("073"), 30)).save("a.jpg")
    (tmp_path / "b.jpg").write_text("no picture")
    assert run("read", "m", "a.jpg", "--with", "m").stdout == "073\n"
    result = run("read", "m", "b.jpg", "a.jpg", "--json")
    assert json.loads(result.stdout) == [{"file": "a.jpg", "text": "073"}]
    assert (result.exit_code, "Error: b.jpg is not a picture" in result.stderr) == (1, True)
