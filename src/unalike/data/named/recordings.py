"""Named sets of recordings."""

import hashlib
import io
from pathlib import PurePosixPath

import numpy as np

from unalike.core.settings import Loading
from unalike.data.dataset import Dataset, Natural
from unalike.data.downloads import Remote, locate
from unalike.data.named import loader
from unalike.data.named.loader import DATASETS, Loader
from unalike.data.opening import open_archive

# The site packs its archives anew, so the checksum is that of the recordings, in order of name.
_ARCHIVE = Remote(
    "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/26eb9aa.zip",
    None,
    "recordings.zip",
)
_RECORDINGS = "ddb17656a0bca4c5ddace082be188ca630516dc2ef1110afe3c4e9cc71173de4"


@DATASETS.register(family="audio")
def fsdd() -> Loader:
    """3,000 spoken digits by six speakers (Free Spoken Digit Dataset, Jackson; CC BY-SA 4.0)."""

    def load(settings: Loading) -> Dataset:
        from unalike.data.media.folders import media_set

        loader.only(settings, "fsdd", "client_column")
        loader.check_client_column(settings, "fsdd", "speaker")
        with open_archive(path := locate("fsdd", _ARCHIVE), 2**30) as archive:
            names = sorted(
                n for n in archive.namelist() if PurePosixPath(n).match("recordings/*.wav")
            )
            sounds = [archive.read(name) for name in names]
        loader.verify(path, hashlib.sha256(b"".join(sounds)).hexdigest(), _RECORDINGS)
        digit, speaker, take = np.array([PurePosixPath(name).stem.split("_") for name in names]).T
        splits = [np.flatnonzero((take.astype(int) < 5) == tests) for tests in (False, True)]
        files = [[io.BytesIO(sounds[k]) for k in rows] for rows in splits]
        data = media_set("audio", files, [digit[rows].astype(int) for rows in splits], settings)
        data.natural = Natural.of(*(speaker[rows] for rows in splits))
        return data

    return Loader(load=load)
