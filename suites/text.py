"""Decoding text files as editors save them."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

# Without a list, the library takes Windows-1252 for its Central European neighbour.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_PIECE = 1 << 20  # bytes or characters that are held at a time


def _refuse_damaged_utf_8(raw: bytes) -> None:
    """Windows-1252 fits nearly any bytes, so the library takes it for UTF-8 with a bad byte, and garbles the rest."""
    text = raw.decode("utf-8", "replace")
    bad = text.count("\ufffd")
    good = len(text) - len(text.encode("ascii", "ignore")) - bad
    if good and good >= bad:
        raise ValueError("this is UTF-8 with damaged bytes, or a mix of encodings")


def _reading(raw: bytes) -> CharsetMatch:
    readings = [found for found in from_bytes(raw, cp_isolation=_ENCODINGS) if "\0" not in str(found)]
    if not readings:
        raise ValueError("this is not text in UTF-8, UTF-16, UTF-32 or Windows-1252, or it is damaged")
    # The library's own first choice reads a lone "−" or "√" in valid UTF-8 as three letters of Windows-1252.
    best = min(readings, key=lambda found: "utf_8" not in found.could_be_from_charset)
    if best.encoding == "cp1252":
        _refuse_damaged_utf_8(raw)
    return best


def decode(raw: bytes) -> str:
    """The text, with Unix line ends. Raises ValueError for anything else."""
    return str(_reading(raw)).replace("\r\n", "\n").replace("\r", "\n")


def _blocks(path: Path) -> Iterator[bytes]:
    """They end at a multiple of four bytes, and never within a character of UTF-8."""
    with path.open("rb") as file:
        while block := bytearray(file.read(_PIECE)):
            while block[-1] >= 0x80 and (more := file.read(4)):
                block += more
            yield bytes(block)


def encoding_of(path: Path) -> str:
    """Of a file that may be too large to hold, by its first part that isn't plain ASCII."""
    telling = (block for block in _blocks(path) if not block.isascii() or b"\0" in block)
    encoding = _reading(next(telling, b"")).encoding
    if encoding == "cp1252":
        for block in telling:
            _refuse_damaged_utf_8(block)
    return encoding


def pieces(path: Path, encoding: str) -> Iterator[str]:
    """The file's text a piece at a time, with Unix line ends. Raises ValueError where it isn't in that encoding."""
    name = codecs.lookup(encoding).name
    try:
        with path.open(encoding="utf-8-sig" if name == "utf-8" else name) as file:
            while piece := file.read(_PIECE):
                yield piece
    except UnicodeError:
        raise ValueError(f"this is not all {name}: it is damaged, or in another encoding") from None
