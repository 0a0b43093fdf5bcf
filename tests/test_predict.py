"""gpunet predict, and the library functions behind it."""

import csv
import json
import subprocess
import sys

import numpy as np
import pages
import pytest
from click.testing import CliRunner
from gpunet_cli.main import main
from PIL import Image
from test_pictures import digits, fitted, folder, garments

import gpunet
from gpunet import pictures

PAGE = np.zeros((200, 260), bool)


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages.digit_model().save("m")
    for label, digit in zip((3, 7), digits(3, 7), strict=True):
        pages.KINDS["hairline"](digit).save(f"{label}.png")
    return "m"


def number(gap, *wanted):
    return pages.photo(np.pad(pages.row([pages.stroke(d, 70) for d in digits(*wanted)], gap), 30))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: pages.photo(PAGE, noise=10), "blank"),
        (lambda: pages.photo(PAGE, light=pages.shadow(PAGE.shape, 2)), "blank"),
        (
            lambda: pages.photo(PAGE, rules=(pages.ruled(PAGE.shape, 30, squared=True), 150)),
            "blank",
        ),
        (lambda: pages.photo(np.pad(np.ones((5, 5), bool), 90)), "blank"),
        (lambda: Image.new("L", (28, 28), 0), "blank"),
        (lambda: Image.new("RGB", (1, 1), "white"), "blank"),
        (lambda: Image.new("L", (2000, 2), 255), "blank"),
        (lambda: pages.photo(pages.scribble((200, 200), 0)), "scribble"),
        (lambda: pages.photo(np.pad(np.ones((4, 120), bool), 60)), "blank"),
        (lambda: number(40, 1, 1), "several characters"),
        (lambda: number(6, 1, 0), "several characters"),
        (lambda: number(None, 2, 0, 3), "several characters"),
    ],
)
def test_what_is_not_one_digit_is_rejected(make, reason, tmp_path):
    make().save(tmp_path / "a.bmp")
    (answer,) = pictures.predict(pages.digit_model(), tmp_path / "a.bmp")
    assert (answer.rejected, answer.reason, answer.confidence) == (True, reason, 0)


def test_cells_bold_print_and_a_turning_wheel():
    names = ("cell_empty.png", "cell_3.png", "bold_1.png", "float.tif", "wheel.png")
    empty, *found, wheel = pictures.predict(
        pages.digit_model(), [pages.FIXTURES / n for n in names]
    )
    assert [(each.label, each.rejected) for each in found] == [(3, False), (1, False), (3, False)]
    assert (empty.reason, wheel.rejected) == ("blank", True)


@pytest.mark.parametrize("strokes", [True, False])
def test_a_new_process_agrees_with_eval_file_by_file(strokes, tmp_path):
    train = pages.sample().train
    inputs, labels = (train.inputs[:120], train.labels[:120]) if strokes else garments(60)
    data, file = folder(tmp_path / "data", inputs, labels), tmp_path / "m"
    trained = run("train", "--data", data, "--epochs", 2, "--holdout", 0, "--out", file)
    assert f"Preparation: {'strokes' if strokes else 'plain'}," in trained.stderr
    command = [sys.executable, "-c", "from gpunet_cli.main import main; main()", "predict"]
    answers = json.loads(subprocess.check_output([*command, file, data, "--json"]))
    order = np.argsort(labels, kind="stable")
    assert [each["label"] for each in answers] == gpunet.load(file).predict(inputs[order]).tolist()
    confusion = np.zeros((labels.max() + 1,) * 2, int)
    np.add.at(confusion, (labels[order], [each["label"] for each in answers]), 1)
    scored = json.loads(run("eval", file, "--data", data, "--json").stdout)
    assert confusion.tolist() == scored["confusion"]


def test_a_bad_file_among_good_ones_is_named_and_the_others_are_answered(model, tmp_path):
    (tmp_path / "text.png").write_text("no picture")
    (tmp_path / "empty").mkdir()
    result = run("predict", model, "3.png", "text.png", "gone.png", "empty", "7.png", "--json")
    assert [(each["file"], each["label"]) for each in json.loads(result.stdout)] == [
        ("3.png", 3),
        ("7.png", 7),
    ]
    errors = [line.split()[1] for line in result.stderr.splitlines() if line.startswith("Error")]
    assert (errors, result.exit_code) == (["text.png", "gone.png", "empty"], 1)


