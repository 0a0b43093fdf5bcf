"""gpunet export"""

from functools import partial
from pathlib import Path

import click

from . import options
from .output import say


@click.command("export")
@options.model
@click.argument("out", metavar="[OUT.onnx]", type=options.PATH, required=False)
@options.layers
def command(model_file: Path, out: Path | None, layers: Path | None) -> None:
    """Write a model as an ONNX file. By default it gets a new name in this folder.

    MODEL may be a line reader's file, or `reader` for the one that comes with gpunet.
    """
    from gpunet.io.destination import output_file
    from gpunet.io.onnx_export import export_onnx
    from gpunet.reader import LineReader, is_reader

    if shipped := model_file == Path("reader") and not model_file.exists():
        export = LineReader.load().export
    elif is_reader(model_file):
        export = LineReader.load(model_file).export
    else:
        export = partial(export_onnx, options.open_model(model_file, layers))
    export(out := output_file(out, f"{model_file.stem}.onnx", [] if shipped else [model_file]))
    say(f"Saved {out}")
