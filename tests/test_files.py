"""Model files and checkpoints: what goes in comes out, and a damaged file is refused."""

import copy
import errno
import json
import os
import pickle
import re
import stat
import tracemalloc
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from examples import bars, blobs, opened, rewrite
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import cases

import gpunet
from gpunet import Model, Network, networks
from gpunet.errors import GpunetError, LimitError, ModelFileError, WriteError
from gpunet.layers import Conv, Dense, Local, MaxPool, Rbf, Subsample

pytestmark = pytest.mark.filterwarnings("error")

TASKS = ["pictures", "quantities"]
FILES = [*product(TASKS, ["model", "checkpoint"]), ("table", "model")]
ODD = [
    *(None, True, 0, -1, 1, 2, 7, 0.5, -1e300, 1e-300, 10**9, 10**400, float("nan")),
    *("", "x", "\x1b[2J", "relu", "classes", "map", "adam", "same"),
    *([], [0], [1, 1], [-1, 2, 3], [[0]], ["a", "b", "c"], [None] * 3, {}, {"kind": "none"}),
]


def every_layer():
    return Network(
        (1, 8, 8),
        [
            Conv(2, 3, padding="same", activation="relu"),
            MaxPool(2),
            Local(2, 2, table=[[0], [0, 1]], activation="sigmoid"),
            Subsample((1, 3), activation="scaled_tanh"),
            Dense(4),
            Rbf(3, trainable=True),
        ],
    )


def training_data(task):
    """A new model and data for it."""
    if task == "pictures":
        return Model(every_layer(), classes="abc"), *bars(12)
    if task == "table":
        frame = pd.DataFrame({"size": [1.5, None, 3] * 4, "kind": [*"ab"] * 6, "on": "2024-01-31"})
        return Model(networks.mlp(5, (2,), 2)), frame, np.arange(12) % 2
    return Model(networks.mlp(4, (2,), 1)), blobs(12)[0], np.linspace(0, 50, 12)


class Stop(Exception):
    pass


def stop_after_an_epoch(progress):
    if progress.finished:
        raise Stop


@pytest.fixture(scope="module", params=TASKS)
def saved(request, tmp_path_factory):
    """A task, and the folder that holds its finished "model" and an unfinished "checkpoint"."""
    folder, (model, x, y) = tmp_path_factory.mktemp("saved"), training_data(request.param)
    with pytest.raises(Stop):
        model.fit(x, y, epochs=2, checkpoint=folder / "checkpoint", progress=stop_after_an_epoch)
    model.fit(x, y, epochs=1)
    model.save(folder / "model")
    return request.param, folder


def opening(task, kind, path):
    model, x, y = training_data(task)
    if kind == "model":
        return gpunet.load(path), x
    model.fit(x, y, epochs=2, checkpoint=path, resume=True)
    return model, x


def use(task, kind, path):
    """Do what a user would with the file. It either works, or fails with one line of ours."""
    try:
        model, x = opening(task, kind, path)
        answers = model.classify(x).confidence if model.classes else model.predict(x)
        assert np.isfinite(answers).all()
        model.save(path)
        gpunet.load(path)
    except GpunetError as error:
        assert len(str(error)) < 2000


def places(value, trail=()):
    """The trail of keys to every value in a JSON document."""
    yield trail
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*trail, key))


def altered(metadata, trail, value):
    """A copy with `value` at the end of the trail; with ... in its place, nothing there."""
    parent = holder = [copy.deepcopy(metadata)]
    *inner, last = (0, *trail)
    for key in inner:
        parent = parent[key]
    if value is ...:
        del parent[last]
    else:
        parent[last] = value
    return holder[0] if holder else None


@given(cases(), st.booleans(), st.data())
def test_any_model_opens_as_it_was_saved(tmp_path, case, trained, data):
    count, text = case.network.outputs, st.text(st.characters(codec="utf-8", min_codepoint=1))
    kind = data.draw(st.sampled_from([text, st.integers(-(2**62), 2**62)]))
    names = data.draw(st.lists(kind, min_size=count, max_size=count, unique=True)) * (count < 9)
    model = Model(case.network, classes=names or None, seed=case.seed)
    if trained:
        inputs, labels = case.inputs.repeat(2, 0), model.classes[:2] * case.samples
        model.fit(inputs, labels, epochs=1, lr=0.001, distort=0)
    model.save(first := tmp_path / "first")
    again = gpunet.load(first)
    assert (again.network, again.classes) == (model.network, model.classes)
    assert again.history == model.history
    assert (again.outputs(case.inputs) == model.outputs(case.inputs)).all()
    assert np.array_equal(again.classify(case.inputs)[1], model.classify(case.inputs)[1])
    again.save(second := tmp_path / "second")
    assert second.read_bytes() == first.read_bytes()


def test_a_model_is_its_parameters_and_one_sorted_json_string(saved):
    path = saved[1] / "model"
    with safetensors.safe_open(path, "numpy") as file:
        (text,) = file.metadata().values()
    metadata, tensors = opened(path)
    assert text == json.dumps(metadata, sort_keys=True, separators=(",", ":"))
    assert (metadata["format"], metadata["version"]) == ("model", 2)
    assert path.parent.name not in text
    parameters = gpunet.load(path).parameters
    assert tensors.keys() == parameters.keys()
    assert all((tensors[name] == value).all() for name, value in parameters.items())


@pytest.mark.parametrize(("saved", "kind"), FILES, indirect=["saved"])
@settings(max_examples=120)
@given(random=st.randoms(use_true_random=True))
def test_any_altered_metadata_is_harmless_or_refused(saved, tmp_path, kind, random):
    metadata, tensors = opened(saved[1] / kind)
    metadata = altered(metadata, random.choice(list(places(metadata))), random.choice([..., *ODD]))
    rewrite(tmp_path / kind, metadata, tensors)
    use(saved[0], kind, tmp_path / kind)


