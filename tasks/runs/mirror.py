"""`train.mirror`: going on from a copy in S3, and keeping that copy up with training."""

import posixpath
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from blocks.cluster import Files, Unreachable
from blocks.job import SETTINGS_FILE, JobSpec
from jobs.contract.buckets import store_client
from jobs.contract.errors import Cancelled, Mistake, PretrainError
from jobs.contract.failures import Cause
from jobs.contract.fingerprints import fingerprint
from jobs.contract.mirror import (
    MIRRORED,
    SETTINGS,
    Course,
    Mirror,
    Mirrored,
    MirrorJob,
    MirrorManifest,
    RestoreJob,
)
from jobs.contract.shards import TOKENIZER_FILES
from jobs.contract.train import Checkpoint, pin_path
from tasks.lineage.past import recall_mirrored_past
from tasks.lineage.training_state import (
    IDENTITY_FILE,
    Identity,
    bound_identity,
    job_input,
    kept_checkpoints,
    milestones_of,
    read_checkpoint,
    stored_identity,
    trained_on,
    training_ledger,
)
from tasks.runs import mirror_lease
from tasks.runtime.background import BackgroundWork, with_stage
from tasks.runtime.beside_training import beside_training
from tasks.runtime.context import Context
from tasks.runtime.job_variables import environment
from tasks.runtime.retries import with_retries
from tasks.runtime.run import Run
from tasks.runtime.stage import context_of
from tasks.runtime.work import Packages, Work
from tasks.train.identity import identity_changes
from tasks.train.recovery.blame import skips_in
from tasks.train.resolve import resolve

PACKAGES = Packages(("mirror",))
_STAGE = "mirror"
_HELD = "mirror/held.json"
_OUTAGE_SECONDS = 60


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
    token = run.patiently(lambda: mirror_lease.writer_token(run))
    with ExitStack() as stack:
        copier = _Copier(mirror, token, stack)
        try:
            with_retries(
                lambda: copier.admit(run),
                ctx.report,
                0 if _is_under_way(run) else run.settings.retries,
                ctx.pause,
            )
        except PretrainError as error:
            if not (_is_outage(error) and _is_under_way(run)):
                raise
            ctx.report.note(text := f"Training goes on without its mirror, until that answers. {error}")
            run.notify(f"{run.settings.name}: its mirror has fallen behind", text)
        else:
            with_retries(
                lambda: _restore(ctx, mirror, copier.manifests, copier.held or set()),
                ctx.report,
                run.settings.retries,
                ctx.pause,
            )
        with BackgroundWork(run, copier) as background:
            yield background.training_ended.set


def _is_outage(error: PretrainError) -> bool:
    return not isinstance(error, Cancelled) and error.cause not in (
        Cause.IDENTITY_CHANGED,
        Cause.MIRROR_TAKEN,
    )


def _is_under_way(run: Run) -> bool:
    """Whether training needs nothing from the mirror: it has a job, or its controller has only restarted."""

    def look() -> bool:
        _, attempt, outcome = training_ledger(run).head()
        return bool(
            (attempt and not outcome and run.dispatcher.is_live(attempt))
            or (run.restarted and kept_checkpoints(run))
        )

    return run.patiently(look)


def mirrored_ids(files: Files, run_dir: str) -> list[str]:
    """The checkpoints that the run's mirror held when it was last written."""
    path = f"{run_dir}/{_HELD}"
    return (Mirrored.if_whole(files.read(path), path) or Mirrored()).ids


def _require_same_run(run: Run, mirror: Mirror, held: list[MirrorManifest], recalls: bool) -> None:
    newest = [Identity.model_validate(each.identity) for each in held[-1:]]
    if recalls:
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


def _restore(ctx: Context, mirror: Mirror, held: list[MirrorManifest], whole: set[str]) -> None:
    """Fetch the mirror's newest checkpoint on the run's course, if that is further than the run's own."""
    run = ctx.run
    _, attempt, outcome = training_ledger(run).head()
    if attempt and not outcome and run.dispatcher.is_live(attempt):
        return
    if held:
        with mirror.explained():
            records = mirror.checkpoints(held)
        _restore_newest(ctx, mirror, {each.id: each for each in held}, list(records.values()))
    _restore_named(ctx, mirror, [each for each in held if each.id in whole])
    run.write(f"{run.dir}/{_HELD}", Mirrored(ids=[each.id for each in held if each.id in whole]))
    run.forget(
        "lineage", *((what, n) for what in ("origins", "curation") for n in run.settings.data.by_corpus())
    )


def _restore_newest(
    ctx: Context, mirror: Mirror, manifests: dict[str, MirrorManifest], held: list[Checkpoint]
) -> None:
    run = ctx.run
    course = _course(run, Identity.model_validate([*manifests.values()][-1].identity))
    own = list(run.intact(dict(enumerate(kept_checkpoints(run)))).values())
    reached = max((each.step for each in own if course.has(each)), default=0)
    ahead = [each for each in held if course.has(each) and each.step > reached]
    if not (ahead or own):
        if not held:
            raise Mistake(f"train.mirror: every checkpoint in {mirror.address} is damaged.", Cause.DAMAGED)
        # Without it the run would pass for a new one. The checks then say why it can't go on from there.
        ahead = held[-1:]
    for checkpoint in reversed(ahead):
        if _fetch(ctx, mirror, manifests[checkpoint.id], is_last_hope=checkpoint is ahead[0]):
            # A run that is extended later goes on from before its cooldown.
            stable = [each for each in held if each.precedes_cooldown and each.step < checkpoint.step]
            if checkpoint.is_cooled and stable and stable[-1].step > reached:
                _fetch(ctx, mirror, manifests[stable[-1].id], is_last_hope=False)
            return


