"""Download a shard's files. Only a file that is whole and checked gets its name."""

import hashlib
import re
from functools import cache
from pathlib import Path

from jobs.contract import program
from jobs.contract.errors import Mistake
from jobs.contract.failures import Cause
from jobs.contract.placement import Placement, ensure_newest
from jobs.contract.shards import Download, DownloadRequest, Input, ShardFiles, SourceFile
from jobs.data.archives import CHUNK
from jobs.data.progress import ByteProgress
from jobs.data.servers import S3Server, Server, WebServer
from jobs.data.transfer import Changed, Transfer
from jobs.data.unsupported import is_web_page

_SMALL = 4096
_JSON_ERROR = re.compile(
    rb'\s*\{\s*"(error|errors|message|detail|code|status)"\s*:.*', re.DOTALL | re.IGNORECASE
)
_NAMED_BINARY = re.compile(r"[.](zstd?|gz|gzip|bz2|xz|zip|parquet|arrow)$", re.IGNORECASE)


@cache
def _server(s3: bool, connections: int) -> Server:
    return S3Server(connections) if s3 else WebServer(connections)


def download_shard(request: DownloadRequest) -> ShardFiles:
    """Download the files that this array element stands for."""
    downloads = request.shards[Placement().element]
    progress = ByteProgress(sum(each.source.size or 0 for each in downloads))
    done = 0
    for each in downloads:
        if not _is_there(each):
            _download(each, request.connections, progress, done)
        done += Path(each.path).stat().st_size
    return ShardFiles.measured([Input(path=each.path, label=each.source.location) for each in downloads])


def _is_there(download: Download) -> bool:
    """The folder is named for the files' versions, so a file is the right one unless it has been cut."""
    path = Path(download.path)
    return path.exists() and path.stat().st_size == download.source.size


def _download(download: Download, connections: int, progress: ByteProgress, before: int) -> None:
    file, path = download.source, Path(download.path)
    transfer = Transfer(_server(file.location.startswith("s3://"), connections), file, path, connections)
    try:
        seen = transfer.fetch(lambda done: progress.update(before + done))
    except Changed:
        transfer.discard()
        raise
    problem = _problem(transfer.partial, file, file.sha256 or seen.sha256)
    ensure_newest()
    if not problem:
        transfer.partial.replace(path)
    transfer.discard()
    if problem:
        raise Mistake(f"{file.location} {problem} It was not kept.", Cause.BAD_DOWNLOAD)


def _problem(path: Path, file: SourceFile, sha256: str) -> str:
    with path.open("rb") as stream:
        head = stream.read(_SMALL)
        if is_web_page(head, file.name) or _is_error_message(head, file.name):
            return "gave an error or login page, not the data. Check the address."
        if not sha256:
            return ""
        digest = hashlib.sha256(head)
        while chunk := stream.read(CHUNK):
            digest.update(chunk)
    if digest.hexdigest() != sha256:
        return f"has the SHA-256 {digest.hexdigest()}, and should have {sha256}."
    return ""


def _is_error_message(head: bytes, name: str) -> bool:
    """A short text that is no record, from an address that promised data."""
    if len(head) >= _SMALL or b'"text"' in head or not re.fullmatch(rb"[\s -~]*", head):
        return False
    if _JSON_ERROR.fullmatch(head):
        return b"}\n{" not in head.replace(b"\r", b"")
    return bool(_NAMED_BINARY.search(name)) and not head.lstrip().startswith(b"{")


if __name__ == "__main__":
    program.main(DownloadRequest, download_shard)
