"""The process that talks to W&B. It is apart so that it can be killed when the service doesn't answer.

It receives its settings and then uploads, and answers with the mark of each that has arrived, or with an error.
"""

import queue
import threading

from psgd_bench.results.wandb.client import Uploader
from psgd_bench.results.wandb.runs import Upload
from psgd_bench.runners.workers.process import Parent

# Finishing a run mostly waits for the service, so a few go side by side. One run's uploads keep to one lane.
_LANES = 4


def _serve(lane: "queue.SimpleQueue[Upload]", uploader: Uploader, parent: Parent) -> None:
    while True:
        upload = lane.get()
        try:
            uploader.send(upload)
        except Exception as error:
            parent.send(RuntimeError(f"{type(error).__name__}: {error}"))
            return
        if upload.mark:
            parent.send(upload.mark)


def main() -> None:
    parent = Parent(dies_at_once=False)  # W&B's own service must end too.
    uploader = Uploader(parent.receive())
    lanes: list[queue.SimpleQueue[Upload]] = [queue.SimpleQueue() for _ in range(_LANES)]
    for lane in lanes:
        threading.Thread(target=_serve, args=(lane, uploader, parent), daemon=True).start()
    while True:
        upload = parent.receive()
        lanes[int(upload.init["id"], 16) % _LANES].put(upload)


if __name__ == "__main__":
    main()
