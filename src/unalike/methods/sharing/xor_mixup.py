"""XorMixFL."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import Count, Whole
from unalike.core.params import Params
from unalike.core.part import task
from unalike.core.rows import Rows
from unalike.core.server import Server
from unalike.core.setup import Setup
from unalike.methods.blocks.handouts import payloads
from unalike.methods.blocks.inputs import NUMBERS, numbers, places_in_class
from unalike.methods.blocks.server_trained import ServerTrained
from unalike.methods.blocks.views import is_picture


@dataclass(frozen=True, kw_only=True)
class XorMixup(ServerTrained):
    per_class: int | None
    blend: int
    channels = (
        Channel("wants", "how many rows of each class the server asks for", down=True),
        Channel("codes", "pairs of rows XORed, with both labels", up="each", reveals="rows"),
    )
    requires = (needs.CLASSES, needs.PUBLIC_LABELS, NUMBERS)

    def material(self, server: Server) -> Rows:
        setup, public = server.setup, server.setup.labelled_public
        x, y = numbers(public, setup), public.y
        owned, scale = torch.bincount(y, minlength=setup.schema.outputs), _scale(x, setup)
        goal = int(owned.max()) if self.per_class is None else self.per_class
        got = server.state.get("decoded", Params(x=x[:0], y=y[:0]))
        cohort = server.rng().permutation(server.select()).tolist()
        for left, client in zip(range(len(cohort), 0, -1), cohort, strict=True):
            short = (goal - owned - torch.bincount(got["y"], minlength=len(owned))).clamp(min=0)
            if not short.any():
                break
            wants = scale | {"counts": (short + left - 1) // left, "dummies": owned > 0}
            for sent in payloads(
                server.ask(self.encode, [client], {"wants": wants}), "codes"
            ).values():
                dummies = self._blends(x, y, sent["dummy"], server.rng())
                decoded = scale["low"] + scale["step"] * (sent["code"] ^ _octets(dummies, scale))
                got = Params(x=torch.cat([got["x"], decoded]), y=torch.cat([got["y"], sent["y"]]))
        server.state["decoded"] = got
        return Rows.of(torch.cat([x, got["x"]]), torch.cat([y, got["y"]]))

    @task
    def encode(self, client: Client) -> None:
        wants, draw = client.inbox["wants"], client.secret_rng()
        x, y = numbers(client.data, client.setup), client.data.y
        usable = y[wants["dummies"][y]].unique()
        wanted = torch.as_tensor(places_in_class(y, draw), device=y.device) < wants["counts"][y]
        targets = y[wanted & (y[:, None] != usable).any(1)]
        if len(targets):
            luck = torch.as_tensor(draw.random((len(targets), len(usable))), device=y.device)
            dummy = usable[luck.masked_fill(targets[:, None] == usable, -1).argmax(1)]
            first, second = (_octets(self._blends(x, y, c, draw), wants) for c in (targets, dummy))
            client.outbox["codes"] = Params(code=first ^ second, y=targets, dummy=dummy)

    def _blends(self, x: Tensor, y: Tensor, classes: Tensor, draw: np.random.Generator) -> Tensor:
        """For each of `classes` a mean of its rows, none taken twice before all have been."""
        made = x.new_empty(len(classes), *x.shape[1:])
        for label in classes.unique():
            rows, count = x[y == label], int((classes == label).sum())
            order = np.resize(draw.permutation(len(rows)), (count, self.blend))
            made[classes == label] = rows[torch.as_tensor(order)].mean(1)
        return made


def _scale(x: Tensor, setup: Setup) -> Params:
    """The 256 levels that span these pictures, or each column of these rows."""
    low, high = x.aminmax() if is_picture(setup.schema) else x.aminmax(dim=0)
    return Params(low=low, step=torch.where(high > low, high - low, 1) / 255)


def _octets(x: Tensor, scale: Params) -> Tensor:
    return ((x - scale["low"]) / scale["step"]).round().clamp(0, 255).to(torch.uint8)


@method(family="data augmentation", paper="Shin et al., 2020", basis="recalled")
def xor_mixup(per_class: Whole | None = None, blend: Count = 1) -> Method:
    """The server fills up its own labelled rows with noisy ones from clients, and alone trains.

    For a class that the server is short of, a client XORs the 8-bit form of one of its rows with
    that of a row of another class. The server XORs this with a public row of that other class. Each
    of the three may be a mean of `blend` rows. Cohorts are asked until every class has `per_class`
    rows, by default as many as the largest. A client of one class has nothing to send. XOR is no
    encryption: much of both rows can be read from a code.
    """
    return Method(XorMixup(per_class=per_class, blend=blend))
