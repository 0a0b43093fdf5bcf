"""gpunet sweep"""

import re
import signal
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from . import options
from .output import error_text, note, print_json, print_table, say

if TYPE_CHECKING:
    from gpunet.sweeps.ranking import Ranking


def several(*names: str, kind: click.ParamType = click.STRING, help: str) -> Callable[..., Any]:
    """An option that takes a list, with commas or by being repeated."""

    def split(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
        items = [item.strip() for text in given for item in text.split(",")]
        return [kind.convert(item, option, context) for item in items if item] or None

    return click.option(*names, multiple=True, callback=split, metavar="LIST", help=help)


class Span(click.ParamType):
    name = "seeds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", value)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            self.fail(f"{value!r} is not a seed such as 3, or a range such as 0-4.", param, ctx)
        return span


@click.command("sweep")
@several("--network", help="Networks, as for train. Default: one that suits the data.")
@several("--seeds", "--seed", "seeds", kind=Span(), help="Such as 0,1,2 (the default) or 0-127.")
@several("--recipe", help="fast (the default), best, paper or backprop.")
@several("--epochs", kind=click.INT, help="Passes over the data.")
@several("--batch-size", kind=click.INT, help="Samples per step.")
@several("--lr", kind=click.FLOAT, help="Peak learning rates.")
@several("--distort", kind=click.FLOAT, help="Shares of the samples to distort.")
@several("--loss", help="distance, map, cross-entropy or squared-error.")
@several("--optimizer", help="adam, momentum or sgd.")
@several("--schedule", help="one-cycle, constant or paper.")
@options.data
@options.test_data
@options.label
@options.task
@options.prepare
@options.input_range
@click.option(
    "--validation",
    type=float,
    default=1 / 6,
    help="The share of the training data that ranks the runs. Default: a sixth.",
)
@options.device
@options.engine
@click.option("--workers", type=int, help="Processes. Default: one per core, or per GPU.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@click.option(
    "--out",
    type=options.PATH,
    default="sweep",
    show_default=True,
    help="The folder for results and models. Runs that it holds are not repeated.",
)
@options.as_json
def command(
    seeds: list[range] | None,
    data: str,
    test_data: str | None,
    label: str | None,
    task: str | None,
    prepare: str,
    out: Path,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Train every combination of settings and seeds, and rank them by validation error.

    A LIST has commas: gpunet sweep --lr 0.002,0.007 --seeds 0-4
    """
    from gpunet import sources
    from gpunet.sweeps.sweep import sweep

    material = sources.for_training(
        data, test=test_data, label=label, task=task, preparation=prepare, report=note
    )
    for line in material.dataset.notes:
        note(line)
    if seeds:
        arguments["seeds"] = (seed for span in seeds for seed in span)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        ranking = sweep(material, out=out, report=note, **arguments)
    except KeyboardInterrupt:
        note(f"Stopped. Finished runs are in {out}, and the same command does the rest.")
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)
    if as_json:
        print_json(asdict(ranking))
    else:
        _print(ranking, material.dataset.classes is not None)
    if not ranking.winner:
        raise click.ClickException("Every run diverged. Try lower learning rates with --lr.")


def _print(ranking: "Ranking", classes: bool) -> None:
    def figure(error: float | None) -> str:
        return "-" if error is None else f"{error:.2%}" if classes else f"{error:.4g}"

    names = list(ranking.rows[0].settings)
    print_table(
        [*names, "validation error", "spread", "seeds", "diverged"],
        (
            [
                *row.settings.values(),
                *(figure(row.validation_error), figure(row.spread), len(row.runs), row.diverged),
            ]
            for row in ranking.rows
        ),
        left=len(names),
    )
    if ranking.winner and ranking.test_error is not None:
        say()
        say(f"Winner: seed {ranking.winner.seed} of the first row, {ranking.winner.model_file}")
        say(f"Test error: {error_text(ranking.test_error, classes)}")
