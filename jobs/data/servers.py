"""Read ranges of a file from a web server or from S3."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Protocol

from jobs.contract import remote
from jobs.contract.errors import NO_NETWORK, Mistake
from jobs.contract.shards import ANY_NAME, SECRET_ADDRESSES, SourceFile

_TIMEOUT_SECONDS = 60
_S3_CHUNK = 1 << 18


@dataclass(frozen=True)
class RangeReply:
    file: SourceFile
    """The whole file, as the server describes it now."""
    start: int | None
    """Where the chunks begin, or None if the server ignored the range and sends everything."""
    chunks: Iterator[bytes]


class Server(Protocol):
    def get(self, file: SourceFile, start: int, end: int | None) -> AbstractContextManager[RangeReply]:
        """Ask for the bytes from `start` up to `end`. Raises `Busy` where asking again may help."""


def _range(start: int, end: int | None) -> str:
    return f"bytes={start}-{'' if end is None else end - 1}"


def _first_byte(content_range: str) -> int | None:
    first = content_range.removeprefix("bytes").strip().partition("-")[0]
    return int(first) if first.isdigit() else None


def _failed(file: SourceFile, detail: str, unreached: bool) -> remote.Busy:
    return remote.Busy(f"The connection to {file.location} failed ({detail})." + f" {NO_NETWORK}" * unreached)


class WebServer:
    def __init__(self, connections: int) -> None:
        import httpx

        limits = httpx.Limits(max_connections=None, max_keepalive_connections=2 * connections)
        self._client = httpx.Client(follow_redirects=True, timeout=_TIMEOUT_SECONDS, limits=limits)
        self._whole = json.loads(os.environ.get(SECRET_ADDRESSES, "{}"))

    @contextmanager
    def get(self, file: SourceFile, start: int, end: int | None) -> Iterator[RangeReply]:
        import httpx

        # Always from the first address: the one that it redirects to may expire during a long download.
        shared = self._whole.get(file.pattern, file.location).replace(ANY_NAME, file.name)
        address = self._whole.get(file.location + file.key, shared)
        headers = remote.request_headers(address, os.environ) | {"Range": _range(start, end)}
        try:
            with self._client.stream("GET", address, headers=headers) as response:
                seen = remote.describe(response, file.location)
                first = (
                    _first_byte(response.headers.get("content-range", ""))
                    if response.status_code == 206
                    else None
                )
                yield RangeReply(seen, first, iter(()) if seen.size == 0 else response.iter_raw())
        except httpx.TransportError as error:
            detail = remote.scrub(str(error)) or type(error).__name__
            unreached = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)
            raise _failed(file, detail, unreached) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Mistake(f"{file.location} can't be fetched ({type(error).__name__}).") from None


class S3Server:
    def __init__(self, connections: int) -> None:
        self._client = remote.s3_client(os.environ, _TIMEOUT_SECONDS, tries=3, connections=connections)

    @contextmanager
    def get(self, file: SourceFile, start: int, end: int | None) -> Iterator[RangeReply]:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.exceptions import ConnectionError as NotConnected

        bucket, key = remote.split_s3(file.location)
        try:
            found = self._client.get_object(Bucket=bucket, Key=key, Range=_range(start, end))
            with closing(found["Body"]) as body:
                seen = remote.describe_object(found, file.location)
                yield RangeReply(
                    seen, _first_byte(found.get("ContentRange", "")), body.iter_chunks(_S3_CHUNK)
                )
        except ClientError as error:
            answer = f"S3 answered {error.response['Error']['Code']} for {file.location}."
            if error.response["ResponseMetadata"]["HTTPStatusCode"] in remote.TRANSIENT_STATUSES:
                raise remote.Busy(answer) from None
            raise Mistake(
                f"{answer} Check its name, and the AWS keys in `secrets` or the node's role."
            ) from None
        except BotoCoreError as error:
            raise _failed(file, type(error).__name__, isinstance(error, NotConnected)) from None
