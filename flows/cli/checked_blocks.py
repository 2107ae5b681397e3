"""Refuses to save a block that no run could load. Prefect's server takes any values."""

import json
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from blocks.registered import check_values
from flows.cli.busy_database import replaying
from jobs.contract.errors import Mistake

_DOCUMENTS = "/api/block_documents/"


@dataclass
class CheckedBlocks:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope.get("method"), scope.get("path", "")
        if not (
            path == _DOCUMENTS if method == "POST" else method == "PATCH" and path.startswith(_DOCUMENTS)
        ):
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            body = await request.body()
            # What isn't a block at all is Prefect's to refuse.
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                await self._check(request, json.loads(body))
        except ClientDisconnect:
            return None
        except Mistake as error:
            refusal = JSONResponse({"detail": str(error)}, HTTPStatus.UNPROCESSABLE_ENTITY)
            return await refusal(scope, receive, send)
        return await self.app(scope, replaying(body, receive), send)

    async def _check(self, request: Request, sent: dict[str, Any]) -> None:
        if request.method == "POST":
            kind = await self._read(request, f"/api/block_types/{sent['block_type_id']}")
            name, values = sent.get("name") or "", sent["data"]
        else:
            stored = await self._read(request, request.url.path)
            kind, name = stored["block_type"], stored["name"]
            values = (stored["data"] if sent.get("merge_existing_data", True) else {}) | sent["data"]
        # One that refers to another block is whole only once it is loaded.
        if '"$ref"' not in json.dumps(values):
            check_values(kind["slug"], name, values)

    async def _read(self, request: Request, path: str) -> Any:
        """Within this process."""
        headers = {name: value for name, value in request.headers.items() if name == "authorization"}
        transport = httpx.ASGITransport(self.app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, headers=headers) as client:
            return (await client.get(f"http://127.0.0.1{path}")).json()
