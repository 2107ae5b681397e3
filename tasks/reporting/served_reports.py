"""Copies of reports for the server that `serve` starts, since a page can't link to a cluster's disk."""

import os
from contextlib import suppress
from pathlib import Path
from uuid import UUID, uuid4

FOLDER_VARIABLE = "PF_SERVED_REPORTS"
"""Set for the server of `serve`, and for every flow whose run its UI shows."""
ROUTE = "/reports/"


def copy_of(flow_run: UUID) -> Path:
    return Path(os.environ[FOLDER_VARIABLE], f"{flow_run}.html")


def serve_report(flow_run: UUID, html: str) -> str:
    """Keep a copy for the server, and return its path there. It is empty if no server would show it."""
    if FOLDER_VARIABLE in os.environ:
        with suppress(OSError):
            (path := copy_of(flow_run)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (draft := path.with_name(f".{uuid4().hex}")).write_text(html, encoding="utf-8")
            draft.replace(path)
            return f"{ROUTE}{flow_run}"
    return ""
