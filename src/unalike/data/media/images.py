"""Pictures, which stay bytes until they are batched."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from unalike.core.errors import InputError
from unalike.data.dataset import Dataset
from unalike.data.spool import allocate

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
# Pictures of one size up to `LARGEST` a side keep it. Any others are resized to `USUAL`.
LARGEST, USUAL = 128, 64
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def image_form(files: Sequence[Any], size: int | None) -> tuple[dict[str, Any], list[str]]:
    """The size and colours in which to read these pictures, and a note if any is resized."""
    sizes: Counter[tuple[int, int]] = Counter()
    grey = True
    for file in files:
        with _opened(file) as picture:
            sizes[picture.size] += 1
            grey &= picture.mode in ("1", "L", "LA", "F") or picture.mode.startswith("I")
    kept = len(sizes) == 1 and max(next(iter(sizes))) <= LARGEST
    chosen = next(iter(sizes)) if kept and size is None else (size or USUAL,) * 2
    resized = len(files) - sizes[chosen]
    notes = [f"{resized:,} images are resized to {chosen[0]} × {chosen[1]}; see --image-size."]
    return {"kind": "images", "size": list(chosen), "grey": grey}, notes if resized else []


def read_images(files: Sequence[Any], form: Mapping[str, Any]) -> np.ndarray:
    """Paths, open files or PIL images as (pictures, channels, height, width)."""
    width, height = form["size"]
    x = allocate((len(files), 1 if form["grey"] else 3, height, width), np.uint8)
    for row, file in zip(x, files, strict=True):
        with _opened(file) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I") or picture.mode == "F":
                # Pillow would cut 16 bits off at 255.
                factor = 255 if picture.mode == "F" else 1 / 257
                picture = Image.fromarray(
                    (np.asarray(picture) * factor).clip(0, 255).round().astype("u1")
                )
            picture = picture.convert("L" if form["grey"] else "RGB").resize((width, height))
            row[:] = np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)
    return x


def read_masks(files: Sequence[Any], form: Mapping[str, Any]) -> tuple[np.ndarray, list[str]]:
    """Label masks, with each grey value or colour as a class, in rising order."""
    width, height = form["size"]
    y = allocate((len(files), height, width), np.uint8)
    places: dict[int, int] = {}
    for row, file in zip(y, files, strict=True):
        with _opened(file) as stored:
            picture = ImageOps.exif_transpose(stored).resize(
                (width, height), Image.Resampling.NEAREST
            )
            values = np.atleast_3d(np.asarray(picture))[..., :3].astype(np.int64)
        grey = (values == values[..., :1]).all(-1)
        packed = np.where(grey, values[..., 0], values @ 256 ** np.arange(values.shape[-1]) + 2**24)
        found, inverse = np.unique(packed, return_inverse=True)
        codes = np.array([places.setdefault(value, len(places)) for value in found.tolist()])
        if len(places) > 256:
            raise InputError(f"{file}: the masks have more than 256 values. Save them as PNG.")
        row[:] = codes[inverse].reshape(row.shape)
    ranks = np.argsort(np.argsort(list(places))).astype(np.uint8)
    for row in y:
        row[:] = ranks[row]
    names = [
        str(v) if v < 2**24 else f"#{v.to_bytes(4, 'little')[:3].hex()}" for v in sorted(places)
    ]
    return y, names


def channels_first(x: np.ndarray) -> np.ndarray:
    """Pictures of bytes as (pictures, channels, height, width); anything else as it is."""
    if x.dtype != np.uint8 or x.ndim not in (3, 4):
        return x
    if x.ndim == 3:
        return x[:, None]
    return x.transpose(0, 3, 1, 2) if x.shape[3] in (1, 3, 4) and x.shape[1] > 4 else x


def as_images(data: Dataset, divisor: float = 255, shift: float = 0.0) -> Dataset:
    """Mark a data set as pictures, whose bytes are scaled when they are batched."""
    data.inputs = "image"
    data.train = replace(data.train, scale=1 / divisor, shift=shift)
    if data.test is not None:
        data.test = replace(data.test, scale=1 / divisor, shift=shift)
    return data


def standardised(data: Dataset) -> Dataset:
    """Shift and scale pictures to mean 0 and deviation 1 on the rows outside any test split."""
    if data.train.scale is None:
        raise InputError("standardise applies to images. Tables are always standardised.")
    counts = sum(
        rows.flatten().bincount(minlength=256).numpy() for rows in data.train.x.split(1024)
    )
    shares, values = counts / data.train.x.numel(), np.arange(256)
    mean = float(shares @ values)
    deviation = float(np.sqrt(shares @ (values - mean) ** 2)) or 1.0
    return as_images(data, deviation, -mean / deviation)


@contextmanager
def _opened(file: Any) -> Iterator[Image.Image]:
    if isinstance(file, Image.Image):
        yield file
        return
    try:
        with Image.open(file, formats=_FORMATS) as picture:
            yield picture
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{file} cannot be read as an image ({error}). Replace or remove it."
        ) from error
