"""gpunet plot"""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpunet.errors import DataError, SettingError

from . import options
from .output import note, say

if TYPE_CHECKING:
    from gpunet.data import Samples

KINDS = ("curves", "confusion", "mistakes", "kernels", "layers")


@click.command("plot")
@options.model
@click.argument("kinds", nargs=-1, type=click.Choice(KINDS))
@options.data
@options.label
@options.decimal
@options.input_range
@click.option("--picture", type=options.PATH, help="A picture file to follow through the layers.")
@click.option(
    "--index",
    type=click.IntRange(0),
    default=0,
    help="The test sample to follow through the layers. Default: 0, the first.",
)
@click.option(
    "--out",
    type=options.PATH,
    help="A folder, or for one plot a .png, .svg or .pdf file. Default: new files, here.",
)
@options.layers
@options.device
def command(
    model_file: Path,
    kinds: tuple[str, ...],
    data: str | None,
    label: str | None,
    decimal: str | None,
    input_range: tuple[float, float] | None,
    picture: Path | None,
    index: int,
    out: Path | None,
    layers: Path | None,
    device: str,
) -> None:
    """Draw a model and its answers. Without a list of plots, draw all that suit it."""
    from gpunet import plots, sources
    from gpunet.io.destination import output_file

    import_module("matplotlib").use("agg")  # files need no window system
    kinds = kinds or (("layers",) if picture else ())
    if out and out.suffix and not out.is_dir() and len(kinds) != 1:
        raise SettingError(f"{out} can hold one plot. Name one of {', '.join(KINDS)}, or a folder.")
    model = options.open_model(model_file, layers, device)

    @cache
    def loaded() -> "Samples":
        source = sources.source_for(model.state, data)
        samples = sources.for_testing(
            source, model.state, label=label, decimal=decimal, report=note
        )
        note(f"Data: {source}, {len(samples):,} samples")
        return samples

    def test() -> tuple[Any, Any]:
        return loaded().inputs, loaded().labels

    def followed() -> Any:
        if picture:
            from gpunet import pictures

            return plots.layers(model, pictures.prepare(picture, model.state))
        if index >= len(inputs := test()[0]):
            raise SettingError(f"--index is {index}, but the data ends at {len(inputs) - 1}.")
        return plots.layers(model, inputs[index], input_range=input_range)

    draw = {
        "curves": lambda: plots.curves(model),
        "confusion": lambda: plots.confusion(model, *test(), input_range=input_range),
        "mistakes": lambda: plots.mistakes(
            model, *test(), input_range=input_range, names=loaded().names
        ),
        "kernels": lambda: plots.kernels(model),
        "layers": followed,
    }
    for kind in dict.fromkeys(kinds or KINDS):
        try:
            figure = draw[kind]()
        except (DataError, SettingError) as error:
            if kinds or data:
                raise
            note(f"No {kind} plot. {error}")
            continue
        inputs = [model_file, *filter(None, [picture])]
        path = output_file(out, f"{model_file.stem}-{kind}.png", inputs)
        plots.save(figure, path)
        say(f"Saved {path}")
