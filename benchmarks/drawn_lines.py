"""The line reader on drawn lines of MNIST's test digits and of fonts that it has never seen.

    python benchmarks/drawn_lines.py [--reader FILE] [--mnist FOLDER] [--fonts FOLDER]

A kind that names no face is half handwriting and half print. The last row mixes all kinds as
training does, and the second table shows how well the confidence is calibrated on those lines.
"""

from dataclasses import replace
from itertools import islice, pairwise
from random import Random

import click
import numpy as np

from gpunet.reader import UNKNOWN, LineReader
from gpunet.reader.build import FONTS, drawn_lines
from gpunet.reader.drawing.lines import draw_line
from gpunet.reader.drawing.sources import Sources

PAPER = ("handwriting", "print")
KINDS = {
    "handwriting": (["handwriting"], set()),
    "handwriting, digits only": (["digits"], set()),
    "handwriting fonts": (["script"], set()),
    "print": (["print"], set()),
    "seven-segment displays": (["display"], set()),
    "touching": (PAPER, {"touching"}),
    "leaning": (PAPER, {"leaning"}),
    "crossed 7s, slashed 0s, footed 1s": (["adorned"], set()),
    "rules": (PAPER, {"rules"}),
    "boxes": (PAPER, {"boxes"}),
    "combs": (PAPER, {"comb"}),
    "cell edges": (PAPER, {"edges"}),
    "shadows": (PAPER, {"shadow"}),
    "blur": (PAPER, {"blur"}),
    "light on dark": (PAPER, {"inverted"}),
    "among letters": (PAPER, {"words"}),
    "one digit in a cell": (PAPER, {"lone", "edges"}),
    "empty cells": (PAPER, {"empty", "edges", "dirt"}),
}
BINS = (0, 0.5, 0.75, 0.9, 0.99, 1)


def face_of(name, sources, random):
    if name in ("handwriting", "adorned"):
        return sources.mnist(random, adorned=name == "adorned")
    if name == "digits":
        return replace(sources.mnist(random, adorned=0), signs="")
    return sources.font(random, name)


def report(name, lines, answers):
    pairs = [(answer.text, line.text) for answer, line in zip(answers, lines, strict=True)]
    right = np.mean([read == text for read, text in pairs])
    guessed = np.mean(
        [guesses(answer) == line.text for answer, line in zip(answers, lines, strict=True)]
    )
    silent = np.mean(
        [read != text and read.count(UNKNOWN) <= text.count(UNKNOWN) for read, text in pairs]
    )
    length = np.mean([len(line.text) for line in lines])
    click.echo(f"| {name} | {length:.1f} | {right:.1%} | {silent:.1%} | {guessed:.1%} |")


def guesses(answer):
    return "".join(character.guess for character in answer.characters)


def judged(line, answer):
    """Each character's confidence, and whether its guess is drawn within 3 pixels of there."""
    middles = line.boxes[:, ::2].mean(1)
    for character in answer.characters:
        near = np.flatnonzero(abs(middles - np.mean(character.box[::2])) < 3)
        yield character.confidence, character.guess in [line.text[n] for n in near]


@click.command(help=__doc__)
@click.option("--reader", "file")
@click.option("--mnist", default="mnist")
@click.option("--fonts", default=FONTS)
@click.option("--part", type=click.Choice(["test", "validation"]), default="test")
@click.option("--lines", "count", default=1000, help="For each kind.")
@click.option("--seed", default=0)
def main(file, mnist, fonts, part, count, seed):
    reader, sources, random = LineReader.load(file), Sources(part, mnist, fonts), Random(seed)
    click.echo("| kind | characters | exactly right | wrong without a `?` | guesses right |")
    click.echo("|---|--:|--:|--:|--:|")
    for name, (faces, kinds) in KINDS.items():
        lines = [
            draw_line(face_of(faces[n % len(faces)], sources, random), kinds, random)
            for n in range(count)
        ]
        report(name, lines, reader.read(line.grey for line in lines))
    lines = list(islice(drawn_lines(sources, random), 3 * count))
    report("all mixed, as in training", lines, answers := reader.read(x.grey for x in lines))

    sure, right = np.array(
        [x for pair in zip(lines, answers, strict=True) for x in judged(*pair)]
    ).T
    click.echo("\n| confidence | characters | their mean confidence | right |\n|---|--:|--:|--:|")
    for low, high in pairwise(BINS):
        own = (low < sure) & (sure <= high + 1e-9)
        shares = f"{sure[own].mean():.1%} | {right[own].mean():.1%}"
        click.echo(f"| {low} to {high} | {own.sum():,} | {shares} |")


if __name__ == "__main__":
    main()
