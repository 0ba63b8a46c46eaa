"""Row numbers grouped by client, held in two arrays however many clients there are."""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Groups:
    """Client k has `rows[starts[k] : starts[k + 1]]`."""

    rows: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, owners: np.ndarray, clients: int) -> "Groups":
        """Group `rows` by their `owners`, keeping their order. An owner of -1 leaves a row out."""
        order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
        sizes = np.bincount(owners[order], minlength=clients)
        return cls(rows[order].astype(np.int64), np.concatenate([[0], np.cumsum(sizes)]))

    @classmethod
    def empty(cls, clients: int) -> "Groups":
        return cls(np.zeros(0, np.int64), np.zeros(clients + 1, np.int64))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, client: int) -> np.ndarray:
        return self.rows[self.starts[client] : self.starts[client + 1]]

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def owners(self) -> np.ndarray:
        """The client of each of `rows`."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def where(self, keep: np.ndarray) -> "Groups":
        """Only those of `rows` that the mask keeps."""
        return Groups.of(self.rows[keep], self.owners[keep], len(self))
