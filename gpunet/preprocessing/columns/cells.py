"""What a cell of text stands for, where pandas does not see a plain number."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from gpunet.backend.base import Array

SURE_GAPS = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>", "nat"})
GAPS = SURE_GAPS | {
    *("-", "--", ".", "n.a.", "none", "missing", "unknown", "inf", "-inf", "infinity", "-infinity"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
}
YES_NO = {"yes": 1.0, "no": 0.0, "true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0}

_SIGNS = str.maketrans("\N{MINUS SIGN}\N{RIGHT SINGLE QUOTATION MARK}", "-'", "$€£¥")
_NUMBER = {
    mark: re.compile(
        rf"([-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][-+]?\d+)?) ?(%?)"
    )
    for mark, other in (".,", ",.")
}
_DATE = re.compile(
    r"\d{1,4}([-./ ])\w{1,9}\1\d{2,4}([ T].*)?|\d{4}-\d\d|\d\d?:\d\d.*|\w+ \d\d?, \d{4}"
)
_DAYS = (
    *("%d/%m/%Y", "%d/%m/%y", "%m/%d/%Y", "%m/%d/%y", "%d-%m-%Y", "%d-%m-%y", "%m-%d-%Y"),
    *("%m-%d-%y", "%d.%m.%Y", "%d.%m.%y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y"),
)
_TIMES = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")
_DATE_FORMATS = (*_DAYS, *(f"{d} {t}" for d in _DAYS for t in _TIMES), *_TIMES)


def folded(word: str) -> str:
    """Male, MALE and male. are one word. AA and Aa are two, as in genetics."""
    word = unicodedata.normalize("NFKC", word)
    return word.casefold().removesuffix(".") if len(word) > 2 else word


def is_gap(word: str) -> bool:
    return word.lower() in GAPS


def number(word: str, mark: str) -> float:
    """The value with this decimal mark, or NaN. Thousands may be grouped, and 6% is 0.06."""
    plain = unicodedata.normalize("NFKC", word).translate(_SIGNS).strip()
    if not (match := _NUMBER[mark].fullmatch(plain)):
        return math.nan
    digits = re.sub(rf"[^-+\deE{mark}]", "", match[1]).replace(",", ".")
    return float(digits) / (100 if match[2] else 1)


def is_number(word: str) -> bool:
    return not (math.isnan(number(word, ".")) and math.isnan(number(word, ",")))


def is_figure(word: str) -> bool:
    """A number or, by its looks, a date."""
    return is_number(word) or bool(_DATE.fullmatch(word))


def is_ambiguous(word: str) -> bool:
    """Whether its value depends on the decimal mark, as that of 2.177 does."""
    return abs(number(word, ".") - number(word, ",")) > 0


def decimal_mark(words: Iterable[str], plain_points: bool) -> str | None:
    """The mark that more words need, or None. With `plain_points`, 2.177 counts as a fraction."""
    lead = 0
    for word in words:
        if "." in word or "," in word:
            point, comma = (not math.isnan(number(word, mark)) for mark in ".,")
            lead += point - (comma and not (point and plain_points and "." in word))
    return "." if lead > 0 else "," if lead < 0 else None


def days(words: Sequence[str], date_format: str) -> Array:
    """Days since 1970, and NaN for a word in another format."""
    dates = pd.to_datetime(np.array(words, object), format=date_format, errors="coerce", utc=True)
    return (dates.tz_convert(None).to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def date_formats(words: Sequence[str]) -> list[str]:
    """The formats that read all the words, as far as they differ in the result."""
    if not words or not all(map(_DATE.fullmatch, words)):
        return []
    found: dict[bytes, str] = {}
    marks = re.sub(r"\w", "", words[0])
    alike = [each for each in _DATE_FORMATS if re.sub(r"%.", "", each) == marks]
    for each in ("ISO8601", *alike):
        if np.isfinite(read := days(words, each)).all():
            found.setdefault(read.tobytes(), each)
    return list(found.values())
