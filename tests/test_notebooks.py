"""The notebooks in examples/ run in a real kernel, and show what they should, once."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def shown(monkeypatch, tmp_path):
    """Runs an example, and gives each code cell's outputs as {MIME type: content}."""
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def run(name):
        notebook = NotebookClient(nbformat.read(EXAMPLES / f"{name}.ipynb", 4)).execute()
        return [
            [output.get("data") or {output.name: output.text} for output in cell.outputs]
            for cell in notebook.cells
            if cell.cell_type == "code"
        ]

    return run


def of_type(kind, outputs):
    return [output[kind] for output in outputs if kind in output]


def test_backpropagation_by_hand_agrees_and_learns_xor(shown):
    first, *_, last = shown("backpropagation")
    (table,) = of_type("text/html", first)
    assert ">H1</td>" in table
    answers = "".join(of_type("stdout", last)).strip("[]\n").split()
    assert [round(float(answer)) for answer in answers] == [0, 1, 1, 0]
    assert len(of_type("image/png", last)) == 1


def test_lenet5_shows_its_table_its_progress_and_each_plot_once(shown):
    cells = shown("lenet5")
    assert [len(of_type("image/png", outputs)) for outputs in cells] == [1, 0, 1, 1, 1, 2]
    assert "340,908" in of_type("text/html", cells[1])[0]
    (bar,) = of_type("text/html", cells[2])
    assert "epoch 5/5" in bar and '<progress value="1.000">' in bar
    assert float("".join(of_type("stdout", cells[2])).split()[1].rstrip("%")) > 95
