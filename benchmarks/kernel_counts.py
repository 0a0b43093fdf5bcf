"""Counts what the fused kernels do, with no GPU: python benchmarks/kernel_counts.py [NETWORK]

It prints Markdown; results/kernels.md is its output for LeNet-5.
Registers and spills are NVRTC's report. The rest is counted by running its PTX for sm_90 in the
tests' interpreter, with an H100's limits. Nothing here is a timing.
"""

import sys
import time
from pathlib import Path

import click
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import emulator
from emulator import nvrtc, ptx

from gpunet import networks
from gpunet.backend.cupy.gpu import GpuBackend
from gpunet.core.scaling import InputTransform
from gpunet.engines.base import Job, Steps
from gpunet.engines.fused import FusedEngine, source
from gpunet.engines.fused.layout import Family
from gpunet.layers import Conv, Local
from gpunet.losses import CrossEntropy, Map
from gpunet.optimizers import Adam, LevenbergMarquardt

TRANSFORM = InputTransform(networks.MNIST_SHAPE, 1.275 / 255, -0.1)
BATCH, LARGE_BATCH = 64, 1024
SCHEDULERS, REGISTERS, MAX_WARPS, SHARED_BYTES = 4, 65_536, 64, 228 * 1024
L2_BYTES_PER_CYCLE, CYCLES_PER_MICROSECOND = 40, 1_750  # Assumed, for the estimate alone.

LEGEND = f"""# Counts for the fused kernels

Written by `python benchmarks/kernel_counts.py {{name}}`, with no GPU: NVRTC's PTX for sm_90, run in
an interpreter with an H100's limits, without distortions. The assembler still merges and drops some
instructions. A barrier ends each phase, and a convolution's global bytes are the prefetches and
deferred updates that overlap it.

| column | counts |
|---|---|
| warps | the occupancy: a block has a multiprocessor's shared memory to itself, for the weights |
| instructions | one for each warp that issues it, register moves aside |
| idle lanes | lanes with nothing to do while the phase's busiest warp works |
| wavefronts | turns at shared memory, shuffles included; a multiprocessor has one a cycle |
| global bytes | 32-byte sectors read or written, as if L1 never hit |

The estimate is no measurement. It gives each phase the cycles that its scarcest resource needs: the
busiest scheduler, shared memory, or L2 at an assumed {L2_BYTES_PER_CYCLE} bytes a cycle. It assumes
{CYCLES_PER_MICROSECOND:,} MHz, no latency and full overlap, so real times are longer."""


def table(title, header, rows):
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for row in rows:
        print(f"| {' | '.join(f'{n:,}' if isinstance(n, int) else n for n in row)} |")


