import shutil
import sqlite3
from pathlib import Path

import pytest
from harness_tools import FIXTURES, cli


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
