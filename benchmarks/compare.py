"""Time gpunet against PyTorch, JAX and onnxruntime, and write a table and a chart.

python benchmarks/compare.py --help
"""

import os
import platform
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click
import commands
import report
from cases import BATCHES, LENET5_BATCHES, NETWORKS, WHOLE_SET, Case
from lowering import has_convolutions
from timing import Arena, Entrant, Host, Row

from gpunet.backend.llvm.target import host

TASKS = ("train", "infer", "commands")
LIBRARIES = ("gpunet", "PyTorch", "JAX", "onnxruntime")

SMALL_STEP = 50_000_000
"""Connections in a batch up to which, on a CPU, `scan` or a single thread may be the faster way."""


def methods(case: Case) -> Iterator[tuple[str, str]]:
    """(library, method) for every peer that suits the case."""
    yield "PyTorch", "eager"
    if has_convolutions(case.network):
        yield "PyTorch", "channels-last"
    yield "PyTorch", "compile"
    if case.device == "gpu":
        yield "PyTorch", "graphs"
        yield "PyTorch", "compile + graphs"
    yield "JAX", "jit"
    if case.task == "infer":
        yield "onnxruntime", ""
    elif case.device == "gpu" or case.batch * case.network.connections <= SMALL_STEP:
        yield "JAX", "scan"


def entrants(case: Case, results: Row) -> Iterator[Entrant]:
    samples = case.batch or len(case.data()[0])
    yield Entrant(Host("gpunet"), "", samples)
    if case.task == "train" or not case.batch:
        yield Entrant(Host("gpunet"), "CLI", samples)
    if case.task == "train":
        yield Entrant(Host("gpunet"), "distorted", case.batch)
    small = case.batch * case.network.connections <= SMALL_STEP
    for library, method in methods(case):
        hosts = [Host(library)]
        if case.device == "gpu" and method not in ("eager", "channels-last", "compile"):
            hosts.append(Host(library, tf32=True))
        if case.device == "cpu" and 0 < case.batch <= (1 if method == "compile" else 32) and small:
            hosts.append(Host(library, one_thread=True))
        for each in hosts:
            name = Entrant(each, method, 0).name
            for batch in [case.batch] if case.batch else _best_batches(case, name, results):
                yield Entrant(each, method, batch)


def _best_batches(case: Case, name: str, results: Row) -> list[int]:
    """The batch at which this peer was fastest so far, 128 if untried, and on a GPU the set."""
    speeds = {
        row["batch"]: statistics.median(row["rates"])
        for each in results["cases"].values()
        if (each["task"], each["network"]) == (case.task, case.name) and each["batch"]
        for row in [report.best([row for row in each["rows"] if row["name"] == name])]
        if row
    }
    best = max(speeds, key=speeds.__getitem__, default=128)
    batches = {best} if 128 in speeds else {best, 128}
    return sorted(batches if case.device == "cpu" else {*batches, len(case.data()[0])})


def _words(name: str, choices: tuple[str, ...]) -> click.Option:
    def split(context: click.Context, option: click.Parameter, text: str) -> list[str]:
        return [click.Choice(choices).convert(word, option, context) for word in text.split(",")]

    return click.option(name, default=",".join(choices), show_default=True, callback=split)


@click.command()
@click.option("--device", type=click.Choice(["cpu", "gpu"]), default="cpu", show_default=True)
@click.option("--quick", is_flag=True, help="Three short rounds, no CLI, and lenet5 at 128.")
@_words("--networks", NETWORKS)
@_words("--batches", (*map(str, LENET5_BATCHES), "all"))
@_words("--tasks", TASKS)
@_words("--libraries", LIBRARIES[1:])
@click.option("--data", default="sample", show_default=True, help="The commands need a path.")
@click.option("--out", type=click.Path(path_type=Path), help="Default: benchmarks/results.")
def main(
    device: str,
    quick: bool,
    networks: list[str],
    batches: list[str],
    tasks: list[str],
    libraries: list[str],
    data: str,
    out: Path | None,
) -> None:
    """Lists take commas. A case that is run again replaces its earlier figures in --out."""
    source = click.get_current_context().get_parameter_source
    usual = {name for name in ("networks", "batches") if source(name).name == "DEFAULT"}
    networks = ["lenet5"] if quick and "networks" in usual else networks
    batches = ["128"] if quick and "batches" in usual else batches
    sizes = [WHOLE_SET if word == "all" else int(word) for word in batches]
    cases = [
        Case(task, name, size, device, data)
        for task in tasks
        for name in networks
        for size in sizes
        if task != "commands"
        and (size or task == "infer")
        and (size in (*BATCHES, WHOLE_SET) or name == "lenet5" or len(sizes) < len(BATCHES))
    ]
    stem = (out or Path(__file__).parent / "results") / device
    results, began = report.read(stem), time.perf_counter()
    with closing(Arena(device, *((3, 0.05) if quick else (5, 0.12)))) as arena:
        if cases:
            results["machine"] = with_best_products(_machine(arena), results.get("machine"))
        for case in cases:
            chosen = ("gpunet", *libraries)
            field = [each for each in entrants(case, results) if each.host.library in chosen]
            field = [each for each in field if not (quick and each.method == "CLI")]
            results["cases"][case.key] = entry = {
                "task": case.task,
                "network": case.name,
                "batch": case.batch,
                "flops": case.flops,
                "rows": arena.measure(case, field),
            }
            report.save(stem, results)
            click.echo(f"[{time.perf_counter() - began:4.0f} s] {report.line(entry)}", err=True)
    if "commands" in tasks:
        results["commands"] = commands.measure(device, data, rounds=1 if quick else 3)
        report.save(stem, results)
    click.echo(report.write(stem, results))


def with_best_products(machine: Row, earlier: Row | None) -> Row:
    """A slow moment in a later run must not raise the earlier cases' shares of the peak."""
    if earlier and earlier["device"] == machine["device"]:
        for name, library in machine["libraries"].items():
            if "matmul_flops" in library:
                before = earlier["libraries"].get(name, {}).get("matmul_flops", 0)
                library["matmul_flops"] = max(library["matmul_flops"], before)
    return machine


def _machine(arena: Arena) -> Row:
    from gpunet import Model, networks
    from gpunet.errors import DeviceError

    try:
        device = Model(networks.linear(), device=arena.device).engines.note
    except DeviceError as error:
        raise click.ClickException(str(error)) from None
    if arena.device == "cpu":  # a virtual machine's name for its processor may say little
        device = f"{device[:-1]}; {host().cpu}, {32 * host().lanes}-bit vectors)"
    libraries = {name: arena.describe(Host(name)) for name in LIBRARIES}
    for name, metadata in libraries.items():
        click.echo(f"{name} {metadata.get('version') or metadata['failure']}", err=True)
    return {
        "device": device,
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "libraries": libraries,
    }


if __name__ == "__main__":
    main()
