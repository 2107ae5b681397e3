"""Copies a checkpoint to the run's mirror, with what else is needed to resume, and prunes the mirror."""

from pathlib import Path

from jobs.contract.buckets import store_client
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.events import emit
from jobs.contract.mirror import CHECKPOINT, Mirror, Mirrored, MirrorJob, MirrorManifest
from jobs.contract.model import UploadJob
from jobs.contract.placement import ensure_newest
from jobs.contract.program import main
from jobs.model.folders import checksum, file_names
from jobs.model.upload import Upload
from jobs.train.checkpoints import store


def send(job: MirrorJob) -> Mirrored:
    """Copy a checkpoint to S3."""
    checkpoint, mirror = job.checkpoint, Mirror(store_client(job.endpoint), job.address)
    if damage := store.damage(checkpoint):
        raise Mistake(f"In {checkpoint.path}, {damage}, so it isn't mirrored.")
    sources = {CHECKPOINT + name: f"{checkpoint.path}/{name}" for name in file_names(Path(checkpoint.path))}
    sources |= job.sources
    files = {name: checksum(Path(path)) for name, path in sources.items()}
    manifest = MirrorManifest(
        model=job.name, step=checkpoint.step, id=checkpoint.id, identity=job.identity, files=files
    )

    def check() -> None:
        ensure_newest()
        mirror.require_writer(job.token)

    with mirror.explained():
        upload = UploadJob(address=f"{job.address}/{manifest.folder}", manifest=manifest, sources=sources)
        Upload(mirror.client, upload, check).run()
        held = mirror.manifests()
    try:
        with mirror.explained():
            held = _prune(mirror, held, manifest, job)
    except PretrainError as error:
        emit("note", text=f"The mirror's older checkpoints weren't removed. {error}")
    return Mirrored(ids=[each.id for each in held])


def _prune(
    mirror: Mirror, held: list[MirrorManifest], sent: MirrorManifest, job: MirrorJob
) -> list[MirrorManifest]:
    """Two at least stay, so that one that doesn't read back isn't the end. Returns those that do."""
    by_step = {each.step: each for each in held} | {sent.step: sent}
    newest = sorted(by_step)[-max(2, job.keep) :]
    kept = [
        e for step, e in by_step.items() if step in newest or (job.keep_every and step % job.keep_every == 0)
    ]
    for folder in set(mirror.folders()) - {each.folder for each in kept}:
        # A later one may be on its way from an attempt that was given up for lost.
        if int(folder.split("-")[1]) <= sent.step:
            mirror.remove(folder)
    return kept


if __name__ == "__main__":
    main(MirrorJob, send)
