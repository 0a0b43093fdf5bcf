"""How much sooner two cores finish a batch-1 sweep than one.

    python benchmarks/sweep_rate.py [--runs 16] [--epochs 1]

Each time is a whole call of `gpunet.sweep`: the split, the workers' start, training, validation
and the files. Run it on an idle machine.
"""

import tempfile
import time
from pathlib import Path

import click

import gpunet
from gpunet.backend.numpy.cpu import CpuBackend
from gpunet.sweeps.sweep import sweep


def timed(
    data: gpunet.data.Dataset, workers: int, runs: int, epochs: int
) -> tuple[float, list[bytes]]:
    """The seconds that a fresh sweep takes, and its model files."""
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        sweep(
            data,
            recipe="paper",
            epochs=epochs,
            seeds=range(runs),
            device="cpu",
            workers=workers,
            out=out,
        )
        seconds = time.perf_counter() - start
        return seconds, [path.read_bytes() for path in sorted(Path(out).glob("*.safetensors"))]


@click.command(help=__doc__)
@click.option("--runs", type=click.IntRange(2), default=16, show_default=True)
@click.option("--epochs", type=click.IntRange(1), default=1, show_default=True)
def main(runs: int, epochs: int) -> None:
    data = gpunet.data.load("sample")
    click.echo(f"{CpuBackend().hardware}; LeNet-5, the paper's recipe, {runs} x {epochs} epoch(s)")
    (one, alone), (two, shared) = (timed(data, workers, runs, epochs) for workers in (1, 2))
    if len(alone) != runs or alone != shared:
        raise click.ClickException("The two sweeps did not end in the same models.")
    click.echo(f"one core {one:.1f} s, two cores {two:.1f} s: {one / two:.2f}x, with equal models")


if __name__ == "__main__":
    main()
