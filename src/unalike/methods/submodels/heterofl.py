"""HeteroFL."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.errors import InputError
from unalike.core.method import Method, method
from unalike.core.model import Model
from unalike.core.options import Shares
from unalike.core.params import Params
from unalike.core.part import Router, task, weights_in
from unalike.core.replies import Sum
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.methods.blocks.slicing import corner, sliced
from unalike.methods.blocks.statistics import measured_statistics
from unalike.methods.blocks.weights import EqualWeights


@dataclass(frozen=True, kw_only=True)
class NestedWidths(Router):
    """A group for each rate."""

    rates: tuple[float, ...]
    channels = (Channel("statistics", "BatchNorm's statistics, when scoring", up="sum"),)
    requires = (needs.HEAD,)
    denies = (needs.ONE_MODEL, needs.ONE_REDUCTION)

    def check(self, setup: Setup) -> Iterable[str]:
        try:
            for rate in self.rates:
                sliced(setup.model, rate, tracks=False)
        except InputError as error:
            yield f"{error} Try --model cnn."

    def assign(self, server: Server, client: int) -> str:
        return str(client % len(self.rates))

    def extract(self, server: Server, group: str) -> Model:
        return sliced(server.model, self.rates[int(group)], tracks=False)

    def load(self, client: Client) -> Model:
        blank = sliced(client.own, self.rates[int(client.group)], tracks=False)
        return client.assemble(blank, weights_in(client.inbox))

    def merge(self, server: Server, updates: dict[str, Sum]) -> dict[str, Params]:
        total = server.model.weights.only(next(iter(updates.values())).total).zeros()
        holders = total.zeros()
        for update in updates.values():
            for name, change in update.total.items():
                total[name][corner(change)] += update.clients * change
                holders[name][corner(change)] += update.clients
        return {"0": total / holders.map(lambda count: count.clamp(min=1))}

    def personalise(self, client: Client) -> None:
        if client.own.architecture.has_batchnorm:
            model = sliced(client.own, self.rates[int(client.group)]).having(client.model.weights)
            client.model = model.having(measured_statistics(model, client))

    def observe(self, model: Model | None, server: Server) -> Model | None:
        if model is None or not model.architecture.has_batchnorm:
            return model
        everyone = range(server.setup.clients)
        total = server.ask(self.measure, everyone, server.shared(model)).sum("statistics").total
        return model.having(total.without({"/rows"}) / total["/rows"])

    @task
    def measure(self, client: Client) -> None:
        found = measured_statistics(client.own.having(weights_in(client.inbox)), client)
        client.outbox["statistics"] = (found | {"/rows": torch.ones(())}) * len(client.data)


@method(family="sub-models", paper="Diao et al., 2021", basis="code: adap/flower")
def heterofl(rates: Shares = (1.0, 0.5, 0.25, 0.125, 0.0625)) -> Method:
    """A client of rate r trains the first ⌈r · width⌉ channels of every hidden layer.

    Rates are dealt to clients in turn. Hidden outputs are divided by r, and each entry of the
    model moves by the plain mean over the clients that held it. BatchNorm tracks nothing: its
    statistics are measured on the clients before scoring. A client is scored with its own slice.
    The paper's optional masking of absent classes is not applied.
    """
    return Method(NestedWidths(rates=rates), EqualWeights())
