"""Faults that nobody chose: small random edits to the source of `psgd`."""

import ast
import importlib
import inspect
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from types import CodeType, FunctionType

import psgd

ROOT = Path(psgd.__file__).parent
# For each kind of fault, the edits that make it, and when they take effect.
KINDS = {
    "sign": (("sign",), "always"),
    "constant": (("constant",), "always"),
    "dropped term": (("drop",), "always"),
    "stale state": (("skip",), "after the first steps"),
    "rare step": (("sign", "constant", "drop"), "on every eighth step"),
    "rare seed": (("sign", "constant", "drop"), "on a quarter of the seeds"),
}
_OPPOSITES = {"add_": "sub_", "sub_": "add_"}
_FACTORS = (0.1, 0.5, 2, 10)


@dataclass(frozen=True)
class Mutant:
    """In `function` of `file`, the code at `span` is `after` in the place of `before`."""

    kind: str
    file: str
    function: str
    span: tuple[int, int, int, int]
    before: str
    after: str
    is_held_out: bool

    @property
    def when(self) -> str:
        return KINDS[self.kind][1]

    def __str__(self) -> str:
        return f"{self.kind}, {self.file}:{self.span[0]}: {self.before} → {self.after}"

    def target(self) -> FunctionType:
        found = importlib.import_module("psgd." + self.file.removesuffix(".py").replace("/", "."))
        for name in self.function.split("."):
            found = inspect.getattr_static(found, name)
        return inspect.unwrap(getattr(found, "fget", None) or getattr(found, "func", found))  # type: ignore[arg-type]

    def code(self) -> CodeType:
        lines = (ROOT / self.file).read_bytes().splitlines(keepends=True)
        first, start, last, end = self.span
        lines[first - 1 : last] = [lines[first - 1][:start], f"({self.after})".encode(), lines[last - 1][end:]]
        module = compile(b"".join(lines), str(ROOT / self.file), "exec")
        return [code for code in _codes(module) if code.co_qualname == self.function][-1]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _edits(node: ast.AST) -> Iterator[tuple[str, ast.expr, str]]:
    """Each is its name, the expression that it replaces, and the new one."""
    text = ast.unparse
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as op, right):
            if isinstance(op, ast.Add | ast.Sub):
                yield "sign", node, text(ast.BinOp(left, ast.Sub() if isinstance(op, ast.Add) else ast.Add(), right))
            yield from (("drop", node, text(side)) for side in (left, right))
            yield from (("constant", node, f"{factor} * ({text(node)})") for factor in _FACTORS)
        case ast.UnaryOp(ast.USub(), operand):
            yield "sign", node, text(operand)
        case ast.Constant(float(value)) if value:
            yield from (("constant", node, f"{factor * value:g}") for factor in _FACTORS)
        case ast.Call(ast.Attribute(owner, name), arguments, keywords) if name.endswith("_") and name[0] != "_":
            yield "drop", node, text(owner)
            if name in _OPPOSITES:
                yield "sign", node, text(ast.Call(ast.Attribute(owner, _OPPOSITES[name]), arguments, keywords))
        case ast.Expr(ast.Call() as call):
            yield "skip", call, "None"


def _functions(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node


def mutants(lines: set[tuple[str, int]]) -> list[Mutant]:
    """All those on these lines of these files. The kinds take turns, each in a fixed random order.

    A coin decides whether a line's mutants are held out, so that no fault has a near copy in the other half.
    """
    found: dict[str, list[Mutant]] = {kind: [] for kind in KINDS}
    for file in sorted({file for file, _ in lines}):
        for name, function in _functions(ast.parse((ROOT / file).read_bytes()).body):
            nodes = chain.from_iterable(map(ast.walk, function.body))
            for edit, old, new in chain.from_iterable(map(_edits, nodes)):
                if (file, old.lineno) in lines:
                    span = old.lineno, old.col_offset, old.end_lineno or 0, old.end_col_offset or 0
                    is_held_out = random.Random(f"{file}:{old.lineno}").random() < 0.5
                    for kind in (kind for kind, (edits, _) in KINDS.items() if edit in edits):
                        found[kind].append(Mutant(kind, file, name, span, ast.unparse(old), new, is_held_out))
    for kind, members in found.items():
        random.Random(kind).shuffle(members)
    return [mutant for turn in zip_longest(*found.values()) for mutant in turn if mutant]
