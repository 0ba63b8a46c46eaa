"""The data sets that have a name."""

from unalike.data.named import pictures, recordings, synthetic, tables, texts
from unalike.data.named.loader import DATASETS

__all__ = ["DATASETS", "pictures", "recordings", "synthetic", "tables", "texts"]
