"""gpunet summary"""

from pathlib import Path

import click

from . import options
from .output import print_json, print_table


@click.command("summary")
@click.argument("name", metavar="NAME_OR_FILE", default="lenet5")
@options.layers
@options.as_json
def command(name: str, layers: Path | None, as_json: bool) -> None:
    """Print the layers of a network or of a saved model.

    A network that is given by its name or its Python file is sized for MNIST.
    """
    from gpunet import networks
    from gpunet.core.summary import TEXT_COLUMNS
    from gpunet.io import model_file

    path = Path(name)
    if path.suffix != ".py" and (path.is_file() or path.suffix):
        network = model_file.read(path, options.custom_layers(layers)).network
    else:
        network = networks.named(name)
    table = network.summary()
    if as_json:
        totals = {"parameters": network.parameters, "connections": network.connections}
        return print_json({"input": network.input_shape, "layers": table, **totals})
    header, *rows = table.rows()
    print_table(header, rows, left=TEXT_COLUMNS)
