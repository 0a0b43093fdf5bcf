"""gpunet read: whole numbers and lines of text."""

import json
from pathlib import Path

import numpy as np
import pages
import pytest
from PIL import Image, ImageDraw, ImageFont
from test_pictures import digits, fitted, garments
from test_predict import run

import gpunet
from gpunet import pictures
from gpunet.errors import LimitError, SettingError
from gpunet.pictures import lines
from gpunet.preprocessing import drawing, preparation
from gpunet.reader import LineReader

CASES = {
    "boxes_a.png": "40729358",
    "boxes_b.png": "407193",
    "margin_rule.png": "386",
    "near_edge.png": "38250461",
    "touching_a.png": "1000",
    "touching_b.png": "1000",
    "lcd_a.png": "0726",
    "lcd_b.jpg": "88679",
    "date.png": "24/06/2025",
    "word.jpg": "?? 2444",
    "times.png": "25 ? 37",
    "two_pages.tif": "3\n7",
    "cell_empty.png": "",
    "cell_3.png": "3",
    "float.tif": "3",
}


def written(text, gap=14, pen=None):
    return pages.row([pages.stroke(digit, 60, pen) for digit in digits(*map(int, text))], gap)


def printed(text, size=(460, 110), place=(20, 15), height=56):
    mask = Image.new("1", size)
    ImageDraw.Draw(mask).text(place, text, 1, ImageFont.load_default(height), spacing=height // 2)
    return np.array(mask)


@pytest.fixture
def read(tmp_path):
    def read(picture, *model, **options):
        picture.save(tmp_path / "a.bmp")
        return pictures.read(*model, tmp_path / "a.bmp", **options)

    return read


@pytest.mark.parametrize("name", CASES)
def test_boxes_rules_displays_and_signs_are_read(name):
    assert pictures.read(pages.FIXTURES / name) == CASES[name]


@pytest.mark.parametrize("name", CASES)
def test_a_classifier_is_right_or_says_that_it_is_unsure(name):
    text = pictures.read(pages.digit_model(), pages.FIXTURES / name)
    assert all(got in (wanted, "?") for got, wanted in zip(text, CASES[name], strict=True))
    assert "lcd" in name or text.count("?") <= CASES[name].count("?") + len(text) / 2


@pytest.mark.parametrize("tilt", [0, 7, -12])
def test_lines_spaces_and_leading_zeros_are_kept(read, tilt):
    words = (written("007"), 90, 50), (written("31"), 90, 400), (written("4026"), 200, 50)
    mask = np.array(Image.fromarray(pages.placed((360, 600), *words)).rotate(tilt))
    picture = pages.photo(mask, light=pages.shadow(mask.shape, 20))
    assert read(picture) == read(picture, pages.digit_model()) == "007 31\n4026"


def test_the_note_in_the_manual_is_read_as_the_manual_says():
    docs = Path(__file__).parents[1] / "docs"
    text = pictures.read(docs / "images/note.jpg")
    assert f"--draw marked\n{text}\n\n" in (docs / "pictures.md").read_text("utf-8")


def test_evenly_spread_digits_are_one_number(read):
    assert read(pages.photo(np.pad(written("7310", gap=70), 30))) == "7310"


def test_hairlines_are_read_across_a_hard_shadow(read):
    mask = np.pad(written("3140", pen=2), 50)
    assert read(pages.photo(mask, light=pages.shadow(mask.shape, 1.5))) == "3140"


def test_what_shows_through_from_the_back_is_left_out(read):
    front = pages.placed((360, 520), (written("3140", pen=4), 50, 60))
    back = pages.placed((360, 520), (written("25867", pen=4), 160, 60))[:, ::-1]
    assert read(pages.photo(front, light=1 - 0.12 * back)) == "3140"


def test_a_printed_space_is_kept(read):
    assert read(pages.photo(printed("12 345 6789"))) == "12 345 6789"


def test_rules_dots_and_an_underline_are_not_characters(read):
    dot, bar = np.ones((4, 4), bool), np.ones((3, 230), bool)
    items = (written("7304", 22, 4), 60, 50), (dot, 75, 106), (dot, 20, 300), (bar, 135, 50)
    rules = pages.ruled((200, 440), 50), (140, 160, 210)
    assert read(pages.photo(pages.placed((200, 440), *items), rules=rules)) == "7304"


@pytest.mark.parametrize("lower", [0, 15])
@pytest.mark.parametrize(("colour", "squared"), [((150, 160, 200), True), ((60, 60, 60), False)])
def test_writing_that_stands_on_rules_or_across_them_is_read(read, colour, squared, lower):
    texts = {47 + lower: "2073", 100 + lower: "3862", 153 + lower: "950"}
    mask = np.any([printed(text, (600, 400), (70, top), 40) for top, text in texts.items()], 0)
    rules = pages.ruled(mask.shape, 53, squared=squared), colour
    assert read(pages.photo(mask, rules=rules)) == "2073\n3862\n950"


@pytest.mark.parametrize("text", ["-3.70", "20:30", "7+2", "1,5", ".125"])
def test_signs_are_read_in_light_ink_too(read, text):
    picture = pages.photo(printed(text), (230, 230, 230), (30, 60, 40))
    assert read(picture) == text


def test_brackets_and_currency_signs_are_no_digits(read):
    assert read(pages.photo(printed("(250.00)\n$45", (460, 200)))) == "?250.00?\n?45"


def test_lone_digits_in_small_print_are_kept(read):
    column = "12\n7\n88\n3\n5\n42"
    page = Image.new("L", (200, 240), 255)
    ImageDraw.Draw(page).text((30, 15), column, 0, font_size=16, spacing=16)
    assert read(page) == column


def test_a_number_among_small_words_is_kept(read):
    page = Image.new("L", (600, 240), 255)
    ImageDraw.Draw(page).text((30, 15), "2024", 0, font_size=90)
    ImageDraw.Draw(page).text((30, 160), "Amount due 47", 0, font_size=28)
    heading, words = read(page).splitlines()
    assert (heading, words.split()[-1]) == ("2024", "47")


def test_an_ink_that_the_clearest_colour_band_hides_is_kept(read):
    page = Image.new("RGB", (400, 300), "white")
    for row, (text, ink) in enumerate({"2073": "#00b0f0", "3862": "red", "950": "#00b0f0"}.items()):
        ImageDraw.Draw(page).text((30, 20 + 85 * row), text, ink, font_size=56)
    assert read(page) == "2073\n3862\n950"


def test_a_minus_that_stands_apart_is_kept(read):
    assert (
        read(pages.photo(printed("-      750", (600, 110), (120, 15)))).replace(" ", "") == "-750"
    )


def test_a_table_is_read_row_by_row(read):
    rows, y, x = [["785", "34", "9"], ["36", "537", "8006"]] * 2, *np.indices((300, 700))
    mask = ((y % 70 < 2) | (x % 220 < 2)) & (y < 282) & (x < 662)
    for (row, column), text in np.ndenumerate(rows):
        mask |= printed(text, (700, 300), (220 * column + 25, 70 * row + 10), 40)
    assert read(pages.photo(np.pad(mask, 40))) == "\n".join(map(" ".join, rows))


def test_other_sizes_inks_and_grounds_on_one_page_are_not_lost(read):
    page = Image.new("L", (700, 560), 235)
    pen = ImageDraw.Draw(page)
    pen.rectangle((20, 380, 500, 540), 30)
    lines = [
        ("2073", 0, 30, 150),
        ("36", 200, 30, 36),
        ("5820", 280, 185, 60),
        ("7234", 420, 240, 60),
    ]
    for text, top, ink, size in lines:
        pen.text((90, top), text, ink, font_size=size)
    assert read(page).splitlines() == [text for text, *_ in lines]


def test_a_desk_beside_the_page_is_no_writing(read):
    page = Image.fromarray(np.pad(np.ones((300, 420), bool), 60)).rotate(6)
    picture = pages.photo(printed("2073", page.size, (150, 150)), light=np.where(page, 1, 0.25))
    assert read(picture) == "2073"


def test_a_rejected_character_is_a_question_mark(read):
    picture = pages.photo(np.pad(written("73"), 30))
    for model in ([], [pages.digit_model()]):
        assert (read(picture, *model), read(picture, *model, reject_below=1)) == ("73", "??")
        assert read(pages.photo(np.zeros((90, 200), bool)), *model) == ""


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000), (9, 9)])
def test_a_sliver_shows_nothing(read, size):
    assert read(Image.new("L", size, 200)) == ""


