"""gpunet bench"""

from typing import Any

import click

from . import check, options
from .output import note, print_json, print_table, say


@click.command("bench")
@check.network
@click.option("--batch-size", default=64, show_default=True, help="Samples per training step.")
@options.as_json
def command(network: str, batch_size: int, as_json: bool) -> None:
    """Time training and inference on every device and engine."""
    from gpunet import networks
    from gpunet.tools import bench

    built = networks.named(network)
    note(f"Timing {network} at a batch size of {batch_size}")
    rows = bench.bench(built, batch_size)
    if as_json:
        return print_json({"network": network, "batch_size": batch_size, "rows": rows})
    header = ["device", "engine", "training/s", "spread", "speed-up"]
    header += ["inference/s", "spread", "speed-up", "from NumPy"]
    print_table(header, map(_cells, rows), left=2)
    say()
    for line in dict.fromkeys(
        f"{row['device']}: {row.get('problem') or row['hardware']}" for row in rows
    ):
        say(line)


def _cells(row: dict[str, Any]) -> list[str]:
    cells = [row["device"], row["engine"] or "-"]
    if "problem" in row:
        return cells + ["-"] * 7
    for speed in row["training"], row["inference"]:
        cells += [f"{speed['median']:,.0f}", f"{speed['spread']:.0%}", f"{speed['speed_up']:.1f}x"]
    return [*cells, "-" if row["difference"] is None else f"{row['difference']:.1e}"]
