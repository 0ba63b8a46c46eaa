"""Data that is already in Python: DataFrames, torch data sets and Hugging Face data sets."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from unalike.core.errors import InputError
from unalike.core.settings import Loading
from unalike.data.dataset import Dataset, Natural
from unalike.data.media.folders import media_set
from unalike.data.media.images import as_images
from unalike.data.spool import allocate
from unalike.data.tables.formats import sheet_of
from unalike.data.tables.reading import read_table
from unalike.data.tables.sheet import find, key


def read_object(thing: Any, settings: Loading) -> Dataset:
    """A list or dict of DataFrames or of torch data sets has one for each client."""
    if type(thing).__module__.startswith("datasets."):
        return _hugging_face(thing, settings)
    named = dict(enumerate(thing)) if isinstance(thing, list | tuple) else thing
    sites = {str(k): v for k, v in named.items()} if isinstance(named, Mapping) else {"": thing}
    if sites and all(isinstance(site, pd.DataFrame) for site in sites.values()):
        sheets = [sheet_of(frame, f"DataFrame {name}".strip()) for name, frame in sites.items()]
        return read_table(sheets, list(sites), settings)
    if sites and all(isinstance(site, torch.utils.data.Dataset) for site in sites.values()):
        return _torch(sites, settings)
    raise InputError(
        f"Data is a name, a path, a DataFrame, or a torch or Hugging Face data set, not a "
        f"{type(thing).__name__}. Wrap arrays as Dataset(x, y)."
    )


def _torch(sites: Mapping[str, Any], settings: Loading) -> Dataset:
    """Each item is read once, so a random transform is drawn once: use `augment` in its place."""
    listed = [
        list(s) if isinstance(s, torch.utils.data.IterableDataset) else s for s in sites.values()
    ]
    sizes = list(map(len, listed))
    items = (site[k] for site, size in zip(listed, sizes, strict=True) for k in range(size))
    x: Any = None
    y = []
    for row, item in enumerate(items):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"Item {row} of the data set must be a pair, (input, target).")
        y.append(np.asarray(item[1]))
        if isinstance(item[0], Image.Image):
            (x := x or []).append(item[0])
            continue
        values = np.asarray(item[0])
        x = allocate((sum(sizes), *values.shape), values.dtype) if x is None else x
        if values.shape != x.shape[1:]:
            raise InputError(f"Item {row} has shape {values.shape}, but the first {x.shape[1:]}.")
        x[row] = values
    if x is None:
        raise InputError("The data set has no rows.")
    if isinstance(x, list):
        data = media_set("images", [x], [y], settings)
    else:
        data = Dataset(x, y, task=settings.task)
        data = as_images(data) if x.dtype == np.uint8 and x.ndim == 4 else data
    if len(sites) > 1:
        data.natural = Natural(list(sites), np.repeat(np.arange(len(sites)), sizes))
    return data


def _hugging_face(thing: Any, settings: Loading) -> Dataset:
    splits, notes = [thing], []
    if isinstance(thing, Mapping):
        if "train" not in thing:
            raise InputError(f"The splits {', '.join(thing)} have none named train. Pass one.")
        used = ["train", *[name for name in ("test", "validation") if name in thing][:1]]
        splits = [thing[name] for name in used]
        notes = [f"The split {name} is left out." for name in thing if name not in used]
    if not hasattr(splits[0], "__len__"):
        raise InputError("A streamed data set has no end. Load it without streaming.")
    features = splits[0].features
    labelled = [name for name, feature in features.items() if hasattr(feature, "names")]
    if settings.target is None and len(labelled) == 1:
        settings = settings.having(target=labelled)
    frames = [split.with_format("arrow")[:].to_pandas() for split in splits]
    for frame in frames:
        for name in labelled:
            frame[name] = frame[name].map(dict(enumerate(features[name].names)))
    media = {
        n: type(f).__name__ for n, f in features.items() if type(f).__name__ in ("Image", "Audio")
    }
    if media:
        data = _with_media(frames, media, settings)
    else:
        sheets = [sheet_of(frame, "The data set") for frame in frames]
        data = read_table(sheets[:1], ["0"], settings, test=sheets[1] if len(sheets) > 1 else None)
    data.notes += tuple(notes)
    return data


def _with_media(
    frames: Sequence[pd.DataFrame], media: Mapping[str, str], settings: Loading
) -> Dataset:
    titles = {key(name): name for name in frames[0]}
    if settings.target is None:
        raise InputError(f"Name the column to predict with target=, among {', '.join(frames[0])}.")
    wanted = [settings.target[0], *filter(None, [settings.client_column])]
    target, *client = (titles[k] for k in find(wanted, list(frames[0]), where="The data set"))
    column, kind = next(iter(media.items()))
    files = [
        [io.BytesIO(c["bytes"]) if c["bytes"] else c["path"] for c in f[column]] for f in frames
    ]
    targets = [np.array(frame[target].tolist()) for frame in frames]
    data = media_set("images" if kind == "Image" else "audio", files, targets, settings)
    if client:
        data.natural = Natural.of(*(frame[client[0]].to_numpy() for frame in frames))
    if unused := [name for name in frames[0] if name not in (column, target, *client)]:
        data.notes += (f"These columns are left out: {', '.join(unused)}.",)
    return data
