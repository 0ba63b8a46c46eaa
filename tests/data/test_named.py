import gzip
import hashlib
import http.server
import threading
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import unalike as ua
from unalike.data import downloads


def everything(source):
    return source.take(torch.arange(len(source)))


def test_digits_are_scikit_learns_scaled_to_one(digits):
    assert np.array_equal(everything(digits.train)[0].flatten(1), load_digits().data / 16)


def test_standardise_centres():
    x = everything(ua.load("digits", standardise=True).train)[0]
    assert (x.mean().item(), x.std().item()) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize(("name", "mean"), [("mnist", 0.1307), ("fashion-mnist", 0.2860)])
def test_image_sets_have_their_published_size_and_mean(large, name, mean):
    data = large(name)
    assert (len(data), len(data.test), data.schema.shape) == (60_000, 10_000, (1, 28, 28))
    assert everything(data.train)[0].mean().item() == pytest.approx(mean, abs=1e-4)


def test_a_changed_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "mnist").mkdir()
    (tmp_path / "mnist/train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"other"))
    monkeypatch.setenv("UNALIKE_DATA", str(tmp_path))
    with pytest.raises(ua.InputError, match="published checksum"):
        ua.load("mnist")


def test_a_download_is_checked_and_kept(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"rows")
    monkeypatch.setattr(downloads, "cache", lambda: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site, checksum = (
            f"http://127.0.0.1:{server.server_port}",
            hashlib.sha256(b"rows").hexdigest(),
        )
        try:
            with pytest.raises(ua.InputError, match="checksum"):
                downloads.locate("set", downloads.Remote(f"{site}/file", "sha256:" + "0" * 64))
            with pytest.raises(ua.InputError, match="Put that file in"):
                downloads.locate("set", downloads.Remote(f"{site}/none", f"sha256:{checksum}"))
            path = downloads.locate("set", downloads.Remote(f"{site}/file", f"sha256:{checksum}"))
        finally:
            server.shutdown()
    assert (path, path.read_bytes()) == (tmp_path / "cache/set/file", b"rows")
