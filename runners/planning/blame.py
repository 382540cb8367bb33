"""Turning an error in the user's code or options into a message with a line of the suite."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from psgd_bench.suites.errors import Place, SuiteError
from psgd_bench.suites.plugins.homes import is_users


@contextmanager
def blaming(place: Place, places: dict[str, Place] | None = None) -> Iterator[None]:
    """Report any error as bad input, at the option that its message names first, or else at `place`."""
    try:
        yield
    except SuiteError:
        raise
    except (Exception, SystemExit) as error:
        cause = str(error)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
        if frames or not isinstance(error, ValueError | LookupError | FileNotFoundError):
            cause = f"{type(error).__name__}: {cause}" + "".join(f" (at {f.filename}:{f.lineno})" for f in frames[-1:])
        words = str(error).lower().replace("learning rate", "lr").replace(":", " ").replace(".", " ").split()
        by_word = {name.lower(): at for name, at in (places or {}).items()}
        for name, at in [item for item in by_word.items() if "." in item[0]]:  # torch calls betas.0 "beta".
            by_word.setdefault(name.partition(".")[0].removesuffix("s"), at)
        raise next((by_word[word] for word in words if word in by_word), place).error(cause) from None
