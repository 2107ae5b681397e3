"""The stages from a source to tokens. Each works only on the shards that a later one still needs."""

import posixpath

from pydantic import BaseModel, Field

from jobs.contract.data import PILE_MIRROR, Corpus
from jobs.contract.errors import Mistake
from jobs.contract.shards import ShardFiles, StoredTokenizer, TokenizedShard
from jobs.contract.suggest import did_you_mean
from tasks.base_model import base_model, keep_base_model
from tasks.corpus.chats import chat_template, given_template
from tasks.corpus.disk import check_disk
from tasks.corpus.lineage import check_tokenizer_fits, difference, lineage
from tasks.corpus.paths import MISSING
from tasks.corpus.plan import DataPlan, Inputs
from tasks.corpus.sources import PILE, SAMPLE, SYNTHETIC, is_local, kind_of
from tasks.corpus.summary import summarize
from tasks.corpus.tokenizer import tokenizer_of
from tasks.runtime.context import Context
from tasks.runtime.run import Run
from tasks.runtime.stage import stage
from tasks.runtime.submission import NAME_PREFIX
from tasks.runtime.work import Packages, Work
from tasks.settings import RunSettings
from tasks.training_state import identity_changed

_GPT2_VOCABULARY = 50257


class Shards(BaseModel):
    """A source on the cluster, as `download` and `extract` leave it."""

    source: str = SYNTHETIC
    """Its fingerprint."""
    files: Inputs = Field({}, exclude=True, repr=False)
    """Those of each shard that is yet to be tokenized, by its number."""


def _check(run: Run) -> None:
    run.once("data checked", lambda: _check_data(run))


def _packages(settings: RunSettings) -> Packages:
    return Packages(("corpus", "chat") if settings.data.format == "chat" else ("corpus",))


def _check_data(run: Run) -> None:
    data = run.settings.data
    if kind_of(data) == SYNTHETIC:
        return
    given_template(run)
    plan = DataPlan(run)
    if data.format == "chat" and (
        kind_of(data) in (SAMPLE, PILE) or any(each.tokenized for each in plan.shards)
    ):
        raise Mistake(
            "data.format is chat, and data.source holds none. Name JSONL or Parquet files, or a data set."
        )
    listing, tokenizer = plan.origins.listing, plan.origins.tokenizer
    if listing.error and listing.error.cause == MISSING and _lacks_files(run, plan):
        raise listing.error
    if tokenizer.error and not plan.tokenizer:
        raise tokenizer.error
    if tokenizer.record.vocab_size and not plan.inherited and any(shard.tokenized for shard in plan.shards):
        raise Mistake(
            "data.tokenizer: .bin files need the tokenizer that made them, not a newly trained one."
        )
    if data.vocab_size and not tokenizer.record.vocab_size:
        raise Mistake(
            "data.vocab_size is the size of a trained tokenizer. Remove it, or set data.tokenizer to train."
        )
    downloads = {file.name for file in listing.record.files if not is_local(file.location)}
    for name in data.sha256.keys() - downloads if kind_of(data) != PILE and not run.dry else ():
        raise Mistake(
            f'data.sha256 names "{name}", which is none of the downloads.{did_you_mean(name, downloads)}'
        )
    check_disk(run, plan)


def _lacks_files(run: Run, plan: DataPlan) -> bool:
    needed = {file.location for n in plan.unread for file in plan.shards[n].files if is_local(file.location)}
    return len(run.files.stat_many(list(needed))) < len(needed)


def _begin(ctx: Context) -> DataPlan:
    plan, trained = DataPlan(ctx.run), lineage(ctx.run)
    # A run that has begun training holds on to its last listing until the new one's tokens prove the same.
    if (
        ctx.run.selected(ctx.stage)
        and not plan.origins.listing.record.blind
        and not (trained and trained.is_own)
    ):
        plan.origins.keep(ctx.run)
    return plan


