"""How columns become features, in files and data frames, for training and for a trained model."""

import json
import sys
import tracemalloc
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import openpyxl
import pandas as pd
import pytest
from examples import digits, refusal, run, spawn
from matplotlib import pyplot
from PIL import Image

import gpunet
from gpunet import networks, pictures, sources
from gpunet.data import load, load_test, table_files
from gpunet.errors import DataError, LimitError, MissingExtraError
from gpunet.preprocessing.image_files import open_picture

RANDOM = np.random.default_rng(0)
TREES = pd.DataFrame(
    {
        "name": [f"tree {n}" for n in range(60)],
        "height": np.where(np.arange(60) % 7, RANDOM.integers(8, 80, 60) / 4, np.nan),
        "site": ["north", "south", "east"] * 20,
        "watered": [True, False] * 30,
        "planted": pd.date_range("2020-01-10", periods=60),
        "label": ["oak", "elm", "elm"] * 20,
    }
)
FEATURES = TREES.drop(columns="label")
NAMES = (
    "height",
    "height is missing",
    "site=east",
    "site=north",
    "site=south",
    "watered",
    "planted",
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(frame, name="table.csv", **options):
    frame.to_csv(name, index=False, **options)
    return name


def column(*cells, **options):
    """The features of a table with this one column."""
    Path("one.csv").write_text("size\tlabel\n" + "".join(f"{c}\ta\n" for c in cells), "utf-8")
    return load_test("one.csv", **options).inputs.tolist()


def trained(frame=TREES, *options):
    run("train", "--data", saved(frame, "train.csv"), "--epochs", 3, "--out", "m", *options)
    return gpunet.load("m")


def test_each_kind_of_column_gives_its_features():
    data = load(saved(TREES), holdout=0)
    assert data.encoding.features == NAMES
    day = (np.datetime64("2020-01-10") - np.datetime64("1970-01-01")).astype(int)
    assert data.train.inputs[:2].tolist() == [
        [TREES["height"].median(), 1, 0, 1, 0, 1, day],
        [TREES["height"][1], 0, 0, 0, 1, 0, day + 1],
    ]
    notes = " ".join(data.notes)
    assert all(words in notes for words in ("('name'), as identifying", "'site' (3)", "7 features"))


def test_numbers_with_the_other_decimal_mark_are_named_and_not_left_out_as_text():
    rows = (f"{n},5;{n},25;0.{n}5;{'ab'[n % 2]}\n" for n in range(30))
    Path("mixed.csv").write_text("a;b;c;label\n" + "".join(rows))
    with pytest.raises(DataError, match=r"row 2, column 3 \('c'\): '0.05' has another decimal"):
        load("mixed.csv")


def with_a_sheet_of_notes(name):
    with pd.ExcelWriter(name) as book:
        pd.DataFrame(["Measured by the forest office"]).to_excel(book, sheet_name="Notes")
        TREES.to_excel(book, sheet_name="Trees", index=False, startrow=2, startcol=1)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.xlsx", lambda name: TREES.to_excel(name, index=False)),
        ("a.XLSX", lambda name: with_a_sheet_of_notes("a.xlsx") or Path("a.xlsx").rename(name)),
        ("a.parquet", TREES.to_parquet),
        ("a.csv", lambda name: TREES.to_csv(name, na_rep="NA")),
        ("a.csv", lambda name: saved(TREES, name, sep=";", decimal=",", date_format="%d.%m.%Y")),
        ("a.csv", lambda name: saved(TREES, name, date_format="%m/%d/%Y", na_rep="#N/A")),
        ("a.txt", lambda name: saved(TREES, name, sep="\t", encoding="utf-16")),
        ("a.csv", lambda name: saved(TREES.astype({"watered": str}).replace("True", "YES"), name)),
        ("a.csv", lambda name: saved(TREES.assign(site=["North ", "SOUTH", "east"] * 20), name)),
    ],
)
def test_every_format_gives_what_the_data_frame_gives(name, write):
    write(name)
    for ours, theirs in [
        (load(TREES).train, load(name).train),
        (load(TREES).test, load(name).test),
    ]:
        assert np.array_equal(ours.inputs, theirs.inputs)
        assert np.array_equal(ours.labels, theirs.labels)


