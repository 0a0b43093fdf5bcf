"""Score `read` and `predict` on folders of labelled pictures.

    python benchmarks/real_pictures.py FOLDER... [--classifier MODEL] [--reader READER]

FOLDER/files.csv has the columns `file` and `label`. A label of one character, or "blank", is a
single digit or a cell. A longer one is text, with " / " between its lines and "?" for each
character that is neither a digit nor a sign. Spaces are scored apart.
"""

import csv
from collections import Counter
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher
from itertools import zip_longest
from pathlib import Path

import click

BLANK = "blank"


def labelled(folders: Iterable[Path]) -> tuple[dict[Path, str], dict[Path, str]]:
    """The single characters, of which a blank is "", and the texts."""
    labels = {}
    for folder in folders:
        with (folder / "files.csv").open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                labels[folder / row["file"]] = row["label"].replace(" / ", "\n").replace(BLANK, "")
    singles = {path: label for path, label in labels.items() if len(label) <= 1}
    return singles, {path: label for path, label in labels.items() if len(label) > 1}


def edits(wanted: str, got: str) -> int:
    """Levenshtein's distance: the fewest characters to add, drop or replace."""
    row = list(range(len(got) + 1))
    for i, a in enumerate(wanted, 1):
        above, row = row, [i]
        for j, b in enumerate(got):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def verdicts(wanted: str, got: str) -> Counter[str]:
    """Lines that are right, marked with a "?" too many, or wrong. An invented line counts too."""
    a, b = (text.replace(" ", "").splitlines() for text in (wanted, got))
    counts = Counter(right=int(a == b == []))
    for _, i, j, k, m in SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        for x, y in zip_longest(a[i:j], b[k:m], fillvalue=""):
            counts["right" if x == y else "marked" if y.count("?") > x.count("?") else "wrong"] += 1
    return counts


def score(title: str, labels: dict[Path, str], read: Callable[[Path], str], misses: bool) -> None:
    counts, exact, spaced, errors = Counter[str](), 0, 0, 0
    for path, wanted in labels.items():
        got = read(path)
        counts += verdicts(wanted, got)
        exact += got.replace(" ", "") == wanted.replace(" ", "")
        spaced += got == wanted
        errors += edits("".join(wanted.split()), "".join(got.split()))
        if misses and got != wanted:
            print(f"  {path.name}: {wanted!r} read as {got[:160]!r}")
    if labels:
        print(
            f"{title}: of {counts.total()} lines, {counts['right']} right, {counts['marked']} with "
            f"a ?, {counts['wrong']} wrong without. Of {len(labels)} pictures, {exact} right, "
            f"{spaced} with their spaces. {errors} errors in "
            f"{sum(len(''.join(text.split())) for text in labels.values())} characters."
        )


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=Path)
@click.option("--classifier", type=Path, help="Also score `read` and `predict` with this model.")
@click.option("--reader", type=Path, help="A line reader, in place of gpunet's own.")
@click.option("--misses", is_flag=True, help="List each picture that is not read exactly.")
def main(folders: list[Path], classifier: Path | None, reader: Path | None, misses: bool) -> None:
    import gpunet
    from gpunet import pictures
    from gpunet.reader import LineReader

    singles, texts = labelled(folders)
    own = LineReader.load(reader)
    score("read, texts", texts, lambda path: pictures.read(own, path), misses)
    score("read, singles", singles, lambda path: pictures.read(own, path), misses)
    if not classifier:
        return
    model = gpunet.load(classifier)

    def predicted(path: Path) -> str:
        answer = next(pictures.predict(model, path))
        return "" if answer.reason == BLANK else "?" if answer.rejected else str(answer.label)

    score("read MODEL, texts", texts, lambda path: pictures.read(model, path), misses)
    score("predict MODEL, singles", singles, predicted, misses)
    refused = sum(answer.rejected for answer in pictures.predict(model, texts))
    print(f"predict MODEL rejects {refused} of the {len(texts)} texts.")


if __name__ == "__main__":
    main()
