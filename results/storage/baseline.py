"""Baseline files: frozen settings, and each seed's score and cost."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from psgd_bench.common.files import replacing
from psgd_bench.results.storage.errors import StoreError, WriteError, refuse_newer
from psgd_bench.results.storage.masking import Masker
from psgd_bench.results.storage.records import Outcome, blew_up, rank_score

FORMAT, VERSION = "psgd-bench baseline", 1


class Seed(BaseModel):
    seed: int
    status: Literal["ok", "diverged", "failed", "timeout"]
    score: float | None = Field(allow_inf_nan=False)
    initial_score: float | None
    evaluations: int
    state_bytes: int | None
    # The median and the mean step, in plain gradients. An earlier release didn't record the mean.
    relative_time: float | None = Field(gt=0)
    relative_mean_time: float | None = Field(None, gt=0)
    unsteadiness: float | None = Field(None, exclude=True)

    def rank_score(self, maximize: bool) -> float:
        return rank_score(self.status, self.score, maximize)

    def judged(self, maximize: bool) -> "Seed":
        """With a finite blow-up as a divergence. A baseline of an earlier release may have one that is "ok"."""
        diverged = blew_up(self.status, self.score, self.initial_score, maximize)
        return self.model_copy(update={"status": "diverged", "score": None}) if diverged else self

    @classmethod
    def of(cls, seed: int, outcome: Outcome) -> "Seed":
        fields = {name: getattr(outcome, name) for name in ("status", "score", "initial_score", "state_bytes")}
        times = {name: getattr(outcome, name) for name in ("relative_time", "relative_mean_time", "unsteadiness")}
        return cls(seed=seed, evaluations=outcome.gradients + outcome.hvps, **fields, **times)


class BaselineEntry(BaseModel):
    """One contestant on one problem. `suite` is what the suite said of it, and `options` what it ran with."""

    problem: str
    optimizer: str
    suite: dict[str, Any]
    options: dict[str, Any]
    seeds: list[Seed] = Field(min_length=1)
    # The direction that it was tuned in. An earlier release didn't record it.
    maximize: bool | None = None
    # The scores of each seed's twin, and of the seeds after the suite's; None has diverged. Earlier releases kept none.
    twins: list[FiniteFloat | None] = []
    reserve: list[FiniteFloat | None] = []


class Baseline(BaseModel):
    suite: str
    environment: dict[str, Any]
    entries: list[BaselineEntry] = Field(min_length=1)

    @property
    def is_of_first_release(self) -> bool:
        return not all(entry.twins for entry in self.entries)


def _text(baseline: Baseline) -> str:
    """A line for each seed and each group of settings, which makes for short diffs."""

    def block(entry: BaselineEntry) -> str:
        fields = entry.model_dump(exclude=set() if entry.maximize is not None else {"maximize"})
        for seed in fields["seeds"]:
            if seed["relative_mean_time"] is None:
                del seed["relative_mean_time"]
        seeds = ",\n".join(f"    {json.dumps(seed)}" for seed in fields.pop("seeds"))
        head = ",\n   ".join(f"{json.dumps(key)}: {json.dumps(value, sort_keys=True)}" for key, value in fields.items())
        return f'  {{{head},\n   "seeds": [\n{seeds}]}}'

    header = {"format": FORMAT, "version": VERSION, "suite": baseline.suite, "environment": baseline.environment}
    lines = [f" {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
    return "\n".join(["{", *lines, ' "entries": [', ",\n".join(map(block, baseline.entries)), " ]", "}", ""])


def _fields(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise StoreError(f"can't read the baseline {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StoreError(f"{path} is damaged: it is not valid JSON ({error})") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT or not isinstance(fields.get("version"), int):
        raise StoreError(f"{path} is not a psgd-bench baseline")
    refuse_newer(path, fields["version"], VERSION)
    return fields


def read_baseline(path: Path) -> Baseline:
    try:
        baseline = Baseline.model_validate(_fields(path))
    except ValidationError as error:
        first = error.errors()[0]
        raise StoreError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    for entry in baseline.entries:
        if any(seed.status == "ok" and seed.score is None for seed in entry.seeds):
            raise StoreError(f"{path} is damaged: a seed of {entry.optimizer} on {entry.problem} has no score")
        if entry.twins and len(entry.twins) != len(entry.seeds):
            raise StoreError(f"{path} is damaged: {entry.optimizer} on {entry.problem} lacks a twin for each seed")
    return Baseline.model_validate(Masker().masked(baseline.model_dump()))


def check_replaceable(path: Path) -> None:
    """Only an empty file, or a baseline that is ours and not newer, may be written over."""
    if path.is_dir():
        raise StoreError(f"{path} is a folder; give the baseline's file name")
    if path.is_file() and path.stat().st_size:
        try:
            _fields(path)
        except StoreError as error:
            raise StoreError(f"{error}; it is left as it is") from None


def write_baseline(baseline: Baseline, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(_text(baseline).encode())
    except OSError as error:
        raise WriteError(f"can't write {path}: {error.strerror}") from None
