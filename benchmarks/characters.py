"""LeNet-5 on all 95 printable ASCII characters: which code makes the best centres?

    python benchmarks/characters.py [--fonts FOLDER] [--out MODEL]

It renders the DejaVu, Liberation and FreeFont families, and tests on families that it did not
train on. Then the model with bitmap centres reads lines of text in those families.
"""

import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from real_pictures import edits

import gpunet
from gpunet import codes, networks, pictures
from gpunet.layers import Dense, Rbf
from gpunet.preprocessing.drawing import draw
from gpunet.preprocessing.preparation import MNIST

CLASSES = list(codes.PRINTABLE)
TRAINING = ("DejaVuSans", "DejaVuSerif", "FreeSans", "FreeMono", "FreeSerif")
TESTING = ("LiberationSans", "LiberationSerif", "LiberationMono")
LINES = (
    "The quick brown fox jumps over the lazy dog.",
    "Zoo visitors owe $42.50 (or 38 Swiss coins), so pay up!",
    'if x_2 >= y[7]: print("OK; it\'s 100%")',
)

LOOK_ALIKES = ("0Oo", "1Il|", "Cc", "Ss", "Vv", "Ww", "Xx", "Zz", "Pp", "Uu", ",'", "-_")
"""Without their size and their place in a line, these are the same shapes in many fonts."""


def font_files(folder: Path, families: tuple[str, ...]) -> list[Path]:
    if files := sorted(path for path in folder.rglob("*.ttf") if path.name.startswith(families)):
        return files
    raise click.ClickException(f"{folder} has none of the fonts {', '.join(families)}.")


def rendered(files: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    """Each character in each font, drawn as `predict` and `read` draw what they find."""
    samples = []
    for font in (ImageFont.truetype(file, 64) for file in files):
        for character in CLASSES:
            page = Image.new("L", (128, 128))
            ImageDraw.Draw(page).text((32, 16), character, 255, font)
            ink = np.asarray(page.crop(page.getbbox()), np.float32) / 255
            samples.append(draw(ink, (1, 28, 28), MNIST))
    return np.stack(samples), np.array(CLASSES * len(files))


def contenders() -> dict[str, gpunet.Network]:
    *body, _, _ = networks.lenet5(outputs=CLASSES).layers

    def ending(width: int, output: Dense | Rbf) -> gpunet.Network:
        f6 = Dense(width, activation="scaled_tanh", name="F6")
        return gpunet.Network((1, 32, 32), [*body, f6, output])

    dense = ("bitmap", "random", "error-correcting")
    return {
        **{code: networks.lenet5(outputs=CLASSES, code=code) for code in dense},
        "one-of-N centres": ending(95, Rbf(95, "one-of-n", name="OUTPUT")),
        "one-of-N softmax": ending(84, Dense(95, name="OUTPUT")),
    }


def shapes(labels: np.ndarray) -> np.ndarray:
    """Labels with each group of look-alikes as one class."""
    first = {character: group[0] for group in LOOK_ALIKES for character in group}
    return np.array([first.get(label, label) for label in labels])


def read_lines(model: gpunet.Model, files: list[Path]) -> None:
    wrong = total = 0
    with tempfile.TemporaryDirectory() as folder:
        for file in (file for file in files if file.stem.endswith("-Regular")):
            page = Image.new("L", (1700, 260), 255)
            font = ImageFont.truetype(file, 48)
            ImageDraw.Draw(page).text((30, 30), "\n".join(LINES), 0, font, spacing=24)
            page.save(path := Path(folder, "page.png"))
            text = pictures.read(model, path)
            print(f"\n{file.stem}\n{text}")
            wrong, total = wrong + edits("\n".join(LINES), text), total + len("\n".join(LINES))
    print(f"\nRead right, counting spaces: {total - wrong} of {total} ({1 - wrong / total:.1%})")


@click.command(help=__doc__)
@click.option("--fonts", type=Path, default="/usr/share/fonts", show_default=True)
@click.option("--epochs", default=50, show_default=True)
@click.option("--seeds", default=2, show_default=True)
@click.option("--out", type=Path, help="Save the first model with bitmap centres.")
def main(fonts: Path, epochs: int, seeds: int, out: Path | None) -> None:
    train, (test, truth) = (rendered(font_files(fonts, each)) for each in (TRAINING, TESTING))
    print(f"{len(train[1]):,} characters to train on and {len(truth):,} to test")
    print("Test error in %, by seed: of all classes | with look-alikes merged | share rejected")
    readers = []
    for name, network in contenders().items():
        scores = []
        for seed in range(seeds):
            model = gpunet.Model(network, seed=seed, classes=CLASSES)
            model.fit(*train, epochs=epochs)
            labels, _, rejected = model.classify(test)
            scores.append([labels != truth, shapes(labels) != shapes(truth), rejected])
            readers.append(model)
        columns = (" ".join(f"{v:5.1f}" for v in row) for row in 100 * np.mean(scores, 2).T)
        print(f"{name:18}", " | ".join(columns), flush=True)
    read_lines(readers[0], font_files(fonts, TESTING))
    if out:
        readers[0].save(out)


if __name__ == "__main__":
    main()
