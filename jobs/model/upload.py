"""Uploads an export to S3: in parts, resuming what an earlier try began, verified, and the manifest last."""

import base64
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import compress
from pathlib import Path
from typing import Any

from botocore import exceptions

from jobs.contract.buckets import error_code, explained_s3, store_client
from jobs.contract.errors import Mistake, TransientError
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.model import MANIFEST, FileSum, Uploaded, UploadJob
from jobs.contract.placement import ensure_newest
from jobs.contract.program import main
from jobs.model.folders import checksum

_PART_BYTES = 32 << 20
_MOST_PARTS = 10_000
FILES_AT_ONCE, _PARTS_AT_ONCE = 8, 16
_READ_BYTES, _READS_AHEAD = 8 << 20, 8
_SUM = "sha256"


def upload(job: UploadJob) -> Uploaded:
    """Upload an export's files to S3, and then its manifest."""
    with explained_s3(job.address, "export.upload"):
        return Upload(store_client(job.endpoint), job).run()


class Upload:
    def __init__(
        self,
        client: Any,
        job: UploadJob,
        check: Callable[[], None] = ensure_newest,
        are_sums_fresh: bool = False,
    ) -> None:
        """`check` raises if the manifest may no longer be written.

        With `are_sums_fresh`, the manifest's sums were just taken from the files, and aren't checked.
        """
        self._s3, self._job, self._check, self._are_sums_fresh = client, job, check, are_sums_fresh
        self._bucket, _, self._prefix = job.address.removeprefix("s3://").partition("/")
        self._total = sum(file.size for file in job.manifest.files.values())
        self._done = self._sent = 0
        self._counting = threading.Lock()
        # All files share it, so that the parts in memory are few however many files there are.
        self._parts = ThreadPoolExecutor(_PARTS_AT_ONCE)

    def run(self) -> Uploaded:
        with self._parts, ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            names = list(self._job.manifest.files)
            lacking = list(compress(names, pool.map(self._lacks, names)))
            list(pool.map(self._require_unchanged, [] if self._are_sums_fresh else lacking))
            list(pool.map(self._send, lacking))
        self._check()
        self._put(MANIFEST, self._job.manifest.encode())
        return Uploaded(address=self._job.address, sent_bytes=self._sent)

    def _lacks(self, name: str) -> bool:
        if is_held := self._holds(name, expected := self._job.manifest.files[name]):
            self._advance(expected.size, sent=False)
        return not is_held

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": f"{self._prefix}/{name}".removeprefix("/")}

    def _advance(self, size: int, sent: bool) -> None:
        with self._counting:
            self._done += size
            self._sent += size * sent
            emit("progress", done=self._done, total=self._total, unit="bytes")

    def _holds(self, name: str, expected: FileSum) -> bool:
        """By the sum that an upload stores with an object. An ETag is no hash in a bucket that uses KMS."""
        try:
            stored = self._s3.head_object(**self._at(name))
        except exceptions.ClientError as error:
            # Without the right to list a bucket, a missing key is "denied".
            if error_code(error) in ("404", "403"):
                return False
            raise
        return (stored["ContentLength"], stored["Metadata"].get(_SUM)) == (expected.size, expected.sha256)

    def _require_unchanged(self, name: str) -> None:
        if checksum(path := Path(self._job.sources[name])) != self._job.manifest.files[name]:
            raise Mistake(f"{path} has changed since it was exported. Remove it, to have it made again.")

    def _send(self, name: str) -> None:
        path, expected = Path(self._job.sources[name]), self._job.manifest.files[name]
        if expected.size <= _PART_BYTES:
            self._put(name, path.read_bytes(), Metadata={_SUM: expected.sha256})
            self._advance(expected.size, sent=True)
        else:
            self._send_parts(name, path, expected)
        if self._read_back(name, expected.size) != expected.sha256:
            self._s3.delete_object(**self._at(name))
            raise TransientError(
                f"{self._job.address}/{name} doesn't read back as it was sent.", Cause.NETWORK
            )

    def _read_back(self, name: str, size: int) -> str:
        """The object's SHA-256, over a few connections."""

        def part(start: int) -> bytes:
            ranged = {"Range": f"bytes={start}-{start + _READ_BYTES - 1}"} if size > _READ_BYTES else {}
            try:
                with closing(self._s3.get_object(**self._at(name), **ranged)["Body"]) as body:
                    return bytes(body.read())
            except exceptions.ClientError as error:
                # The object is shorter than what was sent.
                if error_code(error) == "InvalidRange":
                    return b""
                raise

        digest, starts = hashlib.sha256(), range(0, size, _READ_BYTES)
        for first in range(0, len(starts), _READS_AHEAD):
            for content in self._parts.map(part, starts[first : first + _READS_AHEAD]):
                digest.update(content)
        return digest.hexdigest()

    def _put(self, name: str, content: bytes, **more: Any) -> None:
        self._s3.put_object(
            **self._at(name), Body=content, ContentMD5=base64.b64encode(_md5(content)).decode(), **more
        )

    def _send_parts(self, name: str, path: Path, expected: FileSum) -> None:
        size = expected.size
        part_bytes = max(_PART_BYTES, -(-size // _MOST_PARTS))
        upload, stored = self._resume(name, expected)

        def send(number: int) -> tuple[str, int, bool]:
            with path.open("rb") as file:
                file.seek((number - 1) * part_bytes)
                content = file.read(part_bytes)
            digest = _md5(content)
            if stored.get(number, "").strip('"') == digest.hex():
                return stored[number], len(content), False
            encoded = base64.b64encode(digest).decode()
            answer = self._s3.upload_part(**upload, PartNumber=number, Body=content, ContentMD5=encoded)
            return answer["ETag"], len(content), True

        parts = []
        for number, (tag, length, sent) in enumerate(
            self._parts.map(send, range(1, -(-size // part_bytes) + 1)), 1
        ):
            parts.append({"PartNumber": number, "ETag": tag})
            self._advance(length, sent)
        self._s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})

    def _resume(self, name: str, expected: FileSum) -> tuple[dict[str, str], dict[int, str]]:
        """The unfinished upload of this file or a new one, and the ETags of the parts that it has."""
        place = self._at(name)
        # Listing takes rights of its own, and without them the file is only sent again.
        with suppress(exceptions.ClientError):
            found = self._s3.list_multipart_uploads(Bucket=self._bucket, Prefix=place["Key"]).get(
                "Uploads", []
            )
            if mine := [entry for entry in found if entry["Key"] == place["Key"]]:
                upload = {**place, "UploadId": mine[-1]["UploadId"]}
                pages = self._s3.get_paginator("list_parts").paginate(**upload)
                return upload, {
                    part["PartNumber"]: part["ETag"] for page in pages for part in page.get("Parts", [])
                }
        begun = self._s3.create_multipart_upload(**place, Metadata={_SUM: expected.sha256})
        return {**place, "UploadId": begun["UploadId"]}, {}


def _md5(content: bytes) -> bytes:
    return hashlib.md5(content, usedforsecurity=False).digest()


if __name__ == "__main__":
    main(UploadJob, upload)