@pytest.mark.parametrize(("saved", "kind"), FILES, indirect=["saved"])
@given(random=st.randoms(use_true_random=True))
def test_any_altered_byte_is_harmless_or_refused(saved, tmp_path, kind, random):
    content = bytearray((saved[1] / kind).read_bytes())
    content[random.randrange(len(content))] ^= 1 << random.randrange(8)
    (tmp_path / kind).write_bytes(content)
    use(saved[0], kind, tmp_path / kind)


@pytest.mark.parametrize(("saved", "kind"), FILES, indirect=["saved"])
def test_a_flipped_bit_in_a_number_is_refused(saved, tmp_path, kind):
    whole = (saved[1] / kind).read_bytes()
    in_loss = re.search(rb'loss\\":\d\.(\d)', whole).start(1)
    for place in (in_loss, 8 + int.from_bytes(whole[:8], "little"), len(whole) - 2):
        content = bytearray(whole)
        content[place] ^= 1
        (tmp_path / kind).write_bytes(content)
        with pytest.raises(ModelFileError, match="damaged: its checksum"):
            opening(saved[0], kind, tmp_path / kind)


def test_a_file_cut_anywhere_is_refused(saved, tmp_path):
    content = (saved[1] / "model").read_bytes()
    for length in [*range(10), *range(10, len(content), 97), len(content) - 1]:
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(ModelFileError, match="cut short"):
            gpunet.load(tmp_path / "cut")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda metadata, tensors: metadata.update(version=3), "version 3.*Upgrade"),
        (
            lambda metadata, tensors: metadata.update(format="checkpoint"),
            "a checkpoint, not a model",
        ),
        (lambda metadata, tensors: metadata.pop("network"), "lacks 'network'"),
        (lambda metadata, tensors: metadata["scaling"].update(shape=[5]), "damaged"),
        (lambda metadata, tensors: metadata["loss"].update(kind="cross-entropy"), "damaged"),
        (lambda metadata, tensors: metadata["scaling"].update(shape=[True, 8, 8]), "damaged"),
        (
            lambda metadata, tensors: metadata.update(
                screen={"low": [1e300] * 3, "high": [1e300] * 3}
            ),
            "",
        ),
        (lambda metadata, tensors: tensors.popitem(), "tensor"),
        (lambda metadata, tensors: tensors.update(extra=np.zeros(1, "f4")), "'extra'"),
        (
            lambda metadata, tensors: tensors.update(
                {k: np.float16(v) for k, v in tensors.items()}
            ),
            "float32",
        ),
        (
            lambda metadata, tensors: tensors.update({k: v * np.nan for k, v in tensors.items()}),
            "NaN",
        ),
    ],
)
def test_a_file_that_is_not_a_sound_model_is_refused_with_the_cause(saved, tmp_path, change, cause):
    change(*(content := opened(saved[1] / "model")))
    rewrite(tmp_path / "changed", *content)
    with pytest.raises(ModelFileError, match=f"changed.*{cause}"):
        gpunet.load(tmp_path / "changed")


class Marker:
    """Makes a folder if it is ever unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "folder"),
        (os.mkfifo, "device"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a gpunet model"),
        (lambda path: path.write_bytes(pickle.dumps(Marker())), "not a gpunet model"),
        (lambda path: safetensors.numpy.save_file({"w": np.ones(2)}, path), "another program"),
    ],
)
def test_a_foreign_file_is_refused_and_never_run(tmp_path, monkeypatch, make, cause):
    monkeypatch.chdir(tmp_path)
    make(Path("model"))
    with pytest.raises(ModelFileError, match=cause):
        gpunet.load("model")
    assert not Path("unpickled").exists()


def sparse(path, metadata, shapes):
    """A well-formed file whose tensors take no room on the disk."""
    header, end = {"__metadata__": {"gpunet": json.dumps(metadata)}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * int(np.prod(shape))
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)


@pytest.mark.parametrize("trick", ["network", "tensor", "layers", "values", "header"])
def test_a_huge_model_file_is_refused_without_being_read(tmp_path, trick):
    Model(Network(2, [Dense(2)])).save(path := tmp_path / "huge")
    metadata, _ = opened(path)
    layers, rows = metadata["network"]["layers"], 10**8 if trick in ("network", "tensor") else 2
    layers[0]["settings"]["units"] = 2 if trick == "tensor" else rows
    layers *= 5000 if trick == "layers" else 1
    metadata["history"] = [[]] * 800_000 * (trick == "values")
    sparse(path, metadata, {"Dense1.weight": [rows, 2], "Dense1.bias": [rows]})
    if trick == "header":
        path.write_bytes((90 << 20).to_bytes(8, "little"))
        os.truncate(path, 100 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(ModelFileError if trick == "tensor" else LimitError, match="huge"):
            gpunet.load(path)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, step):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "model").write_text("old")
    monkeypatch.setattr(os, step, full)
    with pytest.raises(WriteError, match="model: No space left"):
        Model(every_layer()).save(path)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("model", "old")]


def test_saving_keeps_a_link_and_a_private_files_mode(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    Model(every_layer()).save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o600
    assert gpunet.load(real).network == every_layer()


@pytest.mark.parametrize("make", [Path.mkdir, os.mkfifo])
def test_saving_never_replaces_what_is_not_a_file(tmp_path, make):
    make(tmp_path / "special")
    with pytest.raises(WriteError, match="not a file"):
        Model(every_layer()).save(tmp_path / "special")
    assert not (tmp_path / "special").is_file()
