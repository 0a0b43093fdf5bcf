"""Where data sets meet models: loading for a model, and a new model for a data set."""

import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpunet import data, networks
from gpunet.backend.base import Array
from gpunet.backend.geometry import Shape, Volume
from gpunet.core.network import Network
from gpunet.core.new_classes import with_classes_of
from gpunet.core.samples import are_aligned, arrange, look_like_signals, signal_shape
from gpunet.core.scaling import Pixels, Scaling, infer
from gpunet.core.state import ModelState
from gpunet.core.targets import Classes
from gpunet.data import loading
from gpunet.data.labels import classes_of
from gpunet.data.loading import Source
from gpunet.data.reading import Request, Size
from gpunet.data.split import TEST_SHARE
from gpunet.errors import DataError, SettingError
from gpunet.inference.prediction import targets_of
from gpunet.layers.settings import number
from gpunet.preprocessing.preparation import check, decide, in_units, overridden, style_of
from gpunet.training import recipes

if TYPE_CHECKING:
    from PIL.Image import Image

_LARGEST_SIDE = 1024


@dataclass(frozen=True)
class Material:
    """A data set that is ready to train on."""

    dataset: data.Dataset
    preparation: str | None = None
    """See `ModelState.preparation`. With None, training decides."""
    from_files: bool = False
    """The samples were picture files, so they span 0..255 however dark they are."""
    from_arrays: bool = False
    """They are the caller's own arrays, whose rows may be pictures, as `Model.fit` takes them."""
    signal: bool | None = None
    """The samples are signals. With None, their looks decide."""

    @cached_property
    def sample_shape(self) -> Shape:
        inputs = self.dataset.train.inputs
        if look_like_signals(inputs) if self.signal is None else self.signal:
            return signal_shape(inputs)
        return (1, *inputs.shape[1:]) if inputs.ndim == 3 else inputs.shape[1:]

    @property
    def suited_network(self) -> str:
        """MNIST's digits are known by their classes, and by being drawn as MNIST's are."""
        names = set(map(str, self.dataset.classes or ()))
        digits = bool(names) and names <= set(string.digits) and len(self.sample_shape) == 3
        if digits:
            drawn = self.preparation or _survey(self.dataset.train.inputs, "auto")[1]
            digits = drawn == "strokes"
        return networks.suited(self.sample_shape, digits)

    def network(self, name: str) -> Network:
        """The network of that name, sized to the data."""
        train, classes, shape = self.dataset.train, self.dataset.classes, self.sample_shape
        aligned = len(shape) == 2 and (
            not classes or are_aligned(arrange(train.inputs, shape), train.labels)
        )
        return networks.named(name, shape, classes or train.labels[0].size, len(train), aligned)

    def check_room(self, name: str | None, recipe: str, batch_size: int | None) -> None:
        """Refuse pictures that are too large for that network to train on. No pixel is read."""
        network = self.network(name or self.suited_network)
        network.check_size()
        samples, classes = len(self.dataset.train), bool(self.dataset.classes)
        problem = recipes.Problem(network, samples, pictures=True, classes=classes)
        settled = recipes.resolve(recipe, problem, {"batch_size": batch_size})
        network.whole_groups(1, settled.batch_size)

    def untrained(self, network: str | Network, seed: int) -> ModelState:
        """A new model whose input and outputs fit the data."""
        classes = self.dataset.classes
        if isinstance(network, str):
            network = self.network(network)
        kind = "pictures" if len(self.sample_shape) == 3 else "features"
        return replace(
            ModelState.drawn(network, seed),
            scaling_kind="auto" if self.from_arrays else kind,
            scaling=Pixels(self.sample_shape) if self.from_files else None,
            targets=Classes.of(classes, network) if classes else None,
            preparation=self.preparation,
            columns=self.dataset.columns,
            encoding=self.dataset.encoding,
            held_out=self.dataset.held_out,
        )

    def to_tune(self, state: ModelState) -> ModelState:
        """A trained model that is about to learn from this data too, new classes included."""
        state = with_classes_of(state, self.dataset.train.labels)
        return replace(state, held_out={**state.held_out, **self.dataset.held_out})