@pytest.mark.parametrize(
    ("cells", "reach"),
    [
        (["Z1000000"], "row 1,000,000 and column 26"),
        (["A900", "XFD2"], "row 900 and column 16,384"),
        (["XFD1048576"], "row 1,048,576 and column 16,384"),
    ],
)
def test_a_far_stray_cell_is_refused_unread_but_a_mere_format_is_not(cells, reach, monkeypatch):
    TREES.to_excel("a.xlsx", index=False)
    book = openpyxl.load_workbook("a.xlsx")
    for cell in cells:
        book.active[cell].number_format = "0.00"
    book.save("a.xlsx")
    assert np.array_equal(load("a.xlsx").train.inputs, load(TREES).train.inputs)
    for cell in cells:
        book.active[cell] = "x"
    book.save("a.xlsx")
    monkeypatch.delattr(pd, "read_excel")
    with pytest.raises(LimitError, match=reach):
        load("a.xlsx")


def test_a_far_stray_cell_is_refused_in_an_open_document_too():
    cell = '<table:table-cell office:value-type="float" office:value="1"/>'
    gap = (
        '<table:table-row table:number-rows-repeated="999998"><table:table-cell/></table:table-row>'
    )
    row = f"<table:table-row>{cell * 3}</table:table-row>"
    with zipfile.ZipFile("a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f'<table:table table:name="A">{row}{gap}{row}</table:table>')
    with pytest.raises(LimitError, match="row 1,000,000 and column 3"):
        load("a.ods")


def test_a_damaged_workbook_and_a_missing_extra_are_named(monkeypatch):
    Path("a.xlsx").write_text("a,b\n1,2\n")
    with pytest.raises(DataError, match=r"a\.xlsx is damaged"):
        load("a.xlsx")
    TREES.to_parquet("a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(MissingExtraError, match=r"\[parquet\]"):
        load("a.parquet")


def test_a_table_of_text_alone_has_a_header_only_if_its_first_row_stands_apart():
    frame = TREES[["label", "site"]].assign(soil=["clay", "sand"] * 30)
    named = load_test(saved(frame))
    bare = load_test(saved(frame, header=False), label="first")
    assert len(named) == 60
    assert np.array_equal(named.inputs, bare.inputs)


def test_the_encoding_is_learnt_from_the_training_rows_alone():
    frame = pd.DataFrame({"size": [1.0, 2, 6, 6], "site": [*"aabb"], "label": [*"xyxy"]})
    test = pd.DataFrame({"size": [99, None, 99], "site": [*"cca"], "label": [*"xyx"]})
    assert load(frame, test=test).test.inputs.tolist() == [[99, 0, 0], [4, 0, 0], [99, 1, 0]]
    data = load(TREES, holdout=0.5, seed=1)
    heights = TREES["height"][data.train.origins - 1]
    assert data.encoding.columns[0].fill == heights.median() != TREES["height"].median()


def test_numbers_keep_their_meaning():
    assert column("6%", "50 %") == [[pytest.approx(0.06)], [0.5]]
    assert column("2.177", "988", decimal="comma") == [[2177], [988]]
    assert column("2,177", "988", decimal="point") == [[2177], [988]]
    assert column("2.177", "1.234.567") == [[2177], [1234567]]
    assert column("1970-01-02 12:00", "1970-01-03") == [[1.5], [2]]
    assert column("1970-01-02T14:00:00+02:00", "1970-01-03T00:00:00Z") == [[1.5], [2]]
    assert column("rotary", *"46" * 8)[:3] == [[0, 0], [1, 0], [0, 1]]
    assert column("1", "2", "3+", "3+", "1", "2")[:3] == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]


def test_unix_times_stay_apart_in_tables_and_arrays():
    times = 1_700_000_000 + np.arange(200)
    frame = pd.DataFrame({"a": times % 3, "stamp": times, "target": times + 0.5})
    np.savez("a.npz", x=frame[["a", "stamp"]], y=frame["target"])
    for samples in (load_test(saved(frame)), load_test("a.npz")):
        assert samples.inputs[:, 1].tolist() == times.tolist()
        assert samples.labels.tolist() == (times + 0.5).tolist()


def test_an_ambiguous_number_far_down_is_not_read_as_a_fraction(monkeypatch):
    monkeypatch.setattr(table_files, "HEAD", (10, 100))
    Path("a.csv").write_text("a;b;size;c;label\n" + "1;1;988;1;x\n" * 30 + "1;1;2.177;1;y\n")
    with pytest.raises(DataError, match=r"row 32.*'2\.177' could have"):
        load("a.csv")


def test_drop_and_keep_overrule_what_is_left_out():
    frame = TREES.assign(tag=RANDOM.permutation(60) + 500, year=np.arange(60) + 1950)
    assert load(frame).columns == ("height", "site", "watered", "planted", "year")
    assert load(frame, drop=["site,planted", "Year"], keep=["tag"]).columns == (
        "height",
        "watered",
        "tag",
    )
    assert trained(TREES, "--drop", "site", "--drop", "5").state.columns == ("height", "watered")
    assert "--drop 'sight' fits none" in refusal("train", "--data", "train.csv", "--drop", "sight")


@pytest.mark.parametrize(
    "last", [["Total", None, None], ["Summe", 1770.5, 120], [None, 1770.5, 120]]
)
def test_a_total_is_no_sample(last):
    frame = pd.DataFrame({"house": TREES["name"], "area": np.arange(60) + 1 / 120, "target": 2})
    frame.loc[60] = [last[0], last[1] or 7, last[2] or 7]
    notes = []
    samples = load_test(saved(frame), report=notes.append)
    assert len(samples) == 60
    assert "Left out: row 62, as a total." in notes


def test_rows_without_a_label_are_left_out_with_a_note():
    labels = ["cat", "dog", "NA", "None", "?", ""] * 3
    data = load(path := saved(pd.DataFrame({"x": np.arange(18) / 4, "label": labels})))
    assert data.classes == ("None", "cat", "dog")
    assert "9 rows (4, 6, 7, 10, 12, 13, 16, 18, 19), for want of a label" in " ".join(data.notes)
    assert load(path, task="classify").classes == ("?", "NA", "None", "cat", "dog")


def test_codes_that_are_equal_as_numbers_stay_apart():
    frame = pd.DataFrame({"x": np.arange(40) / 4, "label": ["1.1", "1.10", "01", "1"] * 10})
    model = trained(frame, "--task", "classify")
    assert set(model.classes) == {"1.1", "1.10", "01", "1"}
    part = sources.for_testing(saved(frame[1::4]), model.state)
    assert set(part.labels) == {"1.10"}


@pytest.mark.parametrize("label", [None, "last"])
def test_one_hot_columns_are_one_label(label):
    test = digits().test
    pixels, labels = test.inputs[:60, 6:22, 6:22].reshape(60, -1) > 99, test.labels[:60]
    np.savetxt("a.data", np.c_[pixels, np.eye(10)[labels]], "%d")
    samples = load_test("a.data", label=label)
    assert (samples.inputs.shape, samples.labels.tolist()) == ((60, 16, 16), labels.tolist())


@pytest.mark.parametrize(
    "rows",
    [
        RANDOM.integers(1, 6, (200, 100)),
        RANDOM.integers(1, 4, (200, 100)) + RANDOM.integers(0, 3, (200, 1)),
        np.cumsum(RANDOM.integers(0, 3, (200, 100)), 1),
    ],
    ids=["survey", "survey with a common factor", "signal"],
)
def test_a_square_number_of_features_is_no_picture(rows):
    frame, labels = pd.DataFrame(rows).add_prefix("q"), np.arange(200) % 2
    assert load_test(saved(frame.assign(label=labels))).inputs.shape == (200, 100)
    for samples in (frame, rows):
        (model := gpunet.Model(networks.linear(100, 2))).fit(samples, labels, epochs=1)
        assert model.state.scaling.kind == "features"


def test_a_data_frame_trains_the_model_that_its_file_trains():
    model = gpunet.Model(networks.table_mlp(7, ("elm", "oak"), 100))
    model.fit(FEATURES, TREES["label"], epochs=3)
    from_file = trained(TREES, "--holdout", 0)
    assert model.state.encoding.columns == from_file.state.encoding.columns
    assert np.array_equal(model.outputs(FEATURES), from_file.outputs(FEATURES))
    with pytest.raises(DataError, match=r"gives 7 features, but the network takes 5.*'name'"):
        gpunet.Model(networks.linear(5, 2)).fit(FEATURES, TREES["label"])


def test_a_sweep_takes_a_data_frame():
    ranking = gpunet.sweep((FEATURES, TREES["label"]), epochs=1, seeds=[0], workers=1)
    assert gpunet.load(ranking.winner.model_file).state.encoding.features == NAMES


def test_columns_are_matched_by_name_or_else_stand_where_they_stood():
    model = trained()
    wanted = model.classify(FEATURES).confidence.tolist()
    turned = TREES[TREES.columns[::-1]].rename(columns=str.upper).assign(extra=1)
    assert model.classify(turned).confidence.tolist() == wanted
    for frame, header in (
        (turned, True),
        (TREES, False),
        (FEATURES, False),
        (turned[:1], True),
        (TREES[:1], False),
    ):
        answers = pictures.predict(model, saved(frame, header=header))
        assert [each.confidence for each in answers] == pytest.approx(wanted[: len(frame)])


def test_a_frame_of_numbers_is_matched_by_name_too():
    frame = pd.DataFrame(RANDOM.normal(size=(30, 3)), columns=["x1", "x2", "x3"])
    (model := gpunet.Model(networks.linear(3, 1))).fit(frame, frame["x1"], epochs=1)
    wanted = model.predict(frame.to_numpy(np.float32))
    assert np.array_equal(model.predict(frame[["x3", "x1", "x2"]]), wanted)
    assert np.array_equal(model.predict(pd.DataFrame(frame.to_numpy())), wanted)
    with pytest.raises(DataError, match="no column 'x2'"):
        model.predict(frame.rename(columns={"x2": "y"}))


def test_what_training_never_showed_is_answered_and_named():
    trained(TREES.dropna())
    result = run("predict", "m", saved(FEATURES[:2].assign(site="west")), "--json")
    assert len(json.loads(result.stdout)) == 2
    assert "2 row(s) have a rare or new category in 'site'" in result.stderr
    assert "1 row(s) have a gap in 'height'" in result.stderr
    Path("titled.csv").write_text("New trees\n" + FEATURES.to_csv(index=False))
    assert "titled.csv: Left out: row 1, as a title" in run("predict", "m", "titled.csv").stderr
    assert "row 2, column 2 ('height'): 'tall' is not" in refusal(
        "predict", "m", saved(FEATURES[:1].assign(height="tall"))
    )


def test_a_feature_in_other_units_is_named_by_its_column():
    with pytest.raises(DataError, match=r"'height': Feature 1 is around 987"):
        trained().predict(FEATURES.assign(height=FEATURES["height"] * 100))


def test_plots_match_a_data_frames_columns_too():
    model, turned = trained(), FEATURES[FEATURES.columns[::-1]]
    figure = gpunet.plots.mistakes(model, turned, model.predict(FEATURES))
    assert figure.get_suptitle() == "No mistakes in 60 samples"
    pyplot.close(figure)


def test_an_export_describes_the_encoding():
    gpunet.export_onnx(trained(), "m.onnx")
    metadata = {each.key: json.loads(each.value) for each in onnx.load("m.onnx").metadata_props}
    assert tuple(metadata["features"]) == NAMES
    height, site = metadata["encoding"][:2]
    assert (height["marked"], site["categories"]) == (True, ["east", "north", "south"])


def test_a_single_row_of_a_frame_is_matched_by_name():
    model = trained()
    assert np.array_equal(model.probabilities(TREES.iloc[1][::-1]), model.probabilities(TREES[1:2]))


def test_no_other_column_stands_in_for_a_numbered_one():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 4)))
    model = gpunet.Model(networks.mlp(3, (4,), 2))
    model.fit(frame[[0, 1, 2]], [0, 1] * 10, epochs=1)
    with pytest.raises(DataError, match="no column '2'"):
        model.predict(frame[[0, 1, 3]])
    renamed = frame[[0, 1, 2]].set_axis([*"abc"], axis=1)
    assert np.array_equal(model.probabilities(renamed), model.probabilities(frame))


