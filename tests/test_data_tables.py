"""Tables, as people and spreadsheets write them."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpunet.data import load, load_rows, load_test, table_files
from gpunet.errors import DataError, LimitError

seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)
RANDOM = np.random.default_rng(0)
VALUES = RANDOM.integers(1, 80, (12, 3)) / 8 + 0.0625
KINDS = ["oak", "elm", "ash"] * 4
ROWS = [[*map(str, row), kind] for row, kind in zip(VALUES, KINDS, strict=True)]
HEADER = ["height", "width", "depth", "tree"]
DIGITS = load_test("sample")
PIXELS, NUMBERS = DIGITS.inputs[:30].reshape(30, -1), DIGITS.labels[:30]


def text(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


CLEAN = text([HEADER, *ROWS])


@pytest.fixture
def table(tmp_path):
    def write(content, name="table.csv"):
        content = content if isinstance(content, str | bytes) else text(content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


SPELLINGS = {
    "clean": CLEAN,
    "no header": text(ROWS),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned with spaces": "  " + CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": CLEAN.replace(",", " ").replace(".", ","),
    "quoted decimal commas": text([f'"{c.replace(".", ",")}"' for c in r] for r in [HEADER, *ROWS]),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Trees, measured in 2020\n\n" + CLEAN,
    "padded title": "Year,2020,,\n,,,\n" + CLEAN,
    "title without header": "Trees\n" + text(ROWS),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "empty columns": text(["", *row, "", ""] for row in [HEADER, *ROWS]),
    "line break in the header": CLEAN.replace("width", '"width\nin m"'),
    "savetxt header": "# " + CLEAN.replace(",", " "),
    "pandas numbers as header": text([range(4), *ROWS]),
    "pandas index": text([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "R row names": text([HEADER, *([f'"{i + 1}"', *row] for i, row in enumerate(ROWS))], " "),
    "id": text([["Id", *HEADER], *([i * 7 + 100, *row] for i, row in enumerate(ROWS))]),
    "unnamed row numbers": text([i + 1, *row] for i, row in enumerate(ROWS)),
    "remarks": text([[*HEADER, "Remarks"], [*ROWS[0], "checked"], *([*r, ""] for r in ROWS[1:])]),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.replace("height", "Höhe").encode("cp1252"),
    "export details": "Source,Forest office\nExported,2024-03-01\nRows,12\n\n" + CLEAN,
    "units": text([HEADER, ["m", "cm", "cm", ""], *ROWS]),
    "group names": text([["size", "", "", "kind"], HEADER, *ROWS]),
    "wavelengths as header": text([[400, 450, 500, "tree"], *ROWS]),
    "percent": text([HEADER, *([f"{100 * float(r[0])}%", *r[1:]] for r in ROWS)]),
    "prices": text([HEADER, *([f"${r[0]}", f"{r[1]} €", *r[2:]] for r in ROWS)]),
    "inch marks": text([["notes", *HEADER], *([f'{i}" nail', *r] for i, r in enumerate(ROWS))]),
    "identifiers among the features": text(
        [r[0], a, r[1], b, *r[2:]]
        for r, a, b in zip(
            [HEADER, *ROWS], ["tag", *range(5000, 5012)], ["who", *"abcdefghijkl"], strict=True
        )
    ),
    "label in the middle": text([r[0], r[3], *r[1:3]] for r in [["a", "b", "c", "Class"], *ROWS]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_result(table, spelling):
    path = table(SPELLINGS[spelling])
    samples = load_test(path)
    assert samples.inputs.dtype == np.float32
    assert np.array_equal(samples.inputs, VALUES)
    assert samples.labels.tolist() == KINDS
    assert np.array_equal(load_rows(path, features=3), VALUES)


def test_the_decisions_are_noted(table):
    data = load(table(SPELLINGS["id"]))
    assert (data.classes, data.columns) == (("ash", "elm", "oak"), ("height", "width", "depth"))
    notes = " ".join(data.notes)
    assert "label is column 5 ('tree')" in notes
    assert "Left out: column 1 ('Id')" in notes
    assert "3 of the 12 samples are held out" in notes


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS // 16, PIXELS / 128 - 1], ids=["255", "16", "1"])
def test_pixel_rows_become_pictures_in_their_own_units(table, pixels, first):
    columns = [NUMBERS, pixels] if first else [pixels, NUMBERS]
    samples = load_test(table(np.column_stack(columns).tolist()))
    assert samples.inputs.dtype == (np.uint8 if pixels.dtype == np.uint8 else np.float32)
    assert np.array_equal(samples.inputs, pixels.reshape(-1, 28, 28))
    assert samples.labels.tolist() == NUMBERS.tolist()


def test_one_picture_of_each_class_is_not_taken_for_row_numbers(table):
    path = table(np.column_stack([range(10), PIXELS[:10]]).tolist())
    assert load_test(path).labels.tolist() == list(range(10))


def test_a_square_number_of_unrelated_features_stays_flat(table):
    rows = np.column_stack([RANDOM.normal(size=(40, 64)), np.arange(40) % 2])
    assert load_test(table(rows.tolist())).inputs.shape == (40, 64)


def test_pixels_without_labels_serve_predictions_only(table):
    path = table([[f"pixel{i}" for i in range(784)], *PIXELS.tolist()])
    names = [f"pixel{i + 1}" for i in range(784)]
    assert np.array_equal(load_rows(path, features=784, columns=names), PIXELS)
    with pytest.raises(DataError, match="no labels"):
        load(path)
    with pytest.raises(DataError, match="784 features in a row, but the model takes 64"):
        load_rows(path, features=64)


def test_a_label_never_stands_in_for_a_missing_feature(table):
    with pytest.raises(DataError, match="2 features in a row, but the model takes 3"):
        load_rows(table("a,b,label\n1,2,0\n"), features=3)


def test_a_late_fraction_keeps_the_earlier_blocks(table, monkeypatch):
    monkeypatch.setattr(table_files, "ROWS", 10)
    monkeypatch.setattr(table_files, "HEAD", (10, 100))
    values = [*range(200, 100, -1), 0.5, 300]
    path = table([[*"abx", "label"], *([1, 1, value, i % 2] for i, value in enumerate(values))])
    assert load_test(path).inputs[:, 2].tolist() == values


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["6.0000", "6", "10", "1e1", "2", "2.0"], (2, 6, 10)),
        (["c10", "c2", "6.0", "6", "A", "a"], ("6", "A", "a", "c2", "c10")),
        (["=1+1", "[red]", "$x$"] * 2, ("$x$", "=1+1", "[red]")),
        ([0.1, 0.25, 3, 4, 5.5, 6], None),
        ([183_800, 413_300, 224_700, 222_700, 209_600, 201_400], None),
        ([*range(3, 25), *range(3, 25), *range(3, 25), 29], None),
    ],
)
def test_labels_become_classes_in_natural_order(table, labels, classes):
    rows = [["x", "label"], *([i / 3, label] for i, label in enumerate(labels))]
    assert load(table(rows)).classes == classes


def test_whole_numbers_that_could_be_either_need_the_task(table):
    path = table([["x", "target"], *([i / 3, 20 + i % 30] for i in range(90))])
    with pytest.raises(DataError, match="--task classify or --task regress"):
        load(path)
    assert load(path, task="classify").classes == tuple(range(20, 50))
    assert load(path, task="regress").train.labels.dtype == np.float32


@pytest.mark.parametrize(
    "rows",
    [
        VALUES.tolist(),
        [["rooms", "area", "price"], *([1 + i % 3, 50.5 + i, 900 + i * i] for i in range(12))],
        [["price", "area", "rooms"], *([900 + i * i, 50.5 + i, 1 + i % 3] for i in range(12))],
        [["city", "area", "price"], *([KINDS[i], 50.5 + i, 900 + i * i] for i in range(12))],
        [["cluster", "x", "y"], *([i % 2, i / 3, i / 7] for i in range(12))],
        [[i % 2, i / 3, i % 3] for i in range(12)],
        [[row[3], *row[:3]] for row in ROWS],
        [[*np.eye(3, dtype=int)[i % 3], i / 3, i / 7] for i in range(12)],
        [["tip", "sex", "day"], *([i / 3, "mf"[i % 2], KINDS[i]] for i in range(12))],
    ],
)
def test_a_label_column_is_never_guessed(table, rows):
    with pytest.raises(DataError, match=r"not clear which column is the label.*--label"):
        load(table(rows))


@pytest.mark.parametrize("label", ["depth", "Depth", "3", 3, "last"])
def test_the_label_column_can_be_named(table, label):
    samples = load_test(table([HEADER[:3], *VALUES.tolist()]), label=label)
    assert np.array_equal(samples.inputs, VALUES[:, :2])
    assert np.array_equal(samples.labels, VALUES[:, 2])


def test_columns_are_matched_by_name(table):
    turned = table([row[::-1] for row in [HEADER, *ROWS]], "turned.csv")
    assert np.array_equal(load(table(CLEAN), test=turned).test.inputs, VALUES)
    assert np.array_equal(load_test(turned, columns=HEADER[:3]).inputs, VALUES)
    assert np.array_equal(load_rows(turned, features=3, columns=HEADER[:3]), VALUES)
    with pytest.raises(DataError, match="no column 'age'"):
        load_rows(turned, features=3, columns=["age", "width", "depth"])


def test_a_test_table_follows_the_training_table(table):
    train = table([[i / 3, i / 7, "7A"[i % 2]] for i in range(12)])
    data = load(train, test=table("1,2,7\n", "test.csv"))
    assert (data.test.inputs.tolist(), data.test.labels.tolist()) == ([[1, 2]], ["7"])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "1,234", "\N{MINUS SIGN}2.5"], [1234.5, 1234, -2.5]),
        (["1.234,5", "1.234", "1 234,25"], [1234.5, 1234, 1234.25]),
    ],
)
def test_thousands_are_read_where_the_decimal_mark_is_certain(table, cells, values):
    path = table(text([[cell, "a"] for cell in cells], "\t"))
    assert load_test(path).inputs[:, 0].tolist() == values


def changed(row, column, cell):
    rows = [list(cells) for cells in [HEADER, *ROWS]]
    rows[row - 1][column - 1] = cell
    return text(rows)


FAULTS = {
    r"row 2, column 1 \('height'\): 'abc' is not a number": changed(2, 1, "abc"),
    "row 5, column 3 .*too large": changed(5, 3, "1e99"),
    "row 7.* values is 5, but the table has 4": changed(7, 1, "1,5"),
    "row 2.* values is 9, but the table has 4": changed(2, 1, "1,2,3,4,5,6"),
    "row 14.* values is 2, but the table has 4": CLEAN + "1.5,2\n",
    "a quote is never closed": changed(13, 4, '"ash'),
    "row 3: a stray quote swallows": CLEAN.replace("elm", '"elm', 2),
    "row 6.*'Elm' may be a slip for 'elm'": changed(6, 4, "Elm"),
    r"row 4.*'l' is not a number.*--task classify": "x,label\n.1,0\n.2,1\n.3,l\n.4,1\n",
    "'1,234' could have a decimal mark or a thousands separator": "1,234\ta\n2,345\tb\n",
    "row 2.*'2.177' could have a decimal mark.*--decimal": "x;label\n2.177;a\n988;b\n",
    "day or the month first": "on,label\n01/02/2024,a\n01/03/2024,b\n",
    "values is 4, but the table has 7": "a,b,c," + CLEAN,
    "no rows of data": text([HEADER]),
    "is not text": bytes(range(256)) * 9,
    "at least two classes": text(ROWS[::3]),
    "holds no labels": "x,label\n1.5,?\n2.5,\n",
    "labels but no features.*'ImageId'": "ImageId,Label\n1,2\n2,0\n3,9\n4,2\n5,2\n",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_place(table, message):
    with pytest.raises(DataError, match=message):
        load(table(FAULTS[message]))


@pytest.mark.parametrize(
    "content", ["1" * 9_000_000, "1," * 200_001, changed(3, 4, "x" * 201)], ids=range(3)
)
def test_a_table_past_a_limit_is_refused(table, content):
    with pytest.raises(LimitError, match="past the limit"):
        load(table(content))


@seeded
@given(
    st.lists(st.lists(st.floats(-1e6, 1e6, width=32), min_size=2, max_size=2), min_size=1),
    st.text('abc ,;"|é', min_size=1, max_size=6).map(lambda name: f"k{name}k"),
    st.sampled_from(",;\t| "),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_what_the_csv_module_writes_reads_back(tmp_path_factory, values, name, separator, quoting):
    content = io.StringIO()
    rows = [["a", "b", "label"], *([*row, name] for row in values)]
    csv.writer(content, delimiter=separator, quoting=quoting).writerows(rows)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(content.getvalue().encode())
    samples = load_test(path)
    assert samples.inputs.tolist() == values
    assert set(samples.labels) == {name}


def test_a_table_of_gaps_alone_has_no_last_column(table):
    with pytest.raises(DataError, match="fits none"):
        load(table("?\n?\n?\n"), label="last")


@seeded
@given(st.lists(st.sampled_from([*'012.,,;\t \n\n"-e#a', "label", "id", "1e999", "1,2\n"])))
def test_any_text_gives_finite_samples_or_a_one_line_error(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("".join(pieces))
    try:
        assert np.isfinite(load_test(path, label="last").inputs).all()
    except DataError as error:
        assert "\n" not in str(error)
