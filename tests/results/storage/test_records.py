from dataclasses import dataclass, field, fields, replace

from psgd_bench.results.storage import records
from psgd_bench.results.storage.records import KEYED_FIELDS, Trial

TRIAL = Trial("p", {"a": 1}, "o", {"lr": 0.1}, 0, "final", 10, "float32", 5, "cosine", 2, {"device": "cpu"})


def test_the_key_is_fixed():
    assert (TRIAL.identity, TRIAL.key) == ("f9a1b94cbcad1cc1890a", "69aa6f6add387876b551")


def test_every_field_is_in_the_key():
    assert {*KEYED_FIELDS, "context"} == {declared.name for declared in fields(Trial)}
    assert len({replace(TRIAL, **{declared.name: "other"}).key for declared in fields(Trial)}) == len(fields(Trial))


def test_a_new_field_changes_no_key_while_it_has_its_default(monkeypatch):
    @dataclass(frozen=True)
    class Later(Trial):
        accumulate: int = 1
        extras: dict = field(default_factory=dict)

    before = TRIAL.key
    monkeypatch.setattr(records, "KEYED_FIELDS", (*KEYED_FIELDS, "accumulate", "extras"))
    assert Later(**TRIAL.as_dict()).key == before
    assert len({before, Later(**TRIAL.as_dict(), accumulate=2).key, Later(**TRIAL.as_dict(), extras={"a": 1}).key}) == 3
