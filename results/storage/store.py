"""results.sqlite: every trial that has run in a folder, the suite as last run, checks and uploads.

Values are JSON text, so loading a store runs no code from it. The column `key` holds a trial's id.
"""

import json
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from psgd_bench.common.files import replacing
from psgd_bench.results.storage import migrations, parsing
from psgd_bench.results.storage.errors import DamagedStore, NoStore, StoreError, is_locked, refuse_newer, write_error
from psgd_bench.results.storage.folder import EARLIER_FORMAT, STORE
from psgd_bench.results.storage.masking import Masker
from psgd_bench.results.storage.records import Inputs, Manifest, Outcome, Point, Result, Trial, digest

T = TypeVar("T")
# Our own readers and writers hold the lock for far less.
LOCK_SECONDS = 30.0


@dataclass
class StoredTrial:
    """A trial in the store. Its parts are read when they are asked for."""

    id: str
    identity: str
    # Trials of format 1 have none.
    inputs_digest: str | None
    _store: "Store"
    _trial: "str | Trial"
    _outcome: "str | Outcome"

    def judge(self, maximize: bool) -> "StoredTrial":
        """A copy in which a finite blow-up is a divergence."""
        judged = self.outcome.judged(maximize)
        return self if judged is self.outcome else replace(self, _outcome=judged)

    @property
    def trial(self) -> Trial:
        if not isinstance(self._trial, Trial):
            self._trial = self._store.parsed(parsing.trial, self._trial, f"trial {self.id}")
        return self._trial

    @property
    def outcome(self) -> Outcome:
        if not isinstance(self._outcome, Outcome):
            self._outcome = self._store.parsed(parsing.outcome, self._outcome, f"the outcome of trial {self.id}")
        return self._outcome

    def curve(self) -> list[Point]:
        """It is not kept, so memory doesn't grow with the curves."""
        curve = self._store.curve(self.id)
        if not curve and self.outcome.finished:
            raise self._store.damaged(f"the curve of trial {self.id}")
        return curve


