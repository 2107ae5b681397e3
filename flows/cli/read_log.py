"""`pretrain-flows read-log`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from flows.cli.output import print_json
from jobs.contract.errors import Mistake
from jobs.validate import logs
from tasks.reporting.console import printable

_EXIT_CODES = {"pass": 0, "fail": 2, "error": 1}


def read_log(
    file: Annotated[Path, Parameter(help="What dcgmi diag or all_reduce_perf printed, as text or JSON.")],
    /,
    *,
    as_json: Annotated[bool, Parameter(name="--json", help="Print the result as one JSON document.")] = False,
) -> int:
    """Judge a saved dcgmi or all_reduce_perf output. Exits with 0 for pass, 2 for fail and 1 for error."""
    try:
        with file.expanduser().open("rb") as opened:
            result = logs.read_log(opened.read(logs.MAX_BYTES + 1))
    except OSError as error:
        raise Mistake(f"Can't read {file}: {error.strerror}.") from error
    if as_json:
        print_json(result)
    else:
        shown = result if result["tool"] else {key: result[key] for key in ("verdict", "reason")}
        for key, value in shown.items():
            if value not in (None, "", [], {}):
                print(printable(f"{key:<20}{_plain(value)}"))
    return _EXIT_CODES[result["verdict"]]


def _plain(value: object) -> str:
    if isinstance(value, dict):
        value = [f"{key}: {item}" for key, item in value.items()]
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
