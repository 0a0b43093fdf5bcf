"""Results go to stdout, and everything else to stderr. Names from users' files stay text."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from gpunet.display import error_text, text_table


def inert(value: object) -> str:
    """Text that a terminal shows and does not obey."""
    if (text := str(value)).isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def note(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)


def say(message: str = "") -> None:
    click.echo(inert(message))


def print_json(result: Any) -> None:
    click.echo(json.dumps(result, allow_nan=False))


def print_json_list(batches: Iterable[list[Any]]) -> None:
    """One list, of which only a batch is in memory at a time."""
    click.echo("[", nl=False)
    for number, batch in enumerate(batches):
        click.echo(", " * bool(number) + json.dumps(batch, allow_nan=False)[1:-1], nl=False)
    click.echo("]")


def print_table(
    header: Sequence[object], rows: Iterable[Sequence[object]], left: int = 1, headed: bool = True
) -> None:
    head, *lines = text_table([[inert(cell) for cell in row] for row in (header, *rows)], left)
    if headed:
        click.secho(head, bold=True)
    click.echo("".join(f"{line}\n" for line in lines), nl=False)


def print_context(scores: dict[str, Any]) -> None:
    """What a test error is to be judged by."""
    if "per_class" not in scores:
        return say(f"Always answering the mean: {error_text(scores['baseline_error'], False)}")
    tested = [each for each in scores["per_class"] if each["samples"]]
    commonest = max(tested, key=lambda each: each["samples"])["class"]
    say(f"Always answering {commonest}: {error_text(scores['baseline_error'], True)} error")
    weakest = sorted(tested, key=lambda each: each["recall"])[:3]
    recalls = (f"{each['class']} {each['recall']:.1%} of {each['samples']:,}" for each in weakest)
    say(f"Lowest recall: {', '.join(recalls)}")
