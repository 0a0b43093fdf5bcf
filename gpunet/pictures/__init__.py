"""People's own pictures: prepare them for a model, classify them and read them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpunet.pictures.marking import draw
    from gpunet.pictures.predicting import Answer, predict
    from gpunet.pictures.reading import Character, Line, read, read_lines
    from gpunet.pictures.results import save_seen, write_csv
    from gpunet.preprocessing.cleanup import prepare

__all__ = [
    "Answer",
    "Character",
    "Line",
    "draw",
    "predict",
    "prepare",
    "read",
    "read_lines",
    "save_seen",
    "write_csv",
]

_HOMES = {
    "Answer": "pictures.predicting",
    "Character": "pictures.reading",
    "Line": "pictures.reading",
    "draw": "pictures.marking",
    "predict": "pictures.predicting",
    "prepare": "preprocessing.cleanup",
    "read": "pictures.reading",
    "read_lines": "pictures.reading",
    "save_seen": "pictures.results",
    "write_csv": "pictures.results",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that training on arrays does not wait for Pillow and SciPy."""
    if name in _HOMES:
        return getattr(import_module(f"gpunet.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
