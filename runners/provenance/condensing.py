"""Keeping a trial's record of files small: without its own scratch files, and with crowded folders as one input."""

import os
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache

from psgd_bench.runners.provenance.ledger import LEDGER, Use
from psgd_bench.runners.provenance.names import ON_DISK, Kind

# A folder from which more files than this were read counts whole.
_MAX_FILES_OF_FOLDER = 200


@lru_cache(maxsize=4096)
def _with_parents(folder: str) -> frozenset[str]:
    parent = os.path.dirname(folder)
    return frozenset({folder}) | (_with_parents(parent) if parent != folder else frozenset())


def _is_in_tree(use: Use) -> bool:
    """Whether the digest of a folder around it would cover it."""
    name = os.path.basename(use[1])
    return use[0] is not Kind.LINK and not name.endswith(".py") and not name.startswith(".")


def condensed(uses: set[Use], is_workplace: Callable[[str], bool]) -> set[Use]:
    """A workplace holds the suite or the code, and so never counts whole. Nor does a folder with scratch files."""
    scratch = LEDGER.outputs()
    written_in = {folder for path in scratch for folder in _with_parents(os.path.dirname(path))}
    kept: set[Use] = set()
    by_folder: dict[str, set[Use]] = defaultdict(set)
    for use in uses:
        kind, path = use
        if kind not in ON_DISK:
            kept.add(use)
            continue
        folder = os.path.dirname(path)
        is_scratch = path in scratch or not scratch.isdisjoint(_with_parents(folder))
        if not is_scratch and not (kind is Kind.TREE and path in written_in):
            (by_folder[folder] if _is_in_tree(use) else kept).add(use)
    # Deepest first. What doesn't crowd a folder is counted again with its parent, as for train/CLASS/IMAGE.
    while by_folder:
        depth = max(folder.count(os.sep) for folder in by_folder)
        for folder in [folder for folder in by_folder if folder.count(os.sep) == depth]:
            inside, parent = by_folder.pop(folder), os.path.dirname(folder)
            if folder in written_in or is_workplace(folder) or not _is_in_tree((Kind.TREE, folder)):
                kept |= inside
            else:
                by_folder[parent] |= {(Kind.TREE, folder)} if len(inside) > _MAX_FILES_OF_FOLDER else inside
    return kept
