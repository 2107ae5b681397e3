"""Gather what a checkpoint was made from, out of its run's folder and the files beside its tokens."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jobs
from jobs.contract.data import Corpus
from jobs.contract.errors import PretrainError
from jobs.contract.fingerprints import fingerprint
from jobs.contract.origins import SOURCES, HashedFile, ShardSources
from jobs.contract.provenance import (
    ENVIRONMENT,
    PROVENANCE,
    CorpusProvenance,
    Environment,
    Ingredients,
    Parent,
    Provenance,
    SourceSum,
    TokenizerProvenance,
)
from jobs.contract.train import CHECKPOINT_RECORD, Checkpoint, TrainJob
from tasks.data.origins import origins
from tasks.data.sources import PILE, kind_of
from tasks.lineage.base_model import kept_base_model
from tasks.lineage.publishable import publishable, publishable_names
from tasks.lineage.training_state import job_that_trained, kept_checkpoints, run_folder_of, training_ledger
from tasks.runtime.cost import Span, cost_of, spans_in
from tasks.runtime.ledger import read_record, read_whole
from tasks.runtime.run import Run

_MOST_GENERATIONS = 16


def keep_ingredients(run: Run, job: TrainJob) -> None:
    """A failure here never stops training."""
    with suppress(PretrainError):
        if not _kept_ingredients(run, run.dir, job.corpus):
            found = _ingredients(run, job, _data_settings(run), 0)
            for corpus in found.corpora:
                if (data := run.settings.data.by_corpus().get(corpus.name)) and kind_of(data) == "hub":
                    corpus.revision = origins(run, corpus.name).listing.record.files[0].version
            run.write(f"{run.dir}/{PROVENANCE}", found)


def provenance_of(run: Run, checkpoint: Checkpoint, generation: int = 0) -> Provenance | None:
    """None if its run no longer says how it was trained."""
    if generation > _MOST_GENERATIONS or not (job := job_that_trained(run, checkpoint)):
        return None
    folder = run_folder_of(checkpoint.path)
    data = _data_settings(run) if folder == run.dir else {}
    found = _kept_ingredients(run, folder, job.corpus) or _ingredients(run, job, data, generation)
    spans, mixing = _spans_up_to(run, folder, checkpoint), checkpoint.mixing
    unused = set() if checkpoint.alignment else {"trl"}
    train = job.settings.model_dump(mode="json", exclude=unused) | job.recipe.model_dump(mode="json")
    skips = (
        {checkpoint.first_step + 1: job.settings.skip_batches}
        if job.fork and job.settings.skip_batches
        else {}
    )
    return Provenance(
        name=job.name,
        step=checkpoint.step,
        checkpoint=checkpoint.id,
        pretrain_flows=jobs.__version__,
        settings={"data": found.data_settings, "train": _shown(run, train)},
        parents=list(_averaged(run, checkpoint, generation)) or found.parents,
        corpora=found.corpora,
        mixture=[
            each.model_dump()
            for each in (mixing.phases if mixing else ())
            if each.from_step < checkpoint.step
        ],
        sequences_seen=mixing.seen if mixing else {},
        tokenizer=found.tokenizer,
        skipped_batches=Counter(skips) + Counter(checkpoint.skips),
        platform="simulated" if run.cluster.simulated else publishable(run.cluster.platform),
        environments=_environments(run, folder, {span.job for span in spans}),
        node_hours=round(cost_of(spans).node_hours, 4),
        gpu_hours=round(cost_of(spans).gpu_hours, 4),
    )


def _data_settings(run: Run) -> dict[str, Any]:
    """Without the defaults for other kinds of source, by which a reader would think that those were used."""
    data = run.settings.data
    kinds = set(map(kind_of, data.by_corpus().values()))
    is_used = {"source": not data.corpora, "mirror": PILE in kinds, "hub": "hub" in kinds}
    return {key: value for key, value in run.settings.shown()["data"].items() if is_used.get(key, True)}


def _shown(run: Run, settings: dict[str, Any]) -> dict[str, Any]:
    return dict(run.report.redact.within(publishable(settings)))


def _key(corpus: Corpus) -> str:
    """A mixture keeps its fingerprint when it gains a corpus."""
    return fingerprint(corpus.fingerprint, corpus.parts)


def _kept_ingredients(run: Run, folder: str, corpus: Corpus) -> Ingredients | None:
    kept = read_record(run.files, f"{folder}/{PROVENANCE}", Ingredients)
    return kept if kept and kept.corpus == _key(corpus) else None


def _ingredients(run: Run, job: TrainJob, data: dict[str, Any], generation: int) -> Ingredients:
    corpus, shown = job.corpus, _shown(run, data)
    sources = read_whole(run.files, [prefix + SOURCES for prefix in corpus.prefixes], ShardSources)
    return Ingredients(
        corpus=_key(corpus),
        data_settings=shown,
        corpora=[_corpus(name, own, sources) for name, own in (corpus.by_name() or {"": corpus}).items()],
        tokenizer=TokenizerProvenance(
            name=shown.get("tokenizer", ""), sha256=corpus.tokenizer_digest, vocabulary=job.vocab_size
        ),
        parents=list(_parents(run, job, generation)),
    )


def _corpus(name: str, corpus: Corpus, sources: dict[str, ShardSources]) -> CorpusProvenance:
    shards = [
        sources.get(p + SOURCES) or ShardSources(files=[HashedFile(file=f"{p}.bin")]) for p in corpus.prefixes
    ]
    files, removed, redacted = (
        [file for shard in shards for file in shard.files],
        Counter[str](),
        Counter[str](),
    )
    for shard in shards:
        removed.update(shard.removed)
        redacted.update(shard.redacted)
    names = publishable_names([each.file for each in files])
    return CorpusProvenance(
        name=name,
        tokens=corpus.tokens,
        files=[
            SourceSum(file=shown, bytes=each.bytes, sha256=each.sha256)
            for shown, each in zip(names, files, strict=True)
        ],
        token_digests=corpus.digests,
        removed=removed,
        redacted=redacted,
    )


def _parents(run: Run, job: TrainJob, generation: int) -> Iterator[Parent]:
    if job.fork:
        yield _ours(run, "forked from", job.fork, generation)
    started = [("started from", job.settings.init_from)] * (not job.fork)
    for relation, name in [*started, *(("rewarded by", each) for each in job.settings.trl.reward_runs)]:
        if (base := kept_base_model(run, job.folder, name)) and base.checkpoint:
            yield _ours(run, relation, base.checkpoint, generation)
        elif base and base.hub_id:
            yield Parent(relation=relation, name=base.hub_id, revision=base.commit)
        elif name:
            yield Parent(relation=relation, name=name.rstrip("/").rpartition("/")[2])


def _averaged(run: Run, checkpoint: Checkpoint, generation: int) -> Iterator[Parent]:
    for source, identity in checkpoint.averaged.items():
        name, _, step = source.rpartition("@")
        kept = [
            each for each in kept_checkpoints(run, f"{run.cluster.workdir}/{name}") if each.id == identity
        ]
        known = provenance_of(run, kept[0], generation + 1) if kept else None
        yield Parent(
            relation="mean of", name=publishable(name), step=int(step), revision=identity, provenance=known
        )


def _ours(run: Run, relation: str, checkpoint: Checkpoint, generation: int) -> Parent:
    name, known = (
        run_folder_of(checkpoint.path).rpartition("/")[2],
        provenance_of(run, checkpoint, generation + 1),
    )
    return Parent(
        relation=relation, name=name, step=checkpoint.step, revision=checkpoint.id, provenance=known
    )


def _spans_up_to(run: Run, folder: str, checkpoint: Checkpoint) -> list[Span]:
    """The jobs that had begun when it was saved. They count up to then, unless it is the newest."""
    spans = spans_in(run.files, training_ledger(run, folder), run.scheduler)
    record = run.files.stat(f"{checkpoint.path}/{CHECKPOINT_RECORD}")
    if not record or all(each.step <= checkpoint.step for each in kept_checkpoints(run, folder)):
        return spans
    return [
        replace(each, end=min(each.end, record.modified)) for each in spans if each.start < record.modified
    ]


def _environments(run: Run, folder: str, job_ids: set[str]) -> list[Environment]:
    """Each different one, oldest first."""
    attempts = (each for each in training_ledger(run, folder).attempts() if each.job.id in job_ids)
    found = read_whole(run.files, [f"{each.job.folder}/{ENVIRONMENT}" for each in attempts], Environment)
    return list({each.model_dump_json(): each for each in found.values()}.values())
