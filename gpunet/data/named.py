"""The data sets known by name. Each is downloaded once into the cache folder."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import numpy as np

from gpunet.backend import cache
from gpunet.data import idx
from gpunet.data.reading import Half, Part, Report, Request
from gpunet.data.samples import Array, Classes, Samples
from gpunet.errors import DataError, DownloadError, LimitError

FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
TIMEOUT = 15.0  # seconds that a mirror may stay silent
PAUSES = (0.0, 1.0, 3.0)  # seconds before each round of the mirrors
MAX_DOWNLOAD = 64 << 20  # bytes; the largest of the files has 26 MB


@dataclass(frozen=True)
class Named:
    """Where a data set's FILES are, and the SHA-256 of each."""

    mirrors: tuple[str, ...]
    checksums: tuple[str, ...]
    classes: Classes
    counts: tuple[int, int] = (60_000, 10_000)


SETS = {
    "mnist": Named(
        mirrors=(
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "http://yann.lecun.com/exdb/mnist/",
        ),
        checksums=(
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        ),
        classes=tuple(range(10)),
    ),
    "fashion-mnist": Named(
        mirrors=(
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        checksums=(
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        ),
        classes=(
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        ),
    ),
    "kmnist": Named(
        mirrors=("http://codh.rois.ac.jp/kmnist/dataset/kmnist/",),
        checksums=(
            "51467d22d8cc72929e2a028a0428f2086b092bb31cfb79c69cc0a90ce135fde4",
            "e38f9ebcd0f3ebcdec7fc8eabdcdaef93bb0df8ea12bee65224341c8183d8e17",
            "edd7a857845ad6bb1d0ba43fe7e794d164fe2dce499a1694695a792adfac43c5",
            "20bb9a0ef54c7db3efc55a92eef5582c109615df22683c380526788f98e42a1c",
        ),
        classes=("o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"),
    ),
}


def read(name: str, half: Half, request: Request) -> Part | None:
    """One half of a named data set. Files that are missing or damaged are downloaded."""
    if request.task == "regress":
        raise DataError(f"{name} has classes, not a quantity. Leave out --task regress.")
    if half == "validation":
        return None
    files = FILES[:2] if half == "train" else FILES[2:]
    mirrors = list(SETS[name].mirrors)
    arrays = []
    for file in files:
        if (array := _cached(name, file)) is None:
            array = idx.read_array(_download(name, file, mirrors, request.report))
        arrays.append(array)
    classes = SETS[name].classes
    return Part(Samples(arrays[0], np.array(classes)[arrays[1]]), classes)


def _cached(name: str, file: str) -> Array | None:
    """A file's array, if the cache has a sound copy under any of its spellings.

    Copies put there by hand are often unpacked or packed anew, so checksums cannot judge them.
    """
    wanted = idx.identify(Path(file))
    count = SETS[name].counts[wanted[1] == "test"]
    for path in idx.files_in(cache.folder() / name):
        if idx.identify(path) != wanted:
            continue
        try:
            array = idx.read_array(path)
        except (DataError, LimitError):
            continue
        pictures = wanted[2] == "images"
        fits = array.dtype == np.uint8 and array.shape == (
            (count, 28, 28) if pictures else (count,)
        )
        if fits and (pictures or array.max() < len(SETS[name].classes)):
            return array
    return None


def _download(name: str, file: str, mirrors: list[str], report: Report | None) -> Path:
    """Fetch a file from the first mirror that delivers it. Those that fail go to the back."""
    folder, failures = cache.folder() / name, {}
    hopeful = list(mirrors)
    for pause in PAUSES:
        time.sleep(pause if hopeful else 0)
        for mirror in tuple(hopeful):
            host = urlsplit(mirror).netloc
            if report:
                report(f"Downloading {name} {file} from {host}")
            try:
                _fetch(mirror + file, SETS[name].checksums[FILES.index(file)], folder / file)
                return folder / file
            except (OSError, ValueError) as error:
                cause, may_pass = _cause(error)
            failures[mirror] = f"{host}: {cause}"
            mirrors.sort(key=mirror.__eq__)
            if not may_pass:
                hopeful.remove(mirror)
    missing = [other for other in FILES if _cached(name, other) is None]
    raise DownloadError(
        f"{name} could not be downloaded ({'; '.join(failures.values())}). "
        f"Try again, or put {', '.join(missing)} in {folder}"
    )


def _fetch(url: str, checksum: str, target: Path) -> None:
    """The file appears whole, and only if its checksum holds."""
    import requests

    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent) as scratch:
        with requests.get(url, stream=True, timeout=TIMEOUT) as response:
            response.raise_for_status()
            content = bytearray()
            for chunk in response.iter_content(1 << 16):
                content += chunk
                if len(content) > MAX_DOWNLOAD:
                    break
        if hashlib.sha256(content).hexdigest() != checksum:
            raise ValueError
        Path(scratch, target.name).write_bytes(content)
        Path(scratch, target.name).replace(target)


def _cause(error: Exception) -> tuple[str, bool]:
    """Why a download failed, and whether the same mirror may do better in a moment."""
    import requests

    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        return f"HTTP {status}", status >= 500 or status == 429
    if isinstance(error, requests.Timeout):
        return f"no answer in {TIMEOUT:g} s", False
    if isinstance(error, requests.RequestException):
        return "the connection failed or was cut", True
    if isinstance(error, OSError):
        return f"the cache folder cannot be written, {error.strerror}; set GPUNET_CACHE", False
    return "what it sent has the wrong checksum", False
