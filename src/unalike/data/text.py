"""Running text, as windows in which each character predicts the next."""

import math
from collections.abc import Sequence

import numpy as np

from unalike.core.errors import InputError
from unalike.data.dataset import Dataset
from unalike.data.holdout import Sites
from unalike.data.targets import IGNORED

DEFAULT_WINDOW = 64


def characters(texts: Sequence[str], sites: Sites, window: int | None) -> Dataset:
    """Each site's text in windows that do not overlap, so that no test row is trained on."""
    splits = [
        [text for text, tested in zip(texts, sites.tested, strict=True) if tested == held]
        for held in (False, True)
    ]
    if all(len(text) < 2 for text in splits[0]):
        raise InputError("There is no text to learn from.")
    window, alphabet = window or DEFAULT_WINDOW, sorted(set().union(*texts))
    train, test = (_windows(split, alphabet, window) for split in splits)
    data = Dataset(*train, test=test if len(test[0]) else None, task="next-token")
    data.inputs, data.classes = "tokens", ["", *alphabet]
    data.reader = {"kind": "characters", "alphabet": alphabet}
    sizes = [math.ceil(max(len(text) - 1, 0) / window) for text in texts]
    data.natural, data.notes = sites.natural(sizes), sites.notes
    if empty := [name for name, size in zip(sites.ids, sizes, strict=True) if not size]:
        data.notes += (f"{len(empty)} clients have no text and are left out, such as {empty[0]}.",)
    return data


def _windows(
    texts: Sequence[str], alphabet: Sequence[str], window: int
) -> tuple[np.ndarray, np.ndarray]:
    xs, ys = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for text in filter(None, texts):
        tokens = tokens_of(text, alphabet)
        spare = (0, -(len(tokens) - 1) % window)
        xs.append(np.pad(tokens[:-1], spare))
        ys.append(np.pad(tokens[1:], spare, constant_values=IGNORED))
    return np.concatenate(xs).reshape(-1, window), np.concatenate(ys).reshape(-1, window)


def tokens_of(text: str, alphabet: Sequence[str]) -> np.ndarray:
    """Each character's place in the sorted alphabet, from 1; 0 for one that it lacks."""
    points, known = (
        np.frombuffer(t.encode("utf-32-le", "replace"), "<u4") for t in (text, "".join(alphabet))
    )
    return np.where(np.isin(points, known), np.searchsorted(known, points) + 1, 0)
