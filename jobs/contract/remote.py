"""How the flow and its jobs talk to web servers and S3, so that both give a file the same identity."""

import email.utils
import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from jobs.contract.errors import Mistake, TransientError
from jobs.contract.failures import Cause
from jobs.contract.shards import SourceFile

HUB_DATASETS = "hf://datasets/"
FIRST_BYTE = {"Range": "bytes=0-0"}
"""Asked for in place of HEAD, which signed addresses refuse."""
TRANSIENT_STATUSES = {408, 425, 429, 500, 502, 503, 504}


class Busy(TransientError):
    """The server can't answer now. `wait` is the seconds that it asked for, or 0."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message, Cause.NETWORK)
        self.wait = wait


def without_secrets(address: str) -> str:
    parts = urlsplit(address)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def scrub(message: str) -> str:
    """A library's message, with no query or login in the addresses that it quotes."""
    return re.sub(r"https?://[^\s'\"]+", lambda address: without_secrets(address[0]), message)


def request_headers(address: str, environment: Mapping[str, str]) -> dict[str, str]:
    """The hub's token goes to the hub alone. httpx drops it at a redirect to another host."""
    headers = {"Accept-Encoding": "identity", "User-Agent": "pretrain-flows"}
    hub = environment.get("HF_ENDPOINT") or "https://huggingface.co"
    if (token := environment.get("HF_TOKEN")) and urlsplit(address)[:2] == urlsplit(hub)[:2]:
        headers["Authorization"] = f"Bearer {token}"
    return headers


def describe(response: Any, location: str) -> SourceFile:
    """The file that an httpx response is a part of."""
    headers, status = response.headers, response.status_code
    total = headers.get("content-range", "").rpartition("/")[2]
    if status == 416 and total == "0":
        return SourceFile(location=location, size=0)
    _check_status(response, location)
    size = total if status == 206 else headers.get("content-length", "")
    # The hub names a file's hash in its redirect. The ETag behind that depends on the store that answers.
    linked = [tag for hop in (*response.history, response) if (tag := hop.headers.get("x-linked-etag"))]
    version = (linked[0] if linked else headers.get("etag", "")).removeprefix("W/").strip('"')
    return SourceFile(
        location=location,
        size=int(size) if size.isdigit() else None,
        version=version or headers.get("last-modified", ""),
        sha256=version if linked and re.fullmatch("[0-9a-f]{64}", version) else "",
    )


def _check_status(response: Any, location: str) -> None:
    status = response.status_code
    answer = f"{location} answered {status} {response.reason_phrase}".rstrip()
    if status in TRANSIENT_STATUSES:
        raise Busy(f"{answer}.", _seconds_to_wait(response.headers))
    if status in (401, 403):
        raise Mistake(
            f"{answer}. Check the login or signature; the hub takes HF_TOKEN from `secrets`.", Cause.DENIED
        )
    if status not in (200, 206):
        raise Mistake(f"{answer}. Check data.source, or data.mirror for the Pile.", Cause.NOT_FOUND)


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    """The hub sends no Retry-After, but says when a spent limit is lifted: `"resolvers";r=0;t=240`."""
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return _seconds_until(headers.get("retry-after", spent[1] if spent else ""))


def _seconds_until(retry_after: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else 0.0


def split_s3(address: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = address.removeprefix("s3://").partition("/")
    return bucket, key


def split_hub(address: str) -> tuple[str, str, str]:
    """The data set, revision and files of `hf://datasets/OWNER/NAME[@REVISION][/FILES]`."""
    found = re.fullmatch(r"([\w.-]+(?:/[\w.-]+)?)(?:@([^/]+))?(?:/(.*))?", address.removeprefix(HUB_DATASETS))
    if not found:
        raise Mistake(f"{address} doesn't name a data set. Write it as {HUB_DATASETS}OWNER/NAME.")
    return found[1], found[2] or "", found[3] or ""


def s3_client(environment: Mapping[str, str], timeout: float, tries: int, connections: int = 10) -> Any:
    """Make an S3 client. With no keys anywhere, requests go unsigned, which public buckets take."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    session = boto3.Session(
        aws_access_key_id=environment.get("AWS_ACCESS_KEY_ID"),
        aws_secret_access_key=environment.get("AWS_SECRET_ACCESS_KEY"),
        aws_session_token=environment.get("AWS_SESSION_TOKEN"),
        region_name=environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION"),
    )
    config = Config(
        signature_version=None if session.get_credentials() else UNSIGNED,
        connect_timeout=timeout,
        read_timeout=timeout,
        retries={"total_max_attempts": tries, "mode": "standard"},
        max_pool_connections=connections,
    )
    endpoint = environment.get("AWS_ENDPOINT_URL_S3") or environment.get("AWS_ENDPOINT_URL")
    return session.client("s3", endpoint_url=endpoint, config=config)


def describe_object(answer: Mapping[str, Any], location: str) -> SourceFile:
    """The file that an entry of an S3 listing, or the answer to a HEAD or a GET, tells of."""
    size = answer.get("ContentRange", "").rpartition("/")[2] or answer.get(
        "Size", answer.get("ContentLength")
    )
    return SourceFile(location=location, size=size, version=answer.get("ETag", "").strip('"'))
