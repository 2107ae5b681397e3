"""Repeating what a busy server turns away. test_ui.py has the same against Prefect's own server."""

import asyncio
from itertools import repeat

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from flows.cli.busy_database import RepeatWhileBusy


def post(errors, patience_seconds=20):
    """To a server that meets these errors in turn. Returns the answer and the body of each try."""
    bodies = []

    async def create(request):
        bodies.append(await request.body())
        if error := next(errors, None):
            raise error
        return Response("made", 201)

    def answer_error(_request, error):
        return Response("no", 503 if isinstance(error, TimeoutError) else 500)

    async def in_parts():
        yield b"first "
        yield b"second"

    async def send():
        app = Starlette(
            routes=[Route("/", create, methods=["POST"])], exception_handlers={Exception: answer_error}
        )
        transport = httpx.ASGITransport(RepeatWhileBusy(app, patience_seconds), raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.post("http://127.0.0.1/", content=in_parts())

    return asyncio.run(send()), bodies


@pytest.mark.parametrize("refusals", [0, 2])
def test_the_whole_request_is_repeated_until_it_is_taken(refusals):
    answer, bodies = post(iter([TimeoutError()] * refusals))
    assert (answer.status_code, answer.text) == (201, "made")
    assert bodies == [b"first second"] * (refusals + 1)


def test_another_error_is_not_repeated():
    answer, bodies = post(iter([ValueError()]))
    assert (answer.status_code, len(bodies)) == (500, 1)


def test_a_server_that_stays_busy_says_so_in_the_end():
    answer, _ = post(repeat(TimeoutError()), patience_seconds=0.1)
    assert (answer.status_code, answer.text) == (503, "no")
