"""gpunet train-reader"""

from pathlib import Path
from typing import Any

import click

from gpunet.errors import WriteError

from . import options
from .output import note, say

_REPORTS = 12


@click.command("train-reader")
@click.argument("data")
@click.option("--out", type=options.PATH, help="The reader's file. Default: a new name here.")
@click.option(
    "--from", "start", type=options.PATH, help="A reader to start from. Default: gpunet's own."
)
@click.option(
    "--alphabet", help="Its characters. Default: the texts', and those it has if they overlap."
)
@click.option("--steps", type=click.IntRange(1), help="Default: 300, or 50,000 for drawn.")
@click.option("--lr", type=float, help="The highest learning rate.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--mnist", default="mnist", help="For drawn: MNIST's folder. Default: download it.")
@click.option("--fonts", default="/usr/share/fonts", show_default=True, help="For drawn.")
@options.device
def command(
    data: str,
    out: Path | None,
    start: Path | None,
    alphabet: str | None,
    mnist: str,
    fonts: str,
    device: str,
    **settings: Any,
) -> None:
    """Teach the line reader your pictures or alphabet.

    DATA is a folder of line pictures, each with its text in NAME.txt; a CSV table of file names
    and texts; or a folder with a folder of pictures for each character. `drawn` rebuilds the
    reader that comes with gpunet, from MNIST and fonts.
    """
    from gpunet.io.destination import output_file
    from gpunet.io.storage import check_writable, writing
    from gpunet.reader import UNKNOWN, LineReader, is_reader, load_lines
    from gpunet.training.progress import bar

    if data == "drawn" and (start or alphabet):
        raise click.UsageError("drawn takes no --from or --alphabet. For a folder, write ./drawn.")
    out = output_file(out, "reader.safetensors", filter(Path.exists, [Path(data), start or Path()]))
    if out.is_file() and not is_reader(out):
        raise WriteError(f"{out} is not a line reader, and is kept. Choose another --out.")
    with writing(out):
        check_writable(out)
    losses: list[float] = []
    shown = 0

    def report(done: int, total: int, loss: float) -> None:
        nonlocal shown
        losses.append(loss)
        lines = []
        if shown < (shown := done * _REPORTS // total):
            lines.append(f"step {done:,}/{total:,}  loss {sum(losses) / len(losses):.3f}")
            losses.clear()
        show(done / total, lines)

    with bar() as show:
        if data == "drawn":
            from gpunet.reader.build import build

            reader, result = build(mnist, fonts, device=device, progress=report, **settings)
        else:
            (pictures, texts), reader = load_lines(data), LineReader.load(start, device=device)
            used = set("".join("".join(texts).split())) - {UNKNOWN}
            if alphabet is None:
                kept = "" if used.isdisjoint(reader.alphabet) else reader.alphabet
                alphabet = kept + "".join(sorted(used - set(kept)))
            reader = reader.with_alphabet(alphabet)
            note(f"Device: {reader.engines.note}")
            note(f"{len(texts):,} pictures, and the alphabet {reader.alphabet}")
            result = reader.fit(pictures, texts, progress=report, **settings)
    reader.save(out)
    if result.lines:
        say(
            f"Of {result.lines:,} held-out lines, {result.right:,} are exactly right; "
            f"before, {result.right_before:,} were."
        )
    if result.temperature is None:
        note("Too few pictures are held out to calibrate the confidences on.")
    else:
        note(f"The confidences are calibrated, at a temperature of {result.temperature:.2f}.")
    say(f"Saved {out}")