def for_training(
    source: Source,
    *,
    test: Source | None = None,
    task: str | None = None,
    seed: int = 0,
    holdout: float | None = None,
    preparation: str = "auto",
    like: ModelState | None = None,
    size: int | tuple[int, int] | None = None,
    signal: bool | None = None,
    vet: Callable[[Material], object] | None = None,
    format_1: bool = False,
    **options: Any,
) -> Material:
    """Load a data set. With `like`, a trained model, load it the way that model's data was.

    `preparation` is "strokes", "plain" or, to decide from the training pictures, "auto".
    `size` is what picture files are brought to: their longer side, or (width, height).
    `signal` says whether rows and (channels, length) arrays are signals, where their looks mislead.
    `vet` may refuse a new model's `size` before the files are read: it gets blank pictures.
    `format_1` reads and splits the data as `gpunet.tools.format_1` needs it.
    `options` are `label`, `drop`, `keep`, `group`, `decimal` and `report`, as for `data.load`.
    """
    request = _request(like, **options) if like else Request(**options)
    if like and like.scaling:
        if size is not None or signal is not None:
            raise SettingError("The model has its samples' shape. Leave out --size and --signal.")
        signal = len(like.scaling.shape) == 2
    request = replace(request, task=task or request.task, size=_checked(size), signal=signal)
    if format_1:
        signal = bool(signal)
        request = replace(request, grouped=False, size=size and request.size, signal=signal)
    chosen, units = _settled(check(preparation), like)

    def survey(files: list[tuple[str, Path]]) -> Volume | None:
        from gpunet.preprocessing.survey import survey

        nonlocal chosen
        shape, chosen = survey(files, preparation)
        return shape

    def prepare(picture: "Image", shape: Volume) -> Array:
        nonlocal chosen, units
        if not chosen:  # these are test files, to be prepared like the training arrays
            arrays = loading.dataset(source, None, replace(request, report=None), seed, 0, None)
            units, chosen = _survey(arrays.train.inputs, preparation)
        return _prepare(chosen, picture, shape)

    def preview(shape: Volume, labels: list[Any]) -> None:
        if vet and size and not like:
            vet(Material(_blank(shape, np.array(labels), holdout), chosen, from_files=True))

    tuned = like.held_out if like and like.targets else None
    reading = replace(request, prepare=prepare, survey=None if chosen else survey, preview=preview)
    dataset = loading.dataset(source, test, reading, seed, holdout, tuned)
    if units:
        train, tested = (_in_units(half, units) for half in (dataset.train, dataset.test))
        validation = dataset.validation and _in_units(dataset.validation, units)
        dataset = replace(dataset, train=train, test=tested, validation=validation)
    inputs, from_files = dataset.train.inputs, dataset.train.unit == "file"
    if size is not None and not from_files:
        raise SettingError(
            "--size is for picture files, and this data is arrays or rows. Leave it out."
        )
    if signal and (from_files or inputs.ndim > 3):
        raise SettingError(
            "--signal is for rows and (channels, length) arrays. These are pictures."
        )
    if signal is None:
        signal = not from_files and preparation == "auto" and look_like_signals(inputs)
    if signal:
        channels, length = signal_shape(inputs)
        chosen, notes = (
            "plain",
            [f"The samples are signals: {channels} channel(s) of {length:,} values."],
        )
    else:
        chosen = chosen or _survey(inputs, preparation)[1]
        notes = [_note(chosen, preparation, like)] * (inputs.ndim > 2)
    dataset = replace(dataset, notes=(*dataset.notes, *notes))
    return Material(dataset, chosen, from_files, signal=signal)


