"""The results as JSON, as Markdown tables and as a chart."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from cases import NETWORKS
from timing import FAR_BEHIND, Row

TITLES = {"train": "Training", "infer": "Inference"}

LEGEND = f"""\
- Speeds are samples/s: the median of interleaved rounds, ± half their range.
- A ratio is gpunet's speed over that of the fastest peer in true float32.
- A peer's figure is its best over thread counts. One that stays below {FAR_BEHIND:.0%} of the
  fastest peer runs only two rounds.
- Peers get batches that are ready on the device, and never shuffle. gpunet starts from bytes.
- Training is `Model.fit` from its first progress report to its last. Inference is one call of
  `Model.outputs` per batch; "all" is the whole set in one call, against each peer's best batch.
- "peak" is gpunet's and the fastest peer's arithmetic as a share of the best matrix product.
  Convolutions count as plain ones, so Winograd's form can pass 100%.
- "distorted" is the extra time when every sample is distorted.
- "CLI" is a new process each time. It reads an uncompressed `.npz`. For `gpunet train`: the speed
  that it prints for a run of about a second, then the rest of its time, with 16 test samples. For
  `gpunet eval` on the whole set: its speed from start to exit, then that time. Times are the last
  round's."""


def read(stem: Path) -> Row:
    file = stem.with_suffix(".json")
    return json.loads(file.read_text()) if file.exists() else {"cases": {}}


def save(stem: Path, results: Row) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    draft = stem.with_suffix(".partial")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(stem.with_suffix(".json"))


def write(stem: Path, results: Row) -> str:
    """Write the tables and the chart, and return the tables."""
    parts = [_machine(results["machine"]), LEGEND] if results["cases"] else []
    for task, title in TITLES.items():
        if entries := _entries(results, task):
            parts += [f"## {title}", _summary(entries, _peak(results)), _peers(entries)]
    if "commands" in results:
        parts += ["## Whole commands", _commands(results["commands"])]
    if failures := _failures(results):
        parts += ["## Not measured", failures]
    text = "\n\n".join(parts)
    stem.with_suffix(".md").write_text(text + "\n", encoding="utf-8")
    if any(map(ratio, results["cases"].values())):
        _chart(stem.with_suffix(".png"), results)
    return text


def best(rows: Iterable[Row]) -> Row | None:
    return max((row for row in rows if row["rates"]), key=_speed, default=None)


def named(entry: Row, name: str) -> Row | None:
    return best(row for row in entry["rows"] if row["name"] == name)


def fastest_peer(entry: Row) -> Row | None:
    peers = (row for row in entry["rows"] if row["host"] != "gpunet")
    return best(row for row in peers if "TF32" not in row["host"])


def ratio(entry: Row) -> float | None:
    ours, peer = named(entry, "gpunet"), fastest_peer(entry)
    return _speed(ours) / _speed(peer) if ours and peer else None


def line(entry: Row) -> str:
    """One case, for the progress output."""
    peer = fastest_peer(entry)
    failed = "".join(f"\n  {r['name']}: {r['failure']}" for r in entry["rows"] if "failure" in r)
    return (
        f"{entry['task']} {_label(entry)}: gpunet {_figure(named(entry, 'gpunet'))}, "
        f"{peer['name'] if peer else 'peers'} {_figure(peer)}, {_verdict(ratio(entry))}{failed}"
    )


def _entries(results: Row, task: str) -> list[Row]:
    return sorted(
        (entry for entry in results["cases"].values() if entry["task"] == task),
        key=lambda entry: (NETWORKS.index(entry["network"]), not entry["batch"], entry["batch"]),
    )


def _speed(row: Row) -> float:
    return median(row["rates"])


def _label(entry: Row) -> str:
    return f"{entry['network']}, {entry['batch'] or 'all'}"


def _spread(values: list[float]) -> str:
    return f" ±{(max(values) - min(values)) / 2 / median(values):.0%}" if len(values) > 1 else ""


def _figure(row: Row | None) -> str:
    return f"{float(f'{_speed(row):.3g}'):,.0f}{_spread(row['rates'])}" if row else "-"


def _verdict(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x" if value >= 1 else f"**{value:.2f}x, loss**"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cell.replace('|', '/') for cell in row)} |" for row in lines)


def _peak(results: Row) -> float:
    return max(each.get("matmul_flops", 0) for each in results["machine"]["libraries"].values())


def _machine(machine: Row) -> str:
    rows = [
        [
            name,
            metadata.get("version") or f"not run: {metadata['failure']}",
            f"{metadata['matmul_flops'] / 1e9:,.0f}" if "matmul_flops" in metadata else "-",
        ]
        for name, metadata in machine["libraries"].items()
    ]
    table = _table(["library", "version", "float32 matrix product, GFLOP/s"], rows)
    return f"{machine['device']}, Python {machine['python']}\n\n{table}"


