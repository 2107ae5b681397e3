"""Uploads an export to S3: in parts, resuming what an earlier try began, verified, and the manifest last."""

import base64
import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from jobs.contract.errors import Mistake, PassingFault, PretrainError
from jobs.contract.events import emit
from jobs.contract.model import MANIFEST, FileSum, Uploaded, UploadJob
from jobs.contract.placement import ensure_newest
from jobs.contract.program import main
from jobs.model.folders import checksum

_PART_BYTES = 32 << 20
_MOST_PARTS = 10_000
_CONNECTIONS = 8
_PASSING_CODES = {"RequestTimeout", "SlowDown", "BadDigest", "NoSuchUpload", "InvalidPart"}
_CREDENTIALS = "Put AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY under `secrets`, or give the nodes a role."


def upload(job: UploadJob) -> Uploaded:
    """Upload an export's files to S3, and then its manifest."""
    # Stores other than Amazon's often refuse boto3's own checksums. Content-MD5 works everywhere.
    config = Config(
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        retries={"mode": "standard"},
    )
    try:
        client = boto3.Session().client("s3", endpoint_url=job.endpoint or None, config=config)
        return _Upload(client, job).run()
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise _explain(error, job.address) from error


class _Upload:
    def __init__(self, client: Any, job: UploadJob) -> None:
        self._s3, self._job = client, job
        self._bucket, _, self._prefix = job.address.removeprefix("s3://").partition("/")
        self._total = sum(file.size for file in job.manifest.files.values())
        self._done = self._sent = 0

    def run(self) -> Uploaded:
        for name, expected in self._job.manifest.files.items():
            if self._holds(name, expected):
                self._advance(expected.size, sent=False)
            else:
                self._send(name, Path(self._job.sources[name]), expected)
        ensure_newest()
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
            if _code(error) in ("NoSuchKey", "AccessDenied"):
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
        # This raises if reading isn't allowed, which another try wouldn't mend.
        self._s3.head_object(**self._at(name))
        if not self._holds(name, expected):
            raise PassingFault(f"{self._job.address}/{name} doesn't read back as it was sent.", "network")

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


def _code(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _explain(error: Exception, address: str) -> PretrainError:
    message = f"Can't upload to {address}: {error}"
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return Mistake(f"{message}\n{_CREDENTIALS}")
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if status >= 500 or status == 429 or _code(error) in _PASSING_CODES:
            return PassingFault(message, "network")
        if status in (401, 403):
            return Mistake(f"{message}\nThe job must be allowed to write and read there. {_CREDENTIALS}")
        return Mistake(f"{message}\nCheck export.upload, and that the bucket exists.")
    if isinstance(
        error, exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError
    ):
        return PassingFault(message, "network")
    return Mistake(message)


if __name__ == "__main__":
    main(UploadJob, upload)
