import numpy as np
import pytest
from datasets import Dataset
from flwr_datasets.metrics import compute_counts
from flwr_datasets.partitioner import Partitioner, PathologicalPartitioner

import unalike as ua
from unalike.partitioners import SkewPartitioner, federation_of

DRAW = np.random.default_rng(0)
ROWS = {"row": range(2000), "u": DRAW.random(2000), "label": np.arange(2000) % 4}


def having_rows(partitioner):
    partitioner.dataset = Dataset.from_dict(ROWS)
    return partitioner


def test_flower_counts_what_we_dealt():
    partitioner = having_rows(SkewPartitioner("label:level=0.4+linear", 8))
    assert isinstance(partitioner, Partitioner)
    ours = ua.split(ua.Dataset(ROWS["u"], ROWS["label"]), "label:level=0.4+linear", clients=8)
    assert np.array_equal(compute_counts(partitioner, "label"), ua.measure(ours).table)
    assert sorted(row for k in range(8) for row in partitioner.load_partition(k)["row"]) == list(
        range(2000)
    )


def test_a_feature_skew_reads_the_columns():
    partitioner = having_rows(SkewPartitioner("temporal:column=u", 2))
    assert max(partitioner.load_partition(0)["u"]) < min(partitioner.load_partition(1)["u"])


def test_their_split_is_measured():
    theirs = having_rows(PathologicalPartitioner(4, "label", 1, "deterministic"))
    profile = ua.measure(federation_of(theirs))
    assert np.array_equal(profile.table, compute_counts(theirs, "label"))
    assert profile.label["level"] == pytest.approx(1)


def test_an_alteration_is_refused():
    with pytest.raises(ua.InputError, match="only assigns rows"):
        SkewPartitioner("dirichlet+feature-noise", 4)
