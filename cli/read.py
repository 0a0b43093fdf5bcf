"""gpunet read"""

from pathlib import Path

import click

from gpunet.errors import DataError, LimitError

from . import options
from .output import note, print_json, say


@click.command("read")
@options.model
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=options.PATH)
@options.others
@options.reject_below
@options.layers
@options.device
@options.engine
@options.as_json
def command(
    model_file: Path,
    files: tuple[Path, ...],
    others: tuple[Path, ...],
    reject_below: float,
    layers: Path | None,
    device: str,
    engine: str,
    as_json: bool,
) -> None:
    """Read whole numbers, or lines of the model's characters, from pictures.

    A rejected character is printed as a question mark.
    """
    from gpunet.pictures.predicting import files_in
    from gpunet.pictures.reading import read

    _, predictor = options.open_models([model_file, *others], layers, device, engine)
    paths, texts = [path for path, _ in files_in(files)], []
    for path in paths:
        try:
            text = read(predictor, path, reject_below=reject_below)
        except (DataError, LimitError) as error:
            note(f"Error: {error}")
            continue
        texts.append({"file": str(path), "text": text})
        if not text:
            note(f"{path} shows no characters.")
        for line in [] if as_json else text.splitlines():
            say(f"{path}: {line}" if len(paths) > 1 else line)
    if as_json:
        print_json(texts)
    if len(texts) < len(paths):
        raise SystemExit(1)
