"""Refuses to save a block that no run could load, and shows why. Prefect's server takes any values."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from blocks.registered import BLOCKS, check_values
from flows.cli.busy_database import replaying
from jobs.contract.errors import Mistake
from tasks.prefect.internals import form_values

_DOCUMENTS, _FORM = "/api/block_documents/", "/api/ui/schemas/validate"
_WATCHED = re.compile(rf"POST ({_FORM}|{_DOCUMENTS})|PATCH {_DOCUMENTS}[\w-]+")
_PASSED_ON = (b"authorization", b"accept", b"cookie")
_KINDS = [block.model_fields["kind"].default for block in BLOCKS]

# Both UIs drop the reason for a refused save. An error beside a field is no way round that: it is mostly off
# screen, and V2's form for a new block heeds it one Save too late, so it ignores the Save after a correction.
_SHOW_REASONS = rb"""<script>(() => {
  const mark = "Refused-Block";
  const vague = /(Unknown error while|Failed to) \w+ block/;
  const note = Object.assign(document.createElement("div"), {popover: "manual", role: "alert"});
  note.style.cssText = `inset: 12px 12px auto; margin: 0 auto; max-width: 720px; padding: 12px 16px;
    border-radius: 8px; background: #b91c1c; color: white; white-space: pre-wrap; overflow-wrap: anywhere`;
  note.onclick = () => note.remove();
  let form;
  addEventListener("submit", event => { form = event.target; note.remove(); }, true);

  // Prefect's own message says nothing, and lies over the Save button.
  const toasts = new MutationObserver(() => {
    if (!note.isConnected) return toasts.disconnect();
    for (const toast of document.querySelectorAll("[data-sonner-toast], .p-toast"))
      if (vague.test(toast.textContent)) toast.style.display = "none";
  });

  function show(answer) {
    if (!form?.isConnected) return;
    note.textContent = `Not saved. ${answer.detail}`;
    // Inside the form, it goes when the form does.
    form.append(note);
    note.showPopover();
    toasts.observe(document.body, {childList: true, subtree: true});
  }

  const {fetch} = window, {send} = XMLHttpRequest.prototype;
  window.fetch = async (...request) => {
    const response = await fetch(...request);
    if (response.headers.has(mark)) show(await response.clone().json());
    return response;
  };
  XMLHttpRequest.prototype.send = function (...body) {
    this.addEventListener("load", () => {
      if (this.getResponseHeader(mark)) show(JSON.parse(this.responseText));
    });
    return send.apply(this, body);
  };
})()</script>"""


@dataclass
class CheckedBlocks:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _opens_the_ui(scope):
            return await (await self._page(Request(scope)) or self.app)(scope, receive, send)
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
            refusal = _bad_json(sent) if scope["path"] == _FORM else await self._refusal(request, sent)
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
        return _refuse(problem) if problem else None

    async def _page(self, request: Request) -> Response | None:
        page = await self._get(request, quote(request.scope["path"]))
        if page.status_code != HTTPStatus.OK or "text/html" not in page.headers.get("Content-Type", ""):
            return None
        return HTMLResponse(page.content.replace(b"</head>", _SHOW_REASONS + b"</head>", 1))

    async def _read(self, request: Request, path: str) -> Any:
        return (await self._get(request, path)).json()

    async def _get(self, request: Request, path: str) -> httpx.Response:
        """Within this process, and with the asker's own password and choice of UI."""
        headers = [each for each in request.headers.raw if each[0] in _PASSED_ON]
        transport = httpx.ASGITransport(self.app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, headers=headers) as client:
            return await client.get(f"http://127.0.0.1{path}")


def _opens_the_ui(scope: Scope) -> bool:
    """At any page, since the UI goes from there to a block's form without loading another."""
    if scope.get("method") != "GET" or scope["path"].startswith("/api/"):
        return False
    return "text/html" in Request(scope).headers.get("Accept", "")


def _refuse(problem: str) -> Response:
    return JSONResponse({"detail": problem}, HTTPStatus.UNPROCESSABLE_ENTITY, {"Refused-Block": "true"})


def _bad_json(sent: dict[str, Any]) -> Response | None:
    """V2 asks here first, and then saves the block without any field whose JSON it can't read."""
    if sent["values"]["kind"] not in _KINDS:
        return None
    for field, value in sent["values"].items():
        try:
            form_values({field: value})
        except ValueError as error:
            return _refuse(f"{field}: {error}")
    return None


def _problem(slug: str, values: dict[str, Any]) -> str:
    try:
        # One that refers to another block is whole only once it is loaded.
        if '"$ref"' not in json.dumps(values):
            check_values(slug, values)
    except Mistake as error:
        return str(error)
    return ""
