import ast
import re

import pytest
from harness_tools import ROOT

# What tensors, modules and optimizers keep to themselves.
ATTRIBUTES = r"_version|_modules|_buffers|_parameters|_\w+_hooks"
PRIVATE = re.compile(rf"\btorch(\.\w+)*\._[a-zA-Z]|\btorch\.ops|(?<!self)\.({ATTRIBUTES})\b")


def is_private(source):
    """Imports count by their full names, and comments and strings don't count."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
    return any(map(PRIVATE.search, names))


@pytest.mark.parametrize(
    "source", ["from torch import _C", "import torch._dynamo", "f'{torch._C.x}'", "x._version", "f(m)._forward_hooks"]
)
def test_a_private_use_is_noticed(source):
    assert is_private(source)


def test_only_one_module_uses_torchs_private_interfaces():
    sources = [
        path for top in ("psgd", "common", "runners", "suites", "results") for path in (ROOT / top).rglob("*.py")
    ]
    found = [path for path in [ROOT / "cli.py", *sources] if is_private(path.read_text("utf-8"))]
    assert found == [ROOT / "psgd/_torch_private.py"]
