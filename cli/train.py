"""gpunet train"""

import shlex
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpunet.display import error_text
from gpunet.errors import DivergenceError, OtherRunError

from . import options
from .interruption import Interruption
from .output import note, print_context, print_json, say

if TYPE_CHECKING:
    from gpunet.data import Dataset
    from gpunet.model import Model
    from gpunet.sources import Material
    from gpunet.training.progress import Progress


@click.command("train")
@click.option(
    "--network",
    help="lenet5, lenet5-modern, convnet, mlp, a name like mlp-300-100, linear, local or a Python "
    "file. Default: lenet5 for MNIST's digits, convnet for other pictures and signals, else mlp.",
)
@options.data
@options.test_data
@options.reading
@options.prepare
@options.input_range
@click.option("--from", "start", type=options.PATH, help="A model to fine-tune.")
@options.layers
@click.option("--recipe", help="fast (the default), best, paper, backprop or fine-tune.")
@click.option("--epochs", type=int, help="Default: it follows the size of the data.")
@click.option("--batch-size", type=int, help="Samples per step.")
@click.option("--lr", type=float, help="The learning rate at its peak.")
@click.option("--distort", type=float, help="The share of the samples to distort, from 0 to 1.")
@click.option("--loss", help="distance, map, cross-entropy or squared-error.")
@click.option("--optimizer", help="adam, momentum or sgd.")
@click.option("--schedule", help="one-cycle, step, constant or paper.")
@options.flip
@options.class_weights
@click.option(
    "--keep-best",
    type=float,
    metavar="SHARE",
    help="Of the training data, to choose the best epoch by. Default: 0.1 if the run may overfit.",
)
@click.option(
    "--rehearsal",
    type=float,
    help="With --from: scrambled samples for each new one, to keep what it knew. Default: 3.",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@options.device
@options.engine
@click.option("--out", type=options.PATH, help="The model's file. Default: a new one, here.")
@click.option("--resume", is_flag=True, help="Continue the interrupted run of this command.")
@options.as_json
def command(
    network: str | None,
    data: str | None,
    test_data: str | None,
    prepare: str,
    input_range: tuple[float, float] | None,
    start: Path | None,
    layers: Path | None,
    recipe: str | None,
    seed: int,
    device: str,
    engine: str,
    out: Path | None,
    resume: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Train a network, test it and save the model."""
    interruption = click.get_current_context().with_resource(Interruption())
    from gpunet import sources
    from gpunet.io import model_file
    from gpunet.io.destination import claim
    from gpunet.model import Model
    from gpunet.tools.format_1 import EarlierRun

    if start and network:
        raise click.UsageError("--from brings its own network. Leave out --network.")
    if settings["rehearsal"] and not start:
        raise click.UsageError("--rehearsal keeps what a model knew. Name the model with --from.")
    for source in map(str, filter(None, (data, test_data, network, layers))):
        if out and out.is_file() and Path(source).is_file() and out.samefile(source):
            raise click.UsageError(f"--out would replace {source}. Give the model another name.")
    first_state = model_file.read(start, options.custom_layers(layers)) if start else None
    data = sources.source_for(first_state, data)
    recipe = recipe or ("fine-tune" if start else "fast")
    reading = {name: settings.pop(name) for name in options.READING}
    load = partial(
        sources.for_training,
        data,
        test=test_data,
        seed=seed,
        preparation=prepare,
        like=first_state,
        **reading,
    )
    material = load(
        report=note, vet=lambda blank: blank.check_room(network, recipe, settings["batch_size"])
    )
    _note_data(data, material.dataset)

    def model_for(material: sources.Material, name: str) -> Model:
        state = material.to_tune(first_state) if first_state else material.untrained(name, seed)
        return Model(state, device=device, engine=engine, seed=seed)

    asked = f"{start.stem}-tuned" if start else network
    name, earlier = asked or material.suited_network, EarlierRun(load, asked)
    model = model_for(material, name)
    chosen = "" if asked else ", chosen to suit the data"
    note(f"Network: {start or name}, {model.network.parameters:,} parameters{chosen}")
    if first_state and model.classes:
        _note_classes(model.classes, first_state.network.outputs, material.dataset)
    note(f"Device: {model.engines.note}")

    stem = Path(name).name.removesuffix(".py")
    with claim(out, earlier.stem(stem) if resume and not out else stem, resume) as destination:
        interruption.destination, checkpoint = destination, destination.checkpoint
        if resume and not checkpoint.exists():
            note(f"There is no checkpoint {checkpoint}, so the run starts afresh.")
        if not resume and (spare := destination.set_aside()):
            note(f"Starting afresh. The checkpoint of an unfinished run is now {spare}.")
        settings |= {"recipe": recipe, "input_range": input_range, "resume": resume}
        fit = partial(_fit, checkpoint=checkpoint, **settings)
        try:
            seen = fit(model, material)
        except OtherRunError as refusal:
            model, seen = earlier.resume(model_for, fit, refusal)
            material, name = earlier.material, earlier.name
            note(
                f"The run began in an earlier gpunet. It kept its network, {start or name}, "
                "and its earlier split, which may have copies on both sides."
            )
        interruption.hold()
        saved = destination.finish(model.save)

    (first, last), test = seen, material.dataset.test
    speed = (last.done - first.done) / last.seconds if last.seconds else 0.0
    scores = model.evaluate(test.inputs, test.labels, input_range=input_range) if test else {}
    if kept := model.history[-1].get("kept_epoch"):
        kept -= len(model.history) - last.recipe.epochs
        note(f"The run overfitted, so it keeps the weights of epoch {kept}.")
    if as_json:
        return print_json(
            {
                "device": model.device,
                "engine": last.engine,
                "network": name,
                "epochs": last.recipe.epochs,
                "kept_epoch": kept or last.recipe.epochs,
                "train_seconds": last.seconds,
                "samples_per_second": speed,
                "classes": model.classes,
                **{key: scores.get(key) for key in ("test_error", "baseline_error", "per_class")},
                "model_file": str(saved),
            }
        )
    say(f"Trained in {last.seconds:.1f} s on {model.device}, at {speed:,.0f} samples/s")
    if scores:
        error = error_text(scores["test_error"], model.classes is not None)
        tested = sum(each["samples"] > 0 for each in scores.get("per_class", ()))
        if model.classes and tested < len(model.classes):
            error += f", on only {tested} of the model's {len(model.classes)} classes"
        say(f"Test error{' on the new data' * bool(start and not test_data)}: {error}")
        print_context(scores)
    if start:
        say(f"To see what it kept, run: gpunet eval {shlex.quote(str(saved))} --data OLD_DATA")
    say(f"Saved {saved}")


def _fit(
    model: "Model", material: "Material", /, checkpoint: Path, **settings: Any
) -> "tuple[Progress, Progress]":
    """Train, and show how it goes. Returns the first report and the last."""
    from gpunet.training.progress import Reporter, bar
    from gpunet.training.recipes import FEWEST_TO_JUDGE

    train, validation = material.dataset.train, material.dataset.validation
    watched, scored = (validation, "validation") if validation else (material.dataset.test, "test")
    judges = validation and (settings["keep_best"] or len(validation) >= FEWEST_TO_JUDGE)
    try:
        with bar() as show:
            model.fit(
                train.inputs,
                train.labels,
                held_out=(watched.inputs, watched.labels) if watched else None,
                validation=(watched.inputs, watched.labels) if judges else None,
                groups=train.groups,
                checkpoint=checkpoint,
                progress=(reporter := Reporter(show, model.classes is not None, scored=scored)),
                **settings,
            )
    except DivergenceError:
        checkpoint.unlink(missing_ok=True)  # it would only diverge again
        raise
    return reporter.seen[0], reporter.seen[-1]


def _note_data(source: str, parts: "Dataset") -> None:
    from gpunet.core.labels import listed

    train, test = len(parts.train), len(parts.test)
    between = f", {len(parts.validation):,} to validate" if parts.validation else ""
    note(f"Data: {source}, {train:,} samples to train on{between} and {test:,} to test")
    for line in parts.notes:
        note(line)
    if parts.classes:
        counts = Counter(parts.train.labels.tolist())
        shown = [f"{name} ({counts[name]:,})" for name in parts.classes]
        note(f"Classes, with their training samples: {listed(shown, 100)}")


def _note_classes(classes: tuple[Any, ...], known: int, parts: "Dataset") -> None:
    """How the labels meet the classes of a model to fine-tune, which had the first `known`."""
    from gpunet.core.labels import listed

    if added := classes[known:]:
        note(f"New classes: {listed(added, 100)}")
    numbers = [n for n in parts.classes or () if str(n) not in map(str, classes)]
    if meant := [f"{n} is {classes[int(n)]}" for n in numbers if n in range(len(classes))]:
        note(f"The labels count as places among the model's classes: {listed(meant)}")
