"""Arrays in files: NumPy's .npz, and LEAF's JSON."""

import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unalike.core.errors import InputError
from unalike.core.rows import Source
from unalike.core.settings import Loading
from unalike.data import opening
from unalike.data.dataset import Dataset, Natural
from unalike.data.holdout import Sites
from unalike.data.media.images import as_images, channels_first
from unalike.data.spool import allocate
from unalike.data.tables.formats import sheet_of
from unalike.data.tables.reading import read_table
from unalike.data.text import tokens_of

MAX_ARCHIVE_BYTES = 2**38
_SYNONYMS = {"images": "x", "features": "x", "labels": "y", "targets": "y", "clients": "client"}
_SYNONYMS |= {"valid": "val", "validation": "val"}


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """The arrays, by a plain form of their names: x_train and train_images are both x."""
    arrays = {}
    with opening.open_archive(path, MAX_ARCHIVE_BYTES) as archive:
        for member in archive.infolist():
            words = member.filename.lower().removesuffix(".npy").split("_")
            words = [_SYNONYMS.get(word, word) for word in words if word != "train"]
            name = "_".join(sorted(words, key=lambda word: word in ("test", "val")))
            if name in arrays:
                raise InputError(f"{path} has two arrays that both mean {name}. Keep one.")
            try:
                arrays[name] = _array(archive, member)
            except ValueError as error:
                raise InputError(f"{path}: {member.filename} cannot be read: {error}.") from error
    return arrays


def inputs_in(arrays: Mapping[str, np.ndarray], suffix: str = "") -> Any:
    """The array x, with pictures' channels first, or the modalities x_NAME; None without them."""
    if (x := arrays.get(f"x{suffix}")) is not None:
        return channels_first(x)
    named = {
        n: v
        for n, v in arrays.items()
        if n.startswith("x_") and n.endswith("_test") == bool(suffix)
    }
    views = {n[2:].removesuffix("_test"): v for n, v in named.items() if not n.endswith("_val")}
    return {
        n: v / np.float32(255) if v.dtype == np.uint8 and v.ndim > 2 else v
        for n, v in views.items()
    } or None


def npz_set(paths: Sequence[Path], sites: Sites, settings: Loading) -> Dataset:
    """One file, or one for each client or split."""
    files = [read_npz(path) for path in paths]
    used = [_used(path, arrays) for path, arrays in zip(paths, files, strict=True)]
    unused = sorted({n for every, own in zip(files, used, strict=True) for n in every.keys() - own})
    pieces: dict[str, list[np.ndarray]] = {}
    for path, own, site, tested in zip(paths, used, sites.ids, sites.tested, strict=True):
        if own.keys() != used[0].keys():
            raise InputError(f"{path} holds {', '.join(own)}, but {paths[0]} {', '.join(used[0])}.")
        if sites.several:
            ends = [end for end in ("", "_test") if f"y{end}" in own]
            own = own | {f"client{end}": np.full(len(own[f"y{end}"]), site) for end in ends}
        for name, values in own.items():
            held = f"{name.removesuffix('_test')}_test"
            pieces.setdefault(held if tested else name, []).append(values)
    arrays = {name: _joined(each, name) for name, each in pieces.items()}
    x, y = inputs_in(arrays), arrays["y"]
    test = (inputs_in(arrays, "_test"), arrays["y_test"]) if "y_test" in arrays else None
    data = Dataset(x, y, test=test, task=settings.task, clients=arrays.get("client"))
    if data.natural is not None and test is not None:
        data.natural = Natural.of(arrays["client"], arrays.get("client_test"))
    data.notes = sites.notes
    if unused:
        data.notes += (f"These arrays are left out: {', '.join(unused)}.",)
    if data.task == "regression" and settings.task is None and not (y % 1).any():
        data.notes += ("y is stored as floats, so this is regression; see --task classification.",)
    pictures = isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.ndim == 4
    return as_images(data) if pictures else data


