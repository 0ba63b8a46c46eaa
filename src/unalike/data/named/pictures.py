"""Named sets of pictures."""

import gzip
import tarfile
import zipfile
from pathlib import Path
from typing import Literal

import numpy as np

from unalike.core.settings import Loading
from unalike.data.dataset import Dataset, Natural
from unalike.data.downloads import Remote, locate
from unalike.data.media.images import as_images
from unalike.data.named import loader
from unalike.data.named.loader import DATASETS, GITHUB, Loader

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
_WRITERS = Remote(
    f"{GITHUB}/facebookresearch/qmnist/9406136/qmnist-train-labels-idx2-int.gz",
    "2c05dc77f6b916b38e455e97ab129a42a444f3dbef09b278a366f82904e0dd9f",
)
ARCHIVES = {
    "cifar10": Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "cifar100": Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
    "emnist": Remote(
        "https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip",
        "fb9bb67e33772a9cc0b895e4ecf36d2cf35be8b709693c3564cea2a019fcda8e",
    ),
}


@DATASETS.register(family="images")
def digits() -> Loader:
    """1,797 handwritten digits of 8 × 8 pixels, bundled with scikit-learn (Alpaydin and Kaynak)."""

    def load(settings: Loading) -> Dataset:
        from sklearn.datasets import load_digits

        loader.only(settings, "digits")
        bunch = load_digits()
        return as_images(Dataset(bunch.images[:, None].astype(np.uint8), bunch.target), 16)

    return Loader(load=load)


@DATASETS.register(family="images")
def mnist() -> Loader:
    """70,000 handwritten digits of 28 × 28 pixels (LeCun, Cortes and Burges; CC BY-SA 3.0).

    With `--client-column writer`, the 539 writers of the training rows are the clients (from
    QMNIST, by Yadav and Bottou). The official test rows are other people's, so some of each
    writer's own are held out in their place.
    """

    def load(settings: Loading) -> Dataset:
        loader.only(settings, "mnist", "client_column")
        loader.check_client_column(settings, "mnist", "writer")
        data = _idx_set("mnist", "https://storage.googleapis.com/cvdf-datasets/mnist", _MNIST)
        if settings.client_column:
            raw = gzip.decompress(loader.checked("mnist", _WRITERS).read_bytes())
            data.test, data.natural = None, Natural.of(_idx(raw)[:, 2])
        return data

    return Loader(load=load)


@DATASETS.register(family="images")
def fashion_mnist() -> Loader:
    """70,000 pictures of clothes of 28 × 28 pixels, in 10 classes (Zalando; MIT)."""

    def load(settings: Loading) -> Dataset:
        loader.only(settings, "fashion-mnist")
        site = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
        data = _idx_set("fashion-mnist", site, _FASHION, Path("/usr/share/datasets/fashion-mnist"))
        data.classes = _GARMENTS.split()
        return data

    return Loader(load=load)


@DATASETS.register(family="images")
def cifar10() -> Loader:
    """60,000 colour pictures of 32 × 32 pixels, in 10 classes (Krizhevsky)."""
    return Loader(load=lambda settings: _cifar("cifar10", settings, 0, "batches.meta.txt"))


@DATASETS.register(family="images")
def cifar100(labels: Literal["fine", "coarse"] = "fine") -> Loader:
    """60,000 colour pictures of 32 × 32 pixels, in 100 fine or 20 coarse classes (Krizhevsky)."""
    place, names = int(labels == "fine"), f"{labels}_label_names.txt"
    return Loader(load=lambda settings: _cifar("cifar100", settings, place, names))


@DATASETS.register(family="images")
def emnist(
    split: Literal["balanced", "byclass", "bymerge", "letters", "digits", "mnist"] = "balanced",
) -> Loader:
    """Handwritten letters and digits of 28 × 28 pixels, from NIST (Cohen and others)."""

    def load(settings: Loading) -> Dataset:
        loader.only(settings, "emnist")
        with zipfile.ZipFile(loader.checked("emnist", ARCHIVES["emnist"])) as archive:
            x, y, x_test, y_test = (
                _idx(
                    gzip.decompress(
                        archive.read(f"gzip/emnist-{split}-{n.replace('t10k', 'test')}")
                    )
                )
                for n in _IDX_NAMES
            )
        # The pictures are stored transposed, and letters are numbered from 1.
        x, x_test = (images.transpose(0, 2, 1)[:, None] for images in (x, x_test))
        first = int(split == "letters")
        return as_images(Dataset(x, y - first, test=(x_test, y_test - first)))

    return Loader(load=load)


def _cifar(name: str, settings: Loading, label: int, names: str) -> Dataset:
    """Each record is one label (CIFAR-10) or two (CIFAR-100), then three planes of pixels."""
    loader.only(settings, name)
    size = 3072 + (1 if name == "cifar10" else 2)
    with tarfile.open(loader.checked(name, ARCHIVES[name])) as archive:
        members = ((Path(m.name).name, archive.extractfile(m)) for m in archive if m.isfile())
        files = {member: file.read() for member, file in members if file is not None}
    pairs = []
    for tests in (False, True):
        chosen = [n for n in sorted(files) if n.endswith(".bin") and n.startswith("test") == tests]
        records = np.frombuffer(b"".join(files[n] for n in chosen), np.uint8).reshape(-1, size)
        pairs.append((records[:, -3072:].reshape(-1, 3, 32, 32), records[:, label]))
    data = as_images(Dataset(*pairs[0], test=pairs[1]))
    data.classes = files[names].decode().split()
    return data


def _idx_set(
    name: str, site: str, sums: tuple[tuple[str, str], ...], also: Path | None = None
) -> Dataset:
    x, y, x_test, y_test = (
        _idx(loader.unzipped(locate(name, Remote(f"{site}/{file}", zipped), also=also), content))
        for file, (zipped, content) in zip(_IDX_NAMES, sums, strict=True)
    )
    return as_images(Dataset(x[:, None], y, test=(x_test[:, None], y_test)))


def _idx(raw: bytes) -> np.ndarray:
    shape = np.frombuffer(raw, ">i4", count=raw[3], offset=4)
    return np.frombuffer(raw, {8: "u1", 12: ">i4"}[raw[2]], offset=4 + 4 * raw[3]).reshape(shape)
