"""Sharing rows, and making them up."""

import numpy as np
import torch
from scenario import Sample, Scenario
from scipy import ndimage

import unalike as ua

DIGITS = Sample("mnist", 2000, side=14)
TWO_CLASSES = {"skew": "pathological:classes=2", "clients": 10, "rounds": 10, "batch_size": 20}
# Each style's angle in degrees, contrast and brightness.
STYLES = [(0, 1.0, 0.0), (15, 0.5, 0.0), (30, 0.7, 0.3), (45, 1.0, 0.2)]
UNSEEN = (60, 0.4, 0.5)


def long_tailed():
    """mnist at 14 × 14 pixels, with from 600 training rows of digit 0 down to 20 of digit 9"""
    whole = Sample("mnist", 7000, side=14)()
    x, y = whole.train.x, whole.train.y
    rows = torch.cat([torch.where(y == c)[0][: round(600 / 30 ** (c / 9))] for c in range(10)])
    return ua.Dataset(x[rows], y[rows], test=(whole.test.x, whole.test.y))


def styled(x, style):
    angle, contrast, brightness = style
    return contrast * ndimage.rotate(x.numpy(), angle, (2, 3), False, order=1) + brightness


def unseen_style():
    """mnist at 14 × 14 pixels, with 500 rows for each of four clients, and 2,000 test rows"""
    whole = DIGITS()
    x = np.concatenate([styled(*each) for each in zip(whole.train.x.chunk(4), STYLES, strict=True)])
    data = ua.Dataset(x, whole.train.y, test=(styled(whole.test.x, UNSEEN), whole.test.y))
    return ua.Federation.from_indices(data, np.split(np.arange(len(x)), 4))


SCENARIOS = [
    Scenario(
        title="Label skew, met with other clients' data",
        about="Each client holds two of the ten digits. Only `data-sharing` uses the public rows, "
        "and `data-sharing` and `faug` take more steps in an epoch, since they add rows.",
        data=DIGITS,
        settings=TWO_CLASSES | {"model": "mlp:hidden=32", "public": 0.1, "lr": 0.3},
        methods=["data-sharing", "fedmix", "faug"],
    ),
    Scenario(
        title="Label skew, met with rows made from the model",
        about="Each client holds two of the ten digits, and the model has BatchNorm.",
        data=DIGITS,
        settings=TWO_CLASSES | {"model": "mlp:hidden=32,norm=batch", "rounds": 6, "lr": 0.1},
        methods=["fed-zdac", "fed-zdas"],
        trials=4,
    ),
    Scenario(
        title="Classes that are rare everywhere",
        about="Clients are alike, but the whole federation has few rows of the higher digits.",
        data=long_tailed,
        settings={
            "clients": 10,
            "skew": "iid",
            "model": "mlp:hidden=32",
            "rounds": 20,
            "batch_size": 20,
            "lr": 0.3,
        },
        methods=["vanilla-aug"],
        score="balanced_accuracy",
    ),
    Scenario(
        title="A server that is short of some classes",
        about="The server's labelled rows are a tenth of a long-tailed set. With `per_class=0` it "
        "trains on those alone. FedAvg uses all the other rows, and sends models in every round.",
        data=long_tailed,
        settings={
            "clients": 10,
            "skew": "iid",
            "public": 0.1,
            "model": "mlp:hidden=32",
            "rounds": 20,
            "batch_size": 20,
            "lr": 0.3,
        },
        methods=["xor-mixup"],
        baselines=("fedavg", "xor-mixup:per_class=0"),
        score="balanced_accuracy",
    ),
    Scenario(
        title="A style that no client has",
        about="Each client's pictures have their own angle (0° to 45°), contrast and brightness. "
        "The test pictures are turned further (60°), and are paler and brighter than any.",
        data=unseen_style,
        settings={"model": "mlp:hidden=32", "rounds": 10, "batch_size": 20, "lr": 0.1},
        methods=["statmix", "fa-fdg"],
    ),
    Scenario(
        title="Feature skew, with few rows",
        about="Each of five clients has 100 pictures, turned by its own angle. With `strength=0`, "
        "FRAug only keeps BatchNorm private.",
        data=Sample("mnist", 500, side=14),
        settings={
            "skew": "iid+rotate:groups=5,degrees=100",
            "clients": 5,
            "model": "mlp:hidden=32,norm=batch",
            "rounds": 20,
            "batch_size": 20,
            "lr": 0.3,
        },
        methods=["fraug"],
        baselines=("fedavg", "fraug:strength=0"),
        judged="personal",
        trials=4,
    ),
    Scenario(
        title="Learning from a private generator",
        about="Five like clients. `fl-gan` buys differential privacy for each row, which FedAvg "
        "lacks, so this shows a price. It ends at ε = 3.2 for δ = 1e-5. The last row is the "
        "same without the noise.",
        data=Sample("mnist", 5000, side=14),
        settings={
            "skew": "iid",
            "clients": 5,
            "model": "mlp:hidden=32",
            "rounds": 10,
            "batch_size": 50,
            "lr": 0.1,
        },
        methods=["fl-gan", "fl-gan:noise=0,epsilon=none"],
        trials=4,
    ),
]
