"""Ways to deal a data set to clients, for `split`."""

from unalike.skews.labels import dirichlet, iid, pathological, shards

__all__ = ["dirichlet", "iid", "pathological", "shards"]
