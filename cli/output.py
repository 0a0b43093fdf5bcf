"""Results go to stdout, and everything else to stderr. Names from users' files stay text."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click


def inert(value: object) -> str:
    """Text that a terminal shows and does not obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def note(message: str) -> None:
    print(inert(message), file=sys.stderr, flush=True)  # a progress bar steps aside for this


def say(message: str = "") -> None:
    click.echo(inert(message))


def print_json(result: Any) -> None:
    click.echo(json.dumps(result, allow_nan=False))


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Plain columns, never cut to the terminal's width. The first `left` are flush left."""
    cells = [[inert(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        padded = (
            cell.ljust(width) if column < left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        click.secho("  ".join(padded).rstrip(), bold=number == 0)


def error_text(error: float, classes: bool) -> str:
    return f"{error:.2%}" if classes else f"{error:.4g} (root mean square)"
