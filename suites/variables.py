"""The values behind the references in options: environment variables, and secrets that a suite has plainly.

Plans, trials and all that is stored hold only references. The process that reads the suite hands the values to its
workers, on a cluster over Dask's connection, and they are put in just as a constructor is called.
"""

import json
import os
import re
import sys
from typing import Any, TextIO
from urllib.parse import quote

from psgd_bench.common.references import REFERENCE, fingerprint, mapped, names_in, with_references
from psgd_bench.common.secrets import PREFIX, Secrets, concealed
from psgd_bench.suites.errors import SuiteError

_CARRIER = "PSGD_BENCH_VALUES"
_known: dict[str, str] = json.loads(os.environ.pop(_CARRIER, "{}"))
_variables: set[str] = set()


def remember(secrets: Secrets, text: str) -> None:
    """Of a suite that has been read."""
    _known.update(secrets)
    _variables.update(names_in(text))


def _values() -> dict[str, str]:
    return {name: os.environ[name] for name in sorted(_variables) if name in os.environ} | _known


def for_workers() -> dict[str, str]:
    """What to add to a worker's environment."""
    return {_CARRIER: json.dumps(values)} if (values := _values()) else {}


def _value(found: re.Match[str]) -> str:
    name, values = found[1], _values()
    if found[0] == "$${":
        return "${"
    if name is None:
        raise SuiteError("`${` starts a variable, as in ${NAME}; write `$${` for the text itself")
    if name in values:
        return values[name]
    if name.startswith(PREFIX):
        raise SuiteError(f"{found[0]} may stand for a secret that was masked; write that, or set the variable {name}")
    raise SuiteError(f"the environment variable {name} is not set. For the text itself, write ${found[0]}")


def expanded(value: Any) -> Any:
    """An option's value, as the code gets it."""
    return mapped(value, lambda text: re.sub(rf"\$\$\{{|{REFERENCE.pattern}|\$\{{", _value, text, flags=re.ASCII))


def fingerprints(options: Any) -> dict[str, str]:
    """For a trial's context, so that another value makes another trial."""
    return {f"${{{name}}}": fingerprint(expanded(f"${{{name}}}")) for name in names_in(options)}


def _spellings(options: Any) -> dict[str, str]:
    """The values as messages have them: whole, escaped, or only the password of a URL."""
    spellings = {name: value for name, value in _values().items() if options is None or name in names_in(options)}
    concealed(list(spellings.values()), spellings)
    for name, value in list(spellings.items()):
        spellings[f"{name}:url"] = quote(value, safe="", errors="surrogatepass")
        spellings[f"{name}:repr"] = repr(value)[1:-1]
    return spellings


def scrubbed(data: Any, options: Any = None) -> Any:
    """What the user's code has made, such as a message, with the references back in place of their values.

    What is to be `unscrubbed` later needs the trial's `options`: only their variables are sure to be the same then.
    """
    return with_references(data, _spellings(options))


def unscrubbed(data: Any, options: Any = None) -> Any:
    spellings = _spellings(options)
    return mapped(data, lambda text: re.sub(r"\$\{([\w:]+)\}", lambda x: spellings.get(x[1], x[0]), text), keys=True)


class _ScrubbedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(scrubbed(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def scrub_output() -> None:
    """From now on, in a process that runs the user's code. It sees only what is printed through Python."""
    sys.stdout, sys.stderr = _ScrubbedStream(sys.stdout), _ScrubbedStream(sys.stderr)
