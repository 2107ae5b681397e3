"""The two things that every command may print: a JSON document, and an error."""

import json
import math
import sys
from typing import Any

from tasks.reporting.console import printable


def print_json(document: Any) -> None:
    print(json.dumps(_finite(document), indent=2))


def fail(message: str, as_json: bool = False, status: str = "failed") -> int:
    """Print the error, and return the exit code."""
    print(printable(message), file=sys.stderr)
    if as_json:
        print_json({"status": status, "error": message})
    return 1


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
