"""The line reader: a line network with its weights and its alphabet."""

import math
import os
from collections.abc import Iterable, Sequence
from importlib.resources import as_file, files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from gpunet.backend.base import Array
from gpunet.backend.locks import ForkSafeLock
from gpunet.engines.choice import Engines
from gpunet.errors import DataError, ModelFileError, SettingError
from gpunet.io import storage
from gpunet.reader import sliding
from gpunet.reader.ctc import BLANK
from gpunet.reader.decoding import Line, decode
from gpunet.reader.network import EDGES, OTHER, REACH, UNKNOWN, class_names, labels_of, line_network
from gpunet.reader.normalisation import as_grey, at_line_height, normalise

if TYPE_CHECKING:
    from gpunet.reader.training import Report, Validation

MAX_ALPHABET = 500

_KIND = "line reader"
_COMPILING_PAYS = 15_000
"""Columns for which NumPy takes as long as compiling and running the fused engine."""


class LineReader:
    """Reads lines of text in an alphabet. A new one knows nothing; `load` opens a trained one."""

    def __init__(
        self, alphabet: str, *, device: str = "auto", engine: str = "auto", seed: int = 0
    ) -> None:
        self.alphabet, self.place = _checked(alphabet), (device, engine)
        self.network = line_network(alphabet, sliding.WINDOW)
        self.vector: Array = self.network.initial(np.random.default_rng(seed))
        """The parameters, flat, on the host."""
        self.engines = Engines(self.network, device, engine)
        self._lock, self._columns = ForkSafeLock(), 0

    def __repr__(self) -> str:
        return f"<LineReader of {self.alphabet!r}, on {self.engines.backend.name}>"

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | None = None,
        *,
        device: str = "cpu",
        engine: str = "auto",
    ) -> "LineReader":
        """Open a saved reader or, without a path, the reader of numbers that comes with gpunet."""
        if path is None:
            with as_file(files(__package__) / "numbers.safetensors") as shipped:
                return cls.load(shipped, device=device, engine=engine)
        with storage.reading(Path(path), _KIND) as (metadata, fetch):
            network = line_network(alphabet := _checked(metadata["alphabet"]), sliding.WINDOW)
            vector = network.pack(fetch({name: s.shape for name, s in network.slots.items()}))
        reader = cls(alphabet, device=device, engine=engine)
        reader.vector = vector
        return reader

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all. It is float16 if that loses nothing."""
        halved = self.vector.astype(np.float16)
        tensors = self.network.views(halved if (halved == self.vector).all() else self.vector)
        storage.write(Path(path), _KIND, tensors, {"alphabet": self.alphabet})

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file that takes normalised lines of any width."""
        from gpunet.io.onnx_export import export_sliding

        export_sliding(self.network, self.vector, Path(path), REACH, class_names(self.alphabet))

    def with_alphabet(self, alphabet: str) -> "LineReader":
        """A reader of other characters that starts from all that this one knows of strokes."""
        reader = LineReader(alphabet, device=self.place[0], engine=self.place[1])
        rows = [BLANK, OTHER, *labels_of(alphabet, self.alphabet), *range(-EDGES, 0)]
        known = self.network.views(self.vector)
        outputs = {name: known[name][rows] for name in ("output.weight", "output.bias")}
        reader.vector = reader.network.pack(known | outputs)
        return reader

    def fit(
        self,
        pictures: Sequence[Any],
        texts: Sequence[str],
        *,
        steps: int | None = None,
        lr: float | None = None,
        seed: int = 0,
        progress: "Report | None" = None,
    ) -> "Validation":
        """Train on from the present weights. A fifth of the pictures is kept to calibrate on.

        Spaces are dropped, and characters outside the alphabet are learnt as `UNKNOWN`. If every
        text is one character, lines are made up of the pictures.
        """
        from gpunet.reader import tuning

        return tuning.fit(self, pictures, texts, steps, lr, seed, progress)

    def read(self, lines: Iterable[Any]) -> list[Line]:
        """Each line is a picture or a grey array, whose text is about two thirds as high."""
        if isinstance(lines, Image.Image):
            raise DataError("read takes a list of lines. Call read([picture]).")
        given = list(map(as_grey, lines))
        scaled = [at_line_height(line, f"Line {n}") for n, line in enumerate(given, 1)]
        sizes = [line.shape[::-1] for line in given]
        names, outputs = class_names(self.alphabet), self.outputs(list(map(normalise, scaled)))
        return [
            decode(y, names, size, np.divide(size, grey.shape[::-1]))
            for y, size, grey in zip(outputs, sizes, scaled, strict=True)
        ]

    def outputs(self, lines: Sequence[Array]) -> list[Array]:
        """The network's outputs, (classes + 4, frames), for each normalised line."""
        with self._lock:
            columns = sum(line.shape[1] + REACH for line in lines)
            self._columns += columns
            brief = self._columns < _COMPILING_PAYS and self.place[1] == "auto"
            on_cpu = self.engines.backend.name == "cpu"
            windows = math.ceil(columns / sliding.WINDOW)
            engine = self.engines.array if brief and on_cpu else self.engines.pick(windows or 1)
            with engine.backend.active():
                engine.load(self.vector)
                return list(sliding.slide(engine, lines))


def is_reader(path: str | os.PathLike[str]) -> bool:
    """Whether this is a line reader's file, and not a model's or any other."""
    try:
        with storage.reading(Path(path), _KIND):
            return True
    except ModelFileError:
        return False


def _checked(alphabet: str) -> str:
    if not isinstance(alphabet, str) or not 0 < len(alphabet) <= MAX_ALPHABET:
        raise SettingError(f"An alphabet must be a text of 1 to {MAX_ALPHABET} characters.")
    for character in alphabet:
        visible = character.isprintable() and not character.isspace()
        if not visible or character == UNKNOWN or alphabet.count(character) > 1:
            raise SettingError(
                f"Take {character!r} out of the alphabet. It must hold each character once, and "
                f"neither spaces nor {UNKNOWN!r}, which stands for any other character."
            )
    return alphabet
