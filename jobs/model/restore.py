"""Brings a checkpoint back from the run's mirror, with its tokenizer and what its training job was told."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath

from jobs.contract.atomic import make_durable, write_atomically
from jobs.contract.buckets import error_code, store_client
from jobs.contract.errors import Mistake
from jobs.contract.events import emit
from jobs.contract.failures import Cause
from jobs.contract.mirror import CHECKPOINT, MIRRORED, SETTINGS, Mirror, Mirrored, MirrorManifest, RestoreJob
from jobs.contract.placement import ensure_newest
from jobs.contract.program import main
from jobs.contract.train import checkpoint_folder
from jobs.model.folders import checksum
from jobs.model.upload import FILES_AT_ONCE
from jobs.train.checkpoints import store

_TOKENIZERS = "data/tokenizers/"


def restore(job: RestoreJob) -> Mirrored:
    """Fetch a checkpoint from S3. Another try keeps the files that have come whole."""
    manifest, mirror = job.manifest, Mirror(store_client(job.endpoint), job.address)
    staging = Path(job.run_dir, "checkpoints", f".restoring-{manifest.id}")
    for name in manifest.files:
        if ".." in PurePosixPath(name).parts or not name.startswith((CHECKPOINT, SETTINGS, _TOKENIZERS)):
            raise Mistake(
                f"{job.address}/{manifest.folder} lists {name!r}, which is no file of a run.", Cause.DAMAGED
            )
    total, done = sum(file.size for file in manifest.files.values()), 0
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        for size in pool.map(partial(_bring, mirror, manifest, staging), manifest.files):
            emit("progress", done=(done := done + size), total=total, unit="bytes")
    ensure_newest()
    _put_in_place(job, staging)
    return Mirrored(ids=[manifest.id])


def _bring(mirror: Mirror, manifest: MirrorManifest, staging: Path, name: str) -> int:
    path, expected = staging / name, manifest.files[name]
    path.parent.mkdir(parents=True, exist_ok=True)
    if not (path.exists() and checksum(path) == expected):
        _download(mirror, f"{manifest.folder}/{name}", path)
        if checksum(path) != expected:
            raise Mistake(
                f"{mirror.address}/{manifest.folder}/{name} isn't as it was written.", Cause.DAMAGED
            )
    return expected.size


def _download(mirror: Mirror, name: str, path: Path) -> None:
    with mirror.explained(), path.open("wb") as file:
        try:
            mirror.client.download_fileobj(**mirror.at(name), Fileobj=file)
        except mirror.client.exceptions.ClientError as error:
            if error_code(error) not in ("404", "NoSuchKey"):
                raise
        make_durable(file)


def _put_in_place(job: RestoreJob, staging: Path) -> None:
    """The checkpoint last, since a run that has one is taken to have the rest."""
    for tokenizer in staging.glob(f"{_TOKENIZERS}*"):
        target = Path(job.workdir, _TOKENIZERS, tokenizer.name)
        # One that is there already may be another run's. Its record comes after its files.
        for part in () if (target / "records/0.json").exists() else ("files", "records"):
            shutil.copytree(tokenizer / part, target / part, dirs_exist_ok=True)
    if all(each.step <= job.manifest.step for each in store.kept(str(staging.parent))):
        write_atomically(Path(job.run_dir, MIRRORED, "settings.json"), (staging / SETTINGS).read_bytes())
    final = Path(checkpoint_folder(str(staging.parent), job.manifest.step))
    if final.exists():
        store.set_aside(final)
    os.rename(staging / CHECKPOINT, final)
    shutil.rmtree(staging, ignore_errors=True)


if __name__ == "__main__":
    main(RestoreJob, restore)
