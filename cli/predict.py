"""gpunet predict"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from . import options
from .output import note, print_json_list, print_table


@click.command("predict")
@options.model
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=options.PATH)
@options.others
@options.prepare
@options.label
@options.decimal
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
    """Answer for pictures, folders of them, or a table's rows."""
    from gpunet.pictures import predicting, results

    _, predictor = options.open_models([model_file, *others], layers, device, engine)
    if table:
        results.check_csv(table)
    shown: list[predicting.Answer] = []

    def answers() -> Iterator[predicting.Answer]:
        for answer in predicting.predict(predictor, files, report=note, **settings):
            if answer.error or (save_seen and answer.seen is not None):
                shown.append(answer)
            yield answer

    records = results.Records(answers())
    if as_json:
        print_json_list(records.batches())
    elif not table:
        for number, batch in enumerate(records.batches()):
            print_table(
                *_cells(batch), left=1 + (batch[0]["confidence"] is not None), headed=not number
            )
    if table and records.count:
        if earlier := results.write_csv(records, table):
            note(f"What {table} held before is now in {earlier}.")
        note(f"Saved {table}: {records.count:,} answers, {records.rejected:,} of them rejected")
    if save_seen:
        note(f"Saved {len(results.save_seen(shown, save_seen)):,} pictures in {save_seen}")
    for error in (errors := [answer.error for answer in shown if answer.error]):
        note(f"Error: {error}")
    if errors:
        raise SystemExit(1)


def _cells(records: list[dict[str, Any]]) -> tuple[list[str], Iterable[Sequence[object]]]:
    places = [
        ", ".join(
            [each["file"], *(f"{key} {each[key]}" for key in ("row", "page") if each.get(key))]
        )
        for each in records
    ]
    if records[0]["confidence"] is None:
        values = (f"{v:.6g}" if isinstance(v := each["label"], float) else v for each in records)
        return ["file", "value"], zip(places, values, strict=True)
    rows = (
        [place, _verdict(each), f"{each['confidence']:.2f}"]
        for place, each in zip(places, records, strict=True)
    )
    return ["file", "label", "confidence"], rows


def _verdict(record: dict[str, Any]) -> object:
    if record["reason"] == "unsure":
        return f"rejected (perhaps {record['label']})"
    return f"rejected ({record['reason']})" if record["rejected"] else record["label"]
