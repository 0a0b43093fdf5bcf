"""The line reader: sliding, decoding, its file, and learning from a user's pictures."""

import json
import re
from contextlib import closing
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np
import pytest
from examples import refusal, run
from PIL import Image, ImageDraw, ImageFont, ImageOps

import gpunet
from gpunet.backend import processor
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.core.network import Network
from gpunet.engines.array import ArrayEngine
from gpunet.errors import DataError, LimitError, ModelFileError, SettingError
from gpunet.layers import Dense
from gpunet.reader import LineReader, build, is_reader, load_lines, normalise, sliding, training
from gpunet.reader.decoding import decode
from gpunet.reader.drawing import faces, sources
from gpunet.reader.drawing.lines import KINDS, draw_line
from gpunet.reader.muon import Muon
from gpunet.reader.network import REACH, encode_boxes, line_network, unscaled

FONT = ImageFont.load_default(29)
"""Pillow's own, which the reader was not trained on. Its digits are 21 pixels high."""


def printed(text):
    picture = Image.new("L", (round(FONT.getlength(text)) + 12, 32), 220)
    ImageDraw.Draw(picture).text((6, 26), text, 40, FONT, anchor="ls")
    return picture


@pytest.fixture(scope="module")
def reader():
    return LineReader.load()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(reader, lines):
    return [line.text for line in reader.read(lines)]


def test_the_shipped_reader_reads_an_unseen_font_in_either_polarity(reader):
    wanted = ["-3.14", "24/06/2025", "+1,000", "12:58", "7", "1100", ""]
    lines = list(map(printed, wanted))
    assert texts(reader, lines) == texts(reader, map(ImageOps.invert, lines)) == wanted
    assert texts(reader, [printed("25 X 37")]) == ["25?37"]
    assert reader.read([]) == []


def test_the_shipped_weights_stay_under_a_megabyte():
    assert Path(gpunet.reader.__file__).with_name("numbers.safetensors").stat().st_size < 1e6


def test_boxes_are_in_the_pixels_of_the_picture_given(reader):
    picture = Image.new("L", (300, 96), 220)
    picture.paste(printed("8").resize((3 * printed("8").width, 96)), (150, 0))
    ((character,),) = (line.characters for line in reader.read([picture]))
    assert character.box == pytest.approx(picture.point(lambda v: v < 130).getbbox(), abs=6)


def test_a_dim_display_is_read_beside_its_bright_bezel(reader):
    grey = np.asarray(printed("    172.00    "), float) / 8 + 20
    grey[:, :24] = grey[:, -24:] = 210
    assert np.median(normalise(grey)[np.asarray(printed("    172.00    ")) < 60]) > 0.8
    assert texts(reader, [grey]) == ["172.00"]


def test_black_on_white_of_any_height_can_teach():
    picture = printed("2073").resize((70, 28)).point(lambda grey: 255 * (grey > 130))
    assert LineReader.load().fit([picture] * 5, ["2073"] * 5, steps=1).right_before == 1


