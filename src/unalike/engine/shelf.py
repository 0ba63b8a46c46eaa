"""Clients' states on disk, in an SQLite file that can be wound back to the last checkpoint."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from unalike.core.errors import InputError

# A row holds at most so much of a state, which keeps it under SQLite's limit.
_PIECE = 2**28
_TABLE = "CREATE TABLE IF NOT EXISTS states (id INTEGER PRIMARY KEY, client, round, pieces, data)"


class Shelf:
    """States are only ever added. One that a checkpoint holds goes once the next is safe.

    Args:
        path: None for a temporary file, which the system removes.
    """

    def __init__(self, clients: int, path: Path | None = None) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        # For each client, its first row and how many it has; 0 where it has none.
        self._rows = np.zeros((clients, 2), np.int64)
        self._next = self._first_unsaved = 1
        self._replaced: list[list[int]] = []
        self._unneeded: list[list[int]] = []

    @property
    def clients(self) -> np.ndarray:
        return np.flatnonzero(self._rows[:, 1])

    def get(self, client: int) -> bytes | None:
        first, pieces = self._rows[client].tolist()
        if not pieces:
            return None
        with self._database() as database:
            query = "SELECT data FROM states WHERE id >= ? AND id < ? ORDER BY id"
            return b"".join(data for (data,) in database.execute(query, (first, first + pieces)))

    def put(self, states: Iterable[tuple[int, bytes]], round: int) -> None:
        with self._database() as database:
            self._delete(database)
            for client, data in states:
                if (old := self._rows[client].tolist())[1]:
                    saved = old[0] < self._first_unsaved
                    (self._replaced if saved else self._unneeded).append(old)
                starts = range(0, len(data), _PIECE)
                for k, start in enumerate(starts):
                    piece = data[start : start + _PIECE]
                    row = (self._next + k, client, round, 0 if k else len(starts), piece)
                    database.execute("INSERT INTO states VALUES (?, ?, ?, ?, ?)", row)
                self._rows[client] = self._next, len(starts)
                self._next += len(starts)

    def commit(self, *, checkpoint: bool) -> None:
        """Make what was put durable. A `checkpoint` must be safe before the next `put`."""
        if self._connection is not None:
            with self._database() as database:
                database.commit()
        if checkpoint:
            self._unneeded += self._replaced
            self._replaced, self._first_unsaved = [], self._next

    def rewind(self, round: int, clients: int) -> None:
        """Take up the file as it stood after `round`, when it held so many clients."""
        if self.path is not None and self.path.exists():
            if not clients:
                self.path.unlink()
                return
            with self._database() as database:
                database.execute("DELETE FROM states WHERE round > ?", (round,))
                query = "SELECT client, id, pieces FROM states WHERE pieces ORDER BY id"
                for client, first, pieces in database.execute(query):
                    if self._rows[client, 1]:
                        self._unneeded.append(self._rows[client].tolist())
                    self._rows[client], self._next = (first, pieces), first + pieces
            self.commit(checkpoint=True)
        if len(self.clients) != clients:
            raise self._damaged()

    def _delete(self, database: sqlite3.Connection) -> None:
        query = "DELETE FROM states WHERE id >= :first AND id < :first + :pieces"
        database.executemany(query, ({"first": k, "pieces": n} for k, n in self._unneeded))
        self._unneeded = []

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if self._connection is None:
                    self._connection = sqlite3.connect(self.path or "", check_same_thread=False)
                    self._connection.execute("PRAGMA secure_delete = OFF")
                    self._connection.execute(_TABLE)
                yield self._connection
            except sqlite3.OperationalError as error:
                where = self.path or "the temporary folder"
                raise OSError(f"Cannot keep clients' states in {where}: {error}.") from error
            except sqlite3.DatabaseError as error:
                raise self._damaged() from error

    def _damaged(self) -> InputError:
        return InputError(f"{self.path} is damaged or gone. Remove its folder to start anew.")
