"""FRAug."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.message import Message
from unalike.core.method import Method, method
from unalike.core.model import Model
from unalike.core.options import NonNegative, Share
from unalike.core.part import Part
from unalike.core.replies import Replies
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.core.training import Phase, Phases, Step
from unalike.methods.blocks.classes import class_counts, class_means
from unalike.methods.blocks.distillation import soft_cross_entropy
from unalike.methods.blocks.features import common_width, nearest_obstacles
from unalike.methods.blocks.generators import HIDDEN, NOISE, one_hot, side_model
from unalike.methods.blocks.inputs import picks
from unalike.methods.blocks.weights import PrivateNorms


@dataclass(frozen=True, kw_only=True)
class FeatureAugmentation(Part):
    strength: float
    ramp: float
    alpha: float
    beta: float
    channels = (
        Channel(
            "embedder",
            "a generator of each class's features down, its change up",
            up="mean",
            down=True,
            reveals="statistics",
        ),
    )
    requires = (needs.CLASSES, needs.BODY, needs.ROUTING)
    couples_rows = True

    def check(self, setup: Setup) -> Iterable[str]:
        return nearest_obstacles(setup)

    def start(self, server: Server) -> None:
        server.state["generator"] = _partners(server.setup)["generator"].weights

    def send(self, server: Server) -> Message:
        return {"embedder": server.state["generator"]}

    def train(self, client: Client) -> Phases:
        setup, sent, counts = client.setup, client.inbox["embedder"], class_counts(client)
        if not client.state:
            features = client.infer(client.model).features
            client.state["means"] = {"means": class_means(features, client.data.y, len(counts))}
        kept = {"generator": sent, **client.state}
        partners = {name: m.having(kept.get(name)) for name, m in _partners(setup).items()}
        ratio = self.strength * math.exp(self.ramp * min(client.round - setup.rounds, 0))
        client.given.update(
            ratio=ratio,
            classes=counts.argsort(descending=True, stable=True),
            held=(counts > 0).sum(),
        )
        yield Phase(partners=partners)
        client.outbox["embedder"] = partners.pop("generator").weights - sent
        client.state.update({name: model.weights for name, model in partners.items()})

    def objective(self, step: Step) -> Tensor:
        loss, given, rows = step.setup.task.loss, step.given, len(step.y)
        classes, ratio = step.setup.schema.outputs, given["ratio"]
        model, real = step.model(), step.output.features.detach()
        head = [model.weights[name] for name in model.architecture.head]
        fixed = [weight.detach() for weight in head]

        # The first half goes with the batch's rows; the second with class means, drawn evenly.
        y = torch.cat([step.y, given["classes"][picks(step, given["held"], rows)]])
        codes = one_hot(y, classes, real)
        means = step.run(step.model("means"), torch.cat([real, codes[:rows]], 1)).logits
        bases = torch.cat([real, means[y[rows:]]])
        noise = step.random(rows, 2, NOISE).transpose(0, 1).flatten(0, 1)
        made = step.run(step.model("generator"), torch.cat([noise, codes], 1)).logits
        shifts = step.run(step.model("adapter"), torch.cat([made.detach(), codes], 1)).logits

        made, adapted = made[rows:], bases + shifts
        apart, *near = discrepancy(
            torch.cat([made, adapted]).unflatten(0, (3, rows)),
            torch.cat([real, bases]).unflatten(0, (3, rows)),
        )
        synthetic = loss(F.linear(bases + ratio * shifts.detach(), *head), y).mean()
        generator = loss(F.linear(made, *fixed), y[rows:]).mean() - self.alpha * apart
        logits = F.linear(adapted, *fixed)
        adapter = self.beta * sum(near) / 2 - soft_cross_entropy(logits.softmax(1), logits).mean()

        share, others = min(ratio, 0.5), generator + adapter
        mixed = (1 - share) * loss(step.output.logits, step.y) + share * synthetic
        return mixed + (others - others.detach())  # so that the loss reported is the model's

    def conclude(self, replies: Replies, server: Server) -> None:
        server.state["generator"] = server.state["generator"] + replies.sum("embedder").mean


def discrepancy(a: Tensor, b: Tensor) -> Tensor:
    """The squared MMD of each pair of sets (pairs × rows × values), under five Gaussian kernels.

    Their bandwidths run from a quarter of the mean squared distance between rows to four times it.
    """
    both, rows = torch.cat([a, b], 1), a.shape[1]
    both = both - both.detach().mean(1, keepdim=True)
    norms = both.square().sum(2, keepdim=True)
    squares = (norms + norms.mT - 2 * both @ both.mT).clamp(min=0)
    typical = squares.detach().sum((1, 2), keepdim=True) / (2 * rows * (2 * rows - 1))
    scaled = squares / typical.clamp(min=1e-12)
    kernels = (scaled[..., None] * -(2.0 ** torch.arange(-2, 3, device=a.device))).exp().sum(3)
    signs = 1 - 2 * (torch.arange(2 * rows, device=a.device) >= rows)
    return (kernels * (signs[:, None] * signs)).sum((1, 2)) / rows**2


class RunningMeans(nn.Module):
    """Takes features and one-hot labels, end to end, and returns each class's running mean."""

    means: Tensor

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(0.3), requires_grad=False)
        self.register_buffer("means", torch.zeros(classes, inputs - classes))

    def forward(self, x: Tensor) -> Tensor:
        features, codes = x.split(self.means.shape[::-1], 1)
        counts = codes.sum(0)[:, None]
        found = codes.T @ features / counts.clamp(min=1)
        self.means = self.means + self.rate * (counts > 0) * (found - self.means)
        return self.means


def _adapter(inputs: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, HIDDEN), nn.LayerNorm(HIDDEN), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(HIDDEN, outputs))


def _generator(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(*_adapter(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU())


def _partners(setup: Setup) -> dict[str, Model]:
    width, classes = common_width(setup), setup.schema.outputs
    return {
        "generator": side_model(setup, _generator, NOISE + classes, width),
        "adapter": side_model(setup, _adapter, width + classes, width),
        "means": side_model(setup, RunningMeans, width + classes, classes),
    }


@method(
    family="data augmentation",
    paper="Chen et al., 2023",
    basis="code: HaokunChen245/FRAug",
    scenario={"rounds": 2, "cohort": 4, "batch_size": 10},
)
def fraug(
    strength: Share = 1.0,
    ramp: NonNegative = 0.01,
    alpha: NonNegative = 1.0,
    beta: NonNegative = 1.0,
) -> Method:
    """The head also learns from features that a shared generator and a private adapter make up.

    In round t of T, r = strength · exp(ramp · (t − T)). A synthetic feature is a real one, or a
    running class mean, plus r times the adapter's view of a generated one. Their CE has the weight
    min(r, ½), and the real CE the rest. The generator minimises CE − alpha · MMD from the real
    features, and the adapter beta · MMD − entropy. BatchNorm layers stay private.

    Unlike the authors', the two helpers are narrow, use LayerNorm, and step together with the model
    under its optimiser; and a client makes up only classes that it holds.
    """
    part = FeatureAugmentation(strength=strength, ramp=ramp, alpha=alpha, beta=beta)
    return Method(PrivateNorms(), part)
