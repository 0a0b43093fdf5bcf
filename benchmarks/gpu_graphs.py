"""gpunet against PyTorch with CUDA graphs: gpu_graphs.py TASK NETWORK BATCH... (0 is the whole set)

It is compare.py's measurement without the other peers, whose compiling takes most of its time.
"""

import sys
from contextlib import closing

import report
from cases import Case
from compare import entrants
from timing import Arena, Entrant, Host


def field(case: Case) -> list[Entrant]:
    """gpunet, and PyTorch's two ways of replaying a graph, all in true float32."""
    wanted = "gpunet", "PyTorch graphs", "PyTorch compile + graphs"
    return [each for each in entrants(case, {"cases": {}}) if each.name in wanted]


def main(task: str, network: str, *batches: str) -> None:
    with closing(Arena("gpu", rounds=3, turn_seconds=0.05)) as arena:
        if failure := arena.describe(Host("PyTorch")).get("failure"):
            sys.exit(f"not run: {failure}")
        ratios = []
        for batch in map(int, batches):
            case = Case(task, network, batch, "gpu", "sample")
            rows = arena.measure(case, field(case))
            entry = {"task": task, "network": network, "batch": batch, "rows": rows}
            ratios.append(report.ratio(entry))
            print(report.line(entry), flush=True)
    if None in ratios:
        sys.exit("A case has no ratio: one side failed.")
    print(f"Lowest ratio: {min(filter(None, ratios)):.2f}x (target: never under 1x)")


if __name__ == "__main__":
    main(*sys.argv[1:])
