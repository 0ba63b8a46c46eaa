"""Named fleets. Every figure is a typical order of magnitude, not a measurement."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unalike.core.options import BelowOne, Positive
from unalike.core.registry import Named, Registry
from unalike.core.seeds import generator
from unalike.fleet.devices import Devices


class Link(NamedTuple):
    """Rates in Mbit/s, the round trip in ms, and the share of packets lost."""

    down: float
    up: float
    round_trip: float
    loss: float


# Sustained GFLOP/s.
SENSOR, LOW_END_PHONE, HIGH_END_PHONE, LAPTOP, GPU_SERVER = 1.0, 5.0, 50.0, 500.0, 10_000.0
G3, G4, G5 = Link(3, 1, 150, 0.02), Link(30, 10, 50, 0.005), Link(200, 30, 20, 0.002)
WIFI, WIRED = Link(100, 40, 15, 0.003), Link(1000, 1000, 2, 0)


@dataclass(frozen=True, kw_only=True)
class Fleet(Named):
    """Kinds of device and of link, from which each client draws one of each, evenly.

    Attributes:
        varied: Whether a client's speed and rates get a log-normal factor of its own.
    """

    speeds: tuple[float, ...]
    links: tuple[Link, ...]
    dropout: float = 0.0
    varied: bool = True

    def devices(self, clients: int, seed: int) -> Devices:
        draw = generator(seed, "fleet")
        speed = draw.choice(self.speeds, clients) * 1e9
        down, up, round_trip, loss = np.array(self.links)[draw.choice(len(self.links), clients)].T
        rate = (1 - loss) * 1e6 / 8
        if self.varied:
            speed, rate = (
                speed * draw.lognormal(0, 0.3, clients),
                rate * draw.lognormal(0, 0.5, clients),
            )
        return Devices(
            speed=speed,
            down=down * rate,
            up=up * rate,
            round_trip=round_trip / 1000,
            dropout=self.dropout,
            seed=seed,
        )


FLEETS: Registry[Fleet] = Registry("fleet")


@FLEETS.register()
def ideal(gflops: Positive = 50.0, mbits: Positive = 1000.0, dropout: BelowOne = 0.0) -> Fleet:
    """Identical devices on identical links, with no latency and no loss."""
    return Fleet(speeds=(gflops,), links=(Link(mbits, mbits, 0, 0),), dropout=dropout, varied=False)


@FLEETS.register()
def phones(dropout: BelowOne = 0.0) -> Fleet:
    """Low-end and high-end phones on 4G, 5G and Wi-Fi."""
    return Fleet(speeds=(LOW_END_PHONE, HIGH_END_PHONE), links=(G4, G5, WIFI), dropout=dropout)


@FLEETS.register()
def iot(dropout: BelowOne = 0.0) -> Fleet:
    """Sensor boards on 3G and 4G."""
    return Fleet(speeds=(SENSOR,), links=(G3, G4), dropout=dropout)


@FLEETS.register()
def silos(dropout: BelowOne = 0.0) -> Fleet:
    """GPU servers on wired links."""
    return Fleet(speeds=(GPU_SERVER,), links=(WIRED,), dropout=dropout)


@FLEETS.register()
def mixed(dropout: BelowOne = 0.0) -> Fleet:
    """Phones and laptops on 3G, 4G, 5G and Wi-Fi."""
    speeds = (LOW_END_PHONE, HIGH_END_PHONE, LAPTOP)
    return Fleet(speeds=speeds, links=(G3, G4, G5, WIFI), dropout=dropout)
