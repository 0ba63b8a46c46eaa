"""A data set dealt to clients."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from unalike.core.errors import InputError
from unalike.core.rows import Rows, Source
from unalike.core.seeds import generator
from unalike.data.dataset import Dataset, Encoded, Natural
from unalike.data.groups import Groups
from unalike.data.holdout import deal_like, hold_out


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Federation:
    """Which rows each client has. Make one with `split` or `from_indices`.

    Attributes:
        members: All of each client's rows, less those of an official test split.
        train: Those that it trains on.
        test: Its test rows: of the official split if there is one, else among `members`.
        recipe: The settings that make it again; empty if it came from arrays or indices.
        folder: The federation folder that it was read from, if any.
        names: The clients' names, if they are natural ones.
        notes: What reading the data found, and what the split had to repair.
    """

    dataset: Dataset
    members: Groups
    train: Groups
    test: Groups
    validation: Groups | None = None
    public: Rows | None = None
    recipe: Mapping[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    @classmethod
    def from_indices(cls, data: Dataset, indices: Sequence[Any]) -> "Federation":
        """Clients that train on exactly the rows given, one list of row numbers each."""
        lists = [np.asarray(rows) for rows in indices]
        if not lists:
            raise InputError("A federation needs at least one client.")
        for client, rows in enumerate(lists):
            if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu":
                raise InputError(f"Client {client} needs a list of row numbers, at least one.")
            if len(outside := rows[(rows < 0) | (rows >= len(data))]):
                raise InputError(
                    f"Client {client} has row {outside[0]}, but the data has {len(data):,} rows."
                )
        starts = np.cumsum([0, *map(len, lists)])
        members = Groups(np.concatenate([rows.astype(np.int64) for rows in lists]), starts)
        return cls.of(data, members, test_fraction=0.0, seed=0)

    @classmethod
    def of(cls, data: Dataset, members: Groups, *, test_fraction: float, seed: int) -> "Federation":
        """Clients with these rows, and with test rows dealt to them or held out."""
        draw = generator(seed, "test rows")
        if data.test is None:
            train, test = hold_out(members, data, test_fraction, draw)
        else:
            train, test = (
                members,
                deal_like(members, data.strata, data.strata_of(data.test.y), draw),
            )
        return cls(dataset=data, members=members, train=train, test=test, notes=data.notes)

    @classmethod
    def natural(
        cls, data: Dataset, natural: Natural, *, test_fraction: float, seed: int
    ) -> "Federation":
        """The clients that the data itself names."""
        ids, owners, test_owners = natural
        members = Groups.of(np.arange(len(data)), owners, len(ids))
        made = replace(
            cls.of(data, members, test_fraction=test_fraction, seed=seed), names=tuple(ids)
        )
        if test_owners is None:
            return made
        return replace(made, test=Groups.of(np.arange(len(test_owners)), test_owners, len(ids)))

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        return f"Federation({len(self):,} clients, {len(self.members.rows):,} rows)"

    @property
    def ids(self) -> list[str]:
        """The clients' names."""
        return list(self.names) or [str(client) for client in range(len(self))]

    def indices(self, client: int) -> np.ndarray:
        """The numbers of the rows that a client trains on."""
        if not 0 <= client < len(self):
            raise InputError(f"There is no client {client}: they count from 0 to {len(self) - 1}.")
        return self.train[client].copy()

    def training_rows(self, client: int) -> Rows:
        return Rows(self.sources[0], self.train[client])

    def test_rows(self, client: int) -> Rows:
        return Rows(self.sources[1], self.test[client])

    @property
    def pooled(self) -> Rows:
        """All training rows, in an order that does not depend on the split."""
        return Rows(self.sources[0], np.sort(self.train.rows))

    @functools.cached_property
    def encoded(self) -> Encoded:
        """The data as a model takes it, under an encoding fitted on the training rows."""
        return self.dataset.encoded(self.train)

    @functools.cached_property
    def sources(self) -> tuple[Source, Source]:
        """Where training rows and test rows are stored, on the federation's device."""
        train, test = self.encoded.train.to(self.device), self.encoded.test
        return train, train if test is None else test.to(self.device)

    @functools.cached_property
    def checksum(self) -> str:
        """Changes with the data, and with any row's client or role."""
        digest = hashlib.sha256(self.dataset.checksum.encode())
        for groups in (self.train, self.test):
            digest.update(
                groups.rows.astype("<i8").tobytes() + groups.starts.astype("<i8").tobytes()
            )
        if self.public is not None:
            digest.update(self.public.y.cpu().numpy().tobytes())
        return digest.hexdigest()

    def reserving(
        self,
        *,
        validation: float,
        public: "float | Dataset | None",
        seed: int,
        device: torch.device,
    ) -> "Federation":
        """The federation on `device`, with validation and public rows taken from training rows."""
        train, data = self.train, self.dataset
        given, held = None, None
        if isinstance(public, float) and public:
            train, given = hold_out(train, data, public, generator(seed, "public rows"))
            if not len(given.rows):
                raise InputError(f"A public share of {public} leaves no public row. Raise it.")
        if validation:
            train, held = hold_out(train, data, validation, generator(seed, "validation rows"))
        made = replace(self, train=train, validation=held, device=device)
        if isinstance(public, Dataset):
            source = public.encoded_like(made.encoded).to(device)
            rows: Rows | None = Rows(source, np.arange(len(source)))
        else:
            rows = None if given is None else Rows(made.sources[0], np.sort(given.rows))
        object.__setattr__(made, "public", rows)
        return made
