"""A convolutional network that reads a line of any width, trained with the CTC loss."""

from gpunet.reader.decoding import SURE, Character, Line
from gpunet.reader.folders import load_lines
from gpunet.reader.model import LineReader, is_reader
from gpunet.reader.network import HEIGHT, TEXT_HEIGHT, UNKNOWN
from gpunet.reader.normalisation import normalise

__all__ = [
    "HEIGHT",
    "SURE",
    "TEXT_HEIGHT",
    "UNKNOWN",
    "Character",
    "Line",
    "LineReader",
    "is_reader",
    "load_lines",
    "normalise",
]
