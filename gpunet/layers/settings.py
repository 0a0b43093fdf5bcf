"""Checks on the numbers that users choose, and that files bring."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, ClassVar, TypeVar

from gpunet.errors import SettingError

T = TypeVar("T")

LARGE = 1e30
"""Stands for "no limit", and still fits float32."""


class Named:
    """Has a `name` for messages and files. A subclass that gives none goes by its class's name."""

    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", cls.__name__)


def number(name: str, value: Any, low: float, high: float = LARGE, whole: bool = False) -> Any:
    """`value` as a plain int or float, once it is known to lie from `low` to `high`."""
    suits = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not suits or not low <= (value if isinstance(value, int) else float(value)) <= high:
        bounds = f"from {low:,} to {high:,}" if high < LARGE else f"of at least {low:,}"
        raise SettingError(
            f"{name} must be a {'whole' if whole else 'finite'} number {bounds}, not {value!r}."
        )
    return int(value) if whole else float(value)


def finite_row(values: Any, length: int) -> bool:
    """Whether this is a tuple of so many plain numbers, none far beyond `LARGE`."""
    return (
        isinstance(values, tuple)
        and len(values) == length
        and all(type(value) in (int, float) and abs(value) <= 2 * LARGE for value in values)
    )


def bound(owner: object, whole: bool = False, **ranges: tuple[float, float]) -> None:
    """Hold fields of a frozen dataclass to their (low, high), and make them plain numbers."""
    for name, (low, high) in ranges.items():
        object.__setattr__(owner, name, number(name, getattr(owner, name), low, high, whole))


def look_up(table: Mapping[str, T], name: str, what: str) -> T:
    if not isinstance(name, str) or name not in table:
        raise SettingError(f"Unknown {what} {name!r}. Use one of: {', '.join(table)}.")
    return table[name]
