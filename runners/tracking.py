"""Mirroring the store to W&B. Nothing here can block a run for long, prompt, or lose a result."""

import contextlib
import json
import netrc
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from typing import IO, Any, Self
from urllib.parse import urlparse

from psgd_bench.results.records import Manifest, Point, Result, Trial
from psgd_bench.results.store import Store, StoreError
from psgd_bench.results.study import Study
from psgd_bench.results.wandb_runs import Upload, check_uploads, study_uploads, trial_upload
from psgd_bench.runners.progress import say
from psgd_bench.runners.worker import kill_group
from psgd_bench.suites.errors import SuiteError
from psgd_bench.suites.schema import Suite, Wandb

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


def _feed(stream: IO[str], lines: "queue.SimpleQueue[str]") -> None:
    with contextlib.suppress(OSError, ValueError), stream:
        while line := lines.get():
            print(line, file=stream, flush=True)


def _collect(stream: IO[str], replies: "queue.SimpleQueue[dict[str, str]]") -> None:
    with stream:
        for line in stream:
            with contextlib.suppress(ValueError):
                replies.put(json.loads(line))
    replies.put({"error": "the W&B client stopped"})


class Mirror:
    """Hands uploads to the W&B process, which starts with the first, and marks those that have arrived."""

    def __init__(self, store: Store, settings: dict[str, Any]) -> None:
        self.store, self.settings = store, settings
        self.enabled, self.online = settings["mode"] != "disabled", settings["mode"] == "online"
        self._destination = f"{_host()}/{settings['entity'] or ''}/{settings['project']}" if self.online else "offline"
        self.sent = store.uploads(self._destination)
        self.handed: set[str] = set()
        self._error = "no API key is configured" if self.online and not _has_credentials() else None
        self._process: subprocess.Popen[str] | None = None
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
        self._cleanup = contextlib.ExitStack()

    def _start(self) -> None:
        folder = str(self.store.folder.absolute())
        if self.online:  # The store is the only copy worth keeping.
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        # Each run has its own identity, and offline runs have no use for the key.
        dropped = [
            "WANDB_RUN_ID",
            "WANDB_RESUME",
            "WANDB_SWEEP_ID",
            "WANDB_SERVICE",
            *["WANDB_API_KEY"] * (not self.online),
        ]
        environment = {name: value for name, value in os.environ.items() if name not in dropped}
        environment = {"WANDB_ERROR_REPORTING": "false", **environment, "WANDB_MODE": self.settings["mode"]}
        command, pipe = [sys.executable, "-P", "-m", "psgd_bench.results.wandb_main"], subprocess.PIPE
        self._process = process = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env=environment,
            text=True,
            start_new_session=True,
        )
        threading.Thread(target=_feed, args=(process.stdin, self._lines), daemon=True).start()
        threading.Thread(target=_collect, args=(process.stdout, self._replies), daemon=True).start()
        self._lines.put(json.dumps({**self.settings, "folder": folder}))

    def send(self, upload: Upload) -> None:
        if not self.enabled or upload.mark in self.sent or upload.mark in self.handed:
            return
        if upload.mark:
            self.handed.add(upload.mark)
        self._hear(0)
        if not self._error:
            if self._process is None:
                self._start()
            self._lines.put(json.dumps(vars(upload)))

    def _hear(self, seconds: float) -> bool:
        """Take the replies, waiting this long for the first. Returns whether there was one."""
        heard = False
        with contextlib.suppress(queue.Empty):
            while reply := self._replies.get(timeout=0 if heard else seconds):
                heard = True
                if "sent" in reply:
                    self.store.add_upload(self._destination, reply["sent"])
                    self.sent.add(reply["sent"])
                else:
                    self._error = self._error or reply["error"]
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
            where = f"project {self.settings['project']}" if self.online else self.store.folder / "wandb"
            say(f"W&B: {len(self.handed)} runs logged to {where}")
        return pending

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            kill_group(self._process)
            self._lines.put("")
        self._cleanup.close()

    def follow(self, manifest: Manifest) -> tuple[Callable[[Trial, Point], None], Callable[[Result], None]]:
        """Listeners for the final round, which send points and results as they come."""
        pairings: dict[str, list[Any]] = {}
        for pairing in manifest.pairings:
            for key in pairing.final:
                pairings.setdefault(key, []).append(pairing)

        def on_point(trial: Trial, point: Point) -> None:
            for pairing in pairings[trial.key] if self.online else []:
                upload = trial_upload(manifest.name, pairing, trial, [point], None)
                if not any(f"{upload.init['id']}:{status}" in self.sent for status in ("ok", "diverged")):
                    self.send(upload)

        def on_result(result: Result) -> None:
            for pairing in pairings[result.trial.key] if self.enabled else []:
                self.send(trial_upload(manifest.name, pairing, result.trial, result.curve, result.outcome))

        return on_point, on_result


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
