"""The +1/-1 words that the centres of an RBF layer start as."""

import string
from functools import cache
from pathlib import Path

import numpy as np

from gpunet.backend.base import Array
from gpunet.errors import NetworkError

CODES = ("bitmap", "random", "error-correcting", "one-of-n")
BITMAP_SHAPE = (12, 7)
PRINTABLE = "".join(map(chr, range(32, 127)))


def check(code: str, count: int, length: int, characters: str | None) -> None:
    """Refuse a code that cannot give `count` different words of this length."""
    if code not in CODES:
        raise NetworkError(f"unknown code {code!r}. Use one of {', '.join(CODES)}.")
    if characters is not None and not (
        isinstance(characters, str) and len(set(characters)) == len(characters) == count
    ):
        raise NetworkError(f"`characters` must be a string of {count} different characters.")
    if code == "bitmap":
        characters = characters or string.digits[:count]
        if len(characters) != count or len(set(characters) & set(PRINTABLE)) != count:
            raise NetworkError(f"bitmaps need {count} different printable ASCII `characters`.")
        if length != BITMAP_SHAPE[0] * BITMAP_SHAPE[1]:
            raise NetworkError(f"7 x 12 bitmaps need 84 inputs, not {length}.")
    elif count > (length if code == "one-of-n" else 2 ** min(length, 62)):
        raise NetworkError(f"{length} inputs are too few for {count} {code} words.")


def words(
    code: str, count: int, length: int, characters: str | None, random: np.random.Generator
) -> Array:
    """(count, length)"""
    if code == "bitmap":
        return bitmaps(characters or string.digits[:count]).reshape(count, length)
    if code == "one-of-n":
        return 2 * np.eye(count, length) - 1
    if code == "random":
        return _different(count, length, random)
    return error_correcting(count, length)


def bitmaps(characters: str) -> Array:
    """(characters, 12, 7): +1 for ink and -1 for paper."""
    if odd := set(characters) - set(PRINTABLE):
        raise NetworkError(f"There is no bitmap of {min(odd)!r}, only of printable ASCII.")
    return _font()[[PRINTABLE.index(character) for character in characters]]


def error_correcting(count: int, length: int) -> Array:
    """Words that lie far apart, the same every time.

    Where `length` - 1 is a prime of the form 4k + 3, as 83 is, they are the rows of Paley's
    Hadamard matrix and then their opposites: any two differ in at least half their places, which
    for many words is the most there can be. Otherwise they are words of a linear code.
    """
    check("error-correcting", count, length, None)
    prime = length - 1
    if (
        prime % 4 == 3
        and all(prime % n for n in range(2, int(prime**0.5) + 1))
        and count <= 2 * prime
    ):
        residues = np.full(prime, -1.0)
        residues[np.arange(1, prime) ** 2 % prime] = 1
        rows = np.arange(count)
        shifted = residues[(rows[:, None] + np.arange(prime)) % prime]
        return np.c_[shifted, np.ones(count)] * np.where(rows < prime, 1, -1)[:, None]
    return _linear(count, length)


def _linear(count: int, length: int) -> Array:
    """The best of a few linear codes with random parity bits.

    Two words of a linear code differ by a third, so its distance is its lightest word's weight.
    """
    bits, random = max(1, (count - 1).bit_length()), np.random.default_rng(0)

    def draw() -> Array:
        generator = np.c_[np.eye(bits, dtype=bool), random.random((bits, length - bits)) < 0.5]
        generator[0] = True  # the first two words are opposites
        code = np.zeros((1, length), bool)
        for row in generator:
            code = np.r_[code, code ^ row]
        return code

    tries = min(max(20_000_000 // (length << bits), 1), 300)
    best = max((draw() for _ in range(tries)), key=lambda code: int(code[1:].sum(1).min()))
    # Flipping the same places in every word keeps the distances, and makes no word all -1.
    return np.where(best[:count] ^ (random.random(length) < 0.5), 1.0, -1.0)


def _different(count: int, length: int, random: np.random.Generator) -> Array:
    """Random words, no two alike: their leading bits are numbers drawn without replacement."""
    bits = random.integers(0, 2, (count, length))
    lead = min(length, 62)
    bits[:, :lead] = random.choice(2**lead, count, replace=False)[:, None] >> np.arange(lead) & 1
    return 2.0 * bits - 1


@cache
def _font() -> Array:
    """font.txt shows the characters in ASCII order, in bands: a caption, then 12 rows of cells."""
    glyphs: list[tuple[str, ...]] = []
    for band in Path(__file__).with_name("font.txt").read_text("ascii").strip("\n").split("\n\n"):
        glyphs += zip(*(row.split() for row in band.split("\n")[1:]), strict=True)
    return np.array([[[1.0 if dot == "#" else -1.0 for dot in row] for row in g] for g in glyphs])
