"""How inputs are named and stamped in the store. The main process needs only this part of provenance.

A name is `kind:subject`, with paths relative to the suite's folder so that a project can move.
"""

from enum import StrEnum

from psgd_bench.results.storage.records import Inputs, digest

# The stamp of an input that changed while it was in use. Nothing equals it later.
UNSTEADY = "changed while in use"


class Kind(StrEnum):
    CODE = "code"  # a user's module, by what it does
    MODULE = "module"  # a module of ours or of an installed package, likewise
    IMPORT = "import"  # where an import leads, as `name@folder`
    PACKAGE = "package"  # an installed distribution
    FILE = "file"  # a file's content
    PATH = "path"  # whether there is a file or a folder
    LINK = "link"  # where a symbolic link leads
    LISTING = "listing"  # the names in a folder
    TREE = "tree"  # all the files below a folder
    VARIABLE = "variable"  # an environment variable; with no name, which ones are set


ON_DISK = (Kind.FILE, Kind.PATH, Kind.LINK, Kind.LISTING, Kind.TREE)


def split(name: str) -> tuple[Kind, str]:
    kind, _, subject = name.partition(":")
    return Kind(kind), subject


def meaning(stamp: str) -> str:
    """The stamp of code is `meaning/bytes`. The second part only saves parsing a file that is untouched."""
    return stamp.partition("/")[0]


def flattened(inputs: Inputs) -> dict[str, str]:
    return {name: meaning(stamp) for stamps in inputs.values() for name, stamp in stamps.items()}


def revision(inputs: Inputs) -> str:
    return digest(flattened(inputs))


def merged(first: Inputs, second: Inputs) -> Inputs:
    return {cause: first.get(cause, {}) | second.get(cause, {}) for cause in first | second}


def in_words(name: str) -> str:
    kind, subject = split(name)
    wordings = {
        Kind.IMPORT: f"where `import {subject.partition('@')[0]}` leads",
        Kind.LINK: f"the link {subject}",
        Kind.PACKAGE: f"the package {subject}",
        Kind.LISTING: f"the list of files in {subject}/",
        Kind.TREE: f"the files in {subject}/",
        Kind.VARIABLE: f"the variable {subject}" if subject else "the set of environment variables",
    }
    return wordings.get(kind, subject)
