"""gpunet export"""

from pathlib import Path

import click

from . import options
from .output import say


@click.command("export")
@options.model
@click.argument("out", metavar="[OUT.onnx]", type=options.PATH, required=False)
@options.layers
def command(model_file: Path, out: Path | None, layers: Path | None) -> None:
    """Write a model as an ONNX file. By default it gets a new name in this folder."""
    from gpunet.io.destination import output_file
    from gpunet.io.onnx_export import export_onnx

    model = options.open_model(model_file, layers)
    out = output_file(out, f"{model_file.stem}.onnx", [model_file])
    export_onnx(model, out)
    say(f"Saved {out}")