def _execute(ctx: Context, work: Work[ShardFiles], has_part: bool) -> Inputs:
    """`has_part`: the stage has a part in this source, even if later work has made it needless."""
    if has_part:
        ctx.report.ledger(work.ledger_folder)
        ctx.outputs(folder=work.folder)
    records = ctx.execute(work) if work.job.elements else []
    return {number: record.files for number, record in zip(work.job.elements, records, strict=True)}


@stage(check=_check, packages=_packages, outputs=("folder",))
def download(ctx: Context) -> Shards:
    """Bring the source's files to the cluster, unless they are there."""
    data = ctx.settings.data
    if kind_of(data) == SYNTHETIC:
        return Shards()
    plan = _begin(ctx)
    if kind_of(data) == PILE and data.mirror == PILE_MIRROR:
        ctx.report.note("The default mirror holds the uncopyrighted edition of the Pile, with fewer subsets.")
    if error := plan.origins.listing.error:
        ctx.report.note(
            f"Going by the source as it was last seen. {str(error).removeprefix('data.source: ')}"
        )
    _execute(ctx, plan.download_work(plan.unread), any(map(plan.fetched, range(len(plan.shards)))))
    return Shards(source=plan.source, files=plan.archives(plan.untokenized))


@stage(check=_check, packages=_packages, outputs=("folder",))
def extract(ctx: Context, archives: Shards) -> Shards:
    """Unpack the archives. Where this stage is left out, the next one reads them as they are."""
    if kind_of(ctx.settings.data) == SYNTHETIC:
        return Shards()
    plan = _begin(ctx)
    if not ctx.run.selected("extract"):
        return Shards(source=plan.source, files=archives.files | plan.extracted)
    has_part = bool(plan.extract_work(plan.archives(range(len(plan.shards)))).job.elements)
    texts = _execute(ctx, plan.extract_work(archives.files), has_part)
    if ctx.settings.data.remove_archives:
        _remove_archives(ctx, plan, texts)
    return Shards(source=plan.source, files=archives.files | texts)


def _remove_archives(ctx: Context, plan: DataPlan, texts: Inputs) -> None:
    archives = {each.path for number in texts for each in plan.fetched(number)}
    archives -= {file.path for files in texts.values() for file in files}
    data_dir = ctx.run.data_dir
    for job in ctx.run.scheduler.live_jobs(NAME_PREFIX) if archives and not ctx.run.dry else ():
        tokenizes = job.folder.startswith(f"{data_dir}/tokens/") and f"/{plan.source}" in job.folder
        if tokenizes or job.folder.startswith(f"{data_dir}/tokenizers/"):
            ctx.report.note(f"The archives in {plan.downloads_folder} are kept: job {job.id} may read them.")
            return
    ctx.run.files.remove_many(sorted(archives))


@stage(check=_check, packages=_packages, outputs=("prefixes", "documents", "tokens"))
def tokenize(ctx: Context, texts: Shards) -> Corpus:
    """Store the tokenizer, and write each shard as a Megatron `.bin` and `.idx`.

    Args:
        texts: What `extract` or `download` gave. Archives are read as they are.
    """
    corpus = _synthetic(ctx.run) if kind_of(ctx.settings.data) == SYNTHETIC else _tokenize(ctx, texts.files)
    ctx.outputs(prefixes=corpus.prefixes, documents=corpus.documents, tokens=corpus.tokens)
    if corpus.prefixes:
        ctx.report.asset(posixpath.dirname(corpus.prefixes[0]), tokens=corpus.tokens)
    return corpus


def _tokenize(ctx: Context, texts: Inputs) -> Corpus:
    run = ctx.run
    plan = _begin(ctx)
    texts = texts | plan.extracted
    tokenizer = plan.inherited or ctx.execute(plan.tokenizer_work(texts))[0]
    check_tokenizer_fits(run, tokenizer.digest)
    _require_the_models_own(ctx, plan, tokenizer)
    work, (_, unrecorded) = plan.tokens_work(tokenizer, texts), plan.finished_tokens(tokenizer)
    run.files.write_many({work.record_path(n): record.encode() for n, record in unrecorded.items()})
    shards = ctx.execute(work)
    names = [shard.name for shard in plan.shards]
    if run.selected("tokenize") and not run.dry:
        summarize(ctx, names, shards)
        _refuse_bad_records(run, names, shards)
    corpus = _corpus(plan.fingerprint_of(work.folder), tokenizer, shards)
    corpus.chat_template = chat_template(run, tokenizer) or None
    filled = [name for name, shard in zip(names, shards, strict=True) if shard.counts.tokens]
    return _as_trained_on(ctx, plan, corpus, filled)


