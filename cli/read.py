"""gpunet read"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpunet.errors import DataError, LimitError

from . import options
from .output import note, print_json, say

if TYPE_CHECKING:
    from gpunet.pictures.reading import Reader


@click.command("read")
@click.argument("files", metavar="[MODEL] FILE...", nargs=-1, required=True, type=options.PATH)
@options.others
@options.reject_below
@click.option(
    "--draw",
    metavar="FOLDER",
    type=options.PATH,
    help="Save the pictures there, with their characters marked.",
)
@options.layers
@options.device
@options.engine
@options.as_json
def command(
    files: tuple[Path, ...],
    others: tuple[Path, ...],
    reject_below: float,
    draw: Path | None,
    layers: Path | None,
    device: str,
    engine: str,
    as_json: bool,
) -> None:
    """Read the numbers in photos and scans. A doubtful character is a question mark.

    It needs no MODEL. Give one to read with your own line reader or classifier.
    """
    from gpunet.pictures.reading import read_lines
    from gpunet.preprocessing.image_files import files_in

    model_file = files[0] if _is_model(files[0]) else None
    if not (paths := [path for path, _ in files_in(files[bool(model_file) :])]):
        raise click.UsageError(f"{model_file} is a model. Name the pictures after it.")
    if draw and (draw.is_file() or draw in files):
        raise click.UsageError(f"--draw takes a folder for new pictures, and {draw} is not one.")
    model, results = _open(model_file, others, layers, device, engine), []
    for path in paths:
        try:
            if path.is_dir():
                raise DataError(f"{path} holds no files that can be read.")
            lines = read_lines(path, model, reject_below=reject_below)
        except (DataError, LimitError) as error:
            note(f"Error: {error}")
            continue
        text = "\n".join(line.text for line in lines)
        results.append({"file": str(path), "text": text, "lines": list(map(asdict, lines))})
        if not lines:
            note(f"{path} shows no characters.")
        for line in [] if as_json else lines:
            say(f"{path}: {line.text}" if len(paths) > 1 else line.text)
        if draw:
            from gpunet.pictures import marking

            note(f"Saved {', '.join(map(str, marking.draw(path, lines, draw)))}")
    if as_json:
        print_json(results)
    if len(results) < len(paths):
        raise SystemExit(1)


def _is_model(path: Path) -> bool:
    """By its name, or by the JSON that follows the first eight bytes of a safetensors file."""
    if path.suffix in (".safetensors", ".onnx"):
        return True
    try:
        with path.open("rb") as file:
            return file.read(10)[8:] == b'{"'
    except OSError:
        return False


def _open(
    file: Path | None, others: tuple[Path, ...], layers: Path | None, device: str, engine: str
) -> "Reader":
    from gpunet.reader import LineReader, is_reader

    if file and not is_reader(file):
        return options.open_models([file, *others], layers, device, engine)[1]
    if others:
        raise click.UsageError("--with joins classifiers. Name the first of them as MODEL.")
    # A few lines are read sooner than a GPU starts.
    return LineReader.load(file, device="cpu" if device == "auto" else device, engine=engine)
