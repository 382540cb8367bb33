"""Decoding text files as editors save them."""

import codecs

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def decode(raw: bytes) -> str:
    """UTF-8, -16 or -32, else Windows-1252 or Latin-1, with Unix line ends. Raises ValueError on binary data."""
    marked = [encoding for mark, encoding in _MARKS if raw.startswith(mark)][:1]
    if not marked and b"\0" in raw[:2]:
        marked = ["utf-16-be" if raw[0] == 0 else "utf-16-le"]
    for encoding in marked or ["utf-8-sig", "cp1252", "latin-1"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise ValueError("this is not a text file")