def for_testing(
    source: Source, state: ModelState, *others: ModelState, **options: Any
) -> data.Samples:
    """The test half of a source, or all of it, loaded the way the model's training data was.

    Of data that this model or the `others` learnt from, it is the part that they all held out.
    `options` are `label`, `decimal` and `report`.
    """
    records = [each.held_out for each in (state, *others)]
    return _in_units(loading.test_set(source, _request(state, **options), records), state.scaling)


def source_for(state: ModelState | None, source: str | None) -> str:
    """The data that was named, or else the shipped sample, unless the model is of other things."""
    if source is not None or state is None:
        return "sample" if source is None else source
    goal = targets_of(state)
    names = set(map(str, goal.names)) if isinstance(goal, Classes) else set()
    if state.preparation == "plain" or not names >= set(string.digits):
        raise DataError("The model is not one of handwritten digits. Name its data with --data.")
    return "sample"


def _request(state: ModelState, **options: Any) -> Request:
    goal = targets_of(state)
    shape = state.scaling.shape if state.scaling else None
    return Request(
        task="classify" if isinstance(goal, Classes) else "regress",
        shape=shape,
        prepare=partial(_prepare, state.preparation),
        encoding=state.table_encoding if state.scaling or state.encoding else None,
        classes=goal.names if isinstance(goal, Classes) else None,
        **options,
    )


def _checked(size: Any) -> Size:
    if size is None:
        return "auto"
    check_side = partial(number, "A picture's side", low=1, high=_LARGEST_SIDE, whole=True)
    if isinstance(size, tuple | list) and len(size) == 2:
        return check_side(size[0]), check_side(size[1])
    return int(check_side(size))


def _blank(shape: Volume, labels: Array, holdout: float | None) -> data.Dataset:
    """A data set that takes no memory, with no more to train on than the real one will have."""
    kept = max(1, int(len(labels) * (1 - (holdout or TEST_SHARE))))
    blank = data.Samples(np.broadcast_to(np.uint8(0), (kept, *shape)), labels[:kept])
    return data.Dataset(blank, blank, classes_of(labels, "The pictures", one_will_do=True))


def _settled(wanted: str, like: ModelState | None) -> tuple[str | None, Scaling | None]:
    """The pictures' preparation and units, if a model has settled them."""
    if not like or not like.preparation:
        return None, None
    if overridden(like.preparation, wanted) != like.preparation:
        raise SettingError(
            f"The model learnt from pictures prepared as {like.preparation}, and fine-tuning "
            "keeps to that. Leave out --prepare, or train a new model."
        )
    return like.preparation, like.scaling


def _survey(inputs: Array, wanted: str) -> tuple[Scaling | None, str]:
    """The units and the preparation that training arrays call for."""
    if inputs.ndim == 2:
        return None, "plain"
    pictures = inputs.reshape(len(inputs), -1, *inputs.shape[-2:])
    units = infer(pictures, pictures.shape[1:], "pictures", None, training=True)
    return units, decide(pictures, units, wanted)


def _note(chosen: str, wanted: str, like: ModelState | None) -> str:
    origin = "as in the model" if like else "as asked" if wanted != "auto" else None
    other = "strokes" if chosen == "plain" else "plain"
    effect = "only resized" if chosen == "plain" else "cleaned up as pen strokes"
    origin = origin or f"to suit the data (or use --prepare {other})"
    return f"Preparation: {chosen}, {origin}. Picture files are {effect}."


def _prepare(preparation: str | None, picture: "Image", shape: Volume) -> Array:
    from gpunet.preprocessing.cleanup import look

    return look(picture, shape, style_of(preparation)).sample


def _in_units(samples: data.Samples, units: Scaling | None) -> data.Samples:
    """Picture files are in 0..255, whatever the model's training arrays were in."""
    if samples.unit != "file":
        return samples
    return replace(samples, inputs=in_units(samples.inputs, units))
