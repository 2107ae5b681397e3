"""`train.mirror`: going on from a copy in S3, and keeping that copy up with training."""

import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from blocks.cluster import Files, Unreachable
from blocks.job import SETTINGS_FILE, JobSpec, Resources
from jobs.contract.buckets import store_client
from jobs.contract.errors import Cancelled, Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.mirror import MIRRORED, SETTINGS, Mirror, Mirrored, MirrorJob, MirrorManifest, RestoreJob
from jobs.contract.shards import TOKENIZER_FILES
from jobs.contract.train import Checkpoint, pin_path
from tasks.lineage.past import recall_mirrored_past
from tasks.lineage.training_state import (
    IDENTITY_FILE,
    Identity,
    bound_identity,
    job_input,
    kept_checkpoints,
    read_checkpoint,
    stored_identity,
    trained_on,
    training_ledger,
)
from tasks.runs import mirror_lease
from tasks.runtime.background import BackgroundWork, with_stage
from tasks.runtime.context import Context
from tasks.runtime.job_variables import environment
from tasks.runtime.retries import with_retries
from tasks.runtime.run import Run
from tasks.runtime.stage import context_of
from tasks.runtime.work import Packages, Work
from tasks.train.identity import identity_changes
from tasks.train.resolve import resolve

PACKAGES = Packages(("mirror",))
_STAGE = "mirror"
_HELD = "mirror/held.json"


@contextmanager
def mirroring(run: Run) -> Iterator[Callable[[], None]]:
    """Mirror checkpoints during the block.

    Call what it gives when training has ended, to copy the last one.
    """
    settings = run.settings.train
    if run.dry or settings.rehearse or not (settings.mirror and run.selected("train")):
        yield lambda: None
        return
    run.packages[_STAGE] = PACKAGES
    ctx = context_of(run, _STAGE, exclusive=False)
    mirror = Mirror(
        store_client(settings.mirror_endpoint, environment(run)), f"{settings.mirror}/{run.settings.name}"
    )
    token, held = with_retries(lambda: _admit(run, mirror), ctx.report, run.settings.retries, ctx.pause)
    with mirror_lease.holding(run, mirror, token):
        with_retries(lambda: _restore(ctx, mirror, held), ctx.report, run.settings.retries, ctx.pause)
        with BackgroundWork(run, _Copier(mirror, token, {each.id for each in held})) as background:
            yield background.training_ended.set


def mirrored_ids(files: Files, run_dir: str) -> list[str]:
    """The checkpoints that the run's mirror held when it was last written."""
    path = f"{run_dir}/{_HELD}"
    return (Mirrored.if_whole(files.read(path), path) or Mirrored()).ids


def _admit(run: Run, mirror: Mirror) -> tuple[str, list[MirrorManifest]]:
    with mirror.explained():
        newest = [Identity.model_validate(each.identity) for each in mirror.manifests()[-1:]]
        recall_mirrored_past(run, newest[0] if newest else None)
        for theirs in newest:
            ours = bound_identity(run)
            changes = identity_changes(run, resolve(run), theirs)
            if changes or (ours and ours.hash != theirs.hash):
                told = "; ".join(changes) or "its data differs"
                raise Mistake(
                    f"train.mirror: {mirror.address} holds another run: {told}."
                    "\nNothing was changed. Put that back, or give this run another name or mirror.",
                    Cause.IDENTITY_CHANGED,
                )
        mirror_lease.await_silence(run, mirror, token := mirror_lease.writer_token(run))
        return token, mirror.manifests()


def _restore(ctx: Context, mirror: Mirror, held: list[MirrorManifest]) -> None:
    """Fetch the mirror's newest checkpoint, if that is further than the run's own."""
    run = ctx.run
    _, attempt, outcome = training_ledger(run).head()
    if attempt and not outcome and run.dispatcher.is_live(attempt):
        return
    reached = max(
        (each.step for each in run.intact(dict(enumerate(kept_checkpoints(run)))).values()), default=0
    )
    ahead = [each for each in held if each.step > reached]
    for manifest in reversed(ahead):
        ctx.report.note(f"Fetching step {manifest.step:,} from {mirror.address}.")
        job = RestoreJob(
            address=mirror.address,
            endpoint=run.settings.train.mirror_endpoint,
            manifest=manifest,
            run_dir=run.dir,
            workdir=run.cluster.workdir,
        )
        run.write(f"{run.dir}/{MIRRORED}/{IDENTITY_FILE}", Identity.model_validate(manifest.identity))
        work = _work(run, "restore", job, manifest.id)
        # An earlier fetch of it has since been lost.
        run.files.remove(work.record_path(0))
        try:
            ctx.execute(work)
            break
        except Mistake as error:
            if error.cause != Cause.DAMAGED or manifest is ahead[0]:
                raise
            ctx.report.note(str(error).partition("\n")[0])
    run.write(f"{run.dir}/{_HELD}", Mirrored(ids=[each.id for each in held]))
    run.forget(
        "lineage", *((what, n) for what in ("origins", "curation") for n in run.settings.data.by_corpus())
    )


