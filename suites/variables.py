"""`${NAME}` in an option: the variable's value reaches the code, and only its name is stored or shown."""

import os
import re
from typing import Any

_REFERENCE = re.compile(r"\$\{(\w+)\}")


def expanded(value: Any) -> Any:
    """An option's value, as the code gets it."""
    if isinstance(value, dict):
        return {key: expanded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [expanded(item) for item in value]
    return _REFERENCE.sub(lambda found: os.environ[found[1]], value) if isinstance(value, str) else value
