"""IDX and npz files, the packaged sample, and holding out."""

import gzip
import io
import struct
import subprocess
import sys
import tracemalloc
import zipfile
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from gpunet.data import Samples, hold_out, idx, load, load_test
from gpunet.errors import DataError, LimitError, SettingError

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
CODES = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}
PICTURES = np.random.default_rng(0).integers(0, 256, (12, 28, 28), np.uint8)
DIGITS = load_test("sample").inputs[:12]
LABELS = np.arange(12, dtype=np.uint8) % 3


def idx_bytes(array):
    header = struct.pack(
        f">HBB{array.ndim}I", 0, CODES[array.dtype.str[1:]], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_half(folder, half, pictures=PICTURES, labels=LABELS, dash="-", suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    pack = gzip.compress if suffix else bytes
    (folder / f"{half}-images{dash}idx3-ubyte{suffix}").write_bytes(pack(idx_bytes(pictures)))
    (folder / f"{half}-labels{dash}idx1-ubyte{suffix}").write_bytes(pack(idx_bytes(labels)))


def test_the_sample_is_an_excerpt_of_mnist():
    data = load()
    assert data.train.inputs.shape == (10_000, 28, 28)
    assert data.train.inputs.dtype == np.uint8
    assert data.train.labels[:10].tolist() == [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]
    # MNIST's test labels begin 7 2 1 0 4, 1 4 9 5 9, 0 6 9 0 1, 5 9 7 3 4.
    assert data.test.labels[:4].tolist() == [7, 1, 0, 5]
    assert (len(data.test), data.classes, data.notes) == (2000, tuple(range(10)), ())


def test_loading_idx_files_imports_no_heavy_library():
    code = (
        "import sys, gpunet.data; gpunet.data.load_test('sample');"
        "print(*{'PIL', 'pandas', 'requests', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_loading_holds_little_more_than_the_data(tmp_path):
    pictures = np.tile(PICTURES, (2000, 1, 1))
    write_half(tmp_path, "train", pictures, np.tile(LABELS, 2000))
    tracemalloc.start()
    load(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pictures.nbytes + 4e6


@pytest.mark.parametrize("inner", ["", "MNIST/raw"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("dash", ["-", "."])
def test_idx_files_load_under_every_spelling(tmp_path, dash, suffix, inner):
    write_half(tmp_path / inner, "train", dash=dash, suffix=suffix)
    write_half(tmp_path / inner, "t10k", PICTURES[:2], LABELS[:2], dash, suffix)
    data = load(tmp_path)
    assert np.array_equal(data.train.inputs, PICTURES)
    assert data.test.labels.tolist() == [0, 1]
    assert data.classes == (0, 1, 2)


def test_the_test_half_loads_without_the_training_half(tmp_path):
    write_half(tmp_path, "train")
    write_half(tmp_path, "t10k", PICTURES[:2], LABELS[:2])
    assert len(load_test(tmp_path / "train-images-idx3-ubyte")) == 12
    (tmp_path / "train-images-idx3-ubyte").write_bytes(b"damaged")
    assert np.array_equal(load_test(tmp_path).inputs, PICTURES[:2])


@pytest.mark.parametrize(
    ("split", "labels", "names"),
    [
        ("letters", [1, 26], ["A", "Z"]),
        ("balanced", [9, 38], ["9", "d"]),
        ("byclass", [10, 61], ["A", "z"]),
        ("digits", [0, 9], [0, 9]),
    ],
)
def test_emnist_is_turned_upright_and_named(tmp_path, split, labels, names):
    for half in ("train", "test"):
        stored = PICTURES[:2].transpose(0, 2, 1)
        write_half(tmp_path, f"emnist-{split}-{half}", stored, np.array(labels, "u1"))
    data = load(tmp_path)
    for half in (data.train, data.test):
        assert np.array_equal(half.inputs, PICTURES[:2])
        assert half.labels.tolist() == names


def test_one_of_several_sets_in_a_folder_must_be_named(tmp_path):
    write_half(tmp_path, "emnist-digits-train")
    write_half(tmp_path, "emnist-letters-train", labels=LABELS + 1)
    with pytest.raises(DataError, match="several IDX data sets"):
        load(tmp_path)
    assert len(load(tmp_path / "emnist-letters-train-images-idx3-ubyte").classes) == 26


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (b"", DataError, "cut short"),
        (b"<html>Forbidden</html>", DataError, "not an IDX file"),
        (idx_bytes(PICTURES)[:-1], DataError, "cut short"),
        (gzip.compress(idx_bytes(PICTURES))[:-5], DataError, "cut short"),
        (idx_bytes(PICTURES) + b"\0", DataError, "longer than its header"),
        (idx_bytes(PICTURES[:0]), DataError, "no samples"),
        (idx_bytes(PICTURES[:5]), DataError, "5 samples have 12 labels"),
        (struct.pack(">4I", 2051, 2**31, 28, 28), LimitError, "8 GiB"),
        (gzip.compress(struct.pack(">4I", 2051, 2**22, 28, 28)), LimitError, "250 to 1"),
    ],
    ids=range(9),
)
def test_a_bad_idx_file_is_refused_with_its_cause(tmp_path, content, error, message):
    write_half(tmp_path, "train")
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(error, match=message):
        load(tmp_path)


@seeded
@given(arrays.arrays(st.sampled_from(list(CODES)), arrays.array_shapes(max_dims=4)), st.booleans())
def test_any_idx_array_reads_back(tmp_path_factory, array, packed):
    path = tmp_path_factory.getbasetemp() / "any.idx"
    path.write_bytes(gzip.compress(idx_bytes(array)) if packed else idx_bytes(array))
    assert np.array_equal(idx.read_array(path), array, equal_nan=True)


@seeded
@given(st.integers(0, 10**6), st.integers(1, 255))
def test_a_changed_byte_in_an_archive_never_changes_the_data(tmp_path_factory, place, flip):
    buffer = io.BytesIO()
    np.savez(buffer, x=PICTURES[:, :2, :2], y=LABELS)
    content = bytearray(buffer.getvalue())
    content[place % len(content)] ^= flip
    path = tmp_path_factory.getbasetemp() / "changed.npz"
    path.write_bytes(content)
    with suppress(DataError, LimitError):
        samples = load_test(path)
        assert np.array_equal(samples.inputs, PICTURES[:, :2, :2])
        assert np.array_equal(samples.labels, LABELS)


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [
        (DIGITS, LABELS),
        (DIGITS[..., None], LABELS[:, None]),
        (DIGITS.reshape(12, -1).astype(float), np.eye(3)[LABELS]),
        (np.asfortranarray(DIGITS), LABELS.astype(str)),
        (DIGITS[:, None].astype(">i4"), LABELS.astype("S")),
    ],
)
def test_npz_arrays_load_in_their_usual_spellings(tmp_path, inputs, labels):
    path = tmp_path / "keras.npz"
    np.savez_compressed(path, x_train=inputs, y_train=labels, X_test=inputs[:2], y_test=labels[:2])
    data = load(path)
    assert data.train.inputs.dtype == np.uint8
    assert np.array_equal(data.train.inputs, DIGITS)
    assert data.train.labels.tolist() == LABELS.tolist()
    assert len(data.test) == 2


def test_colour_comes_first_and_floats_keep_their_units(tmp_path):
    colour = np.stack([PICTURES, PICTURES // 2, PICTURES // 3], axis=-1) / 255
    np.savez(tmp_path / "a.npz", images=colour, labels=LABELS)
    inputs = load_test(tmp_path / "a.npz").inputs
    assert inputs.dtype == np.float32
    np.testing.assert_allclose(inputs[:, 1], PICTURES // 2 / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": PICTURES, "y": LABELS.astype(object)}, "pickled objects"),
        ({"x": PICTURES, "y": np.full(12, 2**31, "<u4").view("<U1")}, "not valid text"),
        ({"arr_0": PICTURES}, "x_train and y_train"),
        ({"x": PICTURES, "y": LABELS * 0}, "at least two classes"),
        ({"x": PICTURES[:0], "y": LABELS[:0]}, "no samples"),
        ({"x": PICTURES * np.nan, "y": LABELS}, "sample 1 holds nan"),
        ({"x": PICTURES, "y": LABELS * np.nan}, "label of sample 1 is nan"),
        ({"x": PICTURES, "y": LABELS, "x_test": PICTURES, "y_test": LABELS + 1}, "test label 3"),
        ({"x": PICTURES, "y": LABELS, "x_test": PICTURES[:, :9], "y_test": LABELS}, r"\(9, 28\)"),
    ],
)
def test_a_bad_npz_file_is_refused_with_its_cause(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(DataError, match=message):
        load(tmp_path / "a.npz")


@pytest.mark.parametrize("count", [10**9, 10**13])
def test_an_npz_header_cannot_claim_memory(tmp_path, count):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as member:
                header = {"descr": "u1", "fortran_order": False, "shape": (count,)}
                np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(LimitError, match="past the limit"):
        load(tmp_path / "a.npz")


def test_millions_of_tiny_samples_are_refused(tmp_path):
    zeros = np.zeros(10_000_001, np.uint8)
    np.savez_compressed(tmp_path / "a.npz", x=zeros, y=zeros)
    with pytest.raises(LimitError, match="limit of 10,000,000"):
        load(tmp_path / "a.npz")


def test_an_unknown_source_lists_the_names():
    with pytest.raises(DataError, match="sample, mnist, fashion-mnist, kmnist"):
        load("mnsit")


@seeded
@given(
    st.lists(st.integers(2, 40), min_size=1, max_size=6), st.floats(0.05, 0.5), st.integers(0, 9)
)
def test_every_class_gives_up_its_share(counts, share, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    kept, held = hold_out(Samples(np.arange(len(labels)), labels), share, seed)
    assert sorted([*kept.inputs, *held.inputs]) == list(range(len(labels)))
    assert np.array_equal(labels[held.inputs], held.labels)
    for label, count in enumerate(counts):
        assert abs(Counter(held.labels)[label] - share * count) <= 1
        assert label in kept.labels


def test_the_held_out_samples_follow_the_seed(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(100.0), y=np.arange(100) // 50)
    first, again, other = (load(tmp_path / "a.npz", seed=seed) for seed in (0, 0, 1))
    assert np.array_equal(first.test.inputs, again.test.inputs)
    assert set(first.test.inputs.flat) != set(other.test.inputs.flat)
    assert Counter(first.test.labels) == {0: 10, 1: 10}
    assert sorted([*first.train.inputs.flat, *first.test.inputs.flat]) == list(range(100))
    for half in (first.train, first.test):
        assert np.array_equal(half.inputs[:, 0] // 50, half.labels)
    with pytest.raises(SettingError, match="between 0 and 1"):
        hold_out(first.train, 20, 0)
