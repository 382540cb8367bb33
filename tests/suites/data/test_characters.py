import pytest
import torch
from harness_tools import cli, write

from psgd_bench.suites.data import characters
from psgd_bench.suites.problems.gpt import GPT

ENGLISH = "The quick brown fox jumps over the lazy dog.\r\n" * 300
JAPANESE = "日本語のテキストです。\n" * 900
TURKISH = "Pijamalı hasta yağız şoföre çabucak güvendi.\n" * 300


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(characters, "_PIECE_BYTES", 45)  # It cuts characters and line ends in two.

    def load(raw, encoding=None):
        characters._load.cache_clear()
        (tmp_path / "book.txt").write_bytes(raw)
        return characters.load_characters(str(tmp_path / "book.txt"), encoding)

    return load


@pytest.mark.parametrize(
    ("content", "encoding", "option"),
    [
        *((ENGLISH + JAPANESE + "\r\n", name, None) for name in ("utf-8", "utf-8-sig", "utf-16")),
        *((TURKISH, name, name) for name in ("cp1254", "utf-16", "utf-16-le", "utf-32-be")),
        (TURKISH, "utf-8-sig", "utf-8"),
        (JAPANESE, "shift_jis", "shift_jis"),
        ("".join(map(chr, range(0x4E00, 0x4E00 + 300))) * 9, "utf-8", None),
        ("".join(map(chr, range(0x20000, 0x20000 + 33_000))), "utf-8", "UTF8"),
    ],
    ids=lambda value: str(value)[:9].encode("ascii", "replace").decode(),
)
def test_a_text_in_many_pieces_is_read_whole(load, content, encoding, option):
    data, content = load(content.encode(encoding), option), content.replace("\r", "")
    alphabet = sorted(set(content))
    assert "".join(alphabet[i] for i in torch.cat([data.train, data.validation, data.test]).tolist()) == content


@pytest.mark.parametrize(
    "raw",
    [
        "café naïve\n".encode() + ENGLISH.encode() + b"\x92",
        JAPANESE.encode()[:-2],
        JAPANESE.encode("shift_jis"),
        "Voilà, ça va.".encode("cp1252"),
        ENGLISH.encode("utf-16-le"),
        ENGLISH.encode("utf-32"),
    ],
    ids=range(6),
)
def test_damaged_or_unknown_text_is_refused_by_name(load, raw):
    with pytest.raises(ValueError, match=r"book\.txt.*`encoding`"):
        load(raw)


def test_turkish_in_windows_1254_exits_2_until_its_encoding_is_named(tmp_path):
    (tmp_path / "book.txt").write_bytes(TURKISH.encode("cp1254"))
    suite = "{steps: 2, optimizers: [adamw], problems: [{name: gpt, dataset: book.txt, context: 8, %s}]}"
    write(tmp_path / "s.yaml", suite % "")
    assert "`encoding`" in cli("run", "s.yaml", cwd=tmp_path, code=2).stderr
    write(tmp_path / "s.yaml", suite % "encoding: windows-1254")
    assert "in all" in cli("run", "s.yaml", "--dry-run", cwd=tmp_path).stdout


def test_python_docs_repeats_no_passage_across_its_splits():
    data = GPT("python_docs").data
    train, validation, test = (bytes(part.byte().tolist()) for part in (data.train, data.validation, data.test))
    passages = [{part[i : i + 32] for i in range(len(part) - 31)} for part in (train, validation, test)]
    assert len(set.union(*passages)) == sum(map(len, passages))
    assert len(train) > 16 * len(validation) and len(test) > len(validation) / 2
