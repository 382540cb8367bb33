"""`${NAME}` stands for a value that must not be stored or shown. `$${` is a literal `${`."""

import hashlib
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

REFERENCE = re.compile(r"(?<!\$)\$\{([A-Za-z_]\w*)\}", re.ASCII)
# A shorter value would match by chance, and one that is shorter than the second matches only as a whole word.
_SHORTEST, _SHORTEST_WITHIN_WORDS = 4, 10


def mapped(value: Any, function: Callable[[str], Any], keys: bool = False) -> Any:
    """A copy of plain data, with the function applied to each text in it."""
    if type(value) is dict:
        return {mapped(k, function) if keys else k: mapped(item, function, keys) for k, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(item, function, keys) for item in value)
    return function(value) if type(value) is str else value


def names_in(value: Any) -> list[str]:
    names: list[str] = []
    mapped(value, lambda text: names.extend(REFERENCE.findall(text)))
    return names


@cache
def fingerprint(value: str) -> str:
    """Tells values apart. It is a password hash, so each guess at the value costs 64 MiB and a long wait."""
    raw = value.encode("utf-8", "surrogatepass")
    return hashlib.scrypt(raw, salt=b"psgd-bench", n=2**16, r=8, p=1, maxmem=2**27, dklen=5).hex().upper()


def with_references(data: Any, values: Mapping[str, str]) -> Any:
    """The data, with `${NAME}` wherever a text in it has one of the values, which are given by name."""
    names = {value: name for name, value in reversed(list(values.items())) if len(value) >= _SHORTEST}
    if not names:
        return data
    patterns = [
        re.escape(value) if len(value) >= _SHORTEST_WITHIN_WORDS else rf"(?<!\w){re.escape(value)}(?!\w)"
        for value in sorted(names, key=len, reverse=True)
    ]
    pattern = re.compile("|".join(patterns))
    return mapped(data, lambda text: pattern.sub(lambda found: f"${{{names[found[0]]}}}", text), keys=True)