class Store:
    def __init__(self, folder: Path, create: bool = False, read_only: bool = False) -> None:
        self.folder, self.path = folder, folder / STORE
        self.masker = Masker()
        if not create and not self.path.is_file():
            raise NoStore(f"{folder} has no {STORE}; give the folder of a run, which is runs/NAME or its --out")
        try:
            target = f"{self.path.absolute().as_uri()}?mode=ro" if read_only else self.path.absolute()
            self._db = sqlite3.connect(target, timeout=LOCK_SECONDS, uri=read_only)
        except sqlite3.Error as error:
            raise StoreError(f"can't open {self.path}: {error}") from None
        try:
            self._check_format(create)
        except BaseException:
            self._db.close()
            raise

    @property
    def version(self) -> int:
        return self._rows("PRAGMA user_version")[0][0]

    def _check_format(self, create: bool) -> None:
        refuse_newer(self.path, self.version, migrations.VERSION)
        if not self._rows("SELECT 1 FROM sqlite_master"):
            if not create:
                raise NoStore(f"nothing has been run in {self.folder}")
            with self._writing():
                self._db.executescript(migrations.script_from(0))
        elif self._rows("PRAGMA application_id")[0][0] != migrations.APPLICATION_ID:
            raise StoreError(f"{self.path} is not a psgd-bench store")

    def migrate(self) -> Path | None:
        """Bring an older store to the present format. Returns the folder that keeps a copy of it as it was."""
        version = self.version
        if version == migrations.VERSION:
            return None
        kept = self.folder / EARLIER_FORMAT
        with self._writing():
            kept.mkdir(exist_ok=True)
            with self.path.open("rb") as old, replacing(kept / STORE) as copy:
                shutil.copyfileobj(old, copy)
            self._db.executescript(migrations.script_from(version))
        return kept

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def _rows(self, query: str, *arguments: Any) -> list[Any]:
        try:
            return self._db.execute(query, arguments).fetchall()
        except sqlite3.Error as error:
            if is_locked(error):
                cause = "another program has locked it; close that program"
            elif getattr(error, "sqlite_errorname", "") == "SQLITE_READONLY_ROLLBACK":
                cause = (
                    "a run was killed while writing it. Any command that may write there, such as `report`, mends it"
                )
            elif isinstance(error, sqlite3.OperationalError):
                cause = str(error)
            else:
                cause = f"{error}. Restore it from a copy, or move it away to start afresh"
            raise StoreError(f"can't read {self.path}: {cause}") from None

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._db:
                yield
        except (sqlite3.DatabaseError, OSError) as error:
            raise write_error(self.path, error, self.folder) from None

    def damaged(self, what: str, remedy: str = "`psgd-bench run --rerun` replaces it") -> DamagedStore:
        return DamagedStore(f"{self.path} is damaged: {what} can't be read. {remedy}")

    def parsed(self, parse: Callable[[Any], T], text: str, what: str, *remedy: str) -> T:
        try:
            value = json.loads(text)  # Inputs are checked against their digest, so they stay as they are.
            return parse(value if parse is dict else self.masker.masked(value))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise self.damaged(what, *remedy) from None

    def add(self, results: Sequence[tuple[str, Result]]) -> None:
        """Store each result under its id: all or none, so that a stack is never half stored."""
        digests: dict[int, str] = {}  # The trials of a stack share one record of inputs.
        with self._writing():
            for trial_id, result in results:
                if id(result.inputs) not in digests:
                    digests[id(result.inputs)] = name = digest(result.inputs)
                    self._db.execute("INSERT OR REPLACE INTO inputs VALUES (?, ?)", (name, json.dumps(result.inputs)))
                trial, outcome = json.dumps(result.trial.as_dict()), json.dumps(vars(result.outcome))
                row = (trial_id, result.trial.identity, trial, outcome, digests[id(result.inputs)])
                self._db.execute("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?, ?)", row)
                self._db.execute("INSERT OR REPLACE INTO curves VALUES (?, ?)", (trial_id, json.dumps(result.curve)))

    def _trials(self, column: str, values: Iterable[str]) -> list[StoredTrial]:
        columns = f"key, identity, {'inputs' if self.version > 1 else 'NULL'}, trial, outcome"
        query = f"SELECT {columns} FROM trials WHERE {column} IN (SELECT value FROM json_each(?)) ORDER BY rowid"
        return [
            StoredTrial(trial_id, identity, inputs, self, trial, outcome)
            for trial_id, identity, inputs, trial, outcome in self._rows(query, json.dumps(list(values)))
        ]

    def trials(self, ids: Iterable[str]) -> dict[str, StoredTrial]:
        return {stored.id: stored for stored in self._trials("key", ids)}

    def with_identities(self, identities: Iterable[str]) -> list[StoredTrial]:
        """Every stored run of those settings, oldest first."""
        return self._trials("identity", identities)

    def inputs(self, inputs_digest: str) -> Inputs:
        rows = self._rows("SELECT inputs FROM inputs WHERE digest = ?", inputs_digest)
        inputs = self.parsed(dict, rows[0][0] if rows else "", "the record of what a trial used")
        if digest(inputs) != inputs_digest:
            raise self.damaged("the record of what a trial used")
        return inputs

    def curve(self, trial_id: str) -> list[Point]:
        rows = self._rows("SELECT points FROM curves WHERE key = ?", trial_id)
        return self.parsed(parsing.curve, rows[0][0], f"the curve of trial {trial_id}") if rows else []

    def add_memo(self, key: str, value: Any) -> None:
        if self.version == 1:  # A check doesn't migrate its store.
            return
        with self._writing():
            self._db.execute("INSERT OR REPLACE INTO memos VALUES (?, ?)", (key, json.dumps(value, default=vars)))

    def memo(self, key: str, parse: Callable[[Any], T]) -> T | None:
        """A damaged one counts as none, since it takes only seconds to make."""
        for (text,) in self._rows("SELECT record FROM memos WHERE key = ?", key) if self.version > 1 else []:
            with suppress(DamagedStore):
                return self.parsed(parse, text, "a memo")
        return None

    def set_manifest(self, manifest: Manifest) -> None:
        with self._writing():
            self._db.execute("INSERT OR REPLACE INTO manifest VALUES (1, ?)", (json.dumps(manifest, default=vars),))

    def manifest(self) -> Manifest | None:
        for (text,) in self._rows("SELECT manifest FROM manifest"):
            return self.parsed(parsing.manifest, text, "the suite as last run", "`psgd-bench run` writes it again")
        return None

    def add_check(self, record: dict[str, Any]) -> None:
        with self._writing():
            self._db.execute("INSERT INTO checks (record) VALUES (?)", (json.dumps(record),))

    def checks(self) -> list[dict[str, Any]]:
        return [
            self.parsed(parsing.check, text, f"check {number}", "Delete that row of its table `checks`")
            for number, text in self._rows("SELECT id, record FROM checks ORDER BY id")
        ]

    def add_upload(self, destination: str, run: str) -> None:
        with self._writing():
            self._db.execute("INSERT OR IGNORE INTO uploads VALUES (?, ?)", (destination, run))

    def uploads(self, destination: str) -> set[str]:
        return {run for (run,) in self._rows("SELECT run FROM uploads WHERE destination = ?", destination)}
