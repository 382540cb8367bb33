"""The process that talks to W&B. It is apart so that it can be killed when the service doesn't answer.

It receives its settings and then uploads, and answers each with its mark or a `Refused`, and meanwhile with None if it
needs more time. In the place of settings, None asks for the user's `Account`.
"""

import os
from concurrent.futures import ThreadPoolExecutor

from psgd_bench.results.wandb.account import Account, api_key, read_account
from psgd_bench.results.wandb.client import Uploader
from psgd_bench.results.wandb.runs import Refused, Upload
from psgd_bench.runners.workers.process import Parent

# Finishing a run mostly waits for the service, so a few go side by side. One run's uploads keep to one lane.
_LANES = 4


def _in_words(error: Exception, key: str | None) -> str:
    return f"{type(error).__name__}: {error}".replace(key or "\0", "[key]").splitlines()[0][:200]


def _send(upload: Upload, uploader: Uploader, parent: Parent, failed: set[str]) -> None:
    if not upload.mark and upload.init["id"] in failed:
        return  # Later points would leave a gap. The run's last upload has them all.
    try:
        uploader.send(upload)
    except Exception as error:
        failed.add(upload.init["id"])
        parent.send(Refused(upload.mark, _in_words(error, api_key())))
    else:
        if upload.mark:
            parent.send(upload.mark)


def _account() -> Account:
    try:
        return read_account()
    except Exception as error:
        return Account(obstacle=_in_words(error, os.environ.get("WANDB_API_KEY")))


def main() -> None:
    parent = Parent(dies_at_once=False)  # W&B's own service must end too.
    while (settings := parent.receive()) is None:
        parent.send(_account())
    uploader = Uploader(settings, on_deleted=lambda: parent.send(None))
    lanes, failed = [ThreadPoolExecutor(1) for _ in range(_LANES)], set[str]()
    while True:
        upload = parent.receive()
        lanes[int(upload.init["id"], 16) % _LANES].submit(_send, upload, uploader, parent, failed)


if __name__ == "__main__":
    main()
