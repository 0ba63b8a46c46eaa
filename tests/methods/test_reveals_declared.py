"""What methods declare that they reveal, by which a real site asks for consent."""

import numpy as np
import pytest
import torch

from unalike.core.assembly import channels_in_use
from unalike.core.channels import FEWEST
from unalike.methods import fedmix, fl_gan, fraug
from unalike.methods.noise.safe import _k_means


def revealed(method):
    return {channel.reveals for channel in channels_in_use(method)} - {None}


def test_means_of_fewer_rows_than_a_site_sends_unasked_count_as_rows():
    assert revealed(fedmix(group=FEWEST - 1)) == {"rows"}
    assert revealed(fedmix(group=FEWEST)) == {"statistics"}


def test_no_cluster_has_fewer_rows_than_a_site_sends_unasked():
    points = torch.tensor([[0.0]] * FEWEST + [[9.0]] * (FEWEST - 1) + [[20.0]] * FEWEST)
    for seed in range(5):
        sizes = list(map(len, _k_means(points, 3, np.random.default_rng(seed))))
        assert min(sizes) >= FEWEST
    assert _k_means(points[: FEWEST - 1], 3, np.random.default_rng(0)) == []


@pytest.mark.parametrize("method", [fl_gan(epsilon=None, noise=0), fraug()], ids=["gan", "fraug"])
def test_a_generator_of_each_class_counts_as_statistics(method):
    assert revealed(method) == {"statistics"}