def test_sliding_gives_what_one_wide_network_gives_for_each_line_alone(monkeypatch):
    monkeypatch.setattr(sliding, "_STRIP", 900)
    reader, random = LineReader("01", seed=1), np.random.default_rng(0)
    lines = [random.normal(size=(32, width)).astype("f") for width in (1, 37, 1001, 448, 6)]
    for line, y in zip(lines, reader.outputs(lines), strict=True):
        alone = np.pad(line, ((0, 0), (2 * REACH, 2 * REACH + -line.shape[1] % 4)))
        engine = ArrayEngine(network := line_network("01", alone.shape[1]), CpuBackend())
        engine.load(reader.vector)
        whole = engine.outputs(unscaled(network), alone.reshape(1, -1)).reshape(len(y), -1)
        np.testing.assert_allclose(y, whole[:, REACH // 2 : -REACH // 2], atol=1e-5)


def decoded(*frames):
    """A frame is the probabilities of a 4 and of a 9, and the middle of the box that it sees."""
    p = np.array([(1 - four - nine, 0, four, nine) for four, nine, _ in frames]).T
    boxes = np.array([(x - 4, 5, x + 4, 26) for *_, x in frames])
    outputs = np.vstack([np.log(p.clip(1e-12)), encode_boxes(boxes)])
    return decode(outputs, ["", "?", "4", "9"], (100, 32), np.ones(2))


@pytest.mark.parametrize(
    ("frames", "text", "confidence"),
    [
        ([(0.6, 0, 6), (0.6, 0, 6)], "4", 1 - 0.4 * 0.4),  # one character, in either frame
        ([(1, 0, 4), (0.1, 0, 8), (1, 0, 12)], "44", 1),  # a blank parts a repeat
        ([(1, 0, 2), (0, 1, 8)], "49", 1),
        ([(0.6, 0, 6), (0, 0.55, 6)], "?", 0.6 * 0.45),  # two answers for one box
        ([(1, 0, 2), (0, 0, 6), (0, 0.3, 12)], "4?", 0.3),  # a doubtful gap is shown
        ([(1, 0, 2), (0, 0, 6), (0, 0.1, 12)], "4", 0.9),
    ],
)
def test_frames_become_characters(frames, text, confidence):
    line = decoded(*frames)
    assert (line.text, line.confidence) == (text, pytest.approx(confidence))


def test_calibration_undoes_overconfidence():
    random, bold = Random(0), LineReader.load()
    lines = [draw_line(faces.pen(random), {"touching", "blur"}, random) for _ in range(60)]
    usual = training.calibrate(bold, lines)
    for name in ("output.weight", "output.bias"):
        bold.network.views(bold.vector)[name][:-4] *= 2
    assert usual < 1.5
    assert 1.5 < training.calibrate(bold, lines) < 2.2


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        (np.zeros((32, 40, 3)), DataError, "2-D array"),
        (np.zeros((32, 0)), DataError, "2-D array"),
        (np.full((32, 40), np.nan), DataError, "0 to 255"),
        (np.zeros((1, 4000)), LimitError, "as wide as high"),
    ],
)
def test_what_is_no_line_is_refused(reader, line, error, message):
    with pytest.raises(error, match=f"Line 2 .*{message}"):
        reader.read([printed("1"), line])


@pytest.mark.parametrize("alphabet", ["", "aa", "a b", "a?", 5])
def test_what_is_no_alphabet_is_refused(alphabet):
    with pytest.raises(SettingError, match="alphabet"):
        LineReader(alphabet)


def test_a_readers_file_opens_again_and_is_told_from_a_models():
    (reader := LineReader("αβ", seed=3)).save("reader.safetensors")
    again = LineReader.load("reader.safetensors")
    assert (again.alphabet, again.vector.tobytes()) == ("αβ", reader.vector.tobytes())
    gpunet.Model(gpunet.networks.lenet5()).save("model.safetensors")
    assert list(map(is_reader, ["reader.safetensors", "model.safetensors", "none"])) == [1, 0, 0]
    with pytest.raises(ModelFileError, match="is a line reader, not a model"):
        gpunet.load("reader.safetensors")


def test_weights_that_half_precision_holds_are_saved_in_it(reader):
    reader.save("again.safetensors")
    assert Path("again.safetensors").stat().st_size < 2.1 * reader.vector.size
    assert LineReader.load("again.safetensors").vector.tobytes() == reader.vector.tobytes()


