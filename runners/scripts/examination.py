"""The check of a script, with its own optimizer: a few looks at its first steps, and one whole run."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path

from psgd_bench.common.names import unknown
from psgd_bench.results.formatting import listed
from psgd_bench.results.storage.records import Outcome, Outline, Result, ScriptFacts
from psgd_bench.runners.provenance import names, stamps
from psgd_bench.runners.provenance.watch import loop_inputs
from psgd_bench.runners.scripts import faults
from psgd_bench.runners.scripts.inputs import Used
from psgd_bench.runners.scripts.journal import News, Orders
from psgd_bench.runners.scripts.running import Run, base_of, run_script, script_of
from psgd_bench.runners.training.jobs import Examined, Job

# A schedule may peak this many times above or below the rate that the optimizer was made with. Beyond that, the
# rate was only a placeholder, and the peak stands for a contestant's.
_FURTHEST_PEAK = 3


class _OtherStart(Exception):
    pass


class _Examination:
    def __init__(self, job: Job) -> None:
        self._job, self._script = job, script_of(job)
        # By metric and rank, its last value; and for rank 0, after how many steps.
        self._reported: dict[str, dict[int, float]] = {}
        self._reported_at: dict[str, int] = {}

    def _refuse(self, cause: str | None) -> None:
        if cause:
            raise faults.Untrusted(self._script.script, cause)

    def _run(self, seed: int, is_look: bool, start: str | None = None) -> Run:
        """Raises _OtherStart if it begins otherwise than that stamp says."""
        looked: set[int] = set()

        def hear(news: News) -> bool:
            if news["kind"] == "began":
                self._refuse(faults.ranks_fault(self._script, news["ranks"]))
                if start and news["rank"] == 0 and not names.agree(start, news["stamp"]):
                    raise _OtherStart
            elif news["kind"] == "look":
                looked.add(news["rank"])
            elif news["kind"] == "report" and not is_look:
                for name, value in news["metrics"].items():
                    self._reported.setdefault(name, {})[news["rank"]] = value
                    self._reported_at |= {name: news["counts"].get("steps", 0)} if news["rank"] == 0 else {}
            return len(looked) == self._job.ranks

        trial = replace(self._job.trials[0], seed=seed)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as files:
            orders = Orders(trial, base_of(self._job), [], Path(files), is_look=is_look)
            run = run_script(self._job, orders, self._script.args, None, hear)
        self._refuse(run.refusal)
        self._refuse((failure := run.failure()) and f"it fails with its own optimizer:\n{failure}")
        self._refuse(faults.missing_steps(run))
        if 0 not in run.latest["look" if is_look else "end"]:
            self._refuse("its process ends without Python's own exit, as by os._exit(), so its counts are lost")
        return run

    def look(self) -> tuple[ScriptFacts, Run]:
        run = self._run(0, is_look=True)
        look, starts = run.latest["look"][0], list(run.latest["began"].values())
        facts = ScriptFacts(look["stamp"], Outline(**look["outline"]), has_shards=starts[0]["has_shards"])
        are_alike = all(names.agree(start["stamp"], starts[0]["stamp"]) for start in starts)
        facts.has_replicas = len(starts) > 1 and are_alike and not facts.has_shards
        if len(starts) > 1 and not (are_alike or facts.has_shards):
            facts.warnings.append("its ranks hold different weights or gradients, so each has an optimizer of its own")
        if left_out := starts[0]["left_out"]:
            facts.warnings.append(f"no contestant trains {listed(left_out)}, as no optimizer that it hands over does")
        return facts, run

    def check_repeat(self, first: Run) -> None:
        again = self._run(0, is_look=True)
        if names.agree(*(run.latest["look"][0]["stamp"] for run in (first, again))):
            return
        self._refuse(faults.shared_files(Used(self._job, again).read_and_changed(first.latest["began"][0]["time"]), []))
        self._refuse(
            "it starts differently when it runs again with the same seed, so contestants wouldn't meet the same "
            f"weights and batches. {faults.SEED}. Or does it resume from an earlier run? {faults.OWN_FOLDER}"
        )

    def check_seeds(self, facts: ScriptFacts, first: Run) -> None:
        if not first.first("seeded"):
            self._refuse(f"it never asks for its seed, so its trials wouldn't be fresh and paired. {faults.SEED}")
        other = self._run(1, is_look=True)
        if names.agree(facts.look, other.latest["look"][0]["stamp"]):
            self._refuse(f"every seed gives the same run, so no verdict could be trusted. {faults.SEED}")
        if names.agree(*(run.latest["began"][0]["weights"] for run in (first, other))):
            facts.warnings.append("every seed starts from the same weights, so intervals leave out their luck")

    def _score(self, steps: int) -> str:
        wanted, reported = self._job.trials[0].score, list(self._reported_at)
        candidates = [name for name in reported if not name.startswith(("train", "test"))]
        if wanted and reported and wanted not in reported:
            self._refuse(
                f"it reports {listed(reported)}, but never the suite's `score`, {wanted}. Add "
                f"{faults.report_line(wanted)} after each evaluation, on rank 0 at least, or change `score`: "
                + unknown("metric", wanted, reported)
            )
        if not wanted and reported and len(candidates) != 1:
            self._refuse(f"which of {', '.join(reported)} ranks its trials? Give the problem a `score`")
        score = wanted or next(iter(candidates), "val_loss")
        self._refuse(faults.late_score(score, self._reported_at.get(score), steps))
        return score

    def _whole_run(self, first: Run) -> Run:
        """One that doesn't repeat is found out at once. But a look is never compiled, and so may round otherwise."""
        with suppress(_OtherStart):
            return self._run(0, is_look=False, start=first.latest["began"][0]["stamp"])
        self.check_repeat(first)
        return self._run(0, is_look=False)

    def measure(self, facts: ScriptFacts, first: Run) -> None:
        run = self._whole_run(first)
        end, used = run.latest["end"][0], Used(self._job, run)
        self._refuse(faults.shared_files(used.read_and_changed(run.latest["began"][0]["time"]), used.unseen_outputs()))
        facts.steps, facts.longest_pause = end["counts"]["steps"], run.longest_pause
        facts.metric = self._score(facts.steps)
        ours = (loop_inputs(f"{__package__}.{module}") for module in ("boot", "inside", "examination", "execution"))
        facts.inputs = reduce(names.merged, ours, used.inputs())
        histories = list(filter(None, end["rates"]))
        facts.leaders = [history["leaders"] if history else [] for history in end["rates"]]
        facts.factors = [tuple(sample) for sample in histories[0]["samples"]]
        facts.decays = histories[0]["has_decayed"]
        peak = max(history["peak"] for history in histories)
        facts.unit_factor = peak if peak and not 1 / _FURTHEST_PEAK <= peak <= _FURTHEST_PEAK else 1.0
        if outputs := used.outputs():
            facts.warnings.append(f"every trial writes {listed(outputs)}. {faults.OWN_FOLDER}")
        if others := sorted({name for history in histories for name in history["others"]}):
            facts.warnings.append(f"the script also schedules {listed(others)}, which only `own` follows")
        if len(set(map(repr, self._reported[facts.metric].values()))) > 1:
            facts.warnings.append(f"its ranks report different values of {facts.metric}, and only rank 0's count")
        if facts.metric.startswith("test"):
            facts.warnings.append(f"{facts.metric} chooses the settings, so it is no held-out test")


def _still_holds(known: ScriptFacts, now: ScriptFacts, base: Path) -> bool:
    return names.agree(known.look, now.look) and stamps.changes([known.inputs], base, base) == [{}]


def examine(job: Job) -> list[Result | None]:
    """Raises SuiteError for a script that can't be trusted. One that hasn't changed since its check gets one look."""
    assert job.script
    examination, known, depth = _Examination(job), job.script.facts, job.script.check
    facts, first = examination.look()
    if known and _still_holds(known, facts, base_of(job)):
        facts = known
    elif depth == "look" and known:  # A preview then finds the stored trials, and can say what has changed.
        facts = replace(known, look=facts.look, outline=facts.outline)
    elif depth == "length":
        examination.measure(facts, first)
    elif depth == "all":
        examination.check_seeds(facts, first)
        examination.measure(facts, first)
        examination.check_repeat(first)
    return [Examined(job.trials[0], Outcome("ok"), facts=facts)]
