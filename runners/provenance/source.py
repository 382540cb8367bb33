"""What Python source does, apart from its comments, docstrings and layout."""

import ast
import hashlib
import warnings
from dataclasses import dataclass, field
from functools import cache


@dataclass
class Summary:
    """`imports` are (level, module, member) for every import statement, and `strings` are its literals."""

    digest: str = ""
    imports: set[tuple[int, str, str]] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)


def _does_nothing(node: object) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


@cache
def summarise(source: bytes) -> Summary:
    """Two sources with one digest compute the same. What can't be parsed counts byte for byte."""
    found, reads_docstrings = Summary(), b"__doc__" in source or b"getdoc" in source

    def written_out(node: object) -> object:
        if isinstance(node, list):
            return [written_out(item) for item in node if reads_docstrings or not _does_nothing(item)]
        if isinstance(node, ast.Import):
            found.imports.update((0, alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            found.imports.update((node.level, node.module or "", alias.name) for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.strings.add(node.value)
        elif not isinstance(node, ast.AST):
            return node
        return type(node).__name__, [written_out(value) for _, value in ast.iter_fields(node)]

    try:
        with warnings.catch_warnings(action="ignore"):
            found.digest = hashlib.sha256(ascii(written_out(ast.parse(source))).encode()).hexdigest()
    except (SyntaxError, ValueError, RecursionError):
        found.digest = hashlib.sha256(source).hexdigest()
    return found
