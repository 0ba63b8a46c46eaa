"""A set that is drawn, not downloaded."""

from typing import Annotated

import numpy as np
from pydantic import Field

from unalike.core.options import NonNegative, Whole
from unalike.core.seeds import generator
from unalike.core.settings import Loading
from unalike.data.dataset import Dataset
from unalike.data.named import loader
from unalike.data.named.loader import DATASETS, Loader

FEATURES, CLASSES = 60, 10


@DATASETS.register(family="drawn", paper="Li et al., 2020")
def synthetic(
    alpha: NonNegative = 1.0,
    beta: NonNegative = 1.0,
    iid: bool = False,
    clients: Annotated[int, Field(ge=1, le=10_000)] = 30,
    seed: Whole = 0,
) -> Loader:
    """Each client has its own linear rule and its own cloud of 60 features, with 10 classes.

    Client k draws W, b ~ N(u, 1) with u ~ N(0, alpha), and x ~ N(v, diag(j^−1.2)) with v ~ N(B, 1)
    and B ~ N(0, beta); y = argmax(Wx + b). Sizes are log-normal. Since u raises all logits alike,
    alpha changes no label. With `iid`, all share one rule and v = 0.
    """

    def load(settings: Loading) -> Dataset:
        loader.only(settings, "synthetic")
        draw, spread = generator("synthetic", seed), np.arange(1, FEATURES + 1) ** -0.6
        sizes = draw.lognormal(4, 2, clients).clip(max=50_000).astype(int) + 50
        common = draw.normal(size=(FEATURES + 1, CLASSES))
        xs, ys = [], []
        for size in sizes:
            rule = draw.normal(draw.normal(0, alpha), 1, common.shape)
            centre = draw.normal(draw.normal(0, beta), 1, FEATURES)
            rule, centre = (common, 0 * centre) if iid else (rule, centre)
            xs.append(draw.normal(centre, spread, (size, FEATURES)).astype(np.float32))
            ys.append((xs[-1] @ rule[:-1] + rule[-1]).argmax(1))
        owners = np.repeat(np.arange(clients), sizes)
        data = Dataset(np.concatenate(xs), np.concatenate(ys), clients=owners)
        data.classes = [str(label) for label in range(CLASSES)]
        return data

    return Loader(load=load)
