"""gpunet predict"""

from pathlib import Path
from typing import Any

import click

from . import options
from .output import note, print_json, print_table


@click.command("predict")
@options.model
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=options.PATH)
@options.others
@options.prepare
@options.label
@options.input_range
@options.reject_below
@click.option("--csv", "table", type=options.PATH, help="Write the answers to this file.")
@click.option("--save-seen", type=options.PATH, help="A folder for what the network saw.")
@options.layers
@options.device
@options.engine
@options.as_json
def command(
    model_file: Path,
    files: tuple[Path, ...],
    others: tuple[Path, ...],
    table: Path | None,
    save_seen: Path | None,
    layers: Path | None,
    device: str,
    engine: str,
    as_json: bool,
    **settings: Any,
) -> None:
    """Classify pictures, folders of pictures, or the rows of a table."""
    from gpunet.pictures import predicting, results

    _, predictor = options.open_models([model_file, *others], layers, device, engine)
    if table:
        results.check_csv(table)
    answers = list(predicting.predict(predictor, files, **settings))
    records = results.as_records(answers)
    if as_json:
        print_json(records)
    elif records and not table:
        _print(records)
    if table and records:
        results.write_csv(answers, table)
        rejected = sum(answer.rejected for answer in answers)
        note(f"Saved {table}: {len(records):,} answers, {rejected:,} of them rejected")
    if save_seen:
        note(f"Saved {len(results.save_seen(answers, save_seen)):,} pictures in {save_seen}")
    for answer in answers:
        if answer.error:
            note(f"Error: {answer.error}")
    if len(records) < len(answers):
        raise SystemExit(1)


def _print(records: list[dict[str, Any]]) -> None:
    places = [
        f"{each['file']}, row {each['row']}" if each.get("row") else each["file"]
        for each in records
    ]
    if records[0]["confidence"] is None:
        values = (f"{v:.6g}" if isinstance(v := each["label"], float) else v for each in records)
        return print_table(["file", "value"], zip(places, values, strict=True))
    rows = (
        [place, _verdict(each), f"{each['confidence']:.2f}"]
        for place, each in zip(places, records, strict=True)
    )
    print_table(["file", "label", "confidence"], rows, left=2)


def _verdict(record: dict[str, Any]) -> object:
    if record["reason"] == "unsure":
        return f"rejected (perhaps {record['label']})"
    return f"rejected ({record['reason']})" if record["rejected"] else record["label"]
