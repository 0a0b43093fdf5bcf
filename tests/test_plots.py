from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from click.testing import CliRunner
from gpunet_cli.main import main
from matplotlib import pyplot
from PIL import Image

import gpunet
from gpunet import Network, codes, networks, plots
from gpunet.errors import DataError, SettingError, WriteError
from gpunet.layers import Conv, Dense, Local, MaxPool


@pytest.fixture(autouse=True)
def no_windows():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def digits():
    test = gpunet.data.load_test("sample")
    x, y = test.inputs[:600], test.labels[:600]
    model = gpunet.Model(networks.lenet5(), device="cpu")
    model.fit(x, y, epochs=3, batch_size=16, held_out=(x[:50], y[:50]))
    return model, x[:50], y[:50]


def by_first_feature(classes):
    """A model whose answer for a one-hot row is the class in that place."""
    count = len(classes)
    model = gpunet.Model(networks.linear(count, count), classes=classes, scaling="none")
    model.set_parameters({"OUTPUT.weight": np.eye(count), "OUTPUT.bias": np.zeros(count)})
    return model


def texts(artists):
    return [each.get_text() for each in artists]


def images(figure):
    return [image.get_array() for axes in figure.axes for image in axes.images]


def test_the_curves_are_the_history(digits):
    model = digits[0]
    for axes, key in zip(plots.curves(model).axes, ("loss", "held_out_error"), strict=True):
        assert axes.lines[0].get_xydata().tolist() == [[e["epoch"], e[key]] for e in model.history]
    with pytest.raises(SettingError, match="not been trained"):
        plots.curves(gpunet.Model(networks.linear()))


def test_the_curves_of_several_runs_lie_over_each_other(digits):
    scored, x, y = digits
    other = gpunet.Model(networks.linear())
    other.fit(x, y, epochs=2)
    loss, error = plots.curves({"_linear": other, "$LeNet$": scored}).axes
    assert [line.get_ydata().tolist() for line in loss.lines] == [
        [epoch["loss"] for epoch in model.history] for model in (other, scored)
    ]
    assert texts(loss.get_legend().texts) == ["_linear", "$LeNet$"]
    (only,) = error.lines
    assert only.get_color() == loss.lines[1].get_color() != loss.lines[0].get_color()
    assert texts(plots.curves([other, scored]).axes[0].get_legend().texts) == ["run 1", "run 2"]
    with pytest.raises(SettingError, match="a model, or a list or a dict of models"):
        plots.curves(other.history)


def test_pyplot_holds_a_plot_until_it_is_saved_and_never_a_threads(digits, tmp_path):
    figure = plots.kernels(digits[0])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(plots.curves, digits[0]).result().axes[0].lines
    assert pyplot.get_fignums() == [figure.number]
    plots.save(figure, tmp_path / "kernels.svg")
    assert not pyplot.get_fignums()


def test_plots_of_one_panel_draw_into_the_users_axes(digits):
    model, x = by_first_feature("abc"), np.eye(3)
    figure, row = pyplot.subplots(1, 5)
    assert plots.confusion(model, x, list("abb"), ax=row[0]) is figure
    assert plots.mistakes(model, x, list("abb"), ax=row[1]) is figure
    assert plots.curves(digits[0], ax=row[2]) is plots.curves(digits[0], ax=row[3:]) is figure
    starts = ["33.33% error", "1 wrong of 3", "Training loss", "Training loss", "Held-out error"]
    assert all(map(str.startswith, (axes.get_title() for axes in row), starts))
    assert pyplot.get_fignums() == [figure.number]
    assert not figure.get_suptitle()
    with pytest.raises(SettingError, match="a panel each"):
        plots.mistakes(*digits, ax=row[0])
    with pytest.raises(SettingError, match="one Matplotlib Axes"):
        plots.confusion(*digits, ax=row)


def test_a_notebook_can_show_a_plot(digits):
    assert plots.curves(digits[0])._repr_png_().startswith(b"\x89PNG")


def test_the_confusion_has_a_row_per_true_class():
    x, truth = np.eye(3)[[0, 1, 1, 1, 2]], ["a", "b", "c", "c", "c"]
    (axes,) = plots.confusion(by_first_feature("abc"), x, truth).axes
    counts = {text.get_position()[::-1]: text.get_text() for text in axes.texts}
    assert counts == {(0, 0): "1", (1, 1): "1", (2, 1): "2", (2, 2): "1"}
    assert axes.get_title() == "40.00% error on 5 samples"


def test_the_surest_mistake_comes_first():
    model, x = by_first_feature("abc"), np.array([[1.0, 0, 0], [0, 9, 0], [0, 0, 5], [0, 2, 0]])
    (axes,) = plots.mistakes(model, x, list("bbac")).axes
    assert texts(axes.get_yticklabels()) == ["#2:  a → c", "#3:  c → b", "#0:  b → a"]
    assert plots.mistakes(model, x, list("abcb")).get_suptitle() == "No mistakes in 4 samples"


def test_mistakes_go_by_the_end_of_their_names():
    model, names = by_first_feature("ab"), ["row 2", "a/very/long/path/to/the/$x$.png"]
    (axes,) = plots.mistakes(model, np.eye(2) * [2, 1], list("ba"), names=names).axes
    assert texts(axes.get_yticklabels()) == ["row 2:  b → a", "…ong/path/to/the/$x$.png:  a → b"]


