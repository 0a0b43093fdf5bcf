"""Where data sets meet models: loading for a model, and a new model for a data set."""

import string
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gpunet import data, networks
from gpunet.backend.base import Array
from gpunet.backend.geometry import Shape
from gpunet.core.network import Network
from gpunet.core.scaling import Pixels, Scaling, infer
from gpunet.core.state import ModelState
from gpunet.core.targets import Classes, RegressionTargets
from gpunet.data import idx
from gpunet.data.reading import Prepare, Report
from gpunet.errors import DataError, SettingError
from gpunet.inference.prediction import targets_of
from gpunet.preprocessing.preparation import check, decide, in_units, overridden, style_of

if TYPE_CHECKING:
    from PIL.Image import Image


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

    @property
    def sample_shape(self) -> Shape:
        shape = self.dataset.train.inputs.shape[1:]
        return (1, *shape) if len(shape) == 2 else shape

    @property
    def suited_network(self) -> str:
        return networks.suited(self.sample_shape, self.dataset.classes is None)

    def untrained(self, network: str | Network, seed: int) -> ModelState:
        """A new model whose input and outputs fit the data."""
        classes = self.dataset.classes
        if isinstance(network, str):
            network = networks.named(network, self.sample_shape, classes or 1)
        kind = "pictures" if len(self.sample_shape) == 3 else "features"
        return replace(
            ModelState.drawn(network, seed),
            scaling_kind="auto" if self.from_arrays else kind,
            scaling=Pixels(self.sample_shape) if self.from_files else None,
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
    like: ModelState | None = None,
    report: Report | None = None,
) -> Material:
    """Load a data set. With `like`, a trained model, load it the way that model's data was.

    `preparation` is "strokes", "plain" or, to decide from the training pictures, "auto".
    """
    load = partial(
        data.load,
        source,
        label=label,
        task=task or (_task(like) if like else None),
        seed=seed,
        columns=like.columns if like else None,
        report=report,
        tuning=bool(like and like.targets),
    )
    shape, chosen, units = _settled(source, check(preparation), like)
    if not chosen and test and _is_folder(test):  # its files are prepared like the arrays
        units, chosen = _survey(load().train.inputs, preparation)
    dataset = load(test=test, shape=shape, prepare=_preparer(chosen))
    if units:
        train = _in_units(dataset.train, source, units)
        dataset = replace(dataset, train=train, test=_in_units(dataset.test, test or source, units))
    chosen = chosen or _survey(dataset.train.inputs, preparation)[1]
    if dataset.train.inputs.ndim > 2:
        dataset = replace(dataset, notes=(*dataset.notes, _note(chosen, preparation, like)))
    return Material(dataset, chosen, _is_folder(source))


def for_testing(
    source: str, state: ModelState, *, label: str | None = None, report: Report | None = None
) -> data.Samples:
    """The test half of a source, or all of it, loaded the way the model's training data was."""
    samples = data.load_test(
        source,
        label=label,
        task=_task(state),
        shape=_picture_shape(state),
        prepare=_preparer(state.preparation),
        columns=state.columns,
        report=report,
    )
    return _in_units(samples, source, state.scaling)


def source_for(state: ModelState | None, source: str | None) -> str:
    """The data that was named, or else the shipped sample, unless the model is of other things."""
    if source is not None or state is None:
        return "sample" if source is None else source
    goal = targets_of(state)
    names = set(map(str, goal.names)) if isinstance(goal, Classes) else set()
    if state.preparation == "plain" or not names >= set(string.digits):
        raise DataError("The model is not one of handwritten digits. Name its data with --data.")
    return "sample"


def _settled(
    source: str, wanted: str, like: ModelState | None
) -> tuple[Shape | None, str | None, Scaling | None]:
    """The pictures' shape, preparation and units, as far as they are known before loading."""
    if like and like.preparation:
        if overridden(like.preparation, wanted) != like.preparation:
            raise SettingError(
                f"The model learnt from pictures prepared as {like.preparation}, and fine-tuning "
                "keeps to that. Leave out --prepare, or train a new model."
            )
        return _picture_shape(like), like.preparation, like.scaling
    if not _is_folder(source):
        return None, None, None
    from gpunet.data.survey import survey

    return *survey(Path(source).expanduser(), wanted), None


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


def _is_folder(source: str) -> bool:
    """Whether a source is class folders of picture files."""
    path = Path(source).expanduser()
    with suppress(OSError):  # loading says what is wrong
        return source not in ("", *data.NAMES) and path.is_dir() and not idx.files_in(path)
    return False


def _preparer(preparation: str | None) -> Prepare:
    def prepare(picture: "Image", shape: tuple[int, int, int]) -> Array:
        from gpunet.preprocessing.cleanup import look

        return look(picture, shape, style_of(preparation)).sample

    return prepare


def _in_units(samples: data.Samples, source: str, units: Scaling | None) -> data.Samples:
    """Picture files are in 0..255, whatever the model's training arrays were in."""
    if not _is_folder(source):
        return samples
    return data.Samples(in_units(samples.inputs, units), samples.labels)


def _task(state: ModelState) -> str:
    return "regress" if isinstance(state.targets, RegressionTargets) else "classify"


def _picture_shape(state: ModelState) -> Shape | None:
    return state.scaling.shape if state.scaling and len(state.scaling.shape) == 3 else None
