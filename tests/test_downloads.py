"""Named data sets, downloaded from a server on the loopback interface."""

import gzip
import hashlib
import struct
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from gpunet.backend import cache
from gpunet.data import load, load_test, named
from gpunet.errors import DownloadError

PICTURES = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
HALF = (struct.pack(">4I", 2051, 3, 28, 28) + PICTURES.tobytes(), b"\0\0\x08\x01\0\0\0\3\0\1\x09")
CONTENT = dict(zip(named.FILES, map(gzip.compress, HALF * 2), strict=True))
FAILURES = {
    "403": "HTTP 403",
    "503": "HTTP 503",
    "silent": "no answer",
    "html": "wrong checksum",
    "cut": "was cut",
    "endless": "wrong checksum",
}


class Mirror(BaseHTTPRequestHandler):
    """The first part of the path says how to behave."""

    def do_GET(self):
        _, behaviour, file = self.path.split("/")
        self.server.asked.append((behaviour, file))
        if behaviour.startswith("twice-"):
            behaviour = behaviour[6:] if self.server.asked.count((behaviour, file)) < 3 else "good"
        if behaviour == "silent":
            self.rfile.read()  # until the client hangs up
            return
        body = b"<html>Moved</html>" if behaviour == "html" else CONTENT[file]
        self.send_response(int(behaviour) if behaviour.isdigit() else 200)
        if behaviour != "endless":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body[:20] if behaviour == "cut" else body)
            while behaviour == "endless":
                self.wfile.write(bytes(1 << 16))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def mirrors(tmp_path, monkeypatch):
    """Replaces every data set with a small Fashion-MNIST, on mirrors that behave as told."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.asked = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    checksums = tuple(hashlib.sha256(content).hexdigest() for content in CONTENT.values())
    small = replace(named.SETS["fashion-mnist"], checksums=checksums, counts=(3, 3))

    def use(*behaviours):
        urls = tuple(f"http://127.0.0.1:{server.server_port}/{name}/" for name in behaviours)
        monkeypatch.setattr(named, "SETS", {"fashion-mnist": replace(small, mirrors=urls)})
        monkeypatch.setattr(named, "TIMEOUT", 0.2 if behaviours == ("silent",) else 1.0)
        return server.asked

    monkeypatch.setenv("GPUNET_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(named, "MAX_DOWNLOAD", 1 << 18)
    monkeypatch.setattr(named, "PAUSES", (0, 0, 0))
    use("good")
    yield use
    server.shutdown()
    server.server_close()


def assert_loads():
    data = load("fashion-mnist")
    assert np.array_equal(data.train.inputs, PICTURES)
    assert data.test.labels.tolist() == ["T-shirt/top", "Trouser", "Ankle boot"]
    assert data.classes[:2] == ("T-shirt/top", "Trouser")


def test_a_data_set_is_downloaded_once(mirrors):
    asked = mirrors("good")
    assert_loads()
    assert_loads()
    assert [file for _, file in asked] == list(named.FILES)


def test_the_test_half_alone_is_downloaded_for_testing(mirrors):
    asked, told = mirrors("good"), []
    assert len(load_test("fashion-mnist", report=told.append)) == 3
    assert [file[:4] for _, file in asked] == ["t10k", "t10k"]
    assert told[0].startswith("Downloading fashion-mnist t10k-images")


def test_the_next_mirror_recovers_and_failed_ones_are_not_asked_again(mirrors):
    asked = mirrors(*FAILURES, "good")
    assert np.array_equal(load_test("fashion-mnist").inputs, PICTURES)
    assert [behaviour for behaviour, _ in asked] == [*FAILURES, "good", "good"]


@pytest.mark.parametrize("failure", ["503", "cut"])
def test_a_passing_failure_is_retried_and_a_lasting_one_is_not(mirrors, failure):
    asked = mirrors("403", f"twice-{failure}")
    assert np.array_equal(load_test("fashion-mnist").inputs, PICTURES)
    assert [behaviour for behaviour, _ in asked[:4]] == ["403", *[f"twice-{failure}"] * 3]


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_names_files_and_folder_and_the_next_run_recovers(mirrors, tmp_path, failure):
    mirrors(failure)
    with pytest.raises(DownloadError, match=FAILURES[failure]) as caught:
        load("fashion-mnist")
    folder = tmp_path / "fashion-mnist"
    assert all(name in str(caught.value) for name in (*named.FILES, str(folder)))
    assert list(folder.iterdir()) == []
    mirrors("good")
    assert_loads()


@pytest.mark.parametrize("content", [b"", b"<html>", CONTENT[named.FILES[0]][:99]], ids=range(3))
def test_a_damaged_file_in_the_cache_is_downloaded_again(mirrors, tmp_path, content):
    assert_loads()
    asked = mirrors("good")
    asked.clear()
    (tmp_path / "fashion-mnist" / named.FILES[0]).write_bytes(content)
    assert_loads()
    assert asked == [("good", named.FILES[0])]


def test_files_put_in_the_cache_by_hand_need_no_network(tmp_path, mirrors):
    mirrors("403")
    folder = tmp_path / "fashion-mnist"
    folder.mkdir()
    (folder / "train-images.idx3-ubyte").write_bytes(HALF[0])
    (folder / "train-labels-idx1-ubyte").write_bytes(HALF[1])
    (folder / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(HALF[0], 1, mtime=1))
    (folder / "t10k-labels-idx1-ubyte.gz").write_bytes(HALF[1])  # unpacked by a browser
    assert_loads()


def test_an_unwritable_cache_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUNET_CACHE", str(tmp_path / "file"))
    with pytest.raises(DownloadError, match="set GPUNET_CACHE"):
        load("fashion-mnist")


def test_the_cache_follows_the_desktop_convention(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUNET_CACHE")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "gpunet"
