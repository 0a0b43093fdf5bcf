"""The command group, and how failures end."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from io import TextIOWrapper
from typing import Any

import click

from gpunet.errors import GpunetError

from .output import inert

COMMANDS = (
    *("train", "eval", "predict", "read", "summary", "plot", "export"),
    *("sweep", "train-reader", "reproduce", "check", "bench"),
)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = cmd_name.replace("-", "_")
        command: click.Command = import_module(f".{module}", __package__).command
        return command

    def make_context(self, *arguments: Any, **keywords: Any) -> click.Context:
        with _one_line():
            return super().make_context(*arguments, **keywords)

    def invoke(self, ctx: click.Context) -> Any:
        # Every command names its device, and gives the reason with it.
        warnings.filterwarnings("ignore", "gpunet is using ", RuntimeWarning)
        # Pillow warns of odd metadata, and of sizes that gpunet's own limit covers.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        if isinstance(sys.stdout, TextIOWrapper):  # its encoding may lack a name's characters
            sys.stdout.reconfigure(errors="backslashreplace")
        with _one_line():
            return super().invoke(ctx)


@contextmanager
def _one_line() -> Iterator[None]:
    """End each failure that the user can put right with one line, and no traceback."""
    try:
        yield
    except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):
        raise
    except click.UsageError as error:
        raise click.UsageError(inert(error.format_message())) from error
    except GpunetError as error:
        raise click.ClickException(inert(error)) from error
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}." if error.filename else error
        raise click.ClickException(inert(cause)) from error
    except MemoryError as error:
        raise click.ClickException(
            "Out of memory. Lower --batch-size, or use a smaller network or less data."
        ) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpunet")
def main() -> None:
    """LeNet-5 and the classic neural networks, on a GPU or a CPU.

    Start with: gpunet train
    """
