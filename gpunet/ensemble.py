"""Several models that answer as one."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gpunet.backend.base import Array, to_host
from gpunet.core.scaling import Range
from gpunet.errors import SettingError
from gpunet.inference.predictor import Predictor, beside
from gpunet.model import Model
from gpunet.preprocessing.preparation import style_of


class Ensemble(Predictor):
    """The mean of its models' probabilities or, for regression, of their values."""

    def __init__(self, models: Iterable[Model]) -> None:
        self.models = tuple(models) if isinstance(models, Iterable) else ()
        if not self.models or not all(isinstance(model, Model) for model in self.models):
            raise SettingError("An ensemble needs a list of one or more models.")
        for number, model in enumerate(self.models[1:], 2):
            for what, theirs in _terms(model).items():
                if theirs != _terms(self.models[0])[what]:
                    raise SettingError(
                        f"Models 1 and {number} differ in their {what}, so they make no ensemble."
                    )

    def __repr__(self) -> str:
        return f"<Ensemble of {len(self.models)}>"

    @property
    def classes(self) -> tuple[Any, ...] | None:
        return self.models[0].classes

    def predict(self, samples: Any, *, input_range: Range | None = None) -> Array:
        if self.classes is not None:
            return self.classify(samples, input_range=input_range).labels
        values = (to_host(model.predict(samples, input_range=input_range)) for model in self.models)
        return beside(samples, np.mean(list(values), 0))

    def probabilities(self, samples: Any, *, input_range: Range | None = None) -> Array:
        """(samples, classes)"""
        self._need_classes()
        parts = [probabilities for probabilities, _ in self.judge(samples, input_range)]
        return beside(samples, np.concatenate(parts))

    def judge(self, samples: Any, input_range: Range | None) -> Iterator[tuple[Array, Array]]:
        for verdicts in zip(
            *(model.judge(samples, input_range) for model in self.models), strict=True
        ):
            probabilities, confidence = np.mean(verdicts, 0)
            yield probabilities, confidence

    def assess(
        self, samples: Any, labels: Any, input_range: Range | None
    ) -> Iterator[tuple[Any, float]]:
        """The models may differ in their loss functions, so the loss is the mean of theirs."""
        chunks = (model.assess(samples, labels, input_range) for model in self.models)
        for results in zip(*chunks, strict=True):
            answers, losses = zip(*results, strict=True)
            yield np.mean(answers, 0), float(np.mean(losses))


def _terms(model: Model) -> dict[str, Any]:
    """What the models of an ensemble must agree on."""
    state = model.state
    style = style_of(state.preparation)  # its size and pen vary with the samples held out
    return {
        "classes": model.classes,
        "outputs": model.network.outputs,
        "sample shape": state.scaling and state.scaling.shape,
        "picture preparation": style and style.dark,
        "columns": state.columns,
        "categories or gaps": state.table_encoding.features,
    }
