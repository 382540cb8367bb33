from typing import Any, Literal

import pytest

from psgd_bench.suites.format.document import parse
from psgd_bench.suites.format.options import constructor_options, read


class Mine:
    def __init__(
        self,
        text: str,
        bare,
        anything: Any = "a",
        defaulted="a",
        optional: str | None = None,
        either: int | str = 1,
        word: Literal["none", "batch"] | None = None,
        names: list[str] | None = None,
        pair: tuple[str, int] = ("a", 1),
        headers: dict[str, str] | None = None,
        sizes: list[int] | None = None,
        rate: float = 0.1,
    ):
        pass


LOOKALIKES = ["007", "1e3", "1.10", "1_000", "true", "no", "null", "None", "~", "nan", "inf", "1,5"]


def value(option, written):
    return read(parse(f"{option}: {written}", "s.yaml")[0].value[option], constructor_options(Mine)[option].kind)


@pytest.mark.parametrize("text", LOOKALIKES)
def test_a_text_option_stays_text(text):
    assert [value(option, text) for option in ("text", "anything", "defaulted")] == [text] * 3


@pytest.mark.parametrize("text", [*LOOKALIKES, "", " a "])
def test_what_is_quoted_stays_text(text):
    assert [value(option, f'"{text}"') for option in ("text", "bare", "optional", "either")] == [text] * 4
    assert value("bare", f"{{a: ['{text}', 1]}}") == {"a": [text, 1]}


@pytest.mark.parametrize(
    ("option", "written", "expected"),
    [
        ("bare", "007", 7),
        ("bare", "!!str 007", "007"),
        ("optional", "007", "007"),
        ("optional", "null", None),
        ("either", "7", 7),
        ("either", "true", "true"),
        ("word", "none", "none"),
        ("word", "null", None),
        ("names", "[007, true, null]", ["007", "true", "null"]),
        ("pair", "[1, '1']", ["1", 1]),
        ("headers", "{id: 007}", {"id": "007"}),
        ("sizes", "['1e3', 2]", [1000, 2]),
        ("rate", "'1e-3'", 1e-3),
    ],
)
def test_each_scalar_is_read_as_its_place_asks(option, written, expected):
    assert repr(value(option, written)) == repr(expected)


def test_an_option_of_a_word_or_another_type_takes_both():
    kind = int | bool | Literal["auto"] | None
    assert [read(node, kind) for node in parse("x: [Auto, 64, false, null]", "s.yaml")[0].value["x"].value] == [
        "auto",
        64,
        False,
        None,
    ]
    with pytest.raises(ValueError, match="unknown value 'atuo'"):
        read(parse("x: atuo", "s.yaml")[0].value["x"], kind)
