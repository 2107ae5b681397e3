"""Copies a checkpoint to the run's mirror, with what else is needed to resume, and prunes the mirror."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from jobs.contract.buckets import store_client
from jobs.contract.errors import Mistake, PretrainError
from jobs.contract.events import emit
from jobs.contract.mirror import CHECKPOINT, SETTINGS, Mirror, Mirrored, MirrorJob, MirrorManifest
from jobs.contract.model import FileSum, UploadJob
from jobs.contract.placement import ensure_newest
from jobs.contract.program import main
from jobs.contract.train import Checkpoint
from jobs.model.folders import file_names, tokenizer_damage
from jobs.model.upload import FILES_AT_ONCE, Upload

_BLOCK = 8 << 20


def send(job: MirrorJob) -> Mirrored:
    """Copy a checkpoint to S3."""
    checkpoint, mirror = job.checkpoint, Mirror(store_client(job.endpoint), job.address)
    sources = {CHECKPOINT + name: f"{checkpoint.path}/{name}" for name in file_names(Path(checkpoint.path))}
    if damage := tokenizer_damage(job.corpus):
        emit("note", text=f"The checkpoint is mirrored without its tokenizer. {damage}")
    sources |= {name: path for name, path in job.sources.items() if name == SETTINGS or not damage}
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        files = dict(zip(sources, pool.map(partial(_checked_sum, checkpoint), sources.values()), strict=True))
    if lost := next(
        (name for name in (*checkpoint.files, *checkpoint.file_sizes) if CHECKPOINT + name not in files), ""
    ):
        raise Mistake(f"In {checkpoint.path}, {lost} is missing, so it isn't mirrored.")
    manifest = MirrorManifest(
        model=job.name, step=checkpoint.step, id=checkpoint.id, identity=job.identity, files=files
    )

    def check() -> None:
        ensure_newest()
        mirror.require_writer(job.token)

    with mirror.explained():
        upload = UploadJob(address=f"{job.address}/{manifest.folder}", manifest=manifest, sources=sources)
        Upload(mirror.client, upload, check, are_sums_fresh=True).run()
        held = mirror.manifests()
    try:
        with mirror.explained():
            held = _prune(mirror, held, manifest, job)
    except PretrainError as error:
        emit("note", text=f"The mirror's older checkpoints weren't removed. {error}")
    with mirror.explained():
        return Mirrored(ids=mirror.whole(held))


def _checked_sum(checkpoint: Checkpoint, path: str) -> FileSum:
    """The file's sum for the manifest. The same reading shows that it is as training wrote it."""
    name, digest, size, crc = path.removeprefix(f"{checkpoint.path}/"), hashlib.sha256(), 0, 0
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
            size, crc = size + len(block), zlib.crc32(block, crc)
    if (
        checkpoint.files.get(name, (size, crc)) != (size, crc)
        or checkpoint.file_sizes.get(name, size) != size
    ):
        raise Mistake(f"In {checkpoint.path}, {name} isn't as it was written, so it isn't mirrored.")
    return FileSum(size=size, sha256=digest.hexdigest())


def _prune(
    mirror: Mirror, held: list[MirrorManifest], sent: MirrorManifest, job: MirrorJob
) -> list[MirrorManifest]:
    """Returns those that stay."""
    records = mirror.checkpoints(held)
    wanted = _to_keep([*records.values(), job.checkpoint], job)
    kept = [each for each in held if each.id in wanted]
    whole = {each.folder for each in held}
    for folder in set(mirror.folders()) - {each.folder for each in kept}:
        # A later one may be on its way from an attempt that was given up for lost.
        if folder in whole or int(folder.split("-")[1]) <= sent.step:
            mirror.remove(folder)
    return kept


def _to_keep(found: list[Checkpoint], job: MirrorJob) -> set[str]:
    """Of the run's course two at least stay, so that one that doesn't read back isn't the end.

    Off it, the milestones of an earlier cooldown stay, and the finished model that it ended in.
    """
    by_step = {each.step: each for each in found if job.course.has(each)}
    newest = sorted(by_step)[-max(2, job.keep) :]
    own = [each for step, each in by_step.items() if step in newest or each.precedes_cooldown]
    cooled = [each for each in found if each.is_cooled and not job.course.has(each)]
    lasting = [each for each in (*by_step.values(), *cooled) if each.step in job.milestones]
    return {each.id for each in (job.checkpoint, *own, *lasting, *filter(_ends_a_cooldown, cooled))}


def _ends_a_cooldown(checkpoint: Checkpoint) -> bool:
    timed, scheduled = checkpoint.timed_cooldown, checkpoint.cooldown
    return checkpoint.step in (timed and timed.end, scheduled and scheduled[1])


if __name__ == "__main__":
    main(MirrorJob, send)
