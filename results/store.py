"""results.sqlite: every trial that has run in a folder, the suite as last run, checks and uploads.

Values are JSON text, so loading a store runs no code from it.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from psgd_bench.results.records import Manifest, Outcome, Pairing, Point, Result, Trial

FILE_NAME = "results.sqlite"
VERSION = 1
_APPLICATION_ID = int.from_bytes(b"PSGD")
_SCHEMA = f"""
BEGIN;
CREATE TABLE trials (key TEXT PRIMARY KEY, identity TEXT NOT NULL, trial TEXT NOT NULL, outcome TEXT NOT NULL);
CREATE INDEX trials_by_identity ON trials (identity);
CREATE TABLE curves (key TEXT PRIMARY KEY, points TEXT NOT NULL);
CREATE TABLE manifest (id INTEGER PRIMARY KEY CHECK (id = 1), manifest TEXT NOT NULL);
CREATE TABLE checks (id INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE uploads (destination TEXT, run TEXT, PRIMARY KEY (destination, run));
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""


class StoreError(ValueError):
    """A store or baseline that can't be used as it is."""


class NoStore(StoreError):
    """There is no store yet, or its creation was interrupted."""


class WriteError(RuntimeError):
    """The disk refused a write. What was stored before is intact."""


def refuse_newer(path: Path, version: int, known: int) -> None:
    if version > known:
        raise StoreError(f"{path} has format {version}, newer than this release reads ({known}): upgrade psgd-bench")


class Store:
    def __init__(self, folder: Path, create: bool = False) -> None:
        self.folder, self.path = folder, folder / FILE_NAME
        if not create and not self.path.is_file():
            raise NoStore(f"{folder} has no {FILE_NAME}; give the --out folder of a run")
        try:
            self._db = sqlite3.connect(self.path, timeout=60)
        except sqlite3.Error as error:
            raise StoreError(f"can't open {self.path}: {error}") from None
        try:
            self._check_format(create)
        except BaseException:
            self._db.close()
            raise

    def _check_format(self, create: bool) -> None:
        ((application,),), ((version,),) = self._rows("PRAGMA application_id"), self._rows("PRAGMA user_version")
        refuse_newer(self.path, version, VERSION)
        if not self._rows("SELECT 1 FROM sqlite_master"):
            if not create:
                raise NoStore(f"nothing has been run in {self.folder}")
            with self._writing():
                self._db.executescript(_SCHEMA)
        elif application != _APPLICATION_ID:
            raise StoreError(f"{self.path} is not a psgd-bench store")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def _rows(self, query: str, *arguments: Any) -> list[Any]:
        try:
            return self._db.execute(query, arguments).fetchall()
        except sqlite3.Error as error:
            raise StoreError(f"can't read {self.path}: {error}") from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._db:
                yield
        except sqlite3.OperationalError as error:
            raise WriteError(
                f"can't write {self.path}: {error}. Is the disk full? "
                "Stored results are intact, and the same command continues"
            ) from None

    def add(self, results: Sequence[Result]) -> None:
        """All or none, so that a stack is never half stored."""
        with self._writing():
            for result in results:
                trial = result.trial
                row = (trial.key, trial.identity, json.dumps(trial.as_dict()), json.dumps(vars(result.outcome)))
                self._db.execute("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?)", row)
                self._db.execute("INSERT OR REPLACE INTO curves VALUES (?, ?)", (trial.key, json.dumps(result.curve)))

    def _lookup(self, columns: str, table: str, keys: Iterable[str], by: str = "key") -> list[Any]:
        query = f"SELECT {by}, {columns} FROM {table} WHERE {by} IN (SELECT value FROM json_each(?)) ORDER BY rowid"
        return self._rows(query, json.dumps(list(keys)))

    def outcomes(self, keys: Iterable[str]) -> dict[str, Outcome]:
        return {key: Outcome(**json.loads(text)) for key, text in self._lookup("outcome", "trials", keys)}

    def trials(self, keys: Iterable[str]) -> dict[str, Trial]:
        return {key: Trial(**json.loads(text)) for key, text in self._lookup("trial", "trials", keys)}

    def latest_contexts(self, identities: Iterable[str]) -> dict[str, dict[str, str]]:
        rows = self._lookup("trial", "trials", identities, by="identity")
        return {identity: json.loads(text)["context"] for identity, text in rows}

    def curve(self, key: str) -> list[Point]:
        rows = self._rows("SELECT points FROM curves WHERE key = ?", key)
        return json.loads(rows[0][0]) if rows else []

    def set_manifest(self, manifest: Manifest) -> None:
        with self._writing():
            text = json.dumps({**vars(manifest), "pairings": [asdict(pairing) for pairing in manifest.pairings]})
            self._db.execute("INSERT OR REPLACE INTO manifest VALUES (1, ?)", (text,))

    def manifest(self) -> Manifest | None:
        for (text,) in self._rows("SELECT manifest FROM manifest"):
            fields = json.loads(text)
            return Manifest(**{**fields, "pairings": [Pairing(**pairing) for pairing in fields["pairings"]]})
        return None

    def add_check(self, record: dict[str, Any]) -> None:
        with self._writing():
            self._db.execute("INSERT INTO checks (record) VALUES (?)", (json.dumps(record),))

    def checks(self) -> list[dict[str, Any]]:
        return [json.loads(text) for (text,) in self._rows("SELECT record FROM checks ORDER BY id")]

    def add_upload(self, destination: str, run: str) -> None:
        with self._writing():
            self._db.execute("INSERT OR IGNORE INTO uploads VALUES (?, ?)", (destination, run))

    def uploads(self, destination: str) -> set[str]:
        return {run for (run,) in self._rows("SELECT run FROM uploads WHERE destination = ?", destination)}
