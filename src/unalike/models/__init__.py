"""Models that size themselves from the data, for `model=`."""

from unalike.models.images import cnn, lenet, resnet, unet
from unalike.models.multimodal import fusion
from unalike.models.sequences import audio, lstm, series, text, transformer
from unalike.models.zoo import linear, mlp

__all__ = [
    "audio",
    "cnn",
    "fusion",
    "lenet",
    "linear",
    "lstm",
    "mlp",
    "resnet",
    "series",
    "text",
    "transformer",
    "unet",
]
