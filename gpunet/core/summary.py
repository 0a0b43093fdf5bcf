"""The table of a network's layers."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from gpunet.display import Rows, display, html_table, notebook, text_table

if TYPE_CHECKING:
    from gpunet.core.network import Network

TEXT_COLUMNS = 4
"""The columns that come before the counts."""


class Summary(list[dict[str, Any]]):
    """A dict for each layer. It prints as a table, and is HTML in a notebook."""

    def __init__(self, network: "Network") -> None:
        super().__init__(
            {
                "name": stage.name,
                "kind": type(stage.layer).__name__,
                "shape": list(stage.output),
                "activation": stage.layer.activation,
                "weights": stage.weights,
                "parameters": stage.parameters,
                "connections": stage.connections,
            }
            for stage in network.stages
        )
        self._network = network
        self._shown_in_cell: int | None = None

    def rows(self) -> Rows:
        def cells(row: dict[str, Any]) -> list[str]:
            texts = row["name"], row["kind"], row["activation"] or "", shape_text(row["shape"])
            return [*texts, f"{row['parameters']:,}", f"{row['connections']:,}"]

        network = self._network
        return [
            ["layer", "kind", "activation", "output", "parameters", "connections"],
            ["input", "", "", shape_text(network.input_shape), "", ""],
            *map(cells, self),
            ["total", "", "", "", f"{network.parameters:,}", f"{network.connections:,}"],
        ]

    def show(self) -> None:
        """Show it now, unless Python's prompt is about to."""
        if shell := notebook():
            self._ipython_display_()
            self._shown_in_cell = shell.execution_count
        elif not hasattr(sys, "ps1"):
            print(self)

    def __repr__(self) -> str:
        return "\n".join(text_table(self.rows(), TEXT_COLUMNS))

    def _repr_html_(self) -> str:
        return html_table(self.rows(), TEXT_COLUMNS)

    def _ipython_display_(self) -> None:
        """As a cell's last expression, a table that `show` has just shown does not show again."""
        shell = notebook()
        if not shell or self._shown_in_cell != shell.execution_count:
            display({"text/plain": repr(self), "text/html": self._repr_html_()})


def shape_text(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))