def test_a_digit_that_the_classifier_has_no_class_for_is_a_question_mark(read):
    train = pages.sample().train
    model = fitted(train.inputs[train.labels < 2][:300], train.labels[train.labels < 2][:300], 5)
    assert read(pages.photo(printed("1030")), model) == "10?0"


def test_classes_that_only_have_the_names_of_digits_are_the_classifiers_own(read):
    train = pages.sample().train
    chosen = np.flatnonzero(np.isin(train.labels, (0, 3, 7)))[:600]
    other_script = fitted(train.inputs[chosen], train.labels[chosen] // 3, epochs=6)
    assert read(pages.photo(np.pad(written("7303"), 30)), other_script) == "2101"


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


def test_lines_are_followed_across_a_slanting_page():
    corners = np.array([(x, y + 0.15 * x) for y in (0, 40, 80) for x in (0, 20, 40, 300, 320)])
    order = np.random.default_rng(0).permutation(15)
    found = lines.group(np.c_[corners, corners + np.array([16, 24])][order])
    assert order[np.array(found)].tolist() == np.arange(15).reshape(3, 5).tolist()


def test_boxes_are_in_the_pixels_of_the_upright_picture_however_it_is_decoded(tmp_path):
    mask, exif = printed("7", (2300, 2100), (1500, 300), 300), Image.Exif()
    exif[0x0112] = 6
    turned = Image.fromarray(~mask).convert("L").transpose(Image.Transpose.ROTATE_90)
    turned.save(tmp_path / "a.jpg", exif=exif)
    ((seven,),) = (line.characters for line in pictures.read_lines(tmp_path / "a.jpg"))
    assert seven.box == pytest.approx(Image.fromarray(mask).getbbox(), abs=30)


def test_what_cannot_be_read_is_refused(read):
    with pytest.raises(SettingError, match="pen strokes"):
        read(Image.new("L", (40, 40)), fitted(*garments(20)))
    with pytest.raises(SettingError, match="a loaded model"):
        read(Image.new("L", (40, 40)), "digits.safetensors")
    dashes = np.tile(np.pad(np.ones((7, 2), bool), ((2, 2), (4, 4))), (75, 75))
    with pytest.raises(LimitError, match=r"a\.bmp: .* 5,000 connected components"):
        read(Image.fromarray(~np.pad(dashes, 70)))


@pytest.fixture
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.photo(np.pad(written("073"), 30)).save("a.jpg")
    return "a.jpg"


def test_the_command_takes_no_model_a_classifier_or_a_line_reader(photo):
    pages.digit_model().save("m")
    shipped = LineReader.load()
    own = LineReader(shipped.alphabet.translate(str.maketrans("037", "abc")))
    own.vector = shipped.vector
    own.save("own")
    assert run("read", photo).stdout == run("read", "m", photo, "--with", "m").stdout == "073\n"
    assert run("read", "own", photo).stdout == "acb\n"
    for arguments, message in {
        ("m",): "Name the pictures after it",
        ("gone.safetensors", photo): "gone.safetensors",
        (photo, "--with", "m"): "Name the first of them as MODEL",
    }.items():
        result = run("read", *arguments)
        assert (message in result.stderr, result.stdout, result.exit_code > 0) == (True, "", True)


def test_the_command_answers_the_good_files_and_names_the_bad(photo):
    Path("b.jpg").write_text("no picture")
    result = run("read", "b.jpg", photo, pages.FIXTURES / "two_pages.tif", "--json")
    assert (result.exit_code, "Error: b.jpg is not a picture" in result.stderr) == (1, True)
    one, two = json.loads(result.stdout)
    assert (one["file"], one["text"]) == (photo, "073")
    assert [(line["page"], line["text"]) for line in two["lines"]] == [(1, "3"), (2, "7")]
    zero = one["lines"][0]["characters"][0]
    assert (zero["text"], 0.75 <= zero["confidence"] <= 1) == ("0", True)
    assert zero["box"] == pytest.approx([30, 30, 30 + written("0").shape[1], 90], abs=8)


def test_marked_pictures_replace_nothing(photo):
    before = Path(photo).read_bytes()
    assert "takes a folder" in run("read", photo, "--draw", photo).stderr
    run("read", photo, "--draw", ".")
    run("read", photo, "--draw", ".", "--reject-below", 1)
    sure, doubtful = (np.array(Image.open(f"a-read{end}.png"), int) for end in ("", "-2"))
    left, top, _, bottom = pictures.read_lines(photo)[0].characters[0].box
    (red, green, _), (more_red, less_green, _) = (
        each[(top + bottom) // 2, left] for each in (sure, doubtful)
    )
    assert (green - red > 100, more_red - less_green > 100) == (True, True)
    assert Path(photo).read_bytes() == before
