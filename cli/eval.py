"""gpunet eval"""

from pathlib import Path
from typing import Any

import click

from gpunet.display import error_text, quantity_text

from . import options
from .output import note, print_context, print_json, print_table, say

_WIDEST_MATRIX = 30
_MISTAKES = 10


@click.command("eval")
@options.model
@options.others
@options.data
@options.label
@options.decimal
@options.input_range
@options.reject_below
@options.layers
@options.device
@options.engine
@options.as_json
def command(
    model_file: Path,
    others: tuple[Path, ...],
    data: str | None,
    label: str | None,
    decimal: str | None,
    input_range: tuple[float, float] | None,
    reject_below: float,
    layers: Path | None,
    device: str,
    engine: str,
    as_json: bool,
) -> None:
    """Score a model on test data: error, confusion and rejection."""
    from gpunet import sources

    model, predictor = options.open_models([model_file, *others], layers, device, engine)
    data = sources.source_for(model.state, data)
    note(f"Data: {data}")
    states = [each.state for each in getattr(predictor, "models", [model])]
    test = sources.for_testing(data, *states, label=label, decimal=decimal, report=note)
    result = predictor.evaluate(
        test.inputs,
        test.labels,
        input_range=input_range,
        reject_below=reject_below,
        names=test.names,
    )
    if as_json:
        return print_json(result)
    classes = model.classes is not None
    say(f"Test error: {error_text(result['test_error'], classes)} on {result['samples']:,} samples")
    print_context(result)
    if classes:
        _print_confusion(result["classes"], result["confusion"])
        _print_rejection(result, reject_below)
    else:
        say(f"Mean absolute error: {quantity_text(result['mean_absolute_error'])}")
    _print_mistakes(result["mistakes"][:_MISTAKES], classes)


def _print_mistakes(mistakes: list[dict[str, Any]], classes: bool) -> None:
    if not mistakes:
        return
    say()
    say(f"The {'surest mistakes' if classes else 'largest misses'} (--json has more):")
    if classes:
        rows = [[m["sample"], m["label"], m["answer"], f"{m['confidence']:.2f}"] for m in mistakes]
        return print_table(["sample", "true", "answer", "confidence"], rows, left=3)
    rows = [[f"{v:.6g}" if isinstance(v, float) else v for v in m.values()] for m in mistakes]
    print_table(["sample", "true", "answer"], rows)


def _print_confusion(classes: list[Any], confusion: list[list[int]] | None) -> None:
    if confusion is None:
        return
    say()
    if len(classes) <= _WIDEST_MATRIX:
        rows = ([name, *counts] for name, counts in zip(classes, confusion, strict=True))
        return print_table(["true \\ answer", *classes], rows)
    mistakes = [
        (classes[true], classes[answer], count)
        for true, counts in enumerate(confusion)
        for answer, count in enumerate(counts)
        if count and true != answer
    ]
    say("The commonest mistakes (--json has the whole matrix):")
    print_table(["true", "answer", "count"], sorted(mistakes, key=lambda m: -m[2])[:20], left=2)


def _print_rejection(result: dict[str, Any], threshold: float) -> None:
    say()
    rows = ([f"{row['rejected']:.1%}", f"{row['error']:.2%}"] for row in result["rejection"])
    print_table(["least sure rejected", "error of the rest"], rows, left=0)
    rest = result["accepted_error"]
    say(
        f"Below a confidence of {threshold:g}: {result['rejected']:.2%} rejected"
        + ("" if rest is None else f", {rest:.2%} error of the rest")
    )
