import json
import shutil
from pathlib import Path

import pytest
from harness_tools import FIXTURES, cli

from psgd_bench.results.storage.baseline import check_replaceable
from psgd_bench.results.storage.errors import StoreError


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "[]", "not a psgd-bench baseline"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer"),
        (lambda text: text.replace('"status": "ok"', '"status": 3', 1), "entries.0.seeds.0.status"),
        (lambda text: text.replace('"seeds": [\n', '"reserve": [NaN], "seeds": [\n', 1), "entries.0.reserve.0"),
        (lambda text: json.dumps({**json.loads(text), "entries": []}), "entries"),
    ],
)
def test_a_damaged_baseline_is_refused(tmp_path, damage, cause):
    path = Path(shutil.copy(FIXTURES / "baseline.json", tmp_path))
    path.write_text(damage(path.read_text()))
    assert cause in cli("check", "smoke", "--baseline", path, cwd=tmp_path, code=2).stderr
    if "entries" not in cause:
        with pytest.raises(StoreError, match="left as it is"):
            check_replaceable(path)
