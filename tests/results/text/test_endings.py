import json
import shutil
import sqlite3

import pytest
from harness_tools import FIXTURES, header, write

from psgd_bench.results.analysis.study import Study
from psgd_bench.results.analysis.tables import trial_rows
from psgd_bench.results.storage.records import Entry, Manifest, Outcome, Result, Trial
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text.endings import ending

# Under SGD at a rate of 1, the weight is the number of steps taken.
BREAKS = header("""
    class Breaks(Problem):
        def __init__(self, how="", **options):
            super().__init__(**options)
            self.how = how
        def model(self):
            return torch.nn.ParameterList([torch.zeros(()), torch.zeros(())])
        def batch(self, step, generator):
            return ()
        def loss(self, model, batch):
            at = model[0].item()
            if self.how == "parameters" and at == 4:
                model[1].data.fill_(torch.inf)
            level = {"loss": torch.nan if at == 4 else 9, "runaway": 1e7**at}.get(self.how, 9)
            return level - model[0]
        def evaluate(self, model):
            at = model[0].item()
            return {"error": {"score": torch.nan if at > 4 else 2 + at, "growth": 2 + 10 * at}.get(self.how, 2 + at)}
""")
TRIAL = Trial("p", {}, "o", {}, 0, "final", 2000, "float64", 1, "constant", 0, {})


def told(folder, result):
    """Its ending, and its row of the table of trials."""
    with Store(folder, create=True) as store:
        store.add([("id", result)])
        entries = [Entry("p", "o", final_ids=["id"])]
        store.set_manifest(Manifest("s", "", {}, 0.01, {"p": None}, entries, maximize={"p": False}))
        study = Study(store)
        return " ".join(ending(study.entries[0].final[0])), next(trial_rows(study))


@pytest.mark.parametrize(
    ("how", "cause", "start", "last"),
    [
        ("loss", "loss_not_finite", "at step 5 of 9: the training loss was not finite.", "5, at step 3"),
        ("parameters", "parameters_not_finite", "by step 6 of 9: the parameters were no longer", "8, at step 6"),
        ("score", "score_not_finite", "by step 6 of 9: the error was not finite.", "5, at step 3"),
        ("runaway", "ran_away", "at step 5 of 9: the training loss was far over its start", "5, at step 3"),
        ("growth", "blew_up", "by step 9 of 9: the error ended over 10 times its first value, 2.", "92, at step 9"),
        ("growth, select: best", "blew_up", "by step 9 of 9: the error ended over 10 times", "92, at step 9"),
    ],
)
def test_each_divergence_has_its_cause(entry, run, tmp_path, how, cause, start, last):
    write(tmp_path / "breaks.py", BREAKS)
    planned = entry(
        "breaks.py:Breaks", "torch.optim:SGD, lr: 1", f"how: {how}, eval_every: 3, dtype: float64", "steps: 9"
    )
    (result,) = run(planned.trial({}, 10_000, "tune"))
    text, row = told(tmp_path, result)
    assert text.startswith(f"Diverged {start}") and text.endswith(f" Its last finite error was {last}.")
    assert (row["status"], row["divergence"], row["error"]) == ("diverged", cause, None)


@pytest.mark.parametrize(
    ("step", "value", "cause"), [(7, None, "the loss was not finite"), (5, 3.0, "the release that ran it did not")]
)
def test_without_a_recorded_cause_only_what_the_curve_shows_is_told(tmp_path, step, value, cause):
    curve = [{"step": at, "gradients": 0, "hvps": 0, "seconds": 0, "loss": x} for at, x in [(0, 1.0), (step, value)]]
    text, row = told(tmp_path, Result(TRIAL, Outcome("diverged", metric="loss", steps=7), curve))
    assert text.startswith(f"Diverged by step 7 of 2,000: {cause}") and row["divergence"] is None


@pytest.mark.parametrize(
    ("status", "steps", "error", "text"),
    [
        ("failed", 20, "Traceback\n  here\nKeyError: 'x'\n", "Failed after step 20 of 2,000: KeyError: 'x'."),
        ("timeout", 0, "stopped at 5 s", "Timed out before any step was recorded: stopped at 5 s."),
        ("failed", 1, "x" * 301, f"Failed after step 1 of 2,000: {'x' * 299}…"),
    ],
)
def test_a_failure_gives_the_last_line_of_its_error(tmp_path, status, steps, error, text):
    assert told(tmp_path, Result(TRIAL, Outcome(status, steps=steps, error=error)))[0] == text


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_released_stores_are_told_without_reading_the_curves_of_good_trials(tmp_path, release):
    shutil.copy(FIXTURES.with_name(release) / "results.sqlite", tmp_path)
    with Store(tmp_path) as store:
        runs = [run for _, run in Study(store).runs()]
        good = [run.id for run in runs if run.outcome.status == "ok"]
        with sqlite3.connect(store.path) as db:
            db.execute("DELETE FROM curves WHERE key IN (SELECT value FROM json_each(?))", (json.dumps(good),))
        db.close()
        assert 0 < len(good) < len(runs) and [run.id for run in runs if not ending(run)] == good
