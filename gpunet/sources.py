"""Where data sets meet models: loading for a model, and a new model for a data set."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpunet import data, networks
from gpunet.backend.geometry import Shape
from gpunet.network import Network
from gpunet.record import Record
from gpunet.targets import Classes, Quantities

Report = Callable[[str], None]


@dataclass(frozen=True)
class Material:
    """A data set that is ready to train on."""

    dataset: data.Dataset
    preparation: str
    """See `Record.preparation`."""

    @property
    def sample_shape(self) -> Shape:
        shape = self.dataset.train.inputs.shape[1:]
        return (1, *shape) if len(shape) == 2 else shape

    @property
    def scaling(self) -> str:
        return "pictures" if len(self.sample_shape) == 3 else "features"

    @property
    def suited_network(self) -> str:
        return networks.suited(self.sample_shape, self.dataset.classes is None)

    def untrained(self, network: str | Network, seed: int) -> Record:
        """A new model whose input and outputs fit the data."""
        classes = self.dataset.classes
        if isinstance(network, str):
            network = networks.named(network, self.sample_shape, classes or 1)
        network.check_size()
        return Record(
            network,
            network.initial(np.random.default_rng(seed)),
            targets=Classes.of(classes, network) if classes else None,
            preparation=self.preparation,
            columns=self.dataset.columns,
        )


def for_training(
    source: str,
    *,
    test: str | None = None,
    label: str | None = None,
    task: str | None = None,
    seed: int = 0,
    preparation: str = "auto",
    like: Record | None = None,
    report: Report | None = None,
) -> Material:
    """Load a data set. With `like`, a trained model, load it the way that model's data was."""
    dataset = data.load(
        source,
        test=test,
        label=label,
        task=task or (like and _task(like)),
        seed=seed,
        shape=like and _picture_shape(like),
        columns=like and like.columns,
        report=report,
    )
    return Material(dataset, "plain")


def for_testing(
    source: str, record: Record, *, label: str | None = None, report: Report | None = None
) -> data.Samples:
    """The test half of a source, or all of it, loaded the way the model's training data was."""
    return data.load_test(
        source,
        label=label,
        task=_task(record),
        shape=_picture_shape(record),
        columns=record.columns,
        report=report,
    )


def _task(record: Record) -> str:
    return "regress" if isinstance(record.targets, Quantities) else "classify"


def _picture_shape(record: Record) -> Shape | None:
    return record.scaling.shape if record.scaling and len(record.scaling.shape) == 3 else None
