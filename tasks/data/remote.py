"""Ask web servers, S3 and the hub what they hold, without fetching it.

The flow's machine may not reach what the cluster does. A file is then listed with no size or version.
"""

import fnmatch
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from jobs.contract import remote
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.shards import SourceFile
from tasks.data.paths import has_wildcard, is_data

_TIMEOUT_SECONDS = 10
_TRIES = 4
_LONGEST_WAIT_SECONDS = 60
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|sig|signature|expires|policy|key-pair-id|(awsaccesskey|googleaccess)id|(access_)?token"
    r"|s[eprtv]|spr|sk\w+|\$\{\w+\}",
    re.IGNORECASE,
)


def unseen(address: str) -> SourceFile:
    """What the address itself tells. Signing it again gives the same."""
    if address.startswith("s3://"):
        return SourceFile(location=address)
    query = parse_qsl(urlsplit(address).query, keep_blank_values=True)
    lasting = [pair for pair in query if not _SIGNING.fullmatch(pair[0])]
    return SourceFile(location=remote.without_secrets(address), key=fingerprint(lasting) if lasting else "")


def fill_in(address: str, environment: Mapping[str, str]) -> str:
    """Put the run's secrets in place of each `${NAME}`."""

    def value(found: re.Match[str]) -> str:
        if found[1] not in environment:
            raise Mistake(f"data.source uses ${{{found[1]}}}, and `secrets` has no {found[1]}.")
        in_login = "@" in address[found.end() :].partition("/")[0] and "?" not in address[: found.start()]
        return quote(environment[found[1]], safe=":") if in_login else environment[found[1]]

    return re.sub(r"\$\{(\w+)\}", value, address)


def probe_web(addresses: list[str], environment: Mapping[str, str]) -> list[SourceFile]:
    import httpx

    def probe(address: str) -> SourceFile:
        file, whole = unseen(address), fill_in(address, environment)
        headers = remote.request_headers(whole, environment) | remote.FIRST_BYTE
        try:
            seen = _ask(client, whole, headers, lambda response: remote.describe(response, file.location))
        except (httpx.InvalidURL, httpx.TooManyRedirects) as error:
            raise Mistake(
                f"data.source: {file.location} can't be fetched ({type(error).__name__})."
            ) from None
        return seen.model_copy(update={"key": file.key}) if seen else file

    with (
        httpx.Client(follow_redirects=True, timeout=_TIMEOUT_SECONDS) as client,
        ThreadPoolExecutor(32) as pool,
    ):
        return list(pool.map(probe, addresses))


def _ask(client: Any, address: str, headers: dict[str, str], read: Any) -> SourceFile | None:
    import httpx

    for tries in range(1, _TRIES + 1):
        try:
            with client.stream("GET", address, headers=headers) as response:
                return read(response)
        except (httpx.ConnectError, httpx.TimeoutException, httpx.ProxyError):
            return None
        except httpx.TransportError:
            continue
        except remote.Busy as busy:
            if busy.wait > _LONGEST_WAIT_SECONDS or tries == _TRIES:
                return None
            time.sleep(busy.wait or 0.25 * tries)
    return None


def probe_hub(address: str, revision: str, environment: Mapping[str, str]) -> SourceFile:
    """Look a data set up on the hub. Its version is the commit that the revision stands for now."""
    import httpx

    name, _, _ = remote.split_hub(address)
    endpoint = environment.get("HF_ENDPOINT") or "https://huggingface.co"
    api = f"{endpoint}/api/datasets/{name}/revision/{quote(revision, safe='')}?expand=sha"

    def read(response: httpx.Response) -> SourceFile | None:
        remote.describe(response, f"{address} at revision {revision}")
        response.read()
        commit = re.search(r'"sha":\s*"(\w+)"', response.text)
        return SourceFile(location=address, version=commit[1]) if commit else None

    with httpx.Client(follow_redirects=True, timeout=_TIMEOUT_SECONDS) as client:
        return _ask(client, api, remote.request_headers(api, environment), read) or SourceFile(
            location=address
        )


def list_s3(addresses: list[str], environment: Mapping[str, str]) -> list[list[SourceFile]]:
    """List the files of each object, folder or glob."""
    from botocore.exceptions import BotoCoreError, ClientError

    client, trouble, listed = None, "", []
    for address in addresses:
        try:
            if not trouble:
                client = client or remote.s3_client(environment, _TIMEOUT_SECONDS, tries=2)
                listed.append(_objects(client, address))
                continue
        except ClientError as error:
            if (code := error.response["Error"]["Code"]) == "NoSuchBucket":
                raise Mistake(
                    f"data.source: the bucket of {address} doesn't exist.", Cause.NOT_FOUND
                ) from error
            trouble = f"S3 answered {code}"
        except BotoCoreError as error:
            trouble = type(error).__name__
        if has_wildcard(address) or address.endswith("/"):
            raise Mistake(
                f"data.source: {address} can't be listed from this machine ({trouble}). "
                "Give AWS keys in `secrets`, or name the objects, as in part-{00..29}.jsonl.zst."
            )
        listed.append([unseen(address)])
    return listed


def _objects(client: Any, address: str) -> list[SourceFile]:
    from botocore.exceptions import ClientError

    bucket, key = remote.split_s3(address)
    if key and not has_wildcard(key) and not key.endswith("/"):
        try:
            return [remote.describe_object(client.head_object(Bucket=bucket, Key=key), address)]
        except ClientError as error:
            if error.response["Error"]["Code"] != "404":
                raise
    pattern = key if has_wildcard(key) else f"{key.rstrip('/')}/*".lstrip("/")
    pages = client.get_paginator("list_objects_v2").paginate(
        Bucket=bucket, Prefix=re.split(r"[*?[]", pattern)[0]
    )
    found = [
        remote.describe_object(entry, f"s3://{bucket}/{entry['Key']}")
        for page in pages
        for entry in page.get("Contents", [])
        if fnmatch.fnmatchcase(entry["Key"], pattern)
        and entry["Size"]
        and is_data(entry["Key"].rpartition("/")[2])
    ]
    if not found:
        raise Mistake(f"data.source: no object matches {address}.", Cause.NOT_FOUND)
    return found
