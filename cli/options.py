"""Options that several commands share, and opening the models that they name."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from .output import note

if TYPE_CHECKING:
    from gpunet.ensemble import Ensemble
    from gpunet.layers import Custom
    from gpunet.model import Model

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
device = click.option(
    "--device", default="auto", show_default=True, help="auto, cpu, gpu or gpu:N."
)
engine = click.option(
    "--engine",
    type=click.Choice(["auto", "array", "fused"]),
    default="auto",
    show_default=True,
    help="fused compiles whole steps, for a GPU or a CPU; array runs them operation by operation.",
)
label = click.option("--label", help="A table's label column: a name, a number, first or last.")
data = click.option(
    "--data",
    help="sample (the default), mnist, fashion-mnist, kmnist, or a path to IDX, .npz, "
    "a folder of pictures, or a table.",
)
test_data = click.option(
    "--test-data", help="A separate test set. Default: the data's own, or a fifth held out."
)
decimal = click.option(
    "--decimal",
    type=click.Choice(["point", "comma"]),
    help="A table's decimal mark, where its numbers do not show it.",
)
drop = click.option(
    "--drop", multiple=True, metavar="COLUMN", help="Leave a column out. Repeatable."
)
keep = click.option(
    "--keep",
    multiple=True,
    metavar="COLUMN",
    help="Use a column that looks like an identifier. Repeatable.",
)
group = click.option(
    "--group", metavar="COLUMN", help="Rows that agree in it stay on one side of the split."
)
holdout = click.option(
    "--holdout",
    type=click.FloatRange(0, 1, max_open=True),
    help="The share to test on, if there is no test set. Default: 0.2; 0 trains on everything.",
)
task = click.option(
    "--task",
    type=click.Choice(["classify", "regress"]),
    help="For numeric labels that could be either.",
)
prepare = click.option(
    "--prepare",
    type=click.Choice(["auto", "strokes", "plain"]),
    default="auto",
    show_default=True,
    help="Clean pictures up as pen strokes, or only resize them.",
)
input_range = click.option(
    "--input-range",
    type=(float, float),
    metavar="LOW HIGH",
    help="What the values span, where that is not the training data's range.",
)
reject_below = click.option(
    "--reject-below",
    type=click.FloatRange(0, 1),
    default=0.5,
    show_default=True,
    help="Reject answers with a lower confidence.",
)
layers = click.option(
    "--layers", type=PATH, help="A Python file to run for the model's custom layers."
)
model = click.argument("model_file", metavar="MODEL", type=PATH)
others = click.option(
    "--with", "others", type=PATH, multiple=True, help="Another model, for an ensemble. Repeatable."
)
workers = click.option("--workers", type=int, help="Processes. Default: one per core, or per GPU.")


def _weights(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if not text or "=" not in text:
        return text
    try:
        pairs = (item.rpartition("=") for item in text.split(","))
        return {name.strip(): float(weight) for name, _, weight in pairs}
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list such as sick=10,well=1.") from None


class_weights = click.option(
    "--class-weights",
    callback=_weights,
    help="auto (the default) weights rare classes up; balanced; none; or such as sick=10,well=1.",
)


def _size(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:x([0-9]{1,9}))?", text)):
        raise click.BadParameter(f"{text!r} is not a side such as 48, or a size such as 64x48.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


size = click.option(
    "--size",
    callback=_size,
    metavar="SIDE|WxH",
    help="What picture files are brought to. Default: their own size up to 64, or else 48.",
)
signal = click.option(
    "--signal/--no-signal",
    default=None,
    help="Whether rows, or (channels, length) arrays, are signals. Default: arrays by their looks.",
)
flip = click.option(
    "--flip", is_flag=True, default=None, help="Mirror half of the pictures. Not for characters."
)

READING = ("label", "task", "drop", "keep", "group", "decimal", "holdout", "size", "signal")


def reading(command: F) -> F:
    """The options in `READING`, which say how training data is read and split."""
    for option in (signal, size, holdout, decimal, group, keep, drop, task, label):
        command = option(command)
    return command


def folder_of_runs(default: str) -> Callable[[F], F]:
    text = "The folder for results and models. Runs that it holds are not repeated."
    return click.option("--out", type=PATH, default=default, show_default=True, help=text)


def custom_layers(file: Path | None) -> "list[type[Custom]]":
    from gpunet.networks import custom_layers

    return custom_layers(file) if file else []


def open_model(
    file: Path, layers: Path | None, device: str = "cpu", engine: str = "auto"
) -> "Model":
    from gpunet.model import load

    return load(file, device=device, engine=engine, layers=custom_layers(layers))


def open_models(
    files: Sequence[Path], layers: Path | None, device: str, engine: str
) -> "tuple[Model, Model | Ensemble]":
    """The first model, which says how to read the data, and what answers: it, or the ensemble."""
    from gpunet.ensemble import Ensemble

    models = [open_model(file, layers, device, engine) for file in files]
    for each in models:
        each.engines.start_on_numpy()
    note(f"Device: {models[0].engines.note}")
    return models[0], Ensemble(models) if len(models) > 1 else models[0]
