"""A worker process: it answers calls that arrive on standard input, and dies with its parent."""

import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
import warnings
from typing import Any, BinaryIO

from psgd_bench.results.store import StoreError, WriteError
from psgd_bench.suites.errors import SuiteError

_PR_SET_PDEATHSIG = 1


def _listen(requests: BinaryIO, calls: "queue.SimpleQueue[bytes]") -> None:
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            calls.put(pickle.load(requests))
    if hasattr(os, "killpg"):  # The group has whatever the user's code has started.
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def main() -> None:
    if sys.platform == "linux":  # This works even when a hung trial holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The user's code may print or prompt, so the channel moves away from the standard streams.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, calls), daemon=True).start()
    gc.disable()  # Collecting during the import of torch is a sixth of the start-up time.
    importlib.import_module("psgd_bench.runners.execution")
    gc.freeze()
    gc.enable()
    warnings.filterwarnings("ignore", module="psgd")  # Skipped steps are counted in the results instead.

    def emit(kind: str, payload: Any) -> None:
        replies.write(pickle.dumps((kind, payload)))
        replies.flush()

    while True:
        try:
            function, arguments = pickle.loads(calls.get())
            module, _, name = function.partition(":")
            emit("return", getattr(importlib.import_module(f"psgd_bench.runners.{module}"), name)(emit, *arguments))
        except (SuiteError, StoreError, WriteError) as error:
            emit("raise", error)
        except Exception:
            emit("raise", RuntimeError(traceback.format_exc()))


if __name__ == "__main__":
    main()
