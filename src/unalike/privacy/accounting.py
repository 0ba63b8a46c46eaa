"""How much privacy a number of rounds spends."""

import math

from unalike.core.errors import require


def sampled_gaussian_epsilon(noise: float, rate: float, releases: int, delta: float) -> float:
    """ε after so many Gaussian releases of a Poisson sample, by Rényi accounting.

    Args:
        noise: The noise's deviation over the sensitivity.
        rate: Each unit's chance of being in a sample.
    """
    if not releases or not noise:
        return math.inf if releases else 0.0
    accounting = require("dp_accounting", extra="privacy")
    release = accounting.PoissonSampledDpEvent(rate, accounting.GaussianDpEvent(noise))
    return float(accounting.rdp.RdpAccountant().compose(release, releases).get_epsilon(delta))


def noise_for(epsilon: float, rate: float, releases: int, delta: float) -> float:
    """The least noise, rounded up to a thousandth, with which those releases stay within ε."""
    accounting = require("dp_accounting", extra="privacy")

    def event(noise: float) -> object:
        release = accounting.PoissonSampledDpEvent(rate, accounting.GaussianDpEvent(noise))
        return accounting.SelfComposedDpEvent(release, releases)

    found = accounting.calibrate_dp_mechanism(accounting.rdp.RdpAccountant, event, epsilon, delta)
    return math.ceil(1000 * found) / 1000
