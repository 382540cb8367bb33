import hashlib
import json
import os
import sqlite3
from contextlib import closing

import pytest
from harness_tools import assert_resumes_exactly, cli, header, invent_store, table, write

from psgd_bench.results.storage.records import digest
from psgd_bench.results.storage.status import Leader, Status, write_status
from psgd_bench.suites import SuiteError, variables

PLAIN, GIVEN, COMMENT = "MADE-UP-PLAIN", "MADE-UP-GIVEN", "MADE-UP-COMMENT"
MINE = header("""
    class P(Problem):
        def __init__(self, hf_token: str = "", store=None, pin: int = 0, password=None, template="${kept}"):
            assert template == "${kept}"
            self.hf_token, self.scale = hf_token, float(open(store["path"]).read()) if store else 1.0
            print("logging in with", hf_token)
        def model(self):
            return torch.nn.Linear(2, 1)
        def batch(self, step, generator):
            return (torch.ones(1, 2),)
        def loss(self, model, batch):
            return model(batch[0]).square().mean()
        def evaluate(self, model):
            return {"loss": self.scale * self.loss(model, self.batch(0, None)), "length": len(self.hf_token)}
    class Opt(torch.optim.SGD):
        def __init__(self, params, lr=0.1, api_key="", fail=False):
            super().__init__(params, lr)
            self.param_groups[0]["api_key"] = self.api_key = api_key
            self.fail, self.steps = fail, 0
            assert api_key.startswith("MADE-UP")
        def step(self):
            self.steps += 1
            assert self.param_groups[0]["api_key"] == self.api_key and self.api_key.startswith("MADE-UP")
            if self.fail and self.steps == 30:
                raise RuntimeError(f"401 for {self.api_key!r}")
            super().step()
""")
SUITE = f"""
    # The old one was {COMMENT}.
    steps: 30
    seeds: 1
    timed: false
    problems: [{{name: "mine.py:P", hf_token: {PLAIN}, store: {{path: "${{FOLDER}}/scale.txt"}}}}]
    optimizers: [{{name: "mine.py:Opt", lr: 0.01, api_key: "${{GIVEN}}"}}]
"""
RUN = ("run", "s.yaml", "--out", "out", "--workers", "1")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(variables, "_known", {})
    monkeypatch.setattr(variables, "_variables", set())
    monkeypatch.setenv("GIVEN", GIVEN)
    monkeypatch.setenv("FOLDER", str(write(tmp_path / "MADE-UP-FOLDER/scale.txt", "1").parent))
    write(tmp_path / "mine.py", MINE)
    write(tmp_path / "s.yaml", SUITE)


def assert_no_secret(folder, *outputs):
    files = [path for path in (folder / "out").rglob("*") if path.is_file()] + list(folder.glob("*.json"))
    contents = [path.read_bytes() for path in files] + [(x.stdout + x.stderr).encode() for x in outputs]
    hashes = [each for x in (PLAIN, GIVEN) for each in (digest(x), hashlib.sha256(x.encode()).hexdigest()[:12])]
    assert files and not [(x, y[:200]) for x in ["MADE-UP", *hashes] for y in contents if x.encode() in y]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('hf_token: "a ${GIVEN} b"', f"a {GIVEN} b"),
        ('hf_token: "$${GIVEN} $5"', "${GIVEN} $5"),
        ('hf_token: "${NESTED}"', "${GIVEN}"),
        (f"hf_token: {PLAIN}", PLAIN),
        ("password: 007", "007"),
        ("password: 'a${ $b'", "a${ $b"),
        ("pin: 123456", 123456),
    ],
)
def test_the_code_gets_the_value(entry, monkeypatch, written, value):
    monkeypatch.setenv("NESTED", "${GIVEN}")
    options = entry("mine.py:P", "sgd", written).problem.written
    assert list(variables.expanded(options).values()) == [value] and "MADE-UP" not in json.dumps(options)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ('store: {a: ["${ABSENT}"]}', "store: the environment variable ABSENT is not set"),
        ('pin: "${NUMBER}"', "pin: .*A number can't come from a variable"),
        ('steps: "${NUMBER}"', "steps: only the options of"),
        ('store: "${NUMBER:-3}"', r"store: .*write `\$\$\{`"),
        ("store: ${NUMBER}", "within .* needs quotes"),
    ],
)
def test_a_variable_that_cannot_be_used_is_refused_with_its_line(entry, monkeypatch, written, cause):
    monkeypatch.setenv("NUMBER", "3")
    with pytest.raises(SuiteError, match=rf"s\.yaml:2: {cause}"):
        entry("mine.py:P", "sgd", written)


def test_another_value_makes_another_trial(entry, monkeypatch):
    def keys():
        optimizers = ['"mine.py:Opt", lr: 1, api_key: "${GIVEN}"', '"mine.py:Opt", tune: {api_key: ["${GIVEN}"]}']
        optimizers += ['"mine.py:Opt", recipe: {groups: [{params: bias, api_key: "${GIVEN}"}]}']
        entries = [entry("mine.py:P", "sgd", 'hf_token: "${GIVEN}"'), *(entry("mine.py:P", x) for x in optimizers)]
        return {each.trial({}, 0, "final").key for each in entries}

    first = keys()
    assert len(first) == 4 and keys() == first
    monkeypatch.setenv("GIVEN", "MADE-UP-OTHER")
    assert not keys() & first


