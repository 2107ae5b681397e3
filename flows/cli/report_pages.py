"""Shows the reports of served runs, beside Prefect's UI."""

from contextlib import suppress
from dataclasses import dataclass
from uuid import UUID

from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tasks.reporting.served_reports import ROUTE, copy_of

# A report holds text from jobs, and this origin may start flows.
_HEADERS = {"Content-Security-Policy": "sandbox", "Cache-Control": "no-store"}


@dataclass
class ReportPages:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_report = scope["type"] == "http" and scope["path"].startswith(ROUTE)
        await (_page(scope["path"].removeprefix(ROUTE)) if is_report else self.app)(scope, receive, send)


def _page(flow_run: str) -> Response:
    with suppress(ValueError, OSError):
        return HTMLResponse(copy_of(UUID(flow_run)).read_bytes(), headers=_HEADERS)
    return PlainTextResponse("There is no such report here. `pretrain-flows fetch` copies a run's.", 404)
