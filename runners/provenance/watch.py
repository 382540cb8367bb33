"""The parts of a trial, and from the ledger, the inputs of each."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from psgd_bench.results.storage.records import Inputs
from psgd_bench.runners.provenance import callers, contents, forks, imports, libraries, mentions, observer, stamps
from psgd_bench.runners.provenance.condensing import condensed
from psgd_bench.runners.provenance.ledger import LEDGER, Reader, Use
from psgd_bench.runners.provenance.names import ON_DISK, UNSTEADY, Kind
from psgd_bench.runners.provenance.source import summarise
from psgd_bench.suites import plugins
from psgd_bench.suites.plugins import homes
from psgd_bench.suites.plugins.importing import user_files

# Inputs of these kinds have a cause of their own. Code has that of its part.
_CAUSES = dict.fromkeys(ON_DISK, "data")
_CAUSES |= {Kind.VARIABLE: "environment", Kind.PACKAGE: "library version"}
# These open files through Python, where it can be seen. torch's `from_file` is looked for by name.
_TRANSPARENT_PACKAGES = (*homes.OURS, "numpy")
# Like the folders of the suite and the code, these hold much besides data.
_CROWDED = (os.path.expanduser("~"), os.environ.get("TMPDIR", "/tmp"))
# Our modules that only carry or store a result.
_NO_EFFECT = tuple(f"psgd_bench.{name}" for name in ("common", "results", "suites.errors", "suites.data.downloads"))
_LOOP = (
    "psgd_bench.runners.training",
    *(f"psgd_bench.runners.optimizers.{name}" for name in ("combined", "conventions", "grouping")),
    *(f"psgd_bench.suites.{name}" for name in ("batches", "datasets", "problem", "roles")),
)
# The inputs that have been worked out, each with the ledger's version then.
_answers: dict[tuple[Any, ...], tuple[int, Inputs]] = {}


@dataclass(frozen=True)
class Part:
    """A problem, an optimizer, or a module of `imports`. `cause` is how a change to its code is reported."""

    cause: str
    # `file.py` or `package.module`, and a class in it, if any.
    source: str
    member: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    # A built-in part reads nothing but the data that its fingerprint stands for.
    built_in: bool = False

    @property
    def top(self) -> str:
        return "" if self.source.endswith(".py") else self.source.partition(".")[0]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _is_below(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def _may_matter(module: str) -> bool:
    return not module.startswith(_NO_EFFECT)


def _is_in_loop(module: str) -> bool:
    return module.startswith(_LOOP)


@cache
def loop_inputs(loop: str) -> Inputs:
    """Of psgd, only what the loop runs for any optimizer counts here: an edit to PSGD leaves baselines alone."""
    modules = [*libraries.reached_from(loop, _is_in_loop), "psgd._harness", "psgd._linalg.numerics"]
    return {"training loop source": {f"{Kind.MODULE}:{m}": stamps.code_stamp(libraries.content(m)) for m in modules}}


class Watch:
    """Observes the parts of one trial. `code` stands for the suite's `folder` where a cluster has moved the code."""

    def __init__(self, parts: Sequence[Part], folder: Path, code: Path) -> None:
        self._parts, self._given_code = parts, code
        self._folder, self._code = os.path.realpath(folder), os.path.realpath(code)
        texts = [text for part in parts if not part.built_in for text in _texts(part.options)]
        self._texts = frozenset(texts)
        self._paths = frozenset(self._as_paths(texts, self._folder))
        self._absolute_paths = list(self._as_paths((t for t in texts if t.startswith((os.sep, "~"))), self._folder))

    def _as_paths(self, texts: Iterable[str], base: str) -> Iterator[str]:
        """The folders that hold the suite or the code are full of other things, so they stand for nothing."""
        return (path for path in mentions.as_paths(texts, base) if not self._is_workplace(path))

    def _is_workplace(self, folder: str) -> bool:
        return any(_is_below(place, folder) for place in (self._folder, self._code, *_CROWDED, *homes.folders()))

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Load and run the parts within this."""
        for part in self._parts:
            if not part.built_in:
                observer.install()
                if self._is_installed(part):
                    callers.watch_package(part.top)
        roots = tuple(self._reader(part) for part in self._parts if not part.built_in)
        with callers.within(callers.Scope(self._texts, self._paths, roots)):
            try:
                yield
            finally:
                libraries.remember_loaded(*homes.OURS, *(p.top for p in self._parts if self._is_installed(p)))

    @staticmethod
    def _is_installed(part: Part) -> bool:
        """Whether it is in a package other than torch and ours."""
        if part.top in ("", "torch", *homes.OURS):
            return False
        spec = homes.NOWHERE.find(part.top)
        return spec is not None and not homes.is_users_module(spec)

    def _reader(self, part: Part) -> Reader:
        """Stands in the ledger for the suite's mention of the part."""
        return f"<{part.source} from {self._code}>"

    def _roots(self, part: Part) -> set[Use]:
        """The part's own code."""
        module = plugins.load_module(part.source, self._given_code)
        defining = getattr(getattr(module, part.member, None), "__module__", None) or part.source
        if part.top == "torch":
            return set()
        if part.top in homes.OURS or self._is_installed(part):
            return {(Kind.MODULE, defining if defining.partition(".")[0] == part.top else part.source)}
        imports.note_module(self._reader(part), module)
        if not part.top:  # As it is written too, in case that is a link which later leads elsewhere.
            written = os.path.normpath(os.path.join(self._code, os.path.expanduser(part.source)))
            return {(Kind.CODE, written)}
        packages = Path(module.__file__ or "").parents[: part.source.count(".") + 1]
        fronts = {(Kind.CODE, path) for folder in packages if (path := str(folder / "__init__.py")) in user_files}
        return {(Kind.IMPORT, f"{part.source}@"), *fronts}

    def _observed(self, part: Part) -> tuple[set[Use], set[Reader]]:
        """All that the part's code reaches in the ledger, and the readers on the way."""
        uses, asked = self._roots(part), {None, *self._texts, *self._paths}
        readers = {self._reader(part), part.top, *(path for kind, path in uses if kind is Kind.CODE)}
        waiting = list(readers)
        while waiting:
            for use, options in list(LEDGER.uses.get(waiting.pop(), {}).items()):
                if use not in uses and options & asked:
                    uses.add(use)
                    reader = use[1].partition(".")[0] if use[0] is Kind.MODULE else use[1]
                    if use[0] in (Kind.CODE, Kind.MODULE):
                        readers.add(reader)
                        waiting.append(reader)
        return uses, readers

    @staticmethod
    def _libraries(part: Part, uses: set[Use]) -> set[Use]:
        """Ours and the part's own package count module by module; others by the modules named, and by version."""
        found: set[Use] = set()
        for module in [subject for kind, subject in uses if kind is Kind.MODULE]:
            top = module.partition(".")[0]
            if top in (*homes.OURS, part.top):
                found |= {(Kind.MODULE, name) for name in libraries.reached_from(module, _may_matter)}
            if top not in homes.OURS:
                found |= {(Kind.PACKAGE, name) for name in libraries.packages_behind(top)}
        return found

    def _guessed(self, part: Part, uses: set[Use], readers: set[Reader]) -> set[Use]:
        """C code and other programs read unseen. So files that options name always count; and where the part
        has such means, so do the files and folders that its options, its code and its data name."""
        named = set(self._as_paths(_texts(part.options), self._folder))
        files = [user_files[reader] for reader in readers if reader in user_files]
        packages = {subject.partition(".")[0] for kind, subject in uses if kind is Kind.MODULE}
        is_opaque = readers & LEDGER.opaque or packages.difference(_TRANSPARENT_PACKAGES)
        if not (is_opaque or any(b"from_file" in (file.source or b"") for file in files)):
            return {(Kind.FILE, path) for path in named if os.path.isfile(path)}
        for file in files:
            for base in {self._folder, os.path.dirname(file.path)}:
                summary = summarise(file.source or b"")
                paths = [*self._as_paths(summary.strings, base), *mentions.matching(summary.patterns, base)]
                # A literal such as "/tmp" is rarely meant as all that is in it.
                named |= {path for path in paths if _is_below(path, base) or os.path.isfile(path)}
        named |= self._named_by_data(uses)
        named = {path for path in named if homes.is_users(path) and path not in user_files}
        kinds = {"file": Kind.FILE, "folder": Kind.TREE}
        found = {(kinds[presence], path) for path in named if (presence := contents.presence(path)) in kinds}
        return {(kind, path) for kind, path in found if not contents.is_output(path)}

    def _named_by_data(self, uses: set[Use]) -> set[str]:
        """The folders that were listed, and the paths in the variables and the text files that were read."""
        named = {path for kind, path in uses if kind is Kind.LISTING}
        values = [stamps.VARIABLES.get(name, "") for kind, name in uses if kind is Kind.VARIABLE]
        if (Kind.VARIABLE, "") not in uses:  # A copy of the whole environment names much that is never read.
            named.update(mentions.as_paths(values, self._folder))
        files = [path for kind, path in condensed(uses, self._is_workplace) if kind is Kind.FILE]
        for path in files:
            if path.endswith(".py"):
                named |= mentions.imported_by_script(path)
            else:
                named |= mentions.in_text_file(path, self._folder)
        return {path for path in named if not self._is_workplace(path)}

    def _relative(self, path: str) -> str:
        if any(_is_below(path, named) for named in self._absolute_paths):
            return path
        is_shipped = len(os.path.commonpath([path, self._code])) > len(os.path.commonpath([path, self._folder]))
        return os.path.relpath(path, self._code if is_shipped else self._folder)

    def _stamped(self, use: Use) -> tuple[str, str]:
        kind, subject = use
        if kind is Kind.CODE:
            source = (user_files.get(subject) or user_files[os.path.realpath(subject)]).source
            subject, stamp = self._relative(subject), UNSTEADY if source is None else stamps.code_stamp(source)
        elif kind is Kind.MODULE:
            stamp = stamps.code_stamp(libraries.content(subject))
        elif kind is Kind.IMPORT:
            module, _, home = subject.partition("@")
            stamp = stamps.first_import_stamp(module, home or None, self._code)
            subject = f"{module}@{home and os.path.relpath(home, self._code)}"
        elif kind is Kind.PACKAGE:
            stamp = libraries.package_stamp(subject) or contents.ABSENT
        elif kind is Kind.VARIABLE:
            stamp = stamps.variable_stamp(subject)
        else:
            subject, stamp = self._relative(subject), LEDGER.stamp(use)
        return f"{kind}:{subject}", stamp

    def inputs(self, guesses: bool = True, own_files: bool = True) -> Inputs:
        """What the parts have used so far. They must have been loaded. `own_files` are those that the code wrote."""
        with observer.paused():
            forks.collect()
            # Only an option's text can name an input, so trials that differ in numbers share the answer.
            parts = tuple((p.cause, p.source, p.member, tuple(_texts(p.options))) for p in self._parts)
            question = (parts, self._folder, self._code, guesses, own_files)
            if question not in _answers or _answers[question][0] != LEDGER.version:
                inputs = self._inputs(guesses, own_files)
                _answers[question] = LEDGER.version, inputs
        return _answers[question][1]

    def _inputs(self, guesses: bool, own_files: bool) -> Inputs:
        inputs: Inputs = {}
        for part in self._parts:
            uses, readers = self._observed(part)
            if guesses and not part.built_in:
                uses |= self._guessed(part, uses, readers)
            for use in condensed(uses | self._libraries(part, uses), self._is_workplace):
                if own_files or use[1] not in LEDGER.written:
                    name, stamp = self._stamped(use)
                    inputs.setdefault(_CAUSES.get(use[0], part.cause), {})[name] = stamp
        return inputs

    def read_from_named_folders(self) -> dict[str, str]:
        """The stamps of the files that were read from the folders that options name."""
        bases = [os.path.join(self._folder, os.path.expanduser(text)) for text in self._texts if text]
        named = [os.path.normpath(base) for base in bases if os.path.isdir(base)]
        with observer.paused():
            forks.collect()
            uses = {use for part in self._parts for use in condensed(self._observed(part)[0], self._is_workplace)}
            files = [use for use in uses if use[0] in (Kind.FILE, Kind.TREE)]
            return dict(self._stamped(use) for use in files if any(_is_below(use[1], base) for base in named))
