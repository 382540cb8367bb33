"""What is mirrored to W&B: a run for each final trial, one for the summary, and one for each check."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from psgd_bench.common.names import SCRIPT
from psgd_bench.results.analysis.study import Study, scored_index, scored_metrics
from psgd_bench.results.analysis.tables import COLUMNS, summary_rows, trial_rows
from psgd_bench.results.storage.folder import FIGURES, REPORT
from psgd_bench.results.storage.records import Entry, Manifest, Outcome, Point, Trial, digest, finite_or_none


@dataclass
class Upload:
    """One W&B run. Its id comes from its content, so sending it again continues it instead of doubling it.

    `mark` is stored once it has been sent, so a run that is later deleted on W&B is not sent again. Without a mark,
    the run stays open for more rows.
    """

    init: dict[str, Any]
    mark: str | None = None
    rows: list[Point] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    # The metrics that the summary is to have in place of the last row's.
    scored: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    images: list[str] = field(default_factory=list)
    page: str | None = None
    failed: bool = False


@dataclass
class Refused:
    """An upload that didn't arrive."""

    mark: str | None
    cause: str


def _init(
    identity: Any, name: str, group: str, job_type: str, tags: list[Any], config: dict[str, Any]
) -> dict[str, Any]:
    # The lengths are W&B's limits.
    tags = list(dict.fromkeys(str(tag)[:64] for tag in tags if tag))
    fields = {"name": name[:128], "group": group[:128], "job_type": job_type[:64], "tags": tags}
    return {"id": digest(identity), **fields, "config": finite_or_none(config)}


def trial_upload(
    manifest: Manifest, entry: Entry, trial_id: str, trial: Trial, outcome: Outcome, rows: list[Point]
) -> Upload:
    """An outcome whose status is "running" leaves the run open."""
    suite = manifest.name
    config = {**trial.options, "suite": suite, "trial": trial_id, "seed": trial.seed, "problem": entry.problem}
    config |= {
        "optimizer": entry.label,
        "optimizer_name": trial.optimizer,
        "problem_options": trial.problem_options,
    }
    config["steps"] = trial.steps
    if trial.problem != SCRIPT:  # That has its own.
        config |= {"dtype": trial.dtype, "schedule": trial.schedule, "schedule_warmup": trial.warmup}
    config |= {"recipe": trial.recipe} if trial.recipe else {}
    config |= {"select": "best"} if trial.select != "last" else {}
    # `maximize` is an option of torch's optimizers.
    config["score_maximize"] = maximize = bool(manifest.maximize[entry.problem])
    outcome = outcome.judged(maximize)
    name = f"{entry.label} on {entry.problem}, seed {trial.seed}"
    tags = [suite, entry.problem, trial.optimizer, trial.options.get("dQ")]
    identity = [suite, entry.problem, entry.label, trial_id, *filter(None, [outcome.revision])]
    upload = Upload(_init(identity, name, entry.label, entry.problem, tags, config), rows=rows)
    if outcome.status != "running":
        upload.mark, upload.failed = f"{upload.init['id']}:{outcome.status}", not outcome.finished
        upload.summary = {name: value for name, value in vars(outcome).items() if value is not None}
        upload.summary["maximize"] = maximize
        if rows and trial.select != "last" and outcome.status == "ok":  # W&B would sum it up by its last point.
            upload.scored = scored_metrics(trial, outcome, rows)
            upload.summary["best_step"] = rows[scored_index(trial, outcome, rows)]["step"]
    return upload


def _table(columns: list[str], rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    data = [[str(value) if isinstance(value := row[c], dict | list) else value for c in columns] for row in rows]
    return {"columns": columns, "data": data}


def _check_upload(check: dict[str, Any]) -> Upload:
    config = {name: check[name] for name in ("suite", "commit", "dirty", "time", "environment")}
    name, tags = f"check {(check['commit'] or check['time'])[:19]}", [check["suite"], "check", check["commit"]]
    init = _init(check, name, "checks", "check", tags, config)
    summary = {"regressions": sum(row["regressed"] for row in check["rows"])}
    return Upload(init, init["id"], summary=summary, tables={"check": _table(list(check["rows"][0]), check["rows"])})


def check_uploads(checks: list[dict[str, Any]], sent: set[str]) -> Iterator[Upload]:
    return (upload for upload in map(_check_upload, checks) if upload.mark not in sent)


def study_uploads(study: Study, sent: set[str], with_report: bool) -> Iterator[Upload]:
    """Whatever isn't marked as sent."""
    name = study.manifest.name
    for entry in study.entries:
        for run in entry.final:
            with_rows = partial(trial_upload, study.manifest, entry, run.id, run.trial, run.outcome)
            if with_rows([]).mark not in sent:
                yield with_rows(run.curve())
    revisions = sorted({run.outcome.revision for _, run in study.runs() if run.outcome.revision})
    identity = [name, sorted((entry.problem, entry.label, run.id) for entry, run in study.runs()), *revisions]
    init = _init(
        identity,
        f"{name} summary",
        "summary",
        "summary",
        [name, "summary"],
        {"suite": name, **study.environment()},
    )
    mark = f"{init['id']}:{sum(not run.outcome.finished for _, run in study.runs())}"
    page = study.store.folder.absolute() / REPORT
    with_report = with_report and page.is_file()
    if study.manifest.complete and f"{mark}:report" not in sent and (with_report or mark not in sent):
        tuning = [row for row in trial_rows(study) if row["phase"] == "tune"]
        tables = {
            "summary": _table(COLUMNS["summary"], list(summary_rows(study))),
            "tuning": _table(COLUMNS["trials"], tuning),
        }
        upload = Upload(init, mark, tables=tables)
        if with_report:
            upload.mark, upload.page = f"{mark}:report", str(page)
            upload.images = [str(path) for path in sorted(page.parent.glob(f"{FIGURES}/*.png"))]
        yield upload
