"""Models as scikit-learn estimators, for pipelines, cross-validation and grid searches."""

from collections.abc import Callable
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, Self

import numpy as np

from gpunet import extras
from gpunet.backend.base import Array
from gpunet.backend.geometry import Shape
from gpunet.core import targets
from gpunet.core.network import Network
from gpunet.core.scaling import Features, Range
from gpunet.core.state import ModelState
from gpunet.data import Dataset, Samples
from gpunet.data.arrays import channels_first
from gpunet.errors import DataError, NetworkError
from gpunet.keywords import explained
from gpunet.layers.settings import LARGE, number
from gpunet.losses import Loss
from gpunet.model import Model
from gpunet.optimizers import Optimizer
from gpunet.sources import Material
from gpunet.training.augmentation import Distortion
from gpunet.training.class_weights import ClassWeights
from gpunet.training.progress import Callback
from gpunet.training.recipes import Recipe
from gpunet.training.schedules import Schedule

extras.require("sklearn", "sklearn", "gpunet.sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor"]

_BATCH = 128
"""Rounding follows the batch size, and scikit-learn wants a sample's answer not to depend on how
many samples come with it. So every batch is filled up to this size."""

_SETTINGS = {field.name for field in fields(Recipe)} - {"rehearsal", "frozen_statistics"} | {"flip"}
"""The two left out are for a trained model, and an estimator always starts afresh."""


class _Estimator(BaseEstimator):
    """The parameters are the arguments of `Model` and `Model.fit`. None leaves one to the recipe.

    `network` is a `Network`, a name such as "mlp-300-100", a function of (the shape of a sample,
    the number of outputs), or None for one that suits the data. `model_` is the fitted `Model`.
    """

    @explained()
    def __init__(
        self,
        network: Network | str | Callable[[Shape, int], Network] | None = None,
        *,
        recipe: str | Recipe = "fast",
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        optimizer: str | Optimizer | None = None,
        loss: str | Loss | None = None,
        schedule: Schedule | None = None,
        distort: float | None = None,
        distortion: Distortion | None = None,
        flip: bool | None = None,
        reshuffle: bool | None = None,
        class_weights: ClassWeights | None = None,
        keep_best: float | None = None,
        scaling: str = "auto",
        input_range: Range | None = None,
        device: str = "auto",
        engine: str = "auto",
        progress: bool | Callback = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.network, self.recipe = network, recipe
        self.epochs, self.batch_size, self.lr = epochs, batch_size, lr
        self.optimizer, self.loss, self.schedule = optimizer, loss, schedule
        self.distort, self.distortion, self.reshuffle = distort, distortion, reshuffle
        self.flip, self.class_weights, self.keep_best = flip, class_weights, keep_best
        self.scaling, self.input_range = scaling, input_range
        self.device, self.engine = device, engine
        self.progress, self.random_state = progress, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _network_for(self, x: Array, y: Array, classes: tuple[Any, ...] | None) -> Network:
        samples = Samples(channels_first(x) if x.ndim <= 4 else x.reshape(len(x), -1), y)
        network, material = self.network, Material(Dataset(samples, samples, classes))
        if network is None or isinstance(network, str):
            return material.network(network or material.suited_network)
        if callable(network):
            network = network(material.sample_shape, len(classes) if classes else y[0].size)
        if not isinstance(network, Network):
            raise NetworkError(
                "network must be a gpunet.Network, a function that returns one, or a name, "
                f"not {network!r}."
            )
        return network

    def _trained(self, network: Network, goal: targets.Targets, x: Array, y: Array) -> Model:
        """A new model. Whatever an earlier call learnt is forgotten, as scikit-learn expects."""
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        seed = number("random_state", seed, 0, whole=True)
        # Columns that merely look like pixels must not make one fold's scaling unlike another's.
        is_table = x.ndim == 2 and len(network.input_shape) == 1
        model = Model(
            replace(ModelState.drawn(network, seed), targets=goal),
            device=self.device,
            engine=self.engine,
            seed=seed,
            scaling="features" if is_table and self.scaling == "auto" else self.scaling,
        )
        settings = {name: getattr(self, name) for name in _SETTINGS}
        model.fit(
            x,
            y,
            recipe=self.recipe,
            input_range=self.input_range,
            progress=self.progress,
            **settings,
        )
        return model

    def _answers(self, method: Callable[..., Array], x: Any) -> Array:
        check_is_fitted(self)
        x = validate_data(self, x, reset=False, allow_nd=True)
        # A model refuses features far from the training data's unless their range is stated.
        # An estimator must answer, or one unusual fold would end a whole search.
        features = isinstance(self.model_.state.scaling, Features)
        stated = (-LARGE, LARGE) if features else self.input_range
        parts = []
        for start in range(0, len(x), _BATCH):
            rows = np.resize(np.arange(start, min(start + _BATCH, len(x))), _BATCH)
            parts.append(method(self.model_, x[rows], input_range=stated))
        return np.concatenate(parts)[: len(x)]


class Classifier(ClassifierMixin, _Estimator):
    __doc__ = f"A network that learns classes.\n\n    {_Estimator.__doc__}"

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, allow_nd=True)
        check_classification_targets(y)
        classes, positions = np.unique(y, return_inverse=True)
        if len(classes) == 1:
            raise DataError("The labels hold only one class. A classifier needs two.")
        network = self._network_for(x, positions, tuple(classes.tolist()))
        goal = targets.Classes.of(classes, network)
        self.model_ = self._trained(network, goal, x, np.array(goal.names)[positions])
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> Array:
        """(samples, classes), in the order of `classes_`."""
        return self._answers(Model.probabilities, X)

    def predict(self, X: Any) -> Array:
        winners = self.predict_proba(X).argmax(1)
        return self.classes_[winners]


class Regressor(RegressorMixin, _Estimator):
    __doc__ = f"A network that learns one or more numbers per sample.\n\n    {_Estimator.__doc__}"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        x, y = validate_data(self, X, y, allow_nd=True, multi_output=True, y_numeric=True)
        network = self._network_for(x, y, None)
        values = targets.columns(y, network.outputs)
        goal = targets.infer(values, network, squared_error=True, rescale=self.scaling != "none")
        self.model_ = self._trained(network, goal, x, values)
        return self

    def predict(self, X: Any) -> Array:
        """(samples,) or (samples, outputs), in the targets' own units."""
        return self._answers(Model.predict, X)
