"""Mirroring the store to W&B. Nothing here can block a run for long, prompt, or lose a result."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.folder import WANDB
from psgd_bench.results.storage.records import Entry, Manifest, Outcome, Point, Trial
from psgd_bench.results.storage.store import Store
from psgd_bench.results.wandb.account import Account
from psgd_bench.results.wandb.runs import Refused, Upload, check_uploads, study_uploads, trial_upload
from psgd_bench.runners.progress import say
from psgd_bench.runners.workers import wandb_main
from psgd_bench.runners.workers.process import Child, ProcessLost
from psgd_bench.suites.errors import SuiteError
from psgd_bench.suites.format.schema import Suite, Wandb

_MODES = {"online": "online", "offline": "offline", "dryrun": "offline", "disabled": "disabled", "off": "disabled"}
_START_SECONDS = 10.0  # to import wandb and start its service
_LOCAL_SECONDS = 60.0  # for what needs no network


def _client(**variables: str) -> Child:
    # Each run has its own identity, and offline runs have no use for the key.
    dropped = ["WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_ID", "WANDB_SERVICE", "WANDB_MODE"]
    dropped += ["WANDB_API_KEY"] if variables.get("WANDB_MODE") == "offline" else []
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    return Child(wandb_main.__name__, {"WANDB_ERROR_REPORTING": "false", **environment, **variables}, quiet=True)


def _account() -> Account:
    child = _client()
    try:
        child.send(None)
        return child.receive(_LOCAL_SECONDS)
    except (TimeoutError, ProcessLost):
        return Account(obstacle="the W&B client didn't start")
    finally:
        child.stop()


def _known(mode: str) -> str:
    if mode.lower() not in _MODES:
        raise SuiteError(f"the W&B mode must be online, offline or disabled, got {mode!r}")
    return _MODES[mode.lower()]


def wandb_settings(suite: Suite, flag: str | None) -> dict[str, Any]:
    """The mode is the flag's, else WANDB_MODE's, else that of `wandb offline` or `wandb disabled`, else the suite's.

    The project and the entity are the suite's, or else those of wandb's own settings.
    """
    block, given = suite.wandb or Wandb(), flag or os.environ.get("WANDB_MODE")
    mode = given or block.mode or ("disabled" if suite.wandb is None else None)
    account = Account() if mode and _known(mode) == "disabled" else _account()
    # The client says "online" when it has been told nothing, so only its other modes are the user's choice.
    if not given and account.mode in ("offline", "dryrun", "disabled"):
        mode = account.mode
    settings = block.model_dump() | {"mode": _known(mode or ("offline" if account.obstacle else "online"))}
    for name in {"project", "entity"} - block.model_fields_set:
        settings[name] = getattr(account, name) or os.environ.get(f"WANDB_{name.upper()}") or settings[name]
    return settings | {"host": account.host, "obstacle": account.obstacle}


class Mirror:
    """Hands uploads to the W&B process, which starts with the first, and marks those that have arrived."""

    def __init__(self, store: Store, settings: dict[str, Any]) -> None:
        self.store, self.settings = store, settings
        self.enabled, self.online = settings["mode"] != "disabled", settings["mode"] == "online"
        place = "/".join(settings[name] or "" for name in ("host", "entity", "project"))
        self._destination = place if self.online else "offline"
        self.sent = store.uploads(self._destination)
        self.handed: set[str] = set()
        # What stops all uploads, and what stopped single ones, by their marks.
        self._error: str | None = settings["obstacle"] if self.online else None
        self._refused: dict[str, str] = {}
        self._last_arrival = 0.0
        self._child: Child | None = None
        self._cleanup = contextlib.ExitStack()

    def _start(self) -> Child:
        folder = str(self.store.folder.absolute())
        if self.online:  # The store is the only copy worth keeping.
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        child = _client(WANDB_MODE=self.settings["mode"])
        child.send({**self.settings, "folder": folder})
        return child

    def send(self, upload: Upload) -> None:
        if not self.enabled or upload.mark in self.sent or upload.mark in self.handed:
            return
        if upload.mark:
            self.handed.add(upload.mark)
        self._hear(0)
        if not self._error:
            self._child = self._child or self._start()
            self._child.send(upload)

    def _hear(self, seconds: float) -> bool:
        """Take the replies, waiting this long for the first. Returns whether there was one."""
        heard = False
        while self._child:
            try:
                reply = self._child.receive(0 if heard else seconds)
            except TimeoutError:
                break
            except ProcessLost:
                self._error = self._error or "the W&B client stopped"
                return True
            heard = True
            if isinstance(reply, Refused):
                self._refused |= {reply.mark: reply.cause} if reply.mark else {}
                continue
            self._last_arrival = time.monotonic()
            if reply:
                self.store.add_upload(self._destination, reply)
                self.sent.add(reply)
        return heard

    def finish(self, uploads: Iterable[Upload]) -> int:
        """Send these too, and wait for as long as uploads keep arriving. Returns how many are pending."""
        if not self.enabled:
            return 0
        for upload in uploads:
            self.send(upload)
        patience = self.settings["timeout"] + _START_SECONDS if self.online else _LOCAL_SECONDS
        self._last_arrival = time.monotonic()
        while self.handed - self.sent - self._refused.keys() and not self._error:
            left = self._last_arrival + patience - time.monotonic()
            if left <= 0 or not self._hear(left):
                self._error = f"no answer in {patience:g} s"
        if pending := len(self.handed - self.sent):
            cause = next(iter(self._refused.values()), self._error)
            say(
                f"warning: {pending} W&B runs are pending ({cause}). "
                f"All results are stored; `psgd-bench sync {self.store.folder}` uploads them."
            )
        elif self.handed:
            where = f"project {self.settings['project']}" if self.online else self.store.folder / WANDB
            say(f"W&B: {len(self.handed)} runs logged to {where}")
        return pending

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._child.stop()
        self._cleanup.close()

    def follow(self, manifest: Manifest) -> Callable[[str, Trial, Outcome, list[Point]], None]:
        """A listener for the final round, which sends results as they come and, online, their points too."""
        entries: dict[str, list[Entry]] = {}
        for entry in manifest.entries:
            for trial_id in entry.final_ids:
                entries.setdefault(trial_id, []).append(entry)

        def on_progress(trial_id: str, trial: Trial, outcome: Outcome, points: list[Point]) -> None:
            is_running = outcome.status == "running"
            for entry in entries[trial_id] if (self.online if is_running else self.enabled) else []:
                upload = trial_upload(manifest, entry, trial_id, trial, outcome, points)
                has_ended_before = any(f"{upload.init['id']}:{status}" in self.sent for status in ("ok", "diverged"))
                if not (is_running and has_ended_before):
                    self.send(upload)

        return on_progress


def sync(store: Store, overrides: dict[str, Any]) -> int:
    """Upload what W&B doesn't have yet, to where the last run or check would have. Returns how many are pending."""
    manifest, checks = store.manifest(), store.checks()
    if manifest is None and not checks:
        raise StoreError(f"nothing has been run in {store.folder}")
    settings = (manifest.wandb if manifest else checks[-1]["wandb"]) | {"mode": "online"}
    account = _account()
    settings |= {"host": account.host, "obstacle": account.obstacle, "entity": settings["entity"] or account.entity}
    settings |= {name: value for name, value in overrides.items() if value}
    with Mirror(store, settings) as mirror:
        uploads = [
            *check_uploads(checks, mirror.sent),
            *(study_uploads(Study(store), mirror.sent, True) if manifest else []),
        ]
        if not uploads:
            say("W&B has everything already")
        return mirror.finish(uploads)
