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
        ("raise ValueError('a')", "raise ValueError(f'b {x!r}' + y)"),
        ("raise ValueError('a %s' % x)", "raise ValueError('b {}'.format(x))"),
        ("x = 1", "x = 1\nif __name__ == '__main__':\n    demo()"),
        ("assert x", "assert x, 'why'"),
        ("x = 1", "x = 1\nprint('x is', x)"),
        ("print('a', x.item(), file=sys.stderr)", "print(f'b {x.item():.2f}')"),
        ("warnings.warn('a', stacklevel=2)", "warnings.warn('b')"),
        ("logger.info('a')", "log.warning('b %s', x)"),
        ("def f():\n    m = 'a'\n    raise E(m)", "def f():\n    m = f'b {x}'\n    raise E(m)"),
        ("try: f()\nexcept E as e: raise F(f'a {e}') from e", "try: f()\nexcept E as e: raise F(f'b {e}') from e"),
    ],
)
def test_comments_layout_and_messages_do_not_count(before, after):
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
        ("print('a')", "print('a', torch.rand(1))"),
        ("print('1', file=f)", "print('2', file=f)"),
        ("solver.error('a')", "solver.error('b')"),
        ("def f():\n    m = 'a'\n    print(m)\n    return m", "def f():\n    m = 'b'\n    print(m)\n    return m"),
        ("def f():\n    m = 'a'\n    print(g(m))", "def f():\n    m = 'b'\n    print(g(m))"),
        ("def f():\n    m = 'a'\n    g(**locals())", "def f():\n    m = 'b'\n    g(**locals())"),
        ("def f():\n    global m\n    m = 'a'\n    print(m)", "def f():\n    global m\n    m = 'b'\n    print(m)"),
        ("'1'\nx = float(__doc__)", "'2'\nx = float(__doc__)"),
        ("try: raise E('1')\nexcept E as e: x = str(e)", "try: raise E('2')\nexcept E as e: x = str(e)"),
        ("not python (", "not python ( # at all"),
    ],
)
def test_whatever_could_change_a_result_counts(before, after):
    assert digest(before) != digest(after)
