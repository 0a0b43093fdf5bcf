"""Every device and engine of this machine: whether it is right, and how fast it is."""

import math
import statistics
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from gpunet.backend.base import to_host
from gpunet.backend.cupy import devices
from gpunet.core.network import Network
from gpunet.engines import self_check
from gpunet.engines.array import ArrayEngine
from gpunet.engines.base import Engine
from gpunet.engines.choice import Engines
from gpunet.engines.fused import FusedEngine, fit
from gpunet.errors import DeviceError, GpunetError, SettingError

Row = dict[str, Any]
"""device, engine and hardware; then its findings, or the `problem` that prevented them."""

_CALLS, _SECONDS = 5, 0.25
"""How many calls are timed, and about how long each takes."""
_DATA_BYTES = 32 << 20
_MOST_SAMPLES = 1 << 19
"""Of one timed call, which bounds the memory of its warps."""
_CPU_CONNECTIONS = 3_000_000_000
"""Of one call of inference on a CPU: about a second's work for NumPy."""


def check(network: Network, batch_size: int = self_check.FULL_LOAD) -> dict[str, Any]:
    """The driver's CUDA version, and each GPU engine's `difference` from NumPy.

    The cached verdicts are renewed. `ok` says that there is a GPU, and that every one is right.
    """
    _validate(network, batch_size)

    def compare(engine: Engine) -> Row:
        sizes = sorted({1, self_check.SAMPLES, batch_size})  # models go by the first two verdicts
        return {"difference": max(self_check.verify(engine, afresh=True, samples=n) for n in sizes)}

    rows, driver = list(_gpu_rows(network, compare)), devices.driver_version()
    return {
        "ok": all("problem" not in row or row.get("fits") is False for row in rows),
        "driver_cuda": devices.dotted(driver) if driver else None,
        "tolerance": self_check.TOLERANCE,
        "rows": rows,
    }


def bench(network: Network, batch_size: int) -> list[Row]:
    """Samples per second in `training` and `inference`, from several short calls.

    Training takes the default recipe's steps, distortions included. Inference takes one large
    call, and brings the outputs to the host. The data is random, and already on the device.
    """
    _validate(network, batch_size)
    samples = min(8192, _DATA_BYTES // math.prod(network.input_shape))
    trial = self_check.Trial(network, max(samples, batch_size))

    def measure(engine: Engine) -> Row:
        on_cpu = engine.backend.name == "cpu"
        difference = None if on_cpu else self_check.verify(engine, afresh=True, samples=batch_size)
        with engine.backend.active():
            return {
                "difference": difference,
                "training": _speed(_training(trial, engine, batch_size)),
                "inference": _speed(_inference(trial, engine)),
            }

    engines = Engines(network, "cpu")
    rows: list[Row] = [
        {"device": "cpu", "engine": each.name, "hardware": each.backend.hardware} | measure(each)
        for each in dict.fromkeys([engines.recorded, engines.array])
    ]
    rows += _gpu_rows(network, measure)
    for row in rows:
        for task in {"training", "inference"} & row.keys():
            row[task]["speed_up"] = row[task]["median"] / rows[0][task]["median"]
    return rows


def _validate(network: Network, batch_size: int) -> None:
    network.check_size()
    if not 1 <= batch_size <= _MOST_SAMPLES:
        raise SettingError(f"The batch size must be from 1 to {_MOST_SAMPLES:,}, not {batch_size}.")
    if not network.parameters:
        raise SettingError("The network has no trainable parameters.")


def _gpu_rows(network: Network, examine: Callable[[Engine], Row]) -> Iterator[Row]:
    absent = {"engine": None, "hardware": None}
    try:
        count = devices.gpu_count()
    except DeviceError as error:
        yield {"device": "gpu", **absent, "problem": str(error)}
        return
    for index in range(count):
        try:
            backend = devices.open_gpu(index)
        except DeviceError as error:
            yield {"device": f"gpu:{index}", **absent, "problem": str(error)}
            continue
        for kind in (ArrayEngine, FusedEngine):
            row: Row = {"device": backend.name, "engine": kind.name, "hardware": backend.hardware}
            row["fits"] = kind is ArrayEngine or fit(network, backend).fits
            try:
                with backend.active():
                    row |= examine(kind(network, backend))
            except GpunetError as error:
                row["problem"] = str(error)
            yield row


Work = Callable[[int], tuple[int, float]]
"""Does up to so many rounds, and returns how many samples that was and how long it took."""


def _training(trial: self_check.Trial, engine: Engine, batch_size: int) -> Work:
    trainer = trial.trainer(engine, batch_size)

    def work(rounds: int) -> tuple[int, float]:
        steps = trial.steps(min(rounds, _MOST_SAMPLES // batch_size), batch_size, rate=1e-4)
        start = perf_counter()
        trainer.run([steps])  # returns the loss, and so waits for the device
        return len(steps.samples), perf_counter() - start

    return work


def _inference(trial: self_check.Trial, engine: Engine) -> Work:
    engine.load(trial.state[0])
    most = max(64, _CPU_CONNECTIONS // max(1, engine.network.connections))
    inputs = engine.backend.put(trial.inputs[: most if engine.backend.name == "cpu" else None])

    def work(rounds: int) -> tuple[int, float]:
        start = perf_counter()
        for _ in range(rounds):
            to_host(engine.outputs(trial.transform, inputs))
        return rounds * len(inputs), perf_counter() - start

    return work


def _speed(work: Work) -> Row:
    """The median in samples per second, and the `spread`: the range as a share of the median."""
    work(1)  # compiles and allocates
    rounds = 1
    while (took := work(rounds)[1]) < _SECONDS / 4 and rounds < _MOST_SAMPLES:
        rounds *= 4
    rounds = max(1, round(rounds * _SECONDS / took))
    speeds = [samples / took for samples, took in (work(rounds) for _ in range(_CALLS))]
    median = statistics.median(speeds)
    return {"median": median, "spread": (max(speeds) - min(speeds)) / median}