def resources(layout, loss):
    inputs, target = (
        source.input_transform(layout, TRANSFORM, np.uint8),
        source.loss(layout, loss, True),
    )
    kernels = {
        "infer": [inputs],
        "differentiate": [inputs, target],
        "update": [source.optimizer(Adam())],
        "descend": [inputs, target, source.optimizer(LevenbergMarquardt())],
    }
    for name, definitions in kernels.items():
        text, start = source.kernel_source(layout, name, *definitions), time.process_time()
        usage = nvrtc.compile_for(text, "sm_90").kernels[name]
        seconds = time.process_time() - start
        shared, warps = usage.static_shared or layout.shared_bytes, layout.threads // ptx.WARP
        registers = -(-usage.registers // 8) * 8 * layout.threads
        blocks = min(REGISTERS // registers, SHARED_BYTES // (shared + 1024), MAX_WARPS // warps)
        occupancy = f"{blocks * warps} of {MAX_WARPS}"
        yield f"`{name}`", usage.registers, usage.spills, shared, occupancy, f"{seconds:.1f}"


def trace(engine, job, samples):
    """The launches of a run, each a list of blocks, each a list of phases."""
    random, steps = np.random.default_rng(0), np.arange(samples // job.batch_size)
    trainer = engine.trainer(job)
    trainer.set_data(random.integers(0, 256, (1, 784), np.uint8), np.zeros(1, np.int32))
    state = np.tile(engine.network.initial(random), (1 + job.optimizer.slots, 1))
    trainer.set_state(0, state)
    coefficients = job.optimizer.coefficients(np.full(len(steps), 1e-3), steps)
    emulator.machine.traces.clear()
    trainer.run([Steps(np.zeros(samples, np.int32), coefficients)])
    return list(emulator.machine.traces)


def phase_names(layout):
    """At batch 1, where the summed weights' update shares a phase with the next sample's input."""
    names = ["update, input", *(f"{place.stage.name} forward" for place in layout.places), "loss"]
    for place in reversed(layout.places):
        layer, parts = place.stage.layer, ["backward"]
        if place.input.at and isinstance(layer, Local):
            parts = ["copy", "by input", "by weight"]
        elif isinstance(layer, Conv) and place.family is Family.SUMMED:
            parts = ["by weight", "by input"][: 2 if place.input.at else 1]
        names += [f"{place.stage.name} {part}" for part in parts]
    return names


def counts(phases):
    instructions = sum(int(phase.instructions.sum()) for phase in phases)
    # The lanes of all warps, for as long as the phase's busiest warp works.
    lanes = sum(ptx.WARP * len(phase.instructions) * phase.instructions.max() for phase in phases)
    idle = 1 - sum(phase.busy_lanes for phase in phases) / lanes
    sums = (sum(getattr(p, n) for p in phases) for n in ("wavefronts", "conflicts", "global_bytes"))
    return instructions, f"{idle:.0%}", *sums


def floor(phase):
    """The cycles that the phase's scarcest resource needs."""
    issue = phase.instructions.reshape(-1, SCHEDULERS).sum(0).max()
    return int(max(issue, phase.wavefronts, phase.global_bytes / L2_BYTES_PER_CYCLE))


def floor_without_idle_lanes(phase):
    """If the same work filled every warp, and all schedulers alike."""
    issue = phase.busy_lanes / ptx.WARP / SCHEDULERS
    return int(max(issue, phase.wavefronts, phase.global_bytes / L2_BYTES_PER_CYCLE))


@click.command(help=__doc__)
@click.argument("name", metavar="[NETWORK]", default="lenet5")
def main(name):
    network = networks.named(name)
    loss = Map(0.1) if network.gives_distances else CrossEntropy()
    engine = FusedEngine(network, GpuBackend())
    print(LEGEND.format(name=name))
    header = ["kernel", "registers", "spilled bytes", "shared bytes", "warps", "compile, CPU s"]
    table(f"{name} on sm_90", header, resources(engine.layout, loss))

    names = phase_names(engine.layout)
    header = ["instructions", "idle lanes", "wavefronts", "of them conflicts", "global bytes"]
    ((phases,),) = trace(engine, Job(TRANSFORM, loss, LevenbergMarquardt(), 1), 2)
    step = phases[len(names) : 2 * len(names)]
    rows = [(name, *counts([phase])) for name, phase in zip(names, step, strict=True)]
    rows.append((f"{len(step)} barriers", *counts(step)))
    table("One step at batch 1, Levenberg-Marquardt", ["phase", *header], rows)

    launches = trace(engine, Job(TRANSFORM, loss, Adam(), BATCH), BATCH)
    rows = [
        (f"`{kernel}`", len(blocks), *counts([phase for block in blocks for phase in block]))
        for kernel, blocks in zip(("differentiate", "update"), launches, strict=True)
    ]
    table(f"One step at batch {BATCH}, Adam", ["launch", "blocks", *header], rows)

    share = -(-LARGE_BATCH // engine.multiprocessors)
    one_block = engine.limited(1, engine.samples_per_block)
    (block,), _ = trace(one_block, Job(TRANSFORM, loss, Adam(), share), share)
    first, later = block[: len(names)], block[len(names) : 2 * len(names)]
    rows = [("its first sample", *counts(first)), ("each later one", *counts(later))]
    table(f"One block at batch {LARGE_BATCH:,}, which takes {share} samples", ["", *header], rows)

    floors = {
        "a step at batch 1": sum(map(floor, step)),
        f"the first launch at batch {BATCH}": sum(map(floor, launches[0][0])),
        f"the first launch at batch {LARGE_BATCH:,}": sum(map(floor, block)),
        "that launch, if it found the weights loaded": share * sum(map(floor, later)),
        "that launch, if no lane were idle": sum(map(floor_without_idle_lanes, block)),
    }
    rows = [(what, n, f"{n / CYCLES_PER_MICROSECOND:.1f}") for what, n in floors.items()]
    table("ESTIMATE: floors that leave out all latency", ["", "cycles", "microseconds"], rows)


if __name__ == "__main__":
    with emulator.installed(interpret=True):
        main()
