"""More outputs for a trained classifier."""

from dataclasses import replace

from gpunet.backend.base import Array
from gpunet.codes import PRINTABLE
from gpunet.core.network import Network
from gpunet.core.state import ModelState
from gpunet.core.targets import Classes
from gpunet.errors import DataError
from gpunet.layers import Dense, Rbf


def with_classes_of(state: ModelState, labels: Array) -> ModelState:
    """The model with an output for each label that it lacks. Its answers stay what they were."""
    if not isinstance(old := state.targets, Classes) or not (added := old.lacking(labels)):
        return state
    names = (*old.names, *added)
    names = tuple(map(str, names)) if str in set(map(type, names)) else names
    *front, last = state.network.layers
    if isinstance(last, Rbf):
        last = _with_centres(last, names)
    elif type(last) is Dense:
        last = replace(last, units=len(names))
    else:
        raise DataError(
            f"The label {added[0]!r} is not one of the model's classes, and only a last layer that "
            "is Dense or Rbf can gain outputs. Remove its samples, or train a new model."
        )
    network = Network(state.network.input_shape, [*front, last])
    vector = ModelState.drawn(network, 0).vector.copy()
    grown = network.views(vector)
    for name, values in state.network.views(state.vector).items():
        grown[name][tuple(map(slice, values.shape))] = values
        if isinstance(last, Dense) and grown[name].shape != values.shape:
            grown[name][len(values) :] = values.mean(0)  # a mean of the scores never wins
    return replace(state, network=network, vector=vector, targets=Classes(names))


def _with_centres(layer: Rbf, names: tuple[object, ...]) -> Rbf:
    """New characters get their bitmaps, and any other class a word that is far from the rest."""
    texts = list(map(str, names))
    if layer.code == "bitmap" and set(texts) <= set(PRINTABLE):
        return replace(layer, units=len(names), characters="".join(texts))
    code = layer.code if layer.code == "one-of-n" else "random"
    return replace(layer, units=len(names), code=code, characters=None)
