"""Score `predict` and `read` on a folder of labelled pictures.

    python benchmarks/real_pictures.py MODEL FOLDER

FOLDER/files.csv has the columns `file` and `label`. A label of one character is a picture for
`predict`. A longer one is a picture for `read`, with " / " between its lines.
"""

import csv
from pathlib import Path

import click

import gpunet
from gpunet import pictures


def edits(wanted: str, got: str) -> int:
    """Levenshtein's distance: the fewest characters to add, drop or replace."""
    row = list(range(len(got) + 1))
    for i, a in enumerate(wanted, 1):
        above, row = row, [i]
        for j, b in enumerate(got):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
    return row[-1]


@click.command(help=__doc__)
@click.argument("model_file", type=Path)
@click.argument("folder", type=Path)
def main(model_file: Path, folder: Path) -> None:
    model = gpunet.load(model_file)
    with (folder / "files.csv").open(encoding="utf-8-sig", newline="") as file:
        labels = {folder / row["file"]: row["label"] for row in csv.DictReader(file)}
    singles = {path: label for path, label in labels.items() if len(label) == 1}
    texts = {path: label.replace(" / ", "\n") for path, label in labels.items() if len(label) > 1}

    right = 0
    for (path, label), answer in zip(
        singles.items(), pictures.predict(model, singles), strict=True
    ):
        if str(answer.label) == label and not answer.rejected:
            right += 1
        else:
            print(
                f"{path.name}: {label} taken for {answer.label}",
                answer.error or answer.reason or "",
            )
    readings = {path: pictures.read(model, path) for path in texts}
    for path, text in texts.items():
        if readings[path] != text:
            print(f"{path.name}: {text!r} read as {readings[path]!r}")
    total = sum(len("".join(text.split())) for text in texts.values())
    wrong = sum(edits(*("".join(t.split()) for t in (texts[p], readings[p]))) for p in texts)
    exact = sum(readings[path] == text for path, text in texts.items())

    print(f"Single characters right and not rejected: {right} of {len(singles)}")
    print(f"Characters read right: {total - wrong} of {total}")
    print(f"Pictures read exactly, with spaces and lines: {exact} of {len(texts)}")
    if texts:
        refused = sum(answer.rejected for answer in pictures.predict(model, texts))
        print(f"Whole numbers that predict rejects: {refused} of {len(texts)}")


if __name__ == "__main__":
    main()
