"""gpunet sweep"""

import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from . import options
from .options import F
from .output import note, print_json, say


def several(*names: str, kind: Callable[[str], Any] = str, help: str) -> Callable[[F], F]:
    """An option that takes a list, with commas or by being repeated."""
    one = click.types.convert_type(kind)

    def split(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
        items = [item.strip() for text in given for item in text.split(",")]
        return [one.convert(item, option, context) for item in items if item] or None

    return click.option(*names, multiple=True, callback=split, metavar="LIST", help=help)


def span(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text)
    if not match or not (seeds := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise click.BadParameter(f"{text!r} is not a seed such as 3, or a range such as 0-4.")
    return seeds


@contextmanager
def keeping_finished_runs(out: Path) -> Iterator[None]:
    """End on Ctrl-C or SIGTERM with a line that says how to go on."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        note(f"Stopped. Finished runs are in {out}, and the same command does the rest.")
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)


@click.command("sweep")
@several("--network", help="Networks, as for train. Default: one that suits the data.")
@several("--seeds", "--seed", "seeds", kind=span, help="Such as 0,1,2 (the default) or 0-127.")
@several("--recipe", help="fast (the default), best, paper or backprop.")
@several("--epochs", kind=int, help="Passes over the data.")
@several("--batch-size", kind=int, help="Samples per step.")
@several("--lr", kind=float, help="Peak learning rates.")
@several("--distort", kind=float, help="Shares of the samples to distort.")
@several("--loss", help="distance, map, cross-entropy or squared-error.")
@several("--optimizer", help="adam, momentum or sgd.")
@several("--schedule", help="one-cycle, step, constant or paper.")
@several("--keep-best", kind=float, help="Shares of the samples that choose a run's best epoch.")
@options.flip
@options.class_weights
@options.data
@options.test_data
@options.reading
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
@options.workers
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
@options.folder_of_runs("sweep")
@options.as_json
def command(
    seeds: list[range] | None,
    data: str | None,
    test_data: str | None,
    prepare: str,
    out: Path,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Train and rank every combination of settings and seeds.

    The validation error ranks them. A LIST has commas:

    gpunet sweep --lr 0.002,0.007 --seeds 0-4
    """
    from gpunet import sources
    from gpunet.sweeps.sweep import sweep

    reading = {name: arguments.pop(name) for name in options.READING}
    data = sources.source_for(None, data)
    material = sources.for_training(
        data, test=test_data, preparation=prepare, report=note, **reading
    )
    for line in material.dataset.notes:
        note(line)
    if seeds:
        arguments["seeds"] = (seed for each in seeds for seed in each)
    with keeping_finished_runs(out):
        ranking = sweep(material, out=out, report=note, **arguments)
    if as_json:
        print_json(asdict(ranking))
    else:
        for line in str(ranking).split("\n"):
            say(line)
    if not ranking.winner:
        raise click.ClickException("Every run diverged. Try lower learning rates with --lr.")
