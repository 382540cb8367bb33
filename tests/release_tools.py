"""What is asked of the files that any release stored."""

import contextlib
import csv
import io
import json
import pickle
import shutil
import sqlite3

import pytest
import torch
from fixtures.quartic import train
from harness_tools import cli

import psgd
from psgd_bench.results import load_results


def has_old_target(fixtures, row):
    """An untrained model meets this one, which the first release allowed. Targets are derived, and not stored."""
    return fixtures.name == "own" and row.get("problem") == "quadratic"


def assert_exports_as_then(folder, fixtures):
    for name in ("trials", "curves", "summary"):
        exported = csv.DictReader(io.StringIO(cli("export", ".", "--table", name, cwd=folder).stdout))
        with (fixtures / f"{name}.csv").open(encoding="utf-8") as file:
            for now, then in zip(exported, csv.DictReader(file), strict=True):
                assert list(then) == list(now)[: len(then)]
                for column, cell in then.items():
                    if column.startswith("speedup") and cell:  # scipy's versions differ in the last digits of these.
                        assert float(now[column]) == pytest.approx(float(cell), rel=1e-9), column
                    elif column == "warnings":  # Old results get today's warnings too.
                        assert set(json.loads(cell)) <= set(json.loads(now[column]))
                    elif not (has_old_target(fixtures, then) and ("target" in column or column == "reached")):
                        assert now[column] == cell, column


def assert_opens_whole_and_is_left_alone(folder, fixtures, checked_label):
    shutil.copy(fixtures / "results.sqlite", folder)
    assert_exports_as_then(folder, fixtures)
    assert "processor" in load_results(folder).report().read_text("utf-8")
    assert checked_label in cli("history", ".", cwd=folder).stdout
    assert (folder / "results.sqlite").read_bytes() == (fixtures / "results.sqlite").read_bytes()


def assert_compares_as_then(folder, fixtures, a, b, released):
    rows = json.loads(cli("compare", ".", a, b, "--json", cwd=folder).stdout)
    for now, then in zip(rows, json.loads(released), strict=True):
        then = {name: x for name, x in then.items() if not ("target" in name and has_old_target(fixtures, then))}
        assert set(then.pop("warnings", [])) <= set(now.get("warnings", []))
        assert {name: now[name] for name in then} == {name: pytest.approx(x) if x else x for name, x in then.items()}


def stored_rows(folder):
    with contextlib.closing(sqlite3.connect(folder / "results.sqlite")) as db:
        query = "SELECT key, trial, outcome, points FROM trials JOIN curves USING (key)"
        return set(db.execute(query)) | set(db.execute("SELECT * FROM checks"))


def assert_pickle_trains_on(class_name, kept):
    optimizer, *diagnostics = pickle.loads(kept["pickle"])
    assert type(optimizer) is getattr(psgd, class_name)
    assert all(found == optimizer.diagnostics() for found in diagnostics)
    torch.testing.assert_close(train(optimizer, 2), kept["two_steps_later"])


def assert_names_unpickle(names):
    assert all(value is getattr(psgd, name) for name, value in pickle.loads(names).items())
