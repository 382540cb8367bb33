"""Finding the secrets that are written plainly in options, and putting references in their place.

The code still gets a value that is wrongly taken for a secret, and different values get different references.
A secret is known by its option's name or by its own shape. Any other is missed, and must be given as ${NAME}.
"""

import re
from typing import Any

from psgd_bench.common.references import REFERENCE, fingerprint

# By the name of its reference, each secret that has been found.
Secrets = dict[str, str]
PREFIX = "SECRET_"

# These match the end of an option's name, in snake case.
_PASSWORD = re.compile(r"(password|passwd|passphrase)$")
_TOKEN = re.compile(
    r"(token|(secret|credential|cookie)s?|passwords|authorization|signature|webhook)$|(^|_)(auth|pat|sig|pass|pwd?)$"
    r"|(api|access|account|secret|private|auth|license|wandb|hf)_?(key|token)s?$"
)
_OF_A_TOKENIZER = re.compile(r"(^|_)(pad|bos|eos|eot|unk|sep|cls|mask|start|end|stop|special|image|per)_token$")
_KEY = re.compile(r"(^|_)key$")
# All that is within an option of this name is secret.
_GROUP = re.compile(r"(credentials|secrets|auth|cookies)$", re.IGNORECASE)

_WORDS = ("", "~", "null", "none", "true", "false", "yes", "no", "on", "off")
_NUMBER = re.compile(r"[-+−]?([\d_.]+(e[-+−]?\d+)?|infinity)", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*\d)[A-Za-z0-9+=-]{16,}")
_SHORTEST_TOKEN = 6
# Within a longer text: a URL's password or token, a header's, the tokens of known services, and a private key.
_WITHIN = re.compile(
    r"://[^\s/:@]*:(?!\d+/)((?:(?!\$\{\w+\})\S)+)(?=@)"
    r"|://([\w-]{16,})(?=@)"
    r"|\b(?:Bearer|Authorization: \w+) +([\w.~+/=-]{8,})"
    r"|(?<![\w-])((?:hf_|gh[pousr]_|AKIA)[A-Za-z0-9]{16,}"
    r"|(?:AIza|sk-|github_pat_|glpat-|xox[a-z]-|wandb_v1_)[\w-]{20,}|eyJ[\w-]+\.[\w-]+\.[\w-]+)"
    r"|(-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]+-----END [A-Z ]*-----)"
)
# Also within a text: `name=value`, `name: value` and `--name value`.
_ASSIGNED = re.compile(r"""(?<![\w-])(?=(--[\w-]+ +|[\w-]+(?:=|["']?: +|":))["']?([^\s&;"']+))""")


def _is_secret(key: str, text: str) -> bool:
    key = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", key).strip("_").lower()
    if REFERENCE.search(text) or text.lower() in _WORDS:
        return False
    if _PASSWORD.search(key):
        return True
    if len(text) < _SHORTEST_TOKEN or text.startswith(("<", "[")) or _NUMBER.fullmatch(text):
        return False
    if _TOKEN.search(key):
        return not _OF_A_TOKENIZER.search(key)
    return bool(_KEY.search(key) and _RANDOM.fullmatch(text))


def _spans(key: str, text: str) -> list[tuple[int, int]]:
    if _is_secret(key, text.strip()):
        return [(len(text) - len(text.lstrip()), len(text.rstrip()))]
    spans = [found.span(found.lastindex or 0) for found in _WITHIN.finditer(text)]
    spans += [found.span(2) for found in _ASSIGNED.finditer(text) if _is_secret(found[1], found[2])]
    return sorted(spans, key=lambda span: (span[0], -span[1]))


def entry_key(key: str, name: str) -> str:
    """The name that an entry of a mapping goes by: its own, or that of a group of secrets."""
    return key if _GROUP.search(key) and not _PASSWORD.search(name.lower()) else name


def item_key(key: str, previous: Any) -> str:
    """The name that an item of a list goes by: the list's, or in a command line, the flag before it."""
    return previous if isinstance(previous, str) and re.fullmatch(r"--?[A-Za-z][\w-]*", previous) else key


def concealed(value: Any, found: Secrets, key: str = "") -> Any:
    """The value of the option `key`, with a reference for each secret in it. Those are added to `found`."""
    if isinstance(value, dict):
        return {name: concealed(item, found, entry_key(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [concealed(item, found, item_key(key, before)) for before, item in zip([None, *value], value)]
    if not isinstance(value, str):
        return value
    text, done = "", 0
    for start, end in _spans(key, value):
        if start >= done and not REFERENCE.search(value, start, end):
            secret = value[start:end].replace("$${", "${")
            name = PREFIX + fingerprint(secret)
            found[name] = secret
            text, done = f"{text}{value[done:start]}${{{name}}}", end
    return text + value[done:]
