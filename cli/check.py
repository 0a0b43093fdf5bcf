"""gpunet check"""

import sys

import click

from . import options
from .output import print_json, say

network = click.option(
    "--network",
    default="lenet5",
    show_default=True,
    help="As for train, built for 28 x 28 pictures and ten classes.",
)


@click.command("check")
@network
@click.option("--batch-size", default=400, show_default=True, help="Of the largest compared step.")
@options.as_json
def command(network: str, batch_size: int, as_json: bool) -> None:
    """Diagnose the GPU and compare it with NumPy. Exits with 1 unless it works."""
    from gpunet import networks
    from gpunet.tools import bench

    result = bench.check(networks.named(network), batch_size)
    if as_json:
        print_json(result)
    else:
        if result["driver_cuda"]:
            say(f"NVIDIA driver: for CUDA up to {result['driver_cuda']}")
        for row in result["rows"]:
            what = f" ({row['hardware']}), {row['engine']} engine" if row["engine"] else ""
            verdict = row.get("problem") or f"agrees with NumPy to {row['difference']:.1e}"
            say(f"{row['device']}{what}: {verdict}")
    sys.exit(0 if result["ok"] else 1)
