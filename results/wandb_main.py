"""The process that talks to W&B. It is apart so that it can be killed when the service doesn't answer.

It reads its settings and then uploads as JSON lines, and answers {"sent": mark} or {"error": text}.
"""

import json
import os
import queue
import re
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

_LANES = 4


class _Uploader:
    def __init__(self, settings: dict[str, Any]) -> None:
        import wandb

        self._wandb, self._settings, self._open = wandb, settings, {}  # type: ignore[var-annotated]
        quiet = {"silent": True, "console": "off", "disable_git": True, "save_code": False, "x_disable_stats": True}
        quiet |= {"x_disable_meta": True, "x_save_requirements": False, "x_disable_machine_info": True}
        waits = dict.fromkeys(("init_timeout", "finish_timeout", "login_timeout"), settings["timeout"])
        self._client = {**quiet, **waits, "finish_timeout_raises": True}
        self._starting = threading.Lock()

    def _start(self, init: dict[str, Any]) -> Any:
        settings = self._settings
        online = settings["mode"] == "online"
        if not online:  # Offline, an id that is used again makes a second folder.
            for folder in Path(settings["folder"]).glob(f"wandb/offline-run-*-{init['id']}"):
                shutil.rmtree(folder)
        where = {"project": settings["project"], "entity": settings["entity"], "mode": settings["mode"]}
        with self._starting:
            return self._wandb.init(
                **init,
                **where,
                dir=settings["folder"],
                resume="allow" if online else None,
                reinit="create_new",
                settings=self._wandb.Settings(**self._client),
            )

    def send(self, upload: dict[str, Any]) -> None:
        wandb, key = self._wandb, upload["init"]["id"]
        if key not in self._open:
            run = self._start(upload["init"])
            self._open[key] = [run, run.step]
        run, next_step = self._open[key]
        for row in upload["rows"]:
            if row["step"] >= next_step:
                values = {re.sub(r"\W", "_", name): value for name, value in row.items() if value is not None}
                run.log(values, step=row["step"], commit=True)
                self._open[key][1] = row["step"] + 1
        media = {name: wandb.Table(**table) for name, table in upload["tables"].items()}
        media |= {f"figures/{Path(path).stem}": wandb.Image(path) for path in upload["images"]}
        if upload["page"]:
            media["report"] = wandb.Html(Path(upload["page"]).read_text("utf-8"), inject=False)
        if upload["mark"]:
            run.summary.update(upload["summary"] | media)
            self._open.pop(key)[0].finish(exit_code=int(upload["failed"]))


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w", buffering=1)
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1):  # With no terminal, wandb can't prompt.
        os.dup2(null, stream)
    uploader = _Uploader(json.loads(requests.readline()))
    lanes: list[queue.SimpleQueue[dict[str, Any]]] = [queue.SimpleQueue() for _ in range(_LANES)]

    def serve(lane: "queue.SimpleQueue[dict[str, Any]]") -> None:
        while True:
            upload = lane.get()
            try:
                uploader.send(upload)
            except Exception as error:
                replies.write(json.dumps({"error": f"{type(error).__name__}: {error}"}) + "\n")
                return
            if upload["mark"]:
                replies.write(json.dumps({"sent": upload["mark"]}) + "\n")

    for lane in lanes:
        threading.Thread(target=serve, args=(lane,), daemon=True).start()
    for line in requests:
        if line.endswith("\n"):
            upload = json.loads(line)
            lanes[int(upload["init"]["id"], 16) % _LANES].put(upload)
    if sys.platform != "win32":  # The parent is gone. The group has W&B's own service too.
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()
