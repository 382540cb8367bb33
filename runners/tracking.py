"""Mirroring the store to W&B. Nothing here can block a run for long, prompt, or lose a result."""

import contextlib
import netrc
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, Self
from urllib.parse import urlparse

from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.folder import WANDB
from psgd_bench.results.storage.records import Entry, Manifest, Outcome, Point, Trial
from psgd_bench.results.storage.store import Store
from psgd_bench.results.wandb.runs import Upload, check_uploads, study_uploads, trial_upload
from psgd_bench.runners.progress import say
from psgd_bench.runners.workers import wandb_main
from psgd_bench.runners.workers.process import Child, ProcessLost
from psgd_bench.suites.errors import SuiteError
from psgd_bench.suites.format.schema import Suite, Wandb

_MODES = {"online": "online", "offline": "offline", "dryrun": "offline", "disabled": "disabled", "off": "disabled"}
_START_SECONDS = 10.0  # to import wandb and start its service
_OFFLINE_SECONDS = 60.0


def _host() -> str:
    return urlparse(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai").netloc


def _api_key() -> str | None:
    if key := os.environ.get("WANDB_API_KEY"):
        return key
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).hosts.get(_host()):
            return entry[2]
    return None


def _has_credentials() -> bool:
    return bool(_api_key() or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"))


def wandb_settings(suite: Suite, flag: str | None) -> dict[str, Any]:
    block = suite.wandb or Wandb()
    mode = flag or os.environ.get("WANDB_MODE") or block.mode
    mode = mode or ("disabled" if suite.wandb is None else "online" if _has_credentials() else "offline")
    if mode.lower() not in _MODES:
        raise SuiteError(f"the W&B mode must be online, offline or disabled, got {mode!r}")
    settings = block.model_dump() | {"mode": _MODES[mode.lower()]}
    for name in {"project", "entity"} - block.model_fields_set:
        settings[name] = os.environ.get(f"WANDB_{name.upper()}") or settings[name]
    return settings


class Mirror:
    """Hands uploads to the W&B process, which starts with the first, and marks those that have arrived."""

    def __init__(self, store: Store, settings: dict[str, Any]) -> None:
        self.store, self.settings = store, settings
        self.enabled, self.online = settings["mode"] != "disabled", settings["mode"] == "online"
        self._destination = f"{_host()}/{settings['entity'] or ''}/{settings['project']}" if self.online else "offline"
        self.sent = store.uploads(self._destination)
        self.handed: set[str] = set()
        self._error = "no API key is configured" if self.online and not _has_credentials() else None
        self._child: Child | None = None
        self._cleanup = contextlib.ExitStack()

    def _start(self) -> Child:
        folder = str(self.store.folder.absolute())
        if self.online:  # The store is the only copy worth keeping.
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        # Each run has its own identity, and offline runs have no use for the key.
        dropped = ["WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_ID", "WANDB_SERVICE"]
        dropped += [] if self.online else ["WANDB_API_KEY"]
        environment = {name: value for name, value in os.environ.items() if name not in dropped}
        environment = {"WANDB_ERROR_REPORTING": "false", **environment, "WANDB_MODE": self.settings["mode"]}
        child = Child(wandb_main.__name__, environment, quiet=True)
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
            if isinstance(reply, Exception):
                self._error = self._error or str(reply)
            else:
                self.store.add_upload(self._destination, reply)
                self.sent.add(reply)
        return heard

    def finish(self, uploads: Iterable[Upload]) -> int:
        """Send these too, and wait for as long as uploads keep arriving. Returns how many are pending."""
        if not self.enabled:
            return 0
        for upload in uploads:
            self.send(upload)
        patience = self.settings["timeout"] + _START_SECONDS if self.online else _OFFLINE_SECONDS
        while self.handed - self.sent and not self._error:
            if not self._hear(patience):
                self._error = f"no answer in {patience:g} s"
        if pending := len(self.handed - self.sent):
            cause = (self._error or "").replace(_api_key() or "\0", "[key]").splitlines()[0][:200]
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
    settings |= {name: value for name, value in overrides.items() if value}
    with Mirror(store, settings) as mirror:
        uploads = [
            *check_uploads(checks, mirror.sent),
            *(study_uploads(Study(store), mirror.sent, True) if manifest else []),
        ]
        if not uploads:
            say("W&B has everything already")
        return mirror.finish(uploads)
