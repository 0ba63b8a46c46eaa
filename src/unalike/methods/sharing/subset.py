"""A globally shared subset."""

from dataclasses import dataclass

import numpy as np

from unalike.core import needs
from unalike.core.channels import Channel
from unalike.core.client import Client
from unalike.core.method import Method, method
from unalike.core.options import Share, Whole
from unalike.core.params import Params
from unalike.core.rows import Rows
from unalike.core.seeds import generator
from unalike.core.server import Server
from unalike.core.training import Phase
from unalike.methods.blocks.handouts import Handout
from unalike.methods.blocks.inputs import places_in_class


@dataclass(frozen=True, kw_only=True)
class SharedSubset(Handout):
    alpha: float
    warmup: int
    channels = (Channel("subset", "some of the server's labelled rows, once", down=True),)
    requires = (needs.PUBLIC_LABELS,)

    def make(self, server: Server) -> Params:
        public = server.setup.labelled_public
        for model in server.models.values() if self.warmup else ():
            server.fit(Phase(model=model, data=public, epochs=self.warmup, purpose="warm-up"))
        return Params(y=public.y)

    def parcel(self, made: Params, server: Server, client: int) -> Params:
        public = server.setup.labelled_public
        draw = generator(server.setup.seed, "subset", client)
        order = draw.random(len(public))
        if needs.CLASSES.met(server.setup):
            order += places_in_class(made["y"], draw)
        x, y = public[np.argsort(order)[: round(self.alpha * len(public))]].take()
        return Params(x=x, y=y)

    def receive(self, client: Client) -> None:
        if (shared := self.kept(client)) and len(shared["y"]):
            client.data = Rows.join([client.data, Rows.of(shared["x"], shared["y"])])


@method(family="data augmentation", paper="Zhao et al., 2018", basis="recalled")
def data_sharing(alpha: Share = 0.5, warmup: Whole = 5) -> Method:
    """The server warms the model up on its labelled public rows, and gives each client some.

    It trains for `warmup` epochs. Each client is sent its own random share `alpha` of the rows, as
    even across classes as they allow, and from then on trains on them along with its own. The
    paper's β is `--public`.
    """
    return Method(SharedSubset(alpha=alpha, warmup=warmup))
