"""Results go to stdout, and everything else to stderr. Names from users' files stay text."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from gpunet.display import text_table


def inert(value: object) -> str:
    """Text that a terminal shows and does not obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def note(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)


def say(message: str = "") -> None:
    click.echo(inert(message))


def print_json(result: Any) -> None:
    click.echo(json.dumps(result, allow_nan=False))


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    cells = [[inert(cell) for cell in row] for row in (header, *rows)]
    for number, line in enumerate(text_table(cells, left)):
        click.secho(line, bold=number == 0)