def _summary(entries: list[Row], peak: float) -> str:
    training = entries[0]["task"] == "train"

    def cells(entry: Row) -> list[str]:
        ours, peer = named(entry, "gpunet"), fastest_peer(entry)
        warped = named(entry, "gpunet distorted")
        extra = f"{_speed(ours) / _speed(warped) - 1:+.0%}" if ours and warped else "-"
        shares = (f"{_speed(r) * entry['flops'] / peak:.1%}" if r else "-" for r in (ours, peer))
        who = peer["name"] + f" at {peer['batch']}" * (not entry["batch"]) if peer else "-"
        figures = [_figure(ours), _figure(peer), who, _verdict(ratio(entry)), " / ".join(shares)]
        command = named(entry, "gpunet CLI")
        through_cli = f"{_figure(command)}, {command['note']}" if command else "-"
        return [_label(entry), *figures, *[extra] * training, through_cli]

    header = ["network, batch", "gpunet", "fastest peer", "which", "ratio", "peak"]
    header += ["distorted"] * training + ["CLI"]
    ratios = [value for value in map(ratio, entries) if value]
    score = f"gpunet is ahead in {sum(value >= 1 for value in ratios)} of {len(ratios)} cases."
    return f"{score}\n\n{_table(header, map(cells, entries))}"


def _peers(entries: list[Row]) -> str:
    names = dict.fromkeys(r["name"] for e in entries for r in e["rows"] if r["host"] != "gpunet")

    def cell(entry: Row, name: str) -> str:
        row, entered = named(entry, name), any(row["name"] == name for row in entry["rows"])
        return "failed" if entered and not row else _figure(row)

    rows = ([_label(entry), *(cell(entry, name) for name in names)] for entry in entries)
    return _table(["network, batch", *names], rows)


def _commands(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        if "failure" in row:
            return [f"`{row['command']}`", f"not measured: {row['failure']}", "-"]
        errors = ", ".join(f"{1 - error:.2%}" for error in row["test_errors"])
        missed = " **misses 99%**" * any(error > 0.01 for error in row["test_errors"])
        seconds = f"{median(row['seconds']):.2f}{_spread(row['seconds'])}"
        return [f"`{row['command']}`", seconds, errors + missed or "-"]

    table = _table(["from a cold start", "seconds", "test accuracy, each run"], map(cells, rows))
    ours, peer = rows[:2]
    if "failure" in ours or "failure" in peer:
        return table
    value = median(peer["seconds"]) / median(ours["seconds"])
    return f"{table}\n\ngpunet against the PyTorch script: {_verdict(value)}."


def _failures(results: Row) -> str:
    cases: dict[tuple[str, str], dict[str, None]] = {}
    for key, entry in results["cases"].items():
        for row in entry["rows"]:
            if "failure" in row:
                cases.setdefault((row["name"], row["failure"]), {})[key] = None
    rows = [
        [name, why, ", ".join(keys) if len(keys) <= 4 else f"{len(keys)} cases"]
        for (name, why), keys in cases.items()
    ]
    return _table(["who", "why", "where"], rows) if rows else ""


def _chart(file: Path, results: Row) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullLocator

    panels = {
        title: entries
        for task, title in TITLES.items()
        if (entries := list(filter(ratio, _entries(results, task))))
    }
    ratios = [ratio(entry) for entries in panels.values() for entry in entries]
    low, high = min(0.9, *ratios), max(2, *ratios)
    margin = (high / low) ** 0.12
    height = 1.6 + 0.25 * max(map(len, panels.values()))
    figure = Figure((5.5 * len(panels), height), layout="constrained")
    plots = figure.subplots(1, len(panels), squeeze=False)[0]
    for plot, (title, entries) in zip(plots, panels.items(), strict=True):
        networks = list(dict.fromkeys(entry["network"] for entry in entries))
        places = [i + 0.6 * networks.index(entry["network"]) for i, entry in enumerate(entries)]
        values = [ratio(entry) for entry in entries]
        colours = ["#2b7bba" if value >= 1 else "#d95f02" for value in values]
        bars = plot.barh(places, [value - 1 for value in values], left=1, color=colours)
        plot.bar_label(bars, [f"{value:.2f}" for value in values], padding=3, fontsize=8)
        plot.set_yticks(places, list(map(_label, entries)), fontsize=8)
        plot.set(title=title, xscale="log", ylim=(places[-1] + 1, -1))
        plot.set(xlim=(low / margin, high * margin))
        plot.set_xlabel("slower  <  gpunet's speed / the fastest peer's  >  faster")
        plot.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
        plot.xaxis.set_major_formatter("{x:g}x")
        plot.axvline(1, color="black", linewidth=0.8)
        plot.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"By network and batch size, on {results['machine']['device']}", wrap=True)
    figure.savefig(file, dpi=110)
