import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest
from harness_tools import FIXTURES, cli, invent_store, table, without_seconds, write

from psgd_bench.results.analysis.study import Study
from psgd_bench.results.analysis.tables import ROWS
from psgd_bench.results.storage.errors import StoreError, WriteError
from psgd_bench.results.storage.store import Store
from psgd_bench.runners.training import checkpoints


@pytest.mark.parametrize(("damage", "cause"), [("newer", "format 99, newer"), ("junk", "not a database")])
def test_an_unusable_store_is_refused_and_left_untouched(tmp_path, damage, cause):
    path = Path(shutil.copy(FIXTURES / "results.sqlite", tmp_path))
    if damage == "newer":
        sqlite3.connect(path, isolation_level=None).execute("PRAGMA user_version = 99").connection.close()
    else:
        path.write_bytes(b"my notes\n" * 500)
    before = path.read_bytes()
    for arguments in (["run", "smoke", "--out", "."], ["report", "."]):
        assert cause in cli(*arguments, cwd=tmp_path, code=2).stderr
    assert path.read_bytes() == before


def change(folder, statement, *values):
    with contextlib.closing(sqlite3.connect(folder / "results.sqlite")) as db, db:
        db.execute(statement, values)


@pytest.mark.parametrize("junk", ['{"cut', "{}", "[]", "null", '[{"step": "x"}]', b"\xff\x00"])
@pytest.mark.parametrize(
    "column", ["trials.trial", "trials.outcome", "curves.points", "manifest.manifest", "checks.record"]
)
def test_damaged_values_get_a_clear_error(tmp_path, column, junk):
    shutil.copy(FIXTURES / "results.sqlite", tmp_path)
    change(tmp_path, "UPDATE {} SET {} = ?".format(*column.split(".")), junk)
    with pytest.raises(StoreError, match=r"results\.sqlite is damaged: .* can't be read"), Store(tmp_path) as store:
        store.checks()
        for rows in ROWS.values():
            list(rows(Study(store)))


@pytest.mark.slow
def test_rerun_mends_a_damaged_store(tmp_path):
    write(tmp_path / "s.yaml", "{steps: 2, seeds: 1, problems: [rosenbrock], optimizers: [{name: apollo, lr: 1e-3}]}")
    run = ("run", "s.yaml", "--out", ".", "--no-report", "--workers", "1")
    cli(*run, cwd=tmp_path)
    before = without_seconds(table(tmp_path, "trials"))
    change(tmp_path, "UPDATE inputs SET inputs = '{}'")
    change(tmp_path, "UPDATE trials SET outcome = 'x'")
    output = cli(*run, cwd=tmp_path, code=2).stderr
    assert "is damaged" in output and "--rerun" in output and "Traceback" not in output
    cli(*run, "--rerun", cwd=tmp_path)
    assert without_seconds(table(tmp_path, "trials")) == before


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("folder", "folder .* was deleted"), ("file", "it was deleted, moved or replaced"), ("lock", "has locked it")],
)
def test_a_failed_write_names_its_real_cause(tmp_path, monkeypatch, fault, cause):
    monkeypatch.setattr("psgd_bench.results.storage.store.LOCK_SECONDS", 0.01)
    folder = invent_store(tmp_path / "out", {"p": {"a": [1.0]}})
    with Store(folder) as store, contextlib.closing(sqlite3.connect(store.path)) as other:
        if fault == "folder":
            shutil.rmtree(folder)
        elif fault == "file":
            store.path.unlink()
        else:
            other.execute("BEGIN EXCLUSIVE")
            with pytest.raises(StoreError, match=cause):
                Store(folder)
        with pytest.raises(WriteError, match=cause) as raised:
            store.add_upload("there", "run")
    assert "disk full" not in str(raised.value) and ("intact" in str(raised.value)) == (fault == "lock")


def test_a_checkpoint_in_a_deleted_folder_says_so(tmp_path):
    with pytest.raises(WriteError, match="was deleted"):
        checkpoints.save(tmp_path / "out/checkpoints/c.pt", checkpoints.Checkpoint({}))
