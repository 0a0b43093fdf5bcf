"""gpunet reproduce"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from . import options
from .output import note, print_json, print_table
from .sweep import keeping_finished_runs, several, span


@click.command("reproduce")
@click.option("--data", default="mnist", show_default=True, help="MNIST, by name or as a path.")
@several("--seeds", "--seed", "seeds", kind=span, help="Such as 0,1,2 (the default) or 0-9.")
@click.option("--epochs", type=int, help="Cut every run to this length, for a quick look.")
@options.device
@options.engine
@options.workers
@options.folder_of_runs("reproduce")
@options.as_json
def command(seeds: list[range] | None, out: Path, as_json: bool, **arguments: Any) -> None:
    """Rerun the 1998 paper's table, and compare the errors."""
    from gpunet.tools.reproduce import reproduce

    if seeds:
        arguments["seeds"] = (seed for each in seeds for seed in each)
    with keeping_finished_runs(out):
        entries = reproduce(out=out, report=note, **arguments)
    if as_json:
        return print_json([asdict(entry) for entry in entries])
    rows = (
        [entry.network, entry.recipe, "yes" if entry.distorted else "no"]
        + [_percent(error) for error in (entry.paper, entry.ours, *entry.seeds.values())]
        for entry in entries
    )
    each = [f"seed {seed}" for seed in entries[0].seeds]
    print_table(["network", "recipe", "distorted", "paper", "ours", *each], rows, left=3)


def _percent(error: float | None) -> str:
    return "diverged" if error is None else f"{error:.2%}"
