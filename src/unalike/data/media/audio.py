"""Recordings, as log-mel spectrograms of one length."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from unalike.core.errors import InputError, require
from unalike.data.spool import allocate

SUFFIXES = (".wav", ".flac", ".ogg", ".mp3", ".aiff", ".aif")
BANDS, HIGHEST_RATE, LONGEST_SECONDS = 40, 16_000, 30
# A frame takes 32 ms, and the next starts 16 ms later.
_FRAME_SECONDS = 0.032


def audio_form(files: Sequence[Any], training: int) -> tuple[dict[str, Any], list[str]]:
    """The rate and length that the first `training` recordings call for, and a note on cuts."""
    rates, lengths = [], []
    for file in files:
        with _opened(file) as sound:
            rates.append(sound.samplerate)
            lengths.append(sound.frames / sound.samplerate)
    rate, usual = min(max(rates[:training]), HIGHEST_RATE), np.quantile(lengths[:training], 0.95)
    seconds = float(np.clip(np.ceil(10 * usual) / 10, 0.2, LONGEST_SECONDS))
    cut = sum(length > seconds for length in lengths)
    notes = [f"{cut:,} recordings are cut to their first {seconds:g} s."] if cut else []
    return {"kind": "audio", "rate": rate, "seconds": seconds}, notes


def read_audio(files: Sequence[Any], form: Mapping[str, Any]) -> np.ndarray:
    """Paths or open files as (recordings, bands, frames), each relative to its loudest point."""
    from scipy.signal import resample_poly

    rate, length = form["rate"], round(form["rate"] * form["seconds"])
    size = 2 * round(rate * _FRAME_SECONDS / 2)
    x = allocate((len(files), BANDS, length // (size // 2) + 1), np.float16)
    for row, file in zip(x, files, strict=True):
        with _opened(file) as sound:
            frames = math.ceil(form["seconds"] * sound.samplerate)
            wave = sound.read(frames, "float32", always_2d=True, fill_value=0).mean(1)
            wave = resample_poly(wave, rate, sound.samplerate)[:length]
        signal, window = torch.from_numpy(wave).float(), torch.hann_window(size)
        power = torch.stft(signal, size, size // 2, window=window, return_complex=True).abs() ** 2
        levels = (_filters(rate, size) @ power + 1e-12).log10()
        # The top 60 dB, from 0 to 2. Silence and padding are 0.
        row[:] = ((levels - levels.max().clamp(min=-6)) / 3 + 2).clamp(min=0).numpy()
    return x


@functools.cache
def _filters(rate: int, size: int) -> torch.Tensor:
    """Triangles that are evenly spaced on the mel scale."""
    edges = 700 * np.expm1(np.linspace(0, np.log1p(rate / 2 / 700), BANDS + 2))
    hertz = np.fft.rfftfreq(size, 1 / rate)
    rows = [np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(BANDS)]
    return torch.tensor(np.array(rows), dtype=torch.float32)


@contextmanager
def _opened(file: Any) -> Iterator[Any]:
    soundfile = require("soundfile", extra="audio")
    if hasattr(file, "seek"):
        file.seek(0)
    try:
        with soundfile.SoundFile(file) as sound:
            yield sound
    except soundfile.SoundFileError as error:
        raise InputError(
            f"{file} cannot be read as audio ({error}). Replace or remove it."
        ) from error
