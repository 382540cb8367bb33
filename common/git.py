"""Which commit a folder is at."""

import subprocess
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any


def _git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode("utf-8", "replace").strip()


def revision(folders: Iterable[Path]) -> dict[str, Any]:
    """Of the first that is in a repository. `depth` counts the commit's ancestors, which a shallow clone can't."""
    for folder in folders:
        if described := _git(folder, "log", "-1", "--no-show-signature", "--format=%H %ct %s"):
            commit, seconds, subject = f"{described} ".split(" ", 2)
            is_whole = _git(folder, "rev-parse", "--is-shallow-repository") == "false"
            return {
                "commit": commit,
                "dirty": bool(_git(folder, "status", "--porcelain", "--untracked-files=no")),
                "subject": subject.strip(),
                "committed": datetime.fromtimestamp(int(seconds), UTC).isoformat(),
                "depth": int(_git(folder, "rev-list", "--count", "HEAD") or 0) if is_whole else 0,
            }
    return {"commit": None, "dirty": False}
