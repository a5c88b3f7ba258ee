"""Compiled kernels and tuning results, kept on disk. A cache that is broken or read-only is only a miss."""

import hashlib
import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress

from ..support.files import cache_folder


class DiskCache:
    """SQLite, because processes share it. `context` is all that the entries depend on besides their keys."""

    def __init__(self, *context: object) -> None:
        self._context = repr(context)
        self._path = cache_folder() / "cache-1.sqlite"

    def _name(self, key: str) -> bytes:
        return hashlib.sha256((self._context + key).encode()).digest()

    def get(self, key: str) -> bytes | None:
        name = self._name(key)
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"{self._path.as_uri()}?mode=ro", uri=True)) as database:
            row = database.execute("SELECT data, checksum FROM entries WHERE name = ?", (name,)).fetchone()
            # A damaged kernel would crash the process, or worse, run.
            if row and isinstance(row[0], bytes) and hashlib.sha256(name + row[0]).digest() == row[1]:
                return row[0]
        return None

    def put(self, key: str, data: bytes) -> None:
        self.put_all({key: data})

    def put_all(self, entries: Mapping[str, bytes]) -> None:
        named = [(self._name(key), data) for key, data in entries.items()]
        with suppress(sqlite3.Error, OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._insert(named)
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    raise
                self._path.unlink()
                self._insert(named)

    def _insert(self, named: list[tuple[bytes, bytes]]) -> None:
        with closing(sqlite3.connect(self._path)) as database, database:
            database.execute("PRAGMA synchronous = OFF")
            database.execute("CREATE TABLE IF NOT EXISTS entries (name BLOB PRIMARY KEY, data BLOB, checksum BLOB)")
            rows = [(name, data, hashlib.sha256(name + data).digest()) for name, data in named]
            database.executemany("REPLACE INTO entries VALUES (?, ?, ?)", rows)
