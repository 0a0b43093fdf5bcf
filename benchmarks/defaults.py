"""The defaults against their targets: tables, a rare class, fine-tuning and signals.

    python benchmarks/defaults.py tables FILE:LABEL...
    python benchmarks/defaults.py rare [FILE:LABEL...]
    python benchmarks/defaults.py tuning MNIST
    python benchmarks/defaults.py bursts

Each figure is given for seeds 0, 1 and 2, and then as their mean. No training option is set.
"""

import argparse
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import make_classification
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpunet
from gpunet import sources
from gpunet.data import Dataset, Samples, hold_out
from gpunet.sources import Material

SEEDS = (0, 1, 2)


def trained(material: Material, seed: int, network: str | None = None) -> gpunet.Model:
    """The model that `gpunet train` gives."""
    model = gpunet.Model(material.untrained(network or material.suited_network, seed), seed=seed)
    train = material.dataset.train
    model.fit(train.inputs, train.labels, groups=train.groups)
    return model


def table(source: str, seed: int) -> Material:
    path, _, label = source.partition(":")
    return sources.for_training(path, label=label or None, seed=seed)


def answers(material: Material, seed: int, *peers: object) -> Iterator[np.ndarray]:
    """Ours for the test samples, and then each peer's, from the same features, standardised."""
    train, test = material.dataset.train, material.dataset.test
    yield trained(material, seed).predict(test.inputs)
    x, unseen = (half.inputs.reshape(len(half), -1) for half in (train, test))
    for peer in peers:
        yield make_pipeline(StandardScaler(), peer).fit(x, train.labels).predict(unseen)


def show(title: str, names: Sequence[str], rows: Sequence[Sequence[float]], form: str) -> None:
    print(title)
    for name, values in zip(names, np.transpose(rows), strict=True):
        seeds = ", ".join(f"{value:{form}}" for value in values)
        print(f"  {name:<20} {seeds}  mean {values.mean():{form}}", flush=True)


def tables(files: Sequence[str]) -> None:
    """Target: at most 1.1 times the better peer's error."""
    for source in files:
        rows = []
        for seed in SEEDS:
            material = table(source, seed)
            truth, classes = material.dataset.test.labels, material.dataset.classes
            if classes:
                peers = LogisticRegression(max_iter=1000), MLPClassifier(random_state=seed)
                rows.append([np.mean(y != truth) for y in answers(material, seed, *peers)])
            else:
                mlp = MLPRegressor(random_state=seed)
                peers = (
                    LinearRegression(),
                    TransformedTargetRegressor(mlp, transformer=StandardScaler()),
                )
                squares = [np.mean((y - truth) ** 2) for y in answers(material, seed, *peers)]
                rows.append(np.sqrt(squares))
        show(source, ("gpunet", "linear", "scikit-learn's MLP"), rows, ".2%" if classes else ".3f")


def rare(files: Sequence[str]) -> None:
    """Target: the rarest class's recall is within 10 points of balanced logistic regression's."""
    for source in (None, *files):
        recalls, alarms = [], []
        for seed in SEEDS:
            if source:
                material = table(source, seed)
            else:
                x, y = make_classification(
                    5000, 20, n_informative=5, weights=[0.97], flip_y=0, random_state=seed
                )
                material = Material(Dataset(*hold_out(Samples(x, y), 0.2, seed), (0, 1)))
            truth = material.dataset.test.labels
            rarest = min(material.dataset.classes, key=truth.tolist().count)
            peer = LogisticRegression(class_weight="balanced", max_iter=1000)
            found = [y == rarest for y in answers(material, seed, peer)]
            recalls.append([each[truth == rarest].mean() for each in found])
            alarms.append([each[truth != rarest].mean() for each in found])
        for what, rows in (("recall", recalls), ("false alarms", alarms)):
            show(
                f"{source or 'synthetic, 3%'}: {what}",
                ("gpunet", "logistic regression"),
                rows,
                ".1%",
            )


def tuning(files: Sequence[str]) -> None:
    """Target: 0.9% on MNIST after 800 fours and nines of its training half."""
    material, rows = sources.for_training(files[0]), []
    train, test = material.dataset.train, material.dataset.test
    for seed in SEEDS:
        fours_and_nines = np.flatnonzero(np.isin(train.labels, (4, 9)))
        own = train.take(np.random.default_rng(seed).choice(fours_and_nines, 800, replace=False))
        models = [trained(material, seed)]
        for rehearsal in (None, 0):
            models.append(gpunet.Model(models[0].state, seed=seed))
            models[-1].fit(own.inputs, own.labels, recipe="fine-tune", rehearsal=rehearsal)
        rows.append([np.mean(model.predict(test.inputs) != test.labels) for model in models])
    show("MNIST's test error", ("before", "fine-tuned", "with --rehearsal 0"), rows, ".2%")


def burst_signals(count: int, random: np.random.Generator) -> Samples:
    """200 values of noise, and somewhere 40 of a sine with a period of 5, 8 or 13."""
    labels, times = random.integers(3, size=count), np.arange(200)
    since = times - random.integers(161, size=(count, 1))
    phases = since / np.array([5, 8, 13])[labels, None] + random.random((count, 1))
    bursts = np.sin(2 * np.pi * phases) * ((since >= 0) & (since < 40))
    return Samples((bursts + random.normal(0, 0.5, bursts.shape))[:, None], labels)


def bursts(files: Sequence[str]) -> None:
    """Target: 2%, from 1,000 signals."""
    rows = []
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        train, test = burst_signals(1000, random), burst_signals(2000, random)
        material = Material(Dataset(train, test, (0, 1, 2)))
        models = trained(material, seed), trained(material, seed, "mlp-300")
        rows.append([np.mean(model.predict(test.inputs) != test.labels) for model in models])
    show("bursts: test error", ("the default", "mlp-300"), rows, ".2%")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tables, rare, tuning, bursts)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    parts[arguments.part](arguments.files)
