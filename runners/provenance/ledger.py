"""What this process has seen users' code use.

A worker runs many trials, and code may keep what it has read for the next. So a use is noted against the module
that made it, and then counts for every trial that reaches that module, whether or not it reads again.
"""

import os
from collections import defaultdict
from dataclasses import dataclass, field

from psgd_bench.runners.provenance import contents
from psgd_bench.runners.provenance.contents import Signature
from psgd_bench.runners.provenance.names import UNSTEADY, Kind

# A user's file by its path, or an installed package that a suite names, by its top-level module.
Reader = str
# Paths in subjects are absolute here.
Use = tuple[Kind, str]


@dataclass
class Ledger:
    # It rises with anything new, so that what was worked out from the ledger can be kept until then.
    version: int = 0
    # With each use, the options that asked for it. None stands for "whatever the options".
    uses: dict[Reader, dict[Use, set[str | None]]] = field(default_factory=lambda: defaultdict(dict))
    # Readers that have run another program or a C library, whose reads can't be seen.
    opaque: set[Reader] = field(default_factory=set)
    # Every path that the code has written. One that it also reads counts as the code left it, like a cache.
    written: set[str] = field(default_factory=set)
    # Logs and temporary files, which are no input even if they are read.
    _scratch: set[str] = field(default_factory=set)
    _opened: set[str] = field(default_factory=set)
    _opened_first: set[str] = field(default_factory=set)
    _folders_made: set[str] = field(default_factory=set)
    _signatures: dict[str, Signature | None] = field(default_factory=dict)
    _stamps: dict[Use, str] = field(default_factory=dict)
    _trees: dict[str, dict[str, Signature | None]] = field(default_factory=dict)
    _listed_at: dict[str, int] = field(default_factory=dict)

    def note(self, readers: list[Reader], use: Use, option: str | None = None) -> None:
        for reader in readers:
            options = self.uses[reader].setdefault(use, set())
            self.version += option not in options
            options.add(option)

    def note_opaque(self, readers: list[Reader]) -> None:
        self.version += not self.opaque.issuperset(readers)
        self.opaque.update(readers)

    def look(self, use: Use, opens: bool = False) -> None:
        """Remember how a path is as the code reads it. A file is hashed later, outside the timed steps."""
        kind, path = use
        if opens and path not in self._opened:
            self.version += 1
            self._opened.add(path)
        if path in self.written:
            return
        if kind is Kind.FILE:
            now = contents.signature(path)
            if opens and now:
                self._opened_first.add(path)
            if self._signatures.setdefault(path, now) != now and self._stamps.get(use) != contents.file_digest(path):
                self._unsettle(use)
        elif kind is Kind.LISTING:
            changed_at = os.stat(path).st_mtime_ns if os.path.isdir(path) else 0
            if self._listed_at.get(path) != changed_at:
                self._listed_at[path] = changed_at
                self._settle(use, contents.listing_digest(path))
        else:
            self._settle(use, contents.QUICK_STAMPS[kind](path))

    def _settle(self, use: Use, stamp: str) -> None:
        if self._stamps.setdefault(use, stamp) != stamp:
            self._unsettle(use)

    def _unsettle(self, use: Use) -> None:
        self.version += self._stamps.get(use) != UNSTEADY
        self._stamps[use] = UNSTEADY

    def wrote(self, path: str, keeps: bool, is_folder: bool = False) -> None:
        """`keeps` is false where the code appends to the path or removes it."""
        self.version += path not in self._scratch
        is_overwritten = path in self.written and path not in self._opened_first
        if not keeps or is_overwritten:
            self._scratch.add(path)
        self.written.add(path)
        if is_folder:
            self._folders_made.add(path)
        self._signatures.pop(path, None)
        folder = os.path.dirname(path)
        self._listed_at.pop(folder, None)
        for use in ((Kind.PATH, path), (Kind.FILE, path), (Kind.LISTING, path), (Kind.LISTING, folder)):
            self._stamps.pop(use, None)
        for tree in [tree for tree in self._trees if path.startswith(tree + os.sep)]:
            del self._trees[tree], self._stamps[Kind.TREE, tree]

    def outputs(self) -> set[str]:
        """The paths that are the code's own affair. With a folder, so is all that is in it."""
        return self._scratch | (self.written - self._opened - self._folders_made)

    def stamp(self, use: Use) -> str:
        """Of a path as the code saw it."""
        kind, path = use
        if kind is Kind.TREE:
            now = contents.tree_signatures(path)
            if self._trees.get(path) != now:
                self._trees[path] = now
                read_otherwise = any(self._signatures.get(file, found) != found for file, found in now.items())
                self._settle(use, UNSTEADY if read_otherwise else contents.tree_digest(path, now))
        elif use not in self._stamps:
            if kind is Kind.FILE:
                stamp, after = contents.file_digest(path), contents.signature(path)
                self._stamps[use] = stamp if self._signatures.setdefault(path, after) == after else UNSTEADY
            else:
                self._stamps[use] = contents.QUICK_STAMPS[kind](path)
        return self._stamps[use]


LEDGER = Ledger()
