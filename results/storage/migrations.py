"""The store's tables, and the way from each older format to the present one.

An older store is read as it is, and is migrated only when a run has to add to it.
"""

from typing import Any

VERSION = 2
APPLICATION_ID = int.from_bytes(b"PSGD")

# The script at index n takes a store from format n to n + 1; format 0 is an empty file.
_SCRIPTS = [
    f"""
    CREATE TABLE trials (key TEXT PRIMARY KEY, identity TEXT NOT NULL, trial TEXT NOT NULL, outcome TEXT NOT NULL);
    CREATE INDEX trials_by_identity ON trials (identity);
    CREATE TABLE curves (key TEXT PRIMARY KEY, points TEXT NOT NULL);
    CREATE TABLE manifest (id INTEGER PRIMARY KEY CHECK (id = 1), manifest TEXT NOT NULL);
    CREATE TABLE checks (id INTEGER PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE uploads (destination TEXT, run TEXT, PRIMARY KEY (destination, run));
    PRAGMA application_id = {APPLICATION_ID};
    """,
    # Many trials have the same inputs, so those are stored once, under their digest.
    # Memos are what takes seconds to work out: probes, and the proposals of searches.
    """
    CREATE TABLE inputs (digest TEXT PRIMARY KEY, inputs TEXT NOT NULL);
    ALTER TABLE trials ADD COLUMN inputs TEXT;
    CREATE TABLE memos (key TEXT PRIMARY KEY, record TEXT NOT NULL);
    """,
]


def script_from(version: int) -> str:
    """One transaction, so that a kill leaves the store in the old format or the new."""
    return f"BEGIN IMMEDIATE; {''.join(_SCRIPTS[version:])} PRAGMA user_version = {VERSION}; COMMIT;"


def _entry_from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    renamed = {"optimizer": "label", "tune": "tune_ids", "final": "final_ids"}
    entry = {renamed.get(name, name): value for name, value in old.items()}
    # Format 1 knew the criterion only by an option that one of the two has.
    for option, criterion in (("whiten_grad", "whitening"), ("exact_hessian_vector_product", "newton")):
        if option in [*old["params"], *old["tuned"]]:
            entry["criterion"] = criterion
    return entry


def current_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a manifest of any format, as the present one has them."""
    if "pairings" in fields:
        return fields | {"entries": [_entry_from_format_1(old) for old in fields["pairings"]]}
    return fields