def test_a_mistaken_picture_is_shown_with_dark_ink(digits):
    model, x, _ = digits
    labels = model.predict(x)
    labels[7] = (labels[7] + 1) % 10
    (shown,) = images(plots.mistakes(model, x, labels))
    np.testing.assert_allclose(shown[..., 0], 1 - x[7] / 255)


def test_the_kernels_show_the_connection_table(digits):
    model = digits[0]
    c1, c3, *_ = images(plots.kernels(model))
    np.testing.assert_array_equal(c1[:, 6:11], model.parameters["C1.weight"][1, 0])
    drawn = ~np.ma.getmaskarray(c3)[::6, ::6]
    assert tuple(tuple(np.flatnonzero(column)) for column in drawn.T) == networks.C3_TABLE


def test_every_layer_is_drawn_and_f6_as_7_by_12(digits):
    model, x, _ = digits
    figure = plots.layers(model, x[0])
    assert {"input", "C1", "S2", "C3", "S4", "C5", "F6", "OUTPUT"} <= {*texts(figure.axes[0].texts)}
    f6 = model.activations(x[:1])["F6"].reshape(12, 7)
    np.testing.assert_array_equal(images(figure)[6], f6)
    np.testing.assert_array_equal(images(figure)[7:], codes.bitmaps("0123456789"))
    with pytest.raises(DataError, match="one sample, not 2"):
        plots.layers(model, x[:2])


@pytest.mark.parametrize(
    ("network", "shape", "classes"),
    [
        (networks.mlp(64, (84, 1), 2), (8, 8), 2),
        (networks.local((3, 8, 8), 2), (3, 8, 8), 2),
        (networks.mlp(1, (3,), 1), (1,), None),
        (Network((2, 12), [Conv(3, 3), MaxPool(2), Local(2, 2), Dense(2)]), (2, 12), None),
    ],
    ids=["mlp", "colour", "curve", "signal"],
)
def test_other_kinds_of_model_get_every_plot(network, shape, classes):
    random = np.random.default_rng(0)
    x = random.uniform(0, 1, (6, *shape))
    y = np.arange(6) % classes if classes else random.normal(size=(6, network.outputs))
    model = gpunet.Model(network)
    model.fit(x, y, epochs=1)
    for figure in (
        *(plots.curves(model), plots.kernels(model), plots.layers(model, x[0])),
        *(plots.confusion(model, x, y), plots.mistakes(model, x, y)),
    ):
        assert any(axes.has_data() for axes in figure.axes)


def test_among_95_classes_a_mistake_is_named():
    model, labels = by_first_feature(codes.PRINTABLE), ["$", *codes.PRINTABLE[1:]]
    (axes,) = plots.confusion(model, np.eye(95), labels).axes
    assert texts(axes.texts) == [" $ → ␣"]
    assert len(axes.get_yticklabels()) == 95


def test_names_stay_text(tmp_path):
    names = ["$x$", r"$\bad$", "\x1b[31m"]
    model, x, y = by_first_feature(names), np.eye(3), names[1:] + names[:1]
    for figure in (
        plots.confusion(model, x, y),
        plots.mistakes(model, x, y),
        plots.layers(model, x[0]),
    ):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            plots.save(figure, tmp_path / "plot.svg")
        written = ElementTree.parse(tmp_path / "plot.svg").iter("{http://www.w3.org/2000/svg}text")
        text = " ".join(each.text or "" for each in written)
        assert all(name in text for name in ("$x$", r"$\bad$", r"\x1b[31m"))
    with pytest.raises(WriteError, match="must end in"):
        plots.save(figure, tmp_path / "model.safetensors")


def plot(*arguments):
    return CliRunner().invoke(main, ["plot", "m.safetensors", *arguments])


def test_the_command_draws_all_plots_and_spares_existing_files(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits[0].save("m.safetensors")
    (tmp_path / "m-curves.png").write_text("mine")
    files = [line.removeprefix("Saved ") for line in plot().stdout.splitlines()]
    assert files == [
        f"m-{n}.png" for n in ("curves-2", "confusion", "mistakes", "kernels", "layers")
    ]
    for file in files:
        assert np.asarray(Image.open(file).convert("L")).std() > 10
    assert (tmp_path / "m-curves.png").read_text() == "mine"

    Image.fromarray(digits[1][0]).save("seven.png")
    assert plot("--picture", "seven.png", "--out", "way.pdf").stdout == "Saved way.pdf\n"
    assert (tmp_path / "way.pdf").read_bytes().startswith(b"%PDF")
    for arguments, cause in (
        (["--picture", "seven.png", "--out", "seven.png"], "one of the inputs"),
        (["curves", "--out", "m.safetensors"], "one of the inputs"),
        (["--out", "all.png"], "can hold one plot"),
        (["layers", "--index", "2000"], "ends at 1999"),
    ):
        result = plot(*arguments)
        assert result.exit_code == 1 and cause in result.stderr


def test_without_its_data_a_table_model_gets_the_plots_that_need_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = gpunet.Model(networks.linear(2, 2))
    model.fit([[0, 1], [1, 0]], ["a", "b"], epochs=1)
    model.save("m.safetensors")
    result = plot("--out", "plots")
    assert sorted(p.name for p in tmp_path.glob("plots/*")) == ["m-curves.png", "m-kernels.png"]
    assert "No confusion plot. The model is not one of handwritten digits. Name" in result.stderr
