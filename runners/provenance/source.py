"""What Python source does, apart from its comments, docstrings, messages and layout."""

import ast
import glob
import hashlib
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

_LOGGING_METHODS = {"debug", "info", "warn", "warning", "error", "exception", "critical"}
_BLOCKS = ("body", "orelse", "finalbody")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Summary:
    """`imports` are (level, module, member) for every import statement, `strings` the literals that count, and
    `patterns` its f-strings as globs."""

    digest: str
    imports: frozenset[tuple[int, str, str]] = frozenset()
    strings: frozenset[str] = frozenset()
    patterns: frozenset[str] = frozenset()


def _is_wording(node: ast.expr) -> bool:
    """Whether this is a string literal, or is built on one."""
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.Add | ast.Mod) and (_is_wording(node.left) or _is_wording(node.right))
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute) and node.func.attr == "format" and _is_wording(node.func.value)
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _effects(node: ast.AST) -> Iterator[ast.expr]:
    """The parts of a message that could do more than make text, such as draw a random number."""
    if isinstance(node, ast.Call) and _is_wording(node):
        for child in (*node.args, *node.keywords):
            yield from _effects(child)
    elif isinstance(node, ast.Call | ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom | ast.Starred):
        yield node
    else:
        for part in ast.iter_child_nodes(node):
            yield from _effects(part)


def _only_reports(call: ast.Call) -> bool:
    """Whether this prints to the terminal, warns or logs."""
    function = call.func
    if isinstance(function, ast.Name):
        streams = [ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg in ("file", None)]
        return function.id in ("print", "warn") and set(streams) <= {"sys.stderr", "sys.stdout"}
    if isinstance(function, ast.Attribute) and function.attr in _LOGGING_METHODS:
        receiver = ast.unparse(function.value).lower()
        return "log" in receiver or receiver == "warnings"
    return False


def _report(statement: ast.AST) -> ast.Call | None:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call) and _only_reports(statement.value):
        return statement.value
    return None


def _messages(statement: ast.AST) -> list[ast.expr]:
    """The expressions that a statement would show to a person."""
    if isinstance(statement, ast.Raise) and isinstance(statement.exc, ast.Call):
        return statement.exc.args
    if isinstance(statement, ast.Assert) and statement.msg:
        return [statement.msg]
    call = _report(statement)
    return call.args if call else []


def _is_script_only(statement: ast.stmt) -> bool:
    """Whether this is `if __name__ == "__main__":`, which an import skips."""
    if not isinstance(statement, ast.If) or statement.orelse or not isinstance(statement.test, ast.Compare):
        return False
    return isinstance(statement.test.left, ast.Name) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _names(nodes: list[ast.expr] | list[ast.stmt]) -> Counter[str]:
    found = (part for node in nodes for part in ast.walk(node))
    return Counter(name.id for name in found if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load))


def _is_only_shown(name: str, body: list[ast.stmt]) -> bool:
    """Whether the variable is used in messages alone."""
    statements = [node for statement in body for node in ast.walk(statement)]
    if any(isinstance(node, ast.Global | ast.Nonlocal) and name in node.names for node in statements):
        return False
    shown = [message for node in statements for message in _messages(node)]
    passed_on = [part for message in shown for part in _effects(message)]
    causes = [node.cause for node in statements if isinstance(node, ast.Raise) and node.cause]
    return _names(body)[name] == _names([*shown, *causes])[name] - _names(passed_on)[name]


def _inner_blocks(statement: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    for owner in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield from ((owner, name) for name in _BLOCKS if isinstance(getattr(owner, name, None), list))


def _reads_errors(statement: ast.AST) -> bool:
    """Whether a caught exception's text may be used as data."""
    handlers = getattr(statement, "handlers", ())
    if any(handler.name and not _is_only_shown(handler.name, handler.body) for handler in handlers):
        return True
    return any(_reads_errors(inner) for owner, name in _inner_blocks(statement) for inner in getattr(owner, name))


@dataclass
class _Stripper:
    keeps_docstrings: bool
    keeps_errors: bool

    def strip(self, node: ast.AST, function: ast.FunctionDef | ast.AsyncFunctionDef | None = None) -> None:
        function = node if isinstance(node, _FUNCTIONS) else None if isinstance(node, ast.ClassDef) else function
        for owner, name in _inner_blocks(node):
            block = getattr(owner, name)
            setattr(owner, name, [kept for statement in block for kept in self._kept(statement, function)])

    def _kept(self, statement: ast.stmt, function: ast.FunctionDef | ast.AsyncFunctionDef | None) -> list[ast.stmt]:
        if isinstance(statement, ast.Pass) or _is_script_only(statement):
            return []
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            return [statement] if self.keeps_docstrings else []
        if call := _report(statement):
            return [ast.Expr(part) for argument in (*call.args, *call.keywords) for part in _effects(argument)]
        if not self.keeps_errors:
            if isinstance(statement, ast.Raise) and isinstance(statement.exc, ast.Call):
                error = statement.exc
                error.args = [part for part in error.args if not _is_wording(part)]
            elif isinstance(statement, ast.Assert):
                statement.msg = None
            elif function and isinstance(statement, ast.Assign) and _is_wording(statement.value):
                names = [target.id if isinstance(target, ast.Name) else None for target in statement.targets]
                loads = _names(function.body)
                if all(name and loads[name] and _is_only_shown(name, function.body) for name in names):
                    return [ast.Expr(part) for part in _effects(statement.value)]
        self.strip(statement, function)
        return [statement]


class _Flattener:
    """Writes a tree out as `ast.dump` would, but faster, and collects its imports and strings."""

    def __init__(self) -> None:
        self.tokens: list[str] = []
        self.imports: set[tuple[int, str, str]] = set()
        self.strings: set[str] = set()
        self.patterns: set[str] = set()

    def add(self, node: object) -> None:
        kind, tokens = type(node), self.tokens
        if isinstance(node, ast.Name):
            tokens.append(f"${node.id}")
        elif isinstance(node, ast.Constant):
            tokens.append(f"={node.value!r}")
            if isinstance(node.value, str):
                self.strings.add(node.value)
        elif isinstance(node, ast.AST):
            if isinstance(node, ast.Import):
                self.imports.update((0, alias.name, "") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                self.imports.update((node.level, node.module or "", alias.name) for alias in node.names)
            elif isinstance(node, ast.JoinedStr):
                parts = (glob.escape(str(x.value)) if isinstance(x, ast.Constant) else "*" for x in node.values)
                self.patterns.add("".join(parts))
            tokens.append(kind.__name__)
            for name in node._fields:
                self.add(getattr(node, name, None))
        elif isinstance(node, list):
            tokens.append(f"[{len(node)}")
            for item in node:
                self.add(item)
        else:
            tokens.append(repr(node))


@cache
def summarise(source: bytes) -> Summary:
    """Two sources with one digest compute the same. What can't be parsed counts byte for byte."""
    flat = _Flattener()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        _Stripper(b"__doc__" in source or b"getdoc" in source, _reads_errors(tree)).strip(tree)
        flat.add(tree)
    except (SyntaxError, ValueError, RecursionError):
        return Summary(hashlib.sha256(source).hexdigest())
    digest = hashlib.sha256("\n".join(flat.tokens).encode(errors="backslashreplace")).hexdigest()
    return Summary(digest, frozenset(flat.imports), frozenset(flat.strings), frozenset(flat.patterns))
