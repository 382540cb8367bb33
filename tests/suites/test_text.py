import pytest

from psgd_bench.suites.text import decode

WESTERN = "label: café  # naïve, für “später” – 5 €\n"
MANY_SCRIPTS = "日本語のテキスト, Ελληνικά, ‖PH − I‖ ×× 🙂\n"


@pytest.mark.parametrize("lines", [1, 300])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [(text, name) for text in (WESTERN, MANY_SCRIPTS) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")]
    + [(WESTERN, "cp1252"), (WESTERN, "utf-16-le"), (WESTERN, "utf-16-be")],
)
def test_text_as_editors_save_it(text, encoding, lines):
    assert decode((text * lines).replace("\n", "\r\n").encode(encoding)) == text * lines


@pytest.mark.parametrize("raw", [(MANY_SCRIPTS * 400).encode()[:-3], bytes(range(256)) * 9])
def test_damaged_text_and_binary_data_are_refused(raw):
    with pytest.raises(ValueError, match="not text"):
        decode(raw)


@pytest.mark.parametrize("label", ["lr−1", "√x", "é", "×"])
def test_a_lone_symbol_in_utf_8_stays_itself(label):
    text = f"steps: 5\nproblems: [rosenbrock]\noptimizers: [{{name: sgd, label: {label}}}]\n"
    assert decode(text.encode()) == text
