"""Uploads an export to S3: in parts, resuming what an earlier try began, verified, and the manifest last."""

import base64
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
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
_CONNECTIONS = 8


def upload(job: UploadJob) -> Uploaded:
    """Upload an export's files to S3, and then its manifest."""
    with explained_s3(job.address, "export.upload"):
        return Upload(store_client(job.endpoint), job).run()


class Upload:
    def __init__(self, client: Any, job: UploadJob, check: Callable[[], None] = ensure_newest) -> None:
        """`check` raises if the manifest may no longer be written."""
        self._s3, self._job, self._check = client, job, check
        self._bucket, _, self._prefix = job.address.removeprefix("s3://").partition("/")
        self._total = sum(file.size for file in job.manifest.files.values())
        self._done = self._sent = 0

    def run(self) -> Uploaded:
        for name, expected in self._job.manifest.files.items():
            if self._holds(name, expected):
                self._advance(expected.size, sent=False)
            else:
                self._send(name, Path(self._job.sources[name]), expected)
        self._check()
        self._put(MANIFEST, self._job.manifest.encode())
        return Uploaded(address=self._job.address, sent_bytes=self._sent)

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": f"{self._prefix}/{name}".removeprefix("/")}

    def _advance(self, size: int, sent: bool) -> None:
        self._done += size
        self._sent += size * sent
        emit("progress", done=self._done, total=self._total, unit="bytes")

    def _holds(self, name: str, expected: FileSum) -> bool:
        """Reads the object back, as an ETag is no hash once a bucket is encrypted with KMS."""
        try:
            stored = self._s3.get_object(**self._at(name))
        except exceptions.ClientError as error:
            # Without the right to list a bucket, a missing key is "denied".
            if error_code(error) in ("NoSuchKey", "AccessDenied"):
                return False
            raise
        with closing(stored["Body"]) as body:
            if stored["ContentLength"] != expected.size:
                return False
            digest = hashlib.sha256()
            while block := body.read(1 << 23):
                digest.update(block)
        return digest.hexdigest() == expected.sha256

    def _send(self, name: str, path: Path, expected: FileSum) -> None:
        if checksum(path) != expected:
            raise Mistake(f"{path} has changed since it was exported. Remove it, to have it made again.")
        if expected.size <= _PART_BYTES:
            self._put(name, path.read_bytes())
            self._advance(expected.size, sent=True)
        else:
            self._send_parts(name, path, expected.size)
        # This raises if reading isn't allowed, which another try wouldn't fix.
        self._s3.head_object(**self._at(name))
        if not self._holds(name, expected):
            raise TransientError(
                f"{self._job.address}/{name} doesn't read back as it was sent.", Cause.NETWORK
            )

    def _put(self, name: str, content: bytes) -> None:
        self._s3.put_object(
            **self._at(name), Body=content, ContentMD5=base64.b64encode(_md5(content)).decode()
        )

    def _send_parts(self, name: str, path: Path, size: int) -> None:
        part_bytes = max(_PART_BYTES, -(-size // _MOST_PARTS))
        upload, stored = self._resume(name)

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
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            for number, (tag, length, sent) in enumerate(
                pool.map(send, range(1, -(-size // part_bytes) + 1)), 1
            ):
                parts.append({"PartNumber": number, "ETag": tag})
                self._advance(length, sent)
        self._s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})

    def _resume(self, name: str) -> tuple[dict[str, str], dict[int, str]]:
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
        return {**place, "UploadId": self._s3.create_multipart_upload(**place)["UploadId"]}, {}


def _md5(content: bytes) -> bytes:
    return hashlib.md5(content, usedforsecurity=False).digest()


if __name__ == "__main__":
    main(UploadJob, upload)
