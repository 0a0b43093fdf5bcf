"""Tables and figures of merit as text for a terminal, and as HTML for a notebook."""

import sys
from collections.abc import Sequence
from html import escape
from typing import Any

Rows = Sequence[Sequence[str]]
"""A table's header and then its rows."""


def text_table(rows: Rows, left: int = 1) -> list[str]:
    """Plain columns, never cut to the terminal's width. The first `left` are flush left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < left else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def html_table(rows: Rows, left: int = 1) -> str:
    def line(tag: str, row: Sequence[str]) -> str:
        sides = ["left"] * left + ["right"] * len(row)
        cells = (
            f'<{tag} style="text-align: {side}">{escape(cell)}</{tag}>'
            for cell, side in zip(row, sides, strict=False)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    return f"<table><thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>"


def quantity_text(value: float) -> str:
    """Four digits or more. An error in a house's price reads better as 16,953 than as 1.695e+04."""
    return f"{value:,.0f}" if 1e3 <= value < 1e15 else f"{value:.4g}"


def error_text(error: float, classes: bool) -> str:
    return f"{error:.2%}" if classes else f"{quantity_text(error)} (root mean square)"


def notebook() -> Any:
    """The IPython shell of the notebook that runs this code, or None."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None


def display(bundle: dict[str, str], **options: Any) -> Any:
    """Show {MIME type: content} in the notebook. `options` are those of IPython's `display`."""
    return sys.modules["IPython.display"].display(bundle, raw=True, **options)