def test_a_checkpoint_has_no_secret_and_resumes(entry, run, tmp_path):
    trial = entry("mine.py:P", f'"mine.py:Opt", lr: 0.01, api_key: {PLAIN}').trial({}, 0, "final")
    assert_resumes_exactly(run, trial, tmp_path, after=3)
    (checkpoint,) = (tmp_path / "checkpoints").iterdir()
    assert b"api_key" in checkpoint.read_bytes() and PLAIN.encode() not in checkpoint.read_bytes()


@pytest.mark.slow
def test_no_value_is_stored_or_shown_and_none_serves_a_stale_trial(tmp_path):
    swept = f"fail: true, sweep: {{api_key: [{PLAIN}-1, {PLAIN}-2]}}"
    write(tmp_path / "s.yaml", SUITE.replace('"}]\n', f'"}}, {{name: "mine.py:Opt", lr: 0.01, {swept}}}]\n'))
    outputs = [cli(*RUN, "--wandb", "offline", cwd=tmp_path, code=3)]
    assert "401 for '${SECRET_" in outputs[0].stderr and "logging in with ${SECRET_" in outputs[0].stderr
    (label, _) = {row["optimizer"] for row in table(tmp_path / "out", "trials") if row["status"] == "failed"}
    outputs += [cli("trial", "s.yaml", label, "--out", "out", cwd=tmp_path, code=3)]
    outputs += [cli("trial", "s.yaml", "Opt", "--set", f"api_key={PLAIN}-3", "--out", "out", cwd=tmp_path)]
    outputs += [cli("settings", "out", "Opt", cwd=tmp_path, env={"PATH": os.environ["PATH"]})]
    assert f"length={len(PLAIN)}" in outputs[2].stdout and "api_key=os.environ['GIVEN']," in outputs[3].stdout
    assert_no_secret(tmp_path, *outputs)

    write(tmp_path / "s.yaml", SUITE)
    assert "0 to run" in cli(*RUN, "--no-report", cwd=tmp_path).stderr
    write(tmp_path / "MADE-UP-FOLDER/scale.txt", "2")
    assert "changed: ${FOLDER}/scale.txt" in cli(*RUN, "--no-report", cwd=tmp_path).stderr
    rotated = os.environ | {"GIVEN": "MADE-UP-OTHER"}
    assert "1 to run (1: ${GIVEN} changed)" in cli(*RUN, "--no-report", cwd=tmp_path, env=rotated).stderr


@pytest.mark.slow
def test_a_baseline_checks_after_its_secrets_are_rotated(tmp_path, monkeypatch):
    write(tmp_path / "s.yaml", SUITE.replace("${GIVEN}", GIVEN))
    check = ("check", "s.yaml", "--baseline", "b.json", *RUN[2:])
    made = cli("baseline", "s.yaml", "--to", "b.json", "--reserve", "0", *RUN[2:], cwd=tmp_path)
    write(tmp_path / "s.yaml", SUITE.replace(PLAIN, "MADE-UP-NEWER"))
    monkeypatch.setenv("GIVEN", "MADE-UP-OTHER")
    assert_no_secret(tmp_path, made, cli(*check, cwd=tmp_path))


def test_secrets_that_an_earlier_release_stored_are_masked_as_they_are_read(tmp_path):
    label = f"Opt[api_key={PLAIN}]"
    folder = invent_store(tmp_path / "out", {"p": {label: [1.0]}}, outcomes={label: {"error": f"401 for {PLAIN}"}})
    text = f"optimizers: [{{name: Opt, sweep: {{api_key: [{PLAIN}]}}}}]  # {COMMENT}"
    with closing(sqlite3.connect(folder / "results.sqlite")) as db, db:
        db.execute("UPDATE manifest SET manifest = json_set(manifest, '$.text', ?)", [text])
        db.execute("UPDATE manifest SET manifest = json_set(manifest, '$.entries[0].params.api_key', ?)", [PLAIN])
        db.execute("UPDATE trials SET trial = json_set(trial, '$.options.api_key', ?)", [PLAIN])
    leader = Leader("p", label, 1, 1.0, "objective", "final", 1)
    write_status(folder, Status("made up", "finished", leaders=[leader]))
    assert "1. Opt[api_key=${SECRET_" in cli("status", "out", cwd=tmp_path).stdout
    cli("report", "out", cwd=tmp_path)
    (row,) = table(folder, "trials")
    assert row["score"] == 1.0 and row["optimizer"].startswith("Opt[api_key=${SECRET_")
    assert "MADE-UP" not in json.dumps([row, table(folder, "summary")]) + (folder / "report.html").read_text("utf-8")