def _work(run: Run, program: str, job: MirrorJob | RestoreJob, checkpoint_id: str) -> Work[Mirrored]:
    try:
        has_room = any(node.state == "idle" for node in run.nodes.list(run.resources(_STAGE).partition))
    except Mistake:
        has_room = True
    spec = JobSpec.module(
        f"jobs.model.{program}",
        job,
        needs_internet=True,
        resources=Resources(exclusive=False, cpus=0),
        # It would otherwise wait for the end of training, which has every node.
        on_login_node=not has_room,
    )
    folder = f"{run.dir}/mirror/{program}-{checkpoint_id}-{fingerprint(job.address, job.endpoint)}"
    return Work(spec, folder, Mirrored, lambda _: Mirrored())


@dataclass
class _Copier:
    mirror: Mirror
    token: str
    held: set[str]
    failed: dict[str, PretrainError] = field(default_factory=dict)

    def __call__(self, background: BackgroundWork) -> None:
        run, was_last_look = background.run, False
        while True:
            is_last_look = background.training_ended.is_set()
            background.pause()
            if is_last_look and not was_last_look:
                self.failed.clear()
            was_last_look = is_last_look
            with suppress(Unreachable):
                if (due := self._due(run)) and (is_last_look or run.is_training.is_set()):
                    self._copy(background, due[-1])
                elif is_last_look:
                    break
        for error in self.failed.values():
            raise Mistake(f"mirror: the run is trained, and its mirror isn't complete: {error}", error.cause)

    def _due(self, run: Run) -> list[Checkpoint]:
        """The newest, which takes the place of any that came while another was copied, and the milestones."""
        kept, every = kept_checkpoints(run), run.settings.train.keep_every
        wanted = [each for each in kept if each is kept[-1] or (every and each.step % every == 0)]
        return [each for each in wanted if each.id not in self.held and each.id not in self.failed]

    def _copy(self, background: BackgroundWork, checkpoint: Checkpoint) -> None:
        run, pin = background.run, pin_path(checkpoint.path, _STAGE)
        report, side = run.report.of(_STAGE), background.side_run()
        run.files.write(pin, b"")
        try:
            if read_checkpoint(run, checkpoint.path) == checkpoint:
                work = _work(run, "mirror", self._job(run, checkpoint), checkpoint.id)
                # The mirror may have lost what an earlier job sent.
                run.files.remove(work.record_path(0))
                [mirrored] = with_stage(side, _STAGE, lambda ctx: ctx.execute(work))
                self.held = set(mirrored.ids)
                run.write(f"{run.dir}/{_HELD}", mirrored)
                report.event("checkpoint.mirrored", step=checkpoint.step, address=self.mirror.address)
                run.report.of("train").headline(
                    "mirror", f"step {checkpoint.step:,}, in {self.mirror.address}"
                )
        except Unreachable:
            raise
        except PretrainError as error:
            if isinstance(error, Cancelled) and side.dispatcher.markers.cancelled():
                run.files.remove(pin)
                raise
            report.note(text := f"Step {checkpoint.step:,} wasn't mirrored: {error}")
            if not self.failed:
                run.notify(f"{run.settings.name}: its mirror has fallen behind", text)
            self.failed[checkpoint.id] = error
        folder = posixpath.dirname(pin)
        # Also those that a flow which died has left.
        run.files.remove_many(
            [f"{folder}/{name}" for name in run.files.list(folder) if name.endswith(f"-{_STAGE}")]
        )

    def _job(self, run: Run, checkpoint: Checkpoint) -> MirrorJob:
        identity, corpus, settings = (
            stored_identity(run, run.dir),
            trained_on(run, run.dir),
            run.settings.train,
        )
        if identity is None or corpus is None:
            raise Mistake(f"{run.dir}/train/ledger no longer says how {checkpoint.path} was trained.")
        sources = {SETTINGS: next(job_input(run, run.dir, SETTINGS_FILE))[0]}
        if corpus.tokenizer_dir:
            home = posixpath.dirname(corpus.tokenizer_dir)
            names = ["records/0.json", *(f"files/{name}" for name in TOKENIZER_FILES)]
            sources |= {
                f"data/tokenizers/{posixpath.basename(home)}/{name}": f"{home}/{name}" for name in names
            }
        return MirrorJob(
            address=self.mirror.address,
            endpoint=settings.mirror_endpoint,
            name=run.settings.name,
            token=self.token,
            checkpoint=checkpoint,
            identity=identity.model_dump(mode="json"),
            sources=sources,
            keep=settings.keep_checkpoints,
            keep_every=settings.keep_every,
        )
