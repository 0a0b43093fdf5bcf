"""The model: a network with its parameters, its input scaling and its class names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from gpunet.backend.base import Array, device_of, to_host
from gpunet.backend.locks import ForkSafeLock
from gpunet.core import targets
from gpunet.core.loss_choice import named_loss, usual_loss
from gpunet.core.network import Network
from gpunet.core.new_classes import with_classes_of
from gpunet.core.scaling import KINDS, Range, Scaling
from gpunet.core.state import AbsentLoss, Epoch, ModelState
from gpunet.core.summary import Summary, shape_text
from gpunet.core.targets import Classes, RegressionTargets, label_array, labels_for
from gpunet.engines.choice import Engines
from gpunet.errors import NetworkError, SettingError
from gpunet.inference import prediction, scanning
from gpunet.inference.prediction import Inputs
from gpunet.inference.predictor import Predictor, beside
from gpunet.inference.resident import Resident
from gpunet.io import model_file
from gpunet.keywords import explained
from gpunet.layers import Custom
from gpunet.layers.settings import look_up, number
from gpunet.losses import Loss
from gpunet.training.backpropagation import Backpropagation, backpropagate
from gpunet.training.fit import TrainingRun
from gpunet.training.progress import Callback, callback_for
from gpunet.training.recipes import Recipe, asks_squared_error
from gpunet.training.training_data import TrainingData


@explained()
class Model(Predictor):
    """A network on a device, with weights drawn from `seed`.

    `device` is "auto", "cpu", "gpu" or "gpu:N", with "cuda" for "gpu" if you like.
    `engine` is "auto", "array" or "fused".
    `classes` names the outputs; by default they are 0, 1, ... or the text labels first trained on.
    `scaling` is "pictures", "features", "none" or, to tell the first two apart by the data, "auto".
    """

    def __init__(
        self,
        network: Network | ModelState,
        *,
        device: str = "auto",
        engine: str = "auto",
        seed: int = 0,
        classes: Iterable[Any] | None = None,
        scaling: str = "auto",
    ) -> None:
        self.seed = number("The seed", seed, 0, 2**128, whole=True)
        look_up(dict.fromkeys(KINDS), scaling, "scaling")
        if isinstance(network, Network):
            state = ModelState.drawn(network, self.seed)
        elif isinstance(network, ModelState):
            state = network
        else:
            raise NetworkError(f"A model needs a gpunet.Network, not {type(network).__name__}.")
        self.state = replace(
            state,
            targets=state.targets if classes is None else Classes.of(classes, state.network),
            scaling_kind=state.scaling_kind if scaling == "auto" else scaling,
        )
        self.engines, self._place = Engines(self.network, device, engine), (device, engine)
        self._lock = ForkSafeLock()  # the engines' buffers serve one call at a time
        self._resident: Resident | None = None

    def __repr__(self) -> str:
        network, epochs = self.network, len(self.state.history)
        shapes = f"{shape_text(network.input_shape)} -> {shape_text(network.output_shape)}"
        trained = f"trained for {epochs:,} epoch{'s' * (epochs > 1)}" if epochs else "untrained"
        return f"<Model: {shapes}, {network.parameters:,} parameters, {trained}, on {self.device}>"

    def _repr_html_(self) -> str:
        return f"<p>{escape(repr(self)[1:-1])}</p>{self.network._repr_html_()}"

    def __reduce__(self) -> tuple[Callable[[ModelState], "Model"], tuple[ModelState]]:
        """A copy, or a pickle once it is opened, asks anew for the same device and engine."""
        device, engine = self._place
        return partial(Model, device=device, engine=engine, seed=self.seed), (self.state,)

    @property
    def record(self) -> ModelState:
        """`state`, under the name that the first release's manual gave it."""
        return self.state

    @property
    def network(self) -> Network:
        return self.state.network

    @property
    def device(self) -> str:
        return self.engines.backend.name

    @property
    def classes(self) -> tuple[Any, ...] | None:
        goal = prediction.targets_of(self.state)
        return goal.names if isinstance(goal, Classes) else None

    @property
    def history(self) -> list[Epoch]:
        """Every epoch that the model has been trained for."""
        return [epoch.copy() for epoch in self.state.history]

    @property
    def parameters(self) -> dict[str, Array]:
        """Copies on the host, in PyTorch's axis order."""
        return self.network.views(self.state.vector.copy())

    def summary(self) -> Summary:
        """Show the table of layers, and return it."""
        table = self.network.summary()
        table.show()
        return table

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """The strict inverse of `parameters`: every name, no other, and each in its shape."""
        self.state = replace(self.state, vector=self.network.pack(parameters))

    def fit(
        self,
        samples: Any,
        labels: Any,
        *,
        recipe: str | Recipe = "fast",
        input_range: Range | None = None,
        held_out: tuple[Any, Any] | None = None,
        validation: tuple[Any, Any] | None = None,
        groups: Any = None,
        checkpoint: str | PathLike[str] | None = None,
        resume: bool = False,
        progress: bool | Callback | None = False,
        **settings: Any,
    ) -> list[Epoch]:
        """Train from the present parameters, and return this call's epochs.

        `settings` replace fields of the `Recipe`: epochs, batch_size, lr, distort, loss, optimizer
        and so on. `held_out` is (samples, labels) to score along the way, and decides nothing.
        The best weights are chosen on `validation`, or on a part of the samples in which `groups`
        stay whole. The run is kept in the file `checkpoint`, which `resume` continues from.
        `progress` is True for a bar, or a function to tell how far the run is. The model changes
        only if the run ends. The recipe "fine-tune" adds any classes that the model lacks.
        """
        if resume and not checkpoint:
            raise SettingError("resume=True needs checkpoint=, the file to resume from.")
        squared_error = asks_squared_error(settings.get("loss"), recipe)
        with self._lock:
            state, engines = self.state, self.engines
            if recipe == "fine-tune":
                state = with_classes_of(state, label_array(labels))
            if state.network is not self.network:
                engines = Engines(state.network, *self._place)
            training_data = TrainingData(
                state,
                samples,
                labels,
                input_range,
                squared_error,
                validation=validation,
                groups=groups,
            )
            training_run = TrainingRun(training_data, recipe, settings, self.seed, held_out)
            if checkpoint:
                training_run.keep_in(Path(checkpoint), resume)
            with callback_for(progress, training_data.problem.classes) as report:
                self.state, self.engines = training_run.complete(engines, report), engines
            return self.history[len(training_data.state.history) :]

    def predict(self, samples: Any, *, input_range: Range | None = None) -> Array:
        goal = prediction.targets_of(self.state)
        if isinstance(goal, RegressionTargets):
            return self._map(samples, input_range, goal.decode)
        names = np.array(goal.names)
        return self._map(samples, input_range, lambda y: names[prediction.winners(self.state, y)])

    def probabilities(self, samples: Any, *, input_range: Range | None = None) -> Array:
        """(samples, classes). The largest wins, for every classifier."""
        self._need_classes()
        return self._map(samples, input_range, partial(prediction.probabilities, self.state))

    def outputs(self, samples: Any, *, input_range: Range | None = None) -> Array:
        """The last layer's values; for LeNet-5, the squared distances to the centres.

        CuPy samples on the model's GPU are not waited for, and so only the first call checks them.
        """
        y, shape = None, self.state.network.output_shape
        if type(samples) is not np.ndarray:
            with self._lock:
                if not self._resident or self._resident.state is not self.state:
                    self._resident = Resident(self.state, self.engines)
                y = self._resident.outputs(samples, input_range)
        if y is None:
            y = self._map(samples, input_range, np.asarray)
        return y if len(shape) == 1 else y.reshape(-1, *shape)

    def judge(self, samples: Any, input_range: Range | None) -> Iterator[tuple[Array, Array]]:
        state, inputs = self.state, self._inputs(samples, input_range)
        with self._lock:
            for _, stored, y in prediction.outputs(state, self.engines, inputs):
                yield prediction.verdicts(state, inputs, stored, y)

    def assess(
        self, samples: Any, labels: Any, input_range: Range | None
    ) -> Iterator[tuple[Any, float]]:
        state, inputs = self.state, self._inputs(samples, input_range)
        goal = prediction.targets_of(state)
        encoded = goal.encode(labels_for(labels, len(inputs)))
        with self._lock:
            for part, stored, y in prediction.outputs(state, self.engines, inputs):
                loss = prediction.summed_loss(state, y, encoded[part])
                if isinstance(goal, RegressionTargets):
                    yield goal.decode(y), loss
                else:
                    yield prediction.verdicts(state, inputs, stored, y), loss

    def activations(self, samples: Any, *, input_range: Range | None = None) -> dict[str, Array]:
        """{layer: (samples, *its shape)}, after each layer's activation function."""
        inputs = self._inputs(samples, input_range)
        with self._lock, (engine := self.engines.array).backend.active():
            engine.load(self.state.vector)
            values = map(to_host, engine.activations(inputs.transform, inputs.stored()))
            stages = self.network.stages
            return {stage.name: beside(samples, y) for stage, y in zip(stages, values, strict=True)}

    def gradients(
        self,
        samples: Any,
        labels: Any,
        *,
        loss: str | Loss | None = None,
        input_range: Range | None = None,
    ) -> tuple[float, dict[str, Array]]:
        """The mean loss, and its gradient by each trainable parameter."""
        state, inputs = self.state, self._inputs(samples, input_range)
        labels = labels_for(labels, len(inputs))
        goal = state.targets or targets.infer(
            labels, self.network, asks_squared_error(loss), rescale=False
        )
        classes = isinstance(goal, Classes)
        chosen = loss or state.loss or usual_loss(self.network, classes)
        if isinstance(chosen, AbsentLoss):
            raise SettingError(f"A model file holds no code for {chosen.name}. Pass it as loss=.")
        loss = named_loss(chosen, self.network, classes)
        with self._lock, (engine := self.engines.pick(len(inputs))).backend.active():
            engine.load(state.vector)
            mean, vector = engine.gradients(
                inputs.transform, loss, inputs.stored(), goal.encode(labels)
            )
        return mean, self.network.views(beside(samples, vector))

    def backpropagate(
        self,
        samples: Any,
        labels: Any,
        *,
        recipe: str | Recipe = "fast",
        loss: str | Loss | None = None,
        input_range: Range | None = None,
    ) -> Backpropagation:
        """Every layer's pre-activations, outputs and deltas for one batch, and the gradients that
        `fit` would follow on it with these arguments, undistorted. The model does not change."""
        with self._lock:
            return backpropagate(
                self.state, self.engines, samples, labels, recipe, loss, input_range
            )

    def scan(self, pictures: Any, *, input_range: Range | None = None) -> Array:
        """The outputs for every window of wider pictures, in one pass: (samples, windows, outputs).

        LeNet-5 gives one window per 4 pixels.
        """
        with self._lock, device_of(pictures):
            return beside(pictures, scanning.scan(self.state, self.engines, pictures, input_range))

    def scaling_for(self, samples: Any) -> Scaling:
        """The scaling that these samples get: the trained model's own, or one that suits them."""
        return self._inputs(samples, None).scaling

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all."""
        model_file.write(Path(path), self.state)

    def _inputs(self, samples: Any, input_range: Range | None) -> Inputs:
        return Inputs.of(self.state, samples, input_range)

    def _map(
        self, samples: Any, input_range: Range | None, read: Callable[[Array], Array]
    ) -> Array:
        state = self.state
        if input_range is None and (rows := prediction.as_stored(state, samples)) is not None:
            assert state.scaling
            with self._lock:
                y = prediction.forward(
                    state, self.engines.for_outputs(len(rows)), state.scaling.transform, rows
                )
            return read(y)
        inputs = self._inputs(samples, input_range)
        with self._lock:
            return beside(samples, prediction.answers(self.state, self.engines, inputs, read))


@explained()
def load(
    path: str | PathLike[str],
    *,
    device: str = "auto",
    engine: str = "auto",
    seed: int = 0,
    layers: Iterable[type[Custom]] = (),
) -> Model:
    """Open a saved model. `layers` are the classes of any custom layers in it."""
    return Model(model_file.read(Path(path), layers), device=device, engine=engine, seed=seed)
