"""Running text, as windows in which each character predicts the next."""

from collections.abc import Mapping, Sequence

import numpy as np

from unalike.core.errors import InputError
from unalike.data.dataset import Dataset, Natural
from unalike.data.targets import IGNORED

DEFAULT_WINDOW = 64


def characters(texts: Mapping[str, str], window: int | None) -> Dataset:
    """Each client's text in windows that do not overlap, so that no test row is trained on."""
    window = window or DEFAULT_WINDOW
    usable = {name: text for name, text in texts.items() if len(text) > 1}
    if not usable:
        raise InputError("There is no text to learn from.")
    alphabet = sorted(set().union(*usable.values()))
    xs, ys = [], []
    for text in usable.values():
        tokens = tokens_of(text, alphabet)
        spare = (0, -(len(tokens) - 1) % window)
        xs.append(np.pad(tokens[:-1], spare).reshape(-1, window))
        ys.append(np.pad(tokens[1:], spare, constant_values=IGNORED).reshape(-1, window))
    data = Dataset(np.concatenate(xs), np.concatenate(ys), task="next-token")
    data.inputs, data.classes = "tokens", ["", *alphabet]
    data.reader = {"kind": "characters", "alphabet": alphabet}
    if len(texts) > 1:
        data.natural = Natural(list(usable), np.repeat(np.arange(len(xs)), list(map(len, xs))))
    if empty := [name for name in texts if name not in usable]:
        data.notes = (f"{len(empty)} clients have no text and are left out, such as {empty[0]}.",)
    return data


def tokens_of(text: str, alphabet: Sequence[str]) -> np.ndarray:
    """Each character's place in the sorted alphabet, from 1; 0 for one that it lacks."""
    points, known = (
        np.frombuffer(t.encode("utf-32-le", "replace"), "<u4") for t in (text, "".join(alphabet))
    )
    return np.where(np.isin(points, known), np.searchsorted(known, points) + 1, 0)