def _restore_named(ctx: Context, mirror: Mirror, held: list[MirrorManifest]) -> None:
    """Older checkpoints may be many terabytes, so they come back only if `train.restore_steps` names them."""
    run, on_course = ctx.run, {}
    if held:
        course = _course(run, Identity.model_validate(held[-1].identity))
        with mirror.explained():
            records = mirror.checkpoints(held)
        on_course = {each.step: each for each in held if each.id in records and course.has(records[each.id])}
    absent = on_course.keys() - {each.step for each in kept_checkpoints(run)}
    for step in run.settings.train.restore_steps:
        if step not in on_course:
            steps = ", ".join(map(str, on_course)) or "none"
            raise Mistake(f"train.restore_steps: {mirror.address} has no step {step}. It has {steps}.")
        if step in absent:
            _fetch(ctx, mirror, on_course[step], is_last_hope=True)
    if others := sorted(
        step for step in absent - {*run.settings.train.restore_steps} if step in milestones_of(run)
    ):
        steps = ", ".join(map(str, others))
        ctx.report.note(
            f"The mirror also has steps {steps}. train.restore_steps fetches those that you name."
        )


def _course(run: Run, identity: Identity) -> Course:
    training = resolve(run).under(identity)
    skips = Counter(training.settings.skips) + skips_in(training_ledger(run).outcomes(), identity.hash)
    return Course(recipe=training.recipe, max_time=training.settings.max_time, skips=dict(skips))


def _fetch(ctx: Context, mirror: Mirror, manifest: MirrorManifest, is_last_hope: bool) -> bool:
    """False if the mirror's copy is damaged."""
    run = ctx.run
    ctx.report.note(f"Fetching step {manifest.step:,} from {mirror.address}.")
    job = RestoreJob(
        address=mirror.address,
        endpoint=run.settings.train.mirror_endpoint,
        manifest=manifest,
        run_dir=run.dir,
        workdir=run.cluster.workdir,
    )
    if not any(each.step > manifest.step for each in kept_checkpoints(run)):
        run.write(f"{run.dir}/{MIRRORED}/{IDENTITY_FILE}", Identity.model_validate(manifest.identity))
    work = _work(run, "restore", job, manifest.id)
    # An earlier fetch of it has since been lost.
    run.files.remove(work.record_path(0))
    try:
        ctx.execute(work)
    except Mistake as error:
        if error.cause != Cause.DAMAGED or is_last_hope:
            raise
        ctx.report.note(str(error).partition("\n")[0])
        return False
    return True


def _work(run: Run, program: str, job: MirrorJob | RestoreJob, checkpoint_id: str) -> Work[Mirrored]:
    spec = beside_training(run, _STAGE, JobSpec.module(f"jobs.model.{program}", job, needs_internet=True))
    folder = f"{run.dir}/mirror/{program}-{checkpoint_id}-{fingerprint(job.address, job.endpoint)}"
    return Work(spec, folder, Mirrored, lambda _: Mirrored())


@dataclass
class _Copier:
    mirror: Mirror
    token: str
    stack: ExitStack
    """Holds the lease, once there is one."""
    manifests: list[MirrorManifest] = field(default_factory=list)
    held: set[str] | None = None
    """The ids of the mirror's checkpoints. None until it has answered."""
    failed: dict[str, PretrainError] = field(default_factory=dict)
    asked_at: float = 0

    def admit(self, run: Run, recalls: bool = True) -> None:
        """Become the mirror's writer. Only before any stage may the run recall its past from it."""
        with self.mirror.explained():
            _require_same_run(run, self.mirror, self.mirror.manifests(), recalls)
            mirror_lease.await_silence(run, self.mirror, self.token)
            self.manifests = self.mirror.manifests()
            whole = self.mirror.whole(self.manifests)
        self.stack.enter_context(mirror_lease.holding(run, self.mirror, self.token))
        self.held = set(whole)

    def _is_admitted(self, run: Run, is_last_look: bool) -> bool:
        if self.held is None and (is_last_look or time.monotonic() - self.asked_at > _OUTAGE_SECONDS):
            self.asked_at = time.monotonic()
            try:
                self.admit(run, recalls=False)
            except PretrainError as error:
                if is_last_look:
                    self.failed[""] = error
        return self.held is not None

    def __call__(self, background: BackgroundWork) -> None:
        run, was_last_look = background.run, False
        while True:
            is_last_look = background.training_ended.is_set()
            background.pause()
            if is_last_look and not was_last_look:
                self.failed.clear()
            was_last_look = is_last_look
            with suppress(Unreachable):
                due = self._due(run) if self._is_admitted(run, is_last_look) else []
                if due and (is_last_look or run.is_training.is_set()):
                    self._copy(background, due[-1])
                elif is_last_look:
                    break
        for error in self.failed.values():
            raise Mistake(f"mirror: the run is trained, and its mirror isn't complete: {error}", error.cause)

    def _due(self, run: Run) -> list[Checkpoint]:
        """The newest, in place of any that came while another was copied, and those kept for good."""
        kept, done = kept_checkpoints(run), {*(self.held or ()), *self.failed}
        if not (lacking := [each for each in kept if each.id not in done]):
            return []
        milestones = milestones_of(run)
        return [
            each for each in lacking if each is kept[-1] or each.precedes_cooldown or each.step in milestones
        ]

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
            corpus=corpus.model_copy(update={"prefixes": [], "shard_tokens": []}),
            keep=settings.keep_checkpoints,
            milestones=milestones_of(run),
            course=_course(run, identity),
        )
