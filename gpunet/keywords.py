"""Errors for arguments that gpunet does not take, which name what it takes instead."""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import wraps
from typing import Any, TypeVar

from gpunet.errors import SettingError

F = TypeVar("F", bound=Callable[..., Any])

_COUNTERPARTS = {
    ("Network", "input_shape"): "input_dim input_size in_features in_channels",
    ("Dense", "units"): "out_features",
    ("Conv", "maps"): "filters out_channels",
    ("Conv", "size"): "kernel_size pool_size",
    ("Conv", "stride"): "strides",
    ("mlp", "hidden"): "hidden_layer_sizes",
    ("Model", "seed"): "random_state",
    ("Model", "device"): "map_location",
    ("load", "layers"): "custom_objects",
    ("fit", "epochs"): "max_iter max_epochs n_epochs num_epochs",
    ("fit", "lr"): "learning_rate learning_rate_init",
    ("fit", "schedule"): "scheduler lr_scheduler",
    ("fit", "optimizer"): "solver",
    ("fit", "loss"): "criterion",
    ("fit", "reshuffle"): "shuffle",
    ("fit", "distort"): "augment augmentation",
    ("fit", "held_out"): "validation_data validation_split validation_fraction eval_set",
    ("fit", "progress"): "verbose callbacks",
    ("fit", "resume"): "initial_epoch",
    ("Sgd", "momentum"): "",
    ("Adam", "beta1"): "beta_1 betas",
    ("Adam", "beta2"): "beta_2",
    ("Adam", "epsilon"): "eps",
    ("Adam", "decay"): "weight_decay",
}
"""(a function of ours, its keyword): what Keras, PyTorch and scikit-learn call that keyword."""


def check_keywords(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword that `owner` lacks. Its counterpart may belong to another function."""
    for name in given:
        if name not in known:
            raise SettingError(f"Unknown setting {name!r} for {owner}. {_advice(name, known)}")


def explained(hint: str = "") -> Callable[[F], F]:
    """Makes a function or a class check its arguments. `hint` is for too many by position."""

    def decorate(target: Any) -> Any:
        function = target if inspect.isfunction(target) else target.__init__
        parameters = inspect.signature(function).parameters
        known = [name for name in parameters if name != "self"]
        by_name = [name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY]

        @wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            check_keywords(target.__name__, keywords, known)
            if by_name and len(arguments) > len(parameters) - len(by_name):
                wanted = ", ".join(f"{name}=" for name in by_name)
                raise SettingError(
                    f"{target.__name__} takes these only by name: {wanted}. {hint}".rstrip()
                )
            return function(*arguments, **keywords)

        if function is target:
            return checked
        target.__init__ = checked
        return target

    return decorate


def _advice(name: str, known: Collection[str]) -> str:
    for (home, ours), theirs in _COUNTERPARTS.items():
        if name == ours or name in theirs.split():
            return f"Use {ours}=." if ours in known else f"Use {home}({ours}=...)."
    return f"Use one of: {', '.join(known)}."
