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
    ("Dropout", "rate"): "p",
    ("mlp", "hidden"): "hidden_layer_sizes",
    ("Model", "network"): "hidden_layer_sizes",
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
    ("fit", "held_out"): "validation_data eval_set",
    ("fit", "keep_best"): "validation_split validation_fraction early_stopping",
    ("fit", "class_weights"): "class_weight",
    ("fit", "progress"): "verbose callbacks",
    ("fit", "resume"): "initial_epoch",
    ("Sgd", "momentum"): "",
    ("Adam", "beta1"): "beta_1 betas",
    ("Adam", "beta2"): "beta_2",
    ("Adam", "epsilon"): "eps",
    ("Adam", "decay"): "weight_decay",
}
"""(a function of ours, its keyword): what Keras, PyTorch and scikit-learn call that keyword."""


def check_keywords(
    owner: str, given: Iterable[str], known: Collection[str], hint: str = ""
) -> None:
    """Refuse a keyword that `owner` lacks. Its counterpart may belong to another function."""
    for name in given:
        if name not in known:
            raise SettingError(
                f"Unknown setting {name!r} for {owner}. {_advice(name, known, hint)}"
            )


def explained(hint: str = "") -> Callable[[F], F]:
    """Makes a function or a class check its arguments. `hint` names the likeliest mistake."""

    def decorate(target: Any) -> Any:
        function = target if inspect.isfunction(target) else target.__init__
        parameters = inspect.signature(function).parameters
        known = [name for name in parameters if name != "self"]
        by_name = [name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY]

        @wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            owner = (type(arguments[0]) if "self" in parameters else target).__name__
            check_keywords(owner, keywords, known, hint)
            if by_name and len(arguments) > len(parameters) - len(by_name):
                wanted = ", ".join(f"{name}=" for name in by_name)
                raise SettingError(f"{owner} takes these only by name: {wanted}. {hint}".rstrip())
            return function(*arguments, **keywords)

        if function is target:
            return checked
        target.__init__ = checked
        return target

    return decorate


def _advice(name: str, known: Collection[str], hint: str) -> str:
    rows = {key: [key[1], *theirs.split()] for key, theirs in _COUNTERPARTS.items()}
    rows = {key: names for key, names in rows.items() if name in names}
    if here := [each for names in rows.values() for each in names if each in known]:
        return f"Use {here[0]}=."
    elsewhere = (f"{home}({ours}=...)" for home, ours in rows)
    wanted = next(elsewhere, f"one of: {', '.join(known)}")
    return f"Use {wanted}. {hint}".rstrip()
