"""How a part hands over what it measures: at once, so that a later crash loses none of it."""

import json
import os
from pathlib import Path
from typing import Any

Record = dict[str, Any]
VARIABLE = "PSGD_GPU_RECORDS"


def emit(kind: str, **fields: Any) -> None:
    line = json.dumps({"kind": kind, **fields})
    print(line, flush=True)
    if path := os.environ.get(VARIABLE):
        with open(path, "a", encoding="utf-8") as stream:
            stream.write(line + "\n")


def read(path: Path) -> list[Record]:
    """A kill may have cut the last line short."""
    return [json.loads(line) for line in path.read_text("utf-8").split("\n")[:-1]]