def _require_the_models_own(ctx: Context, plan: DataPlan, tokenizer: StoredTokenizer) -> None:
    """A tokenizer that is named beside `train.init_from` must give the same ids."""
    run = ctx.run
    if not (run.selected("tokenize") and (base := base_model(run))):
        return
    keep_base_model(run)
    if run.settings.data.tokenizer != "auto" and not plan.inherited:
        (own,) = ctx.execute(plan.tokenizer_work({}, tokenizer_of(run, base)))
        if own.digest != tokenizer.digest:
            raise Mistake(
                "train.init_from brings its own tokenizer, and data.tokenizer gives another. Leave that out.",
                "tokenizer_changed",
            )


def _as_trained_on(ctx: Context, plan: DataPlan, corpus: Corpus, names: list[str]) -> Corpus:
    """The same tokens are the same data, so they keep the fingerprint that the run began training with."""
    run, trained = ctx.run, lineage(ctx.run)
    if trained and trained.is_own and trained.corpus.prefixes:
        if differs := difference(ctx, trained, corpus, names):
            if run.settings.reaches("train"):
                raise identity_changed(run, [differs])
            ctx.report.note(f"This isn't what the run has trained on: {differs}.")
            return corpus
        corpus.fingerprint = trained.corpus.fingerprint
    if run.selected("tokenize"):
        plan.origins.keep(run)
    return corpus


def _refuse_bad_records(run: Run, names: list[str], shards: list[TokenizedShard]) -> None:
    """The shards may have been made by a run that allowed more."""
    for name, shard in zip(names, shards, strict=True):
        if shard.irregular.bad > run.settings.data.max_bad_records:
            raise Mistake(
                f"{name} has {shard.irregular.bad:,} bad records, the first in {shard.irregular.first_bad}.\n"
                "Fix the file, or raise data.max_bad_records to skip such records.",
                "bad_record",
            )


def _corpus(identity: str, tokenizer: StoredTokenizer, shards: list[TokenizedShard]) -> Corpus:
    filled = [shard for shard in shards if shard.counts.tokens]
    if not filled:
        raise Mistake(
            "the source holds no documents. Check data.source, data.text_field and data.exclude_subsets."
        )
    return Corpus(
        fingerprint=identity,
        prefixes=[shard.prefix for shard in filled],
        shard_tokens=[shard.counts.tokens for shard in filled],
        documents=sum(shard.counts.documents for shard in filled),
        tokens=sum(shard.counts.tokens for shard in filled),
        tokenizer_dir=tokenizer.folder,
        vocab_size=tokenizer.vocab_size,
        eod_id=tokenizer.eod_id,
        digests=[shard.digest for shard in filled],
        tokenizer_digest=tokenizer.digest,
        shard_rows=[shard.rows for shard in filled if shard.rows],
    )


def _synthetic(run: Run) -> Corpus:
    """A fork keeps its parent's tokenizer, though it reads no text."""
    trained = lineage(run)
    seen = trained.corpus if trained else None
    return Corpus(
        fingerprint=SYNTHETIC,
        prefixes=[],
        shard_tokens=[],
        documents=0,
        tokens=0,
        tokenizer_dir=seen.tokenizer_dir if seen else "",
        vocab_size=seen.vocab_size if seen else _GPT2_VOCABULARY,
        eod_id=seen.eod_id if seen else _GPT2_VOCABULARY - 1,
        tokenizer_digest=trained.tokenizer_digest if trained else "",
    )
