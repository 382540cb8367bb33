"""Decoding text files as editors save them."""

from charset_normalizer import from_bytes

# Without a list, the library takes Windows-1252 for its Central European neighbour.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decode(raw: bytes) -> str:
    """The text, with Unix line ends. Raises ValueError for anything else."""
    readings = [found for found in from_bytes(raw, cp_isolation=_ENCODINGS) if "\0" not in str(found)]
    if not readings:
        raise ValueError("this is not text in UTF-8, UTF-16, UTF-32 or Windows-1252, or it is damaged")
    # The library's own first choice reads a lone "−" or "√" in valid UTF-8 as three letters of Windows-1252.
    best = min(readings, key=lambda found: "utf_8" not in found.could_be_from_charset)
    return str(best).replace("\r\n", "\n").replace("\r", "\n")
