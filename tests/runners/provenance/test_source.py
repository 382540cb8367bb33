import textwrap

import pytest

from psgd_bench.runners.provenance.source import summarise


def digest(source):
    return summarise(textwrap.dedent(source).encode()).digest


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x = 1", "# A remark.\n\nx = (1)  # Another.\r\n"),
        ("x = f(1, 'a')", 'x = f(\n    1,\n    "a",\n)'),
        ("def f():\n    return 1", "def f():\n    'Doc.'\n    return 1"),
        ("class A:\n    pass", "class A:\n    'Doc.'"),
    ],
)
def test_comments_docstrings_and_layout_do_not_count(before, after):
    assert digest(before) == digest(after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x = 1", "x = 1.0"),
        ("x = 1", "x = True"),
        ("mode = 'a'", "mode = 'b'"),
        ("if a:\n    b()\nc()", "if a:\n    b()\n    c()"),
        ("f([a, b], c)", "f([a], b, c)"),
        ("raise ValueError('a')", "raise KeyError('a')"),
        ("assert x > 1", "assert x > 2"),
        ("print('a')", "print('b')"),
        ("self.analog.error(0.01)", "self.analog.error(2.0)"),
        ("x = 1", "x = 1\nif __name__ == '__main__':\n    demo()"),
        ("'1'\nx = float(__doc__)", "'2'\nx = float(__doc__)"),
        ("try: raise E('1')\nexcept E as e: x = str(e)", "try: raise E('2')\nexcept E as e: x = str(e)"),
        ("not python (", "not python ( # at all"),
    ],
)
def test_whatever_could_change_a_result_counts(before, after):
    assert digest(before) != digest(after)
