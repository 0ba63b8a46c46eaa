"""The data sets that have a name."""

import gzip
import hashlib
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from unalike.core.errors import InputError
from unalike.core.registry import Registry
from unalike.data.dataset import Dataset
from unalike.data.downloads import Remote, locate

DATASETS: Registry[Dataset] = Registry("data set")

_IDX_NAMES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
# The SHA-256 of each file as published, and once unzipped: copies are often recompressed.
_MNIST = (
    (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    ),
    (
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    ),
    (
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    ),
    (
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
)
_FASHION = (
    (
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    (
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    ),
    (
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
    (
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
)
_GARMENTS = "T-shirt Trouser Pullover Dress Coat Sandal Shirt Sneaker Bag Boot"


@DATASETS.register(family="images")
def digits() -> Dataset:
    """1,797 handwritten digits of 8 × 8 pixels, bundled with scikit-learn (Alpaydin and Kaynak)."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    return _scaled(Dataset(bunch.images[:, None].astype(np.uint8), bunch.target), 16)


@DATASETS.register(family="images")
def mnist() -> Dataset:
    """70,000 handwritten digits of 28 × 28 pixels (LeCun, Cortes and Burges; CC BY-SA 3.0)."""
    return _idx_set("mnist", "https://storage.googleapis.com/cvdf-datasets/mnist", _MNIST)


@DATASETS.register(family="images")
def fashion_mnist() -> Dataset:
    """70,000 pictures of clothes of 28 × 28 pixels, in 10 classes (Zalando; MIT)."""
    site = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
    data = _idx_set("fashion-mnist", site, _FASHION, Path("/usr/share/datasets/fashion-mnist"))
    data.classes = _GARMENTS.split()
    return data


def standardised(data: Dataset) -> Dataset:
    """Shift and scale an image set's inputs to mean 0 and deviation 1 on its training rows."""
    if data.train.scale is None:
        raise InputError("standardise applies to the named image sets.")
    shares = data.train.x.flatten().bincount().numpy() / data.train.x.numel()
    values = np.arange(len(shares))
    mean = float(shares @ values)
    deviation = float(np.sqrt(shares @ (values - mean) ** 2))
    return _scaled(data, deviation, -mean / deviation)


def _scaled(data: Dataset, divisor: float, shift: float = 0.0) -> Dataset:
    data.train = replace(data.train, scale=1 / divisor, shift=shift)
    if data.test is not None:
        data.test = replace(data.test, scale=1 / divisor, shift=shift)
    return data


def _idx_set(
    name: str, site: str, sums: tuple[tuple[str, str], ...], also: Path | None = None
) -> Dataset:
    x, y, x_test, y_test = (
        _read_idx(locate(name, Remote(f"{site}/{file}", f"sha256:{zipped}"), also=also), unzipped)
        for file, (zipped, unzipped) in zip(_IDX_NAMES, sums, strict=True)
    )
    return _scaled(Dataset(x[:, None], y, test=(x_test[:, None], y_test)), 255)


def _read_idx(path: Path, checksum: str) -> np.ndarray:
    try:
        raw = gzip.decompress(path.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Replace or remove it.") from error
    if hashlib.sha256(raw).hexdigest() != checksum:
        raise InputError(f"{path} does not have the published checksum. Replace or remove it.")
    shape = np.frombuffer(raw, ">i4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)