def test_a_folder_is_taken_in_natural_order_without_its_hidden_files(tmp_path):
    for name in ("10.png", "2.png", ".hidden.png", ".ipynb_checkpoints/1.png", "deep/1.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(*digits(3)).save(tmp_path / name)
    files = [answer.file for answer in pictures.predict(pages.digit_model(), tmp_path)]
    assert files == [str(tmp_path / name) for name in ("2.png", "10.png", "deep/1.png")]


def test_a_table_gets_an_answer_for_each_row_in_its_stated_range(model):
    rows = np.reshape(digits(3, 7), (2, -1))
    np.savetxt("a.csv", np.c_[[3, 7], rows], "%d", ",")
    np.savetxt("b.csv", rows / 255, "%.3f", ",")
    for arguments in (["a.csv", "--label", "first"], ["b.csv", "--input-range", 0, 1]):
        answers = json.loads(run("predict", model, *arguments, "--json").stdout)
        assert [(each["row"], each["label"]) for each in answers] == [(1, 3), (2, 7)]
    refused = run("predict", model, "b.csv")
    assert refused.exit_code == 1
    assert "b.csv: The values lie in 0..1" in refused.stderr


def test_a_tables_stated_range_does_not_apply_to_the_pictures_beside_it(model):
    np.savetxt("b.csv", np.reshape(digits(7), (1, -1)) / 255, "%.3f", ",")
    result = run("predict", model, "3.png", "b.csv", "--input-range", 0, 1, "--json")
    assert [each["label"] for each in json.loads(result.stdout)] == [3, 7]


def test_regression_prints_values(tmp_path):
    x = np.linspace(0, 1, 200)[:, None].repeat(2, 1)
    regressor = gpunet.Model(gpunet.networks.linear(2, 1))
    regressor.fit(x, 10 * x[:, 0] + 0.5, epochs=20, lr=0.05)
    regressor.save(tmp_path / "m")
    (tmp_path / "a.csv").write_text("0.25,0.25\n0.5,0.5\n")
    lines = run("predict", tmp_path / "m", tmp_path / "a.csv").stdout.splitlines()
    assert [float(line.split()[-1]) for line in lines[1:]] == pytest.approx([3, 5.5], abs=0.1)


def test_names_stay_text_in_csv_and_the_terminal(model, tmp_path):
    inputs, labels = garments(20)
    fitted(inputs, np.array(["=1+1", "=\x1b[31m[red]"])[labels], epochs=20).save(model)
    Image.fromarray(inputs[0]).save("@a.png")
    Image.fromarray(inputs[1]).save("+b,c.png")
    assert "=\\x1b[31m[red]" in run("predict", model, "+b,c.png").stdout
    run("predict", model, "@a.png", "+b,c.png", "--csv", "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["file"] for row in rows] == ["'@a.png", "'+b,c.png"]
    assert rows[0]["label"] == "'=1+1"


def test_csv_replaces_earlier_answers_but_no_other_file(model, tmp_path):
    for name in ("3.png", "7.png"):
        assert run("predict", model, name, "--csv", "out.csv").exit_code == 0
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("7.png,7,")
    before = (tmp_path / "3.png").read_bytes()
    assert "holds other data" in run("predict", model, "--csv", "3.png", "7.png").stderr
    assert (tmp_path / "3.png").read_bytes() == before


def test_what_the_network_saw_is_saved_and_replaces_nothing(model):
    run("predict", model, "3.png", "--save-seen", "seen")
    run("predict", model, "3.png", "--save-seen", "seen", "--prepare", "plain")
    cleaned, plain = (np.array(Image.open(f"seen/3-seen{end}.png")) for end in ("", "-2"))
    assert np.array_equal(cleaned, pictures.prepare("3.png", pages.digit_model().state)[0])
    assert (cleaned[0, 0], plain[0, 0]) == (0, 255)


def test_the_threshold_decides_what_is_rejected_for_an_ensemble_too(model):
    Image.new("L", (50, 50), 255).save("blank.png")

    def rejected(*options):
        result = run("predict", model, "3.png", "blank.png", "--with", model, "--json", *options)
        return [each["rejected"] for each in json.loads(result.stdout)]

    assert rejected() == [False, True]
    assert rejected("--reject-below", 0) == [False, False]
    assert rejected("--reject-below", 1) == [True, True]
    assert "rejected (blank)" in run("predict", model, "blank.png").stdout


@pytest.mark.parametrize(
    "header", ["file,label,writer", "file,label,confidence,rejected,reason,ok"]
)
def test_csv_keeps_a_users_own_table_of_labels(model, tmp_path, header):
    (tmp_path / "own.csv").write_text(content := f"{header}\n3.png,3,w1\n")
    assert "holds other data" in run("predict", model, "3.png", "--csv", "own.csv").stderr
    assert (tmp_path / "own.csv").read_text() == content


def test_csv_keeps_answers_that_were_corrected_by_hand(model, tmp_path):
    out, command = tmp_path / "out.csv", ("predict", model, "3.png", "--csv", "out.csv")
    run(*command)
    run(*command)
    ours = out.read_text()
    assert not list(tmp_path.glob("out.csv.*"))
    versions = [ours.replace("3.png,3,", f"3.png,{label},") for label in (5, 8)]
    for number, corrected in enumerate(versions, 1):
        out.write_text(corrected)
        assert f"now in out.csv.{number}" in run(*command).stderr
    assert [path.read_text() for path in sorted(tmp_path.glob("out.csv*"))] == [ours, *versions]


def test_an_archive_of_arrays_is_sent_to_eval(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.zeros((2, 28, 28)))
    (answer,) = pictures.predict(pages.digit_model(), tmp_path / "x.npz")
    assert "holds arrays" in str(answer.error)
