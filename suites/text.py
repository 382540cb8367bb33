"""Decoding text files as editors save them."""

from charset_normalizer import from_bytes

# Without a list, the library takes Windows-1252 for its Central European neighbour.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decode(raw: bytes) -> str:
    """The text, with Unix line ends. Raises ValueError for anything else."""
    found = from_bytes(raw, cp_isolation=_ENCODINGS).best()
    if found is None or "\0" in str(found):
        raise ValueError("this is not text in UTF-8, UTF-16, UTF-32 or Windows-1252, or it is damaged")
    return str(found).replace("\r\n", "\n").replace("\r", "\n")
