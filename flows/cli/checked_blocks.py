"""Refuses to save a block that no run could load. Prefect's server takes any values."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from blocks.registered import check_values
from flows.cli.busy_database import replaying
from jobs.contract.errors import Mistake
from tasks.prefect.internals import form_values

_DOCUMENTS, _FORM = "/api/block_documents/", "/api/ui/schemas/validate"
_WATCHED = re.compile(rf"POST ({_FORM}|{_DOCUMENTS})|PATCH {_DOCUMENTS}[\w-]+")


@dataclass
class CheckedBlocks:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not _WATCHED.fullmatch(f"{scope.get('method')} {scope.get('path')}"):
            return await self.app(scope, receive, send)
        request, refusal = Request(scope, receive), None
        try:
            body = await request.body()
        except ClientDisconnect:
            return None
        # What isn't a block at all is Prefect's to judge.
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            sent = json.loads(body)
            refusal = _form_errors(sent) if scope["path"] == _FORM else await self._refusal(request, sent)
        return await (refusal or self.app)(scope, replaying(body, receive), send)

    async def _refusal(self, request: Request, sent: dict[str, Any]) -> Response | None:
        if request.method == "POST":
            kind, values = (
                await self._read(request, f"/api/block_types/{sent['block_type_id']}"),
                sent["data"],
            )
        else:
            stored = await self._read(request, request.url.path)
            kept = stored["data"] if sent.get("merge_existing_data", True) else {}
            kind, values = stored["block_type"], kept | sent["data"]
        problem = _problem(kind["slug"], values)
        return JSONResponse({"detail": problem}, HTTPStatus.UNPROCESSABLE_ENTITY) if problem else None

    async def _read(self, request: Request, path: str) -> Any:
        """Within this process, and with the asker's own password."""
        login = {"Authorization": request.headers.get("Authorization", "")}
        transport = httpx.ASGITransport(self.app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, headers=login) as client:
            return (await client.get(f"http://127.0.0.1{path}")).json()


def _form_errors(sent: dict[str, Any]) -> Response | None:
    """The UI shows no reason for a refused save, but asks here first, and puts this answer by the field."""
    values = form_values(sent["values"])
    if not (problem := _problem(f"{values['kind']}-cluster", values)):
        return None
    field = re.split(r"\W", problem)[0]
    errors = [{"property": field if field in values else "workdir", "errors": [problem]}]
    return JSONResponse({"valid": False, "errors": errors})


def _problem(slug: str, values: dict[str, Any]) -> str:
    try:
        # One that refers to another block is whole only once it is loaded.
        if '"$ref"' not in json.dumps(values):
            check_values(slug, values)
    except Mistake as error:
        return str(error)
    return ""