def _used(path: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The inputs, targets and clients of each split that has targets, which agree in length."""
    names = ["x"] if "x" in arrays else [f"x_{view}" for view in inputs_in(arrays) or ()]
    used: dict[str, np.ndarray] = {}
    for end in ("", "_test") if "y_test" in arrays else ("",):
        if not names or any(name + end not in arrays for name in (*names, "y")):
            raise InputError(
                f"{path} holds {', '.join(arrays) or 'nothing'}. It needs x and y, "
                "and if you like x_test with y_test, and client."
            )
        own = {n + end: arrays[n + end] for n in (*names, "y", "client") if n + end in arrays}
        if len({values.shape[:1] for values in own.values()}) > 1 or not own[f"y{end}"].ndim:
            shapes = ", ".join(f"{name} {values.shape}" for name, values in own.items())
            raise InputError(f"{path}: the arrays need the same number of rows, but are {shapes}.")
        used |= own
    return used


def check_finite(source: Source, where: str) -> None:
    """Arrays are used as given, and one missing value would spoil a whole model."""
    for name, values in (("x", source.x), ("y", source.y)):
        step = max(2**22 // max(values[:1].numel(), 1), 1)
        for start in range(0, len(values), step) if values.is_floating_point() else ():
            if len(found := (~values[start : start + step].isfinite()).nonzero()):
                row, *place = found[0].tolist()
                cell = ", ".join(map(str, (start + row, *place)))
                raise InputError(f"{where}: {name}[{cell}] is not finite. Fill it in.")


def is_leaf(path: Path, settings: Loading) -> bool:
    if opening.suffix_of(path) != ".json":
        return False
    with opening.open_text(path, settings.encoding) as file:
        head = file.read(200).lstrip()
    return head.startswith("{") and any(
        f'"{k}"' in head for k in ("users", "user_data", "num_samples")
    )


def leaf_set(paths: Sequence[Path], sites: Sites, settings: Loading) -> Dataset:
    """Each user is a client."""
    splits: list[dict[str, list[Any]]] = [{"x": [], "y": [], "user": []} for _ in range(2)]
    for path, tested in zip(paths, sites.tested, strict=True):
        split = splits[tested]
        document = opening.parse_json(opening.read_text(path, settings.encoding), str(path))
        try:
            for user, rows in document["user_data"].items():
                if len(rows["x"]) != len(rows["y"]):
                    raise InputError(f"{path}: user {user} has unlike numbers of x and y.")
                for name, values in (*rows.items(), ("user", [user] * len(rows["y"]))):
                    split.get(name, []).extend(values)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} must have user_data, with x and y for each user.") from error
    if not splits[0]["x"]:
        raise InputError(f"{paths[0]} has no rows.")
    splits = [split for split in splits if split["x"]]
    first = splits[0]["x"][0]
    letters = (
        isinstance(first, str)
        and all(len(str(y)) == 1 for y in splits[0]["y"])
        and len({len(x) for x in splits[0]["x"]}) == 1
    )
    if not letters and (
        isinstance(first, str) or (isinstance(first, list) and isinstance(first[-1], str))
    ):
        frames = [
            pd.DataFrame(s | {"x": [x if isinstance(x, str) else x[-1] for x in s["x"]]})
            for s in splits
        ]
        sheets = [sheet_of(frame, str(paths[0])) for frame in frames]
        named = settings.having(target=["y"], client_column="user")
        return read_table(sheets, Sites.splits(len(sheets)), named)
    alphabet = sorted(set().union(*(x for split in splits for x in split["x"]))) if letters else []
    pairs = [
        (_leaf_inputs(split["x"], alphabet, paths[0]), np.asarray(split["y"])) for split in splits
    ]
    whole = pairs[0][1].dtype.kind == "f" and pairs[0][1].ndim == 1 and not (pairs[0][1] % 1).any()
    task = settings.task or ("classification" if whole else None)
    data = Dataset(*pairs[0], test=pairs[1] if len(pairs) > 1 else None, task=task)
    data.natural = Natural.of(*(split["user"] for split in splits))
    data.inputs = "tokens" if letters else "array"
    return data


def _leaf_inputs(rows: list[Any], alphabet: list[str], path: Path) -> np.ndarray:
    try:
        if alphabet:
            return tokens_of("".join(rows), alphabet).reshape(len(rows), -1)
        x = np.asarray(rows, np.float32)
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: every x must hold numbers in one shape ({error}).") from error
    # FEMNIST's pictures are stored flat.
    return x.reshape(-1, 1, 28, 28) if x.shape[1:] == (784,) else x


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    """Read piece by piece, so that a large array never has to fit in memory."""
    form = np.lib.format
    with archive.open(member) as file:
        header = (
            form.read_array_header_1_0
            if form.read_magic(file) == (1, 0)
            else form.read_array_header_2_0
        )
        shape, by_column, dtype = header(file)
        if dtype.hasobject:
            raise ValueError("it holds Python objects, which are never loaded")
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError("it is shorter than its header says")
        array = allocate(shape[::-1] if by_column else shape, dtype)
        octets = array.reshape(-1).view(np.uint8)
        for start in range(0, len(octets), 2**24):
            piece = octets[start : start + 2**24]
            piece[:] = np.frombuffer(file.read(len(piece)), np.uint8)
    return array.T if by_column else array


def _joined(pieces: Sequence[np.ndarray], name: str) -> np.ndarray:
    if len(pieces) == 1:
        return pieces[0]
    if len({piece.shape[1:] for piece in pieces}) > 1:
        raise InputError(f"The files' {name} have unlike shapes: {[p.shape for p in pieces]}.")
    whole = allocate((sum(map(len, pieces)), *pieces[0].shape[1:]), np.result_type(*pieces))
    return np.concatenate(pieces, out=whole)
