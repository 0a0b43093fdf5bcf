"""The libraries that only some features need."""

from importlib.util import find_spec

from gpunet.errors import MissingExtraError


def require(module: str, extra: str, feature: str) -> None:
    if not find_spec(module):
        raise MissingExtraError(
            f'{feature} needs {module}, which is not installed. Run: pip install ".[{extra}]"'
        )
