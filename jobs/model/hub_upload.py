"""Uploads exports to a model repository of Hugging Face's hub, as one commit, and checks what arrived."""

import hashlib
import re
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from jobs.contract.errors import Mistake, PretrainError, TransientError
from jobs.contract.failures import Cause
from jobs.contract.model import HUB, MANIFEST, Uploaded, UploadJob
from jobs.contract.placement import ensure_newest
from jobs.contract.program import main
from jobs.contract.remote import TRANSIENT_STATUSES
from jobs.model.folders import checksum

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_TOKEN = "Put HF_TOKEN, with the right to write there, under `secrets`."


def upload(job: UploadJob) -> Uploaded:
    """Upload an export's files and its manifest to the hub."""
    for name, expected in job.manifest.files.items():
        if checksum(path := Path(job.sources[name])) != expected:
            raise Mistake(f"{path} has changed since it was exported. Remove it, to have it made again.")
    try:
        return _commit(HfApi(endpoint=job.endpoint or None), job)
    except Exception as error:
        raise _explain(error, job.address) or error from error.__cause__


def _commit(api: HfApi, job: UploadJob) -> Uploaded:
    repository, files = job.address.removeprefix(HUB), job.manifest.files
    api.create_repo(repository, private=not job.public, exist_ok=True)
    found = api.model_info(repository)
    if not (found.private or job.public):
        raise Mistake(f"{job.address} is public. Set export.public to upload there, or name another.")
    # transformers would load an earlier model's single file in place of this one's shards.
    stale = [
        f.rfilename
        for f in found.siblings or []
        if _WEIGHTS.fullmatch(f.rfilename) and f.rfilename not in files
    ]
    operations: list[Any] = [CommitOperationAdd(name, job.sources[name]) for name in files]
    operations += [CommitOperationAdd(MANIFEST, job.manifest.encode()), *map(CommitOperationDelete, stale)]
    ensure_newest()
    commit = api.create_commit(
        repository, operations, commit_message=f"{job.manifest.model}, step {job.manifest.step}"
    )
    stored: dict[str, Any] = {
        f.path: f for f in api.get_paths_info(repository, list(files), revision=commit.oid)
    }
    for name, expected in files.items():
        if name not in stored or not _is_same(stored[name], expected.sha256, Path(job.sources[name])):
            raise TransientError(f"{job.address}/{name} isn't as it was sent.", Cause.NETWORK)
    return Uploaded(address=job.address, sent_bytes=sum(file.size for file in files.values()))


def _is_same(stored: Any, sha256: str, source: Path) -> bool:
    if stored.lfs:
        return bool(stored.lfs.sha256 == sha256)
    content = source.read_bytes()
    return bool(stored.blob_id == hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest())


def _explain(error: BaseException | None, address: str) -> PretrainError | None:
    if error is None or isinstance(error, PretrainError):
        return error
    message = f"Can't upload to {address}: {error}"
    status = getattr(getattr(error, "response", None), "status_code", 0)
    if status in TRANSIENT_STATUSES or "TransportError" in {kind.__name__ for kind in type(error).__mro__}:
        return TransientError(message, Cause.NETWORK)
    if status:
        return Mistake(f"{message}\n{_TOKEN}" if status in (401, 403, 404) else message)
    return _explain(error.__cause__, address)


if __name__ == "__main__":
    main(UploadJob, upload)