def test_predict_holds_a_chunk_of_a_long_table(monkeypatch):
    monkeypatch.setattr(table_files, "ROWS", 500)
    monkeypatch.setattr("gpunet.pictures.results._BATCH", 500)
    frame = pd.DataFrame({"a": RANDOM.normal(size=300).round(2), "label": [0, 1] * 150})
    trained(frame)
    peaks = []
    for copies in (10, 100):
        saved(pd.concat([frame] * copies))
        tracemalloc.start()
        run("predict", "m", "table.csv", "--csv", "out.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert pd.read_csv("out.csv")["row"].tolist() == list(range(1, 30_001))
    assert peaks[1] - peaks[0] < 27_000 * 50


def test_answers_are_printed_whatever_the_terminals_encoding(monkeypatch):
    trained(TREES.assign(label=["кот", "пёс", "пёс"] * 20))
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    stdout, stderr = (process := spawn("predict", "m", "train.csv")).communicate()
    assert (process.returncode, stdout.count("\\u04")) == (0, 180), stderr


def test_reading_in_threads_leaves_the_warning_filters_alone():
    Image.new("L", (300, 300)).save("a.png")
    path, before, interval = saved(TREES), list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(load, [path, TREES] * 6))
            list(pool.map(open_picture, ["a.png"] * 100))
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == before
