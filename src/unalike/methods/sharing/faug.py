"""Federated augmentation."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import Count, Positive, Share, Whole
from unalike.core.params import Params
from unalike.core.part import task
from unalike.core.rows import Rows
from unalike.core.server import Server
from unalike.methods.blocks.classes import class_counts
from unalike.methods.blocks.generators import GAN_BATCH, Gan, one_hot
from unalike.methods.blocks.handouts import Handout, collect, joined
from unalike.methods.blocks.inputs import NUMBERS, numbers, places_in_class


@dataclass(frozen=True, kw_only=True)
class SeededGan(Handout):
    seeds: int
    decoys: int
    scarce: float
    steps: int
    lr: float
    channels = (
        Channel("seeds", "a few of its rows as they are, once", up="each", reveals="rows"),
        Channel("forger", "a generator that has learned from all clients' seeds, once", down=True),
    )
    requires = (needs.CLASSES, NUMBERS)

    @task
    def offer(self, client: Client) -> None:
        counts, draw = class_counts(client).cpu().numpy(), client.secret_rng()
        sent = counts < self.scarce * counts.max()
        sent[draw.permutation(np.flatnonzero(~sent))[: self.decoys]] = True
        y = client.data.y
        rows = client.data[sent[y.cpu().numpy()] & (places_in_class(y, draw) < self.seeds)]
        if len(rows):
            client.outbox["seeds"] = Params(x=numbers(rows, client.setup), y=rows.y)

    def make(self, server: Server) -> Params:
        if not (pool := joined(collect(server, self.offer, "seeds"))):
            return pool
        classes, labels = server.setup.schema.outputs, pool["y"].cpu().numpy()
        counts = torch.bincount(pool["y"], minlength=classes)
        each = GAN_BATCH * math.ceil(int(counts.max()) / GAN_BATCH)
        evened = [np.resize(np.flatnonzero(labels == label), each) for label in np.unique(labels)]
        x, y = Rows.of(pool["x"], pool["y"])[np.concatenate(evened)].take()
        gan = Gan.of(server.setup, classes)
        server.fit(gan.contest(x, one_hot(y, classes, x), self.steps, self.lr))
        return gan.weights("generator") | {"known": counts > 0}

    def receive(self, client: Client) -> None:
        if not (kept := self.kept(client)):
            return
        counts, setup = class_counts(client), client.setup
        if len(y := torch.repeat_interleave((counts.max() - counts) * kept["known"])):
            gan = Gan.of(setup, len(counts), kept)
            codes = one_hot(y, len(counts), setup.model.architecture.sample)
            made = Rows.of(gan.sample(codes, setup, client.infer, client.rng()), y)
            client.data = Rows.join([client.data, made])


@method(
    family="data augmentation",
    paper="Jeong et al., 2018",
    basis="recalled",
    scenario={"rounds": 2, "batch_size": 10, "options": {"steps": 2}},
)
def faug(
    seeds: Count = 5,
    decoys: Whole = 2,
    scarce: Share = 0.5,
    steps: Count = 60,
    lr: Positive = 0.01,
) -> Method:
    """The server trains a GAN on a few real rows, and clients fill up their classes from it.

    A client sends up to `seeds` rows of each class that has under `scarce` times the rows of its
    largest, and of `decoys` other classes, to blur which it lacks. The server repeats them until
    classes are even, and trains a small dense GAN, conditioned on the label, for `steps` steps of
    Adam. Unlike the paper's, its generator also matches class means. In each round a client then
    generates rows until every class matches its largest, but for one of which nobody sent a row.
    """
    return Method(SeededGan(seeds=seeds, decoys=decoys, scarce=scarce, steps=steps, lr=lr))
