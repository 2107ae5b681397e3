"""Repeats the requests that Prefect's server turns away because its database is busy.

SQLite doesn't wait for its lock in a transaction that reads before it writes, so the server undoes such a
request and answers 503. Prefect's Python client then tries again. Its UI doesn't, and the click is lost.
"""

import asyncio
import time
from dataclasses import dataclass
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PAUSE_SECONDS = 0.2


@dataclass
class RepeatWhileBusy:
    app: ASGIApp
    patience_seconds: float = 20

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return None
        deadline = time.monotonic() + self.patience_seconds
        while time.monotonic() < deadline:
            # Routing writes in the scope, so each try gets a copy.
            if not await self._is_turned_away(dict(scope), replaying(body, receive), send):
                return None
            await asyncio.sleep(_PAUSE_SECONDS)
        return await self.app(scope, replaying(body, receive), send)

    async def _is_turned_away(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Any other answer goes to the caller."""
        busy = False

        async def send_unless_busy(message: Message) -> None:
            nonlocal busy
            busy = busy or message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE
            if not busy:
                await send(message)

        try:
            await self.app(scope, receive, send_unless_busy)
        except Exception:
            # Starlette raises the database's error again once it has answered.
            if not busy:
                raise
        return busy


def replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