def test_muon_steps_equally_far_along_strong_and_weak_directions():
    network, random = Network((5,), [Dense(3, name="F")]), np.random.default_rng(0)
    left, _, right = np.linalg.svd(random.normal(size=(3, 6)), full_matrices=False)
    matrix = left * (100, 10, 1) @ right
    gradient = network.pack({"F.weight": matrix[:, :5], "F.bias": matrix[:, 5]})
    Muon(network).step(vector := np.zeros(18, np.float32), gradient, 0.01)
    along = left.T @ np.column_stack(list(network.views(vector).values())) @ right.T
    # The iteration leaves singular values between 0.68 and 1.2, and turns no direction.
    sizes = -along.diagonal() / (0.01 * 0.2 * 6**0.5)
    assert ((sizes > 0.68) & (sizes < 1.21)).all()
    np.testing.assert_allclose(along, np.diag(along.diagonal()), atol=1e-6)


def test_another_alphabet_keeps_the_characters_that_it_shares(reader):
    assert texts(reader.with_alphabet("7A2"), [printed("272")]) == ["272"]


def test_the_onnx_file_gives_the_readers_probabilities_at_any_width(reader):
    runtime = pytest.importorskip("onnxruntime")
    run("export", "reader")
    session = runtime.InferenceSession("reader.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert "".join(classes) == "?" + reader.alphabet
    for width in (1, 62, 63, 600):
        line = normalise(np.asarray(printed("0123456789" * 4))[:, :width])
        powers = np.exp(reader.outputs([line])[0][:-4], dtype=float)
        theirs = session.run(None, {"input": line[None, None]})[0][0]
        np.testing.assert_allclose(theirs, powers / powers.sum(0), atol=1e-4)


def test_the_command_teaches_another_alphabet_from_a_table_of_lines():
    random = Random(0)
    words = ["".join(random.choices("AXk", k=random.randint(2, 6))) for _ in range(30)]
    for number, word in enumerate(words):
        printed(word).save(f"{number}.png")
    rows = [f"{number}.png,{word}" for number, word in enumerate(words)]
    Path("lines.csv").write_text("\n".join(["file,text", *rows]))
    assert (
        "6 held-out lines, 6 are"
        in run("train-reader", "lines.csv", "--steps", 40, "--lr", 0.002).stdout
    )
    taught = LineReader.load("reader.safetensors")
    assert taught.alphabet == "AXk"
    (line,) = taught.read([picture := printed("kAXXAkA")])
    assert line.text == "kAXXAkA"
    assert line.characters[-1].box[2] == pytest.approx(picture.width - 6, abs=3)


def test_class_folders_of_single_characters_teach_whole_lines(reader):
    for name, character in {"H": "H", "T": "T", "equals sign": "="}.items():
        Path("letters", name).mkdir(parents=True)
        printed(character).save(f"letters/{name}/only.png")
    taught = reader.with_alphabet("HT=")
    assert taught.fit(*load_lines("letters"), steps=40, lr=0.002).lines == 0
    assert texts(taught, [printed("TH=HHT")]) == ["TH=HHT"]


def test_texts_come_from_files_beside_the_pictures_and_stay_text():
    for name, ending, text in [("a", ".txt", "007"), ("b", ".gt.txt", "1,50\n")]:
        printed("0").save(f"{name}.png")
        Path(name + ending).write_text(text)
    assert load_lines(".")[1] == ["007", "1,50"]


@pytest.mark.parametrize(
    ("table", "encoding"),
    [
        ('a.png,"1,50"\nb.png,07 é', "utf-8"),
        ("Datei;Stand\r\na.png;1,50\r\n;\r\n b.png ; 07 é;\r\n", "utf-8-sig"),
        ("1,50\ta.png\n07 é\tb.png", "utf-16"),
        ('Meters\n\nid,Text,file\n1,"1,50",a.png\n2,07 é,b.png', "utf-8"),
    ],
)
def test_a_table_of_texts_is_read_as_people_save_it(table, encoding):
    for name in "ab":
        printed("0").save(f"{name}.png")
    Path("t.csv").write_bytes(table.encode(encoding))
    assert load_lines("t.csv")[1] == ["1,50", "07 é"]


def test_new_characters_among_digits_extend_the_alphabet(reader):
    printed("12.5kg").save("a.png")
    Path("a.txt").write_text("12.5kg")
    run("train-reader", ".", "--steps", 2)
    taught = LineReader.load("reader.safetensors")
    assert taught.alphabet == reader.alphabet + "gk"
    assert texts(taught, [printed("-67/89")]) == ["-67/89"]


def test_pictures_are_read_as_a_viewer_shows_them(reader):
    grey, exif = printed("2073"), Image.Exif()
    exif[0x0112] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save("turned.jpg", exif=exif)
    clear = Image.merge("LA", (Image.new("L", grey.size), grey.point(lambda v: 220 - v)))
    deep = Image.fromarray(np.asarray(grey, np.uint16) * 257)
    with Image.open("turned.jpg") as turned:
        assert texts(reader, [turned, clear, deep]) == ["2073"] * 3


def test_data_that_cannot_teach_is_refused_by_name():
    assert "There is no lines" in refusal("train-reader", "lines")
    Path("lines").mkdir()
    assert "has no pictures" in refusal("train-reader", "lines")
    printed("1").save("lines/a.png")
    assert "a.png has no text" in refusal("train-reader", "lines")
    Path("lines/a.txt").write_text("1234567890" * 2)
    assert "a.png is too narrow" in refusal("train-reader", "lines")
    Path("t.csv").write_text("lines/a.png,1,50")
    assert "t.csv, row 1" in refusal("train-reader", "t.csv")
    Path("t.csv").write_text("lines/a.png,")
    assert "a.png has no text" in refusal("train-reader", "t.csv")
    Path("t.csv").write_text("lines/a.png,1")
    assert "No text has" in refusal("train-reader", "t.csv", "--alphabet", "AB")
    assert "is not a line reader" in refusal("train-reader", "t.csv", "--out", "lines/a.png")
    Path("lines/1").mkdir()
    printed("12").save("lines/1/b.png")
    assert "b.png has no text" in refusal("train-reader", "lines")
    assert "apt install fonts-" in refusal("train-reader", "drawn", "--fonts", "lines")
    assert not Path("reader.safetensors").exists()


def test_the_recipe_draws_every_kind_with_a_box_for_each_character(monkeypatch):
    Path("font.ttf").write_bytes(FONT.path.getvalue())
    families = dict.fromkeys(("print", "script", "display"), ((Path("font.ttf").resolve(),),))
    monkeypatch.setattr(sources, "_families", lambda *_: families)
    part, random = sources.Sources("train", "sample", "."), Random(0)
    lines = list(islice(build.drawn_lines(part, Random(1)), 150))
    lines += [draw_line(part.mnist(random, adorned=1), {kind}, random) for kind in KINDS]
    for grey, text, boxes in lines:
        assert (len(grey), grey.dtype, len(boxes)) == (32, np.uint8, len(text))
        assert (boxes[:, 2] <= grey.shape[1]).all()
    assert set("".join(line.text for line in lines)) == set("?0123456789.,-+/:")
    assert (next(build.drawn_lines(part, Random(1))).grey == lines[0].grey).all()


def test_the_recipes_lines_do_not_depend_on_the_number_of_workers(monkeypatch):
    for _, _, _, pattern, *_ in faces.table("fonts.txt"):
        name = re.sub(r"\[(.)[^]]*]", r"\1", pattern).replace("*", "")
        Path(name.removesuffix(".") + ".ttf").write_bytes(FONT.path.getvalue())
    drawn = []
    for cores in (1, 4):
        monkeypatch.setattr(processor, "cores", lambda cores=cores: cores)
        with closing(build._drawn_by_workers("sample", str(Path.cwd()), 0)) as lines:
            drawn.append([line.grey.tobytes() for line in islice(lines, 500)])
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) > 480


def test_replay_shows_each_item_as_often_as_asked():
    shown = list(islice(training.replayed(iter(range(10**6)), 3, 20, Random(0)), 3000))
    assert np.bincount(shown)[:500].tolist() == [3] * 500
