"""Time whole `read` and `predict` commands, start-up included, on drawn pages.

    python benchmarks/read_times.py [--classifier MODEL] [--keep FOLDER]

The pages are 12-megapixel JPEGs of MNIST's test digits, tilted and in uneven light.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageOps
from real_pictures import edits

import gpunet

SIZE = (3024, 4032)


def photo(path: Path, rows: int, columns: int) -> str:
    """Save a page of digits, and return its text."""
    test, random = gpunet.data.load("sample").test, np.random.default_rng(0)
    chosen = random.choice(len(test.labels), (rows, columns), replace=False)
    pitch = min(2700 // columns, 300)
    side, ink = round(1.4 * pitch), Image.new("L", SIZE)
    for (row, column), i in np.ndenumerate(chosen):
        digit = Image.fromarray(test.inputs[i]).resize((side, side), Image.Resampling.BICUBIC)
        ink.paste(255, (150 + column * pitch, 200 + row * 2 * pitch), digit)
    light = np.linspace(230, 150, SIZE[0]) + random.normal(0, 3, SIZE[::-1])
    grey = light * (1 - 0.8 / 255 * np.asarray(ink.rotate(2, Image.Resampling.BILINEAR)))
    ImageOps.colorize(Image.fromarray(grey.astype(np.uint8)), "#002", "ivory").save(
        path, quality=85
    )
    return "\n".join("".join(map(str, row)) for row in test.labels[chosen])


def timed(title: str, text: str | None, *arguments: object) -> None:
    command = [Path(sys.executable).with_name("gpunet"), *map(str, arguments)]
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        got = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        seconds.append(time.perf_counter() - began)
    errors = f", {edits(text, got.strip().replace(' ', ''))} characters off" if text else ""
    print(f"{title}: {statistics.median(seconds):.2f} s{errors}")


@click.command(help=__doc__)
@click.option("--classifier", type=Path, help="Also time `predict` with this model.")
@click.option("--keep", type=Path, help="A folder that is to keep the pages.")
def main(classifier: Path | None, keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := keep or Path(scratch)).mkdir(exist_ok=True)
        for rows, columns in ((2, 5), (25, 40)):
            text = photo(path := folder / f"{rows * columns}.jpg", rows, columns)
            timed(f"read, {rows * columns:,} digits", text, "read", path)
        if classifier:
            photo(path := folder / "1.jpg", 1, 1)
            timed("predict, the photo of one digit", None, "predict", classifier, path)
            digit = 255 - gpunet.data.load("sample").test.inputs[0]
            Image.fromarray(digit).save(path := folder / "small.png")
            timed("predict, a 28 x 28 drawing", None, "predict", classifier, path)


if __name__ == "__main__":
    main()
