"""How much memory this process could have."""

import contextlib
import math
import os
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit() -> float:
    """In bytes: the machine's, or a container's or `ulimit -v` if lower. Infinite where the system doesn't tell."""
    limits = [math.inf]
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        import resource

        limits += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def require_memory(needed: float, what: str, limit: float | None = None, holder: str = "this machine") -> None:
    limit = memory_limit() if limit is None else limit
    if needed > limit:
        raise ValueError(f"{what} need {needed / 1e9:,.1f} GB of memory, and {holder} has {limit / 1e9:,.1f} GB")
