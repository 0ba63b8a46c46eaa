"""Models for text, series and audio."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unalike.core.errors import InputError
from unalike.core.options import BelowOne, Count, Counts
from unalike.core.rows import Schema
from unalike.models.zoo import MODELS, Blueprint, dense


class Reader(nn.Module):
    """Embeds each step and runs a `core` that never looks ahead.

    It then predicts at every step (the next token), at the last (a series), or from the mean.
    """

    def __init__(self, name: str, data: Schema, width: int, core: nn.Module, size: int) -> None:
        super().__init__()
        self.tokens = len(data.shape) == 1
        if len(data.shape) > 2 or (self.tokens and not data.vocabulary):
            raise InputError(f"{name} needs text or a series, but a row has shape {data.shape}.")
        self.by_band, self.every_step = data.inputs == "audio", data.task == "next-token"
        self.embed: nn.Module
        if self.tokens:
            self.embed = nn.Embedding(data.vocabulary, width)
            # Small embeddings under a normalisation learn fast enough for plain SGD.
            nn.init.normal_(self.embed.weight, std=0.02)
        else:
            self.embed = nn.Linear(data.shape[0 if self.by_band else 1], width)
        self.core, self.norm = core, nn.LayerNorm(size)
        self.head = nn.Linear(size, data.outputs)

    def forward(self, x: Tensor) -> Tensor:
        steps = self.core(self.embed(x.mT if self.by_band else x))
        if self.tokens and not self.every_step:
            real = (x > 0).unsqueeze(2)
            steps = (steps * real).sum(1) / real.sum(1).clamp(min=1)
        elif not self.every_step:
            steps = steps.mean(1) if self.by_band else steps[:, -1]
        return self.head(self.norm(steps))


class Recent(nn.Module):
    """A dense layer over each step and the few before it."""

    def __init__(self, width: int, size: int, steps: int) -> None:
        super().__init__()
        self.norm, self.mix, self.steps = nn.LayerNorm(width), nn.Linear(width * steps, size), steps

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(self.norm(x), (0, 0, self.steps - 1, 0))
        return F.relu(
            self.mix(torch.cat([padded[:, k : k + x.shape[1]] for k in range(self.steps)], 2))
        )


class Recurrent(nn.Module):
    def __init__(self, width: int, cells: nn.RNNBase) -> None:
        super().__init__()
        self.norm, self.cells = nn.LayerNorm(width), cells

    def forward(self, x: Tensor) -> Tensor:
        return self.cells(self.norm(x))[0]


class Attention(nn.Module):
    def __init__(self, steps: int, width: int, make: Callable[[], nn.Module], layers: int) -> None:
        super().__init__()
        self.places = nn.Parameter(0.02 * torch.randn(steps, width))
        self.norm, self.layers = nn.LayerNorm(width), nn.ModuleList(make() for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        x = self.norm(x + self.places[: x.shape[1]])
        for layer in self.layers:
            x = layer(x, later, is_causal=True)
        return x


@MODELS.register(family="text", paper="Joulin et al., 2017; Bengio et al., 2003")
def text(width: Count = 64, context: Count = 4) -> Blueprint:
    """Classifies a text by the mean of its words' embeddings.

    For the next token, it is a dense layer over the last `context` tokens.
    """

    def build(data: Schema) -> nn.Module:
        if data.task != "next-token":
            return Reader("text", data, width, nn.Identity(), width)
        each = max(width // context, 1)
        return Reader("text", data, each, Recent(each, width, context), width)

    return Blueprint(build=build)


@MODELS.register(family="text and series", paper="Hochreiter and Schmidhuber, 1997")
def lstm(
    hidden: Count = 64,
    layers: Count = 1,
    width: Count = 32,
    cell: Literal["lstm", "gru"] = "lstm",
    dropout: BelowOne = 0.0,
) -> Blueprint:
    """A recurrent network over steps that are embedded in `width` values."""

    def build(data: Schema) -> nn.Module:
        kind = nn.LSTM if cell == "lstm" else nn.GRU
        cells = kind(width, hidden, layers, batch_first=True, dropout=dropout * (layers > 1))
        return Reader("lstm", data, width, Recurrent(width, cells), hidden)

    return Blueprint(build=build)


@MODELS.register(family="text and series", paper="Vaswani et al., 2017")
def transformer(
    width: Count = 64, layers: Count = 2, heads: Count = 4, dropout: BelowOne = 0.0
) -> Blueprint:
    """A small causal transformer, with learned positions."""
    if width % heads:
        raise InputError(f"transformer: width {width} is not a multiple of {heads} heads.")

    def layer() -> nn.Module:
        return nn.TransformerEncoderLayer(
            width, heads, 2 * width, dropout, batch_first=True, norm_first=True
        )

    def build(data: Schema) -> nn.Module:
        steps = data.shape[-1 if data.inputs == "audio" else 0]
        return Reader("transformer", data, width, Attention(steps, width, layer, layers), width)

    return Blueprint(build=build)


@MODELS.register(family="text and series")
def series(width: Count = 16, hidden: Count = 64) -> Blueprint:
    """Reduces each step of a window to `width` values, then reads all steps with a dense layer."""

    def build(data: Schema) -> nn.Module:
        if len(data.shape) != 2:
            raise InputError(
                f"series needs windows, but a row has shape {data.shape}. Add --window."
            )
        steps, values = data.shape
        return nn.Sequential(nn.Linear(values, width), *dense(steps * width, (hidden,), data))

    return Blueprint(build=build)


@MODELS.register(family="audio")
def audio(channels: Counts = (64, 64, 64)) -> Blueprint:
    """Strided convolutions along the frames of a spectrogram, and their mean over time."""

    def build(data: Schema) -> nn.Module:
        if len(data.shape) != 2:
            raise InputError(f"audio needs spectrograms, but a row has shape {data.shape}.")
        layers: list[nn.Module] = []
        for inputs, outputs in zip((data.shape[0], *channels), channels, strict=False):
            layers += [nn.Conv1d(inputs, outputs, 5, 2, 2), nn.GroupNorm(1, outputs), nn.ReLU()]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), *dense(channels[-1], (), data))

    return Blueprint(build=build)
